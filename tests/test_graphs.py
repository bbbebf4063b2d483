import pytest
import torch

from asr_recipe.graphs import Graphed


def test_replays_equal_plain_calls_and_skip_the_python(graph_device):
    total, calls = torch.zeros((), device=graph_device), []

    def function(inputs, power):
        calls.append(power)
        total.add_(inputs["x"].sum())
        return inputs["x"] ** power + torch.rand_like(inputs["x"]), inputs["x"][0]

    graphed, results, expected_total = Graphed(function, graph_device), [], 0
    cases = [(seed, torch.randn(5 + seed % 2, device=graph_device), 2 + seed % 3) for seed in range(30)]
    for seed, x, power in cases:
        torch.manual_seed(seed)
        results.append(graphed({"x": x}, power))
        expected_total += x.sum()
    for (seed, x, power), result in zip(cases, results):  # earlier results outlive later calls
        torch.manual_seed(seed)
        torch.testing.assert_close(result, (x**power + torch.rand_like(x), x[0]))
    torch.testing.assert_close(total, expected_total)
    assert len(calls) == 2 * 6


@pytest.mark.parametrize("graph_device", ["cpu"], indirect=True)
@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x + torch.tensor([1.0, 2.0])])
def test_the_stand_in_refuses_what_cuda_would(graph_device, function):
    graphed = Graphed(function, graph_device)
    graphed(torch.ones(2))
    with pytest.raises(AssertionError, match=r"device value|from the host"):
        graphed(torch.ones(2))
