"""The Triton attention weights against the plain ones, and those against their definition."""

from functools import partial

import pytest
import torch

from asr_recipe.graphs import Graphed
from asr_recipe.kernels.attention import attend, attention_weights
from tests.kernels.results import output_and_gradients

results = partial(output_and_gradients, leaves=2)

# batch, frames, heads, query width, mask by query, penalty, dtype
CASES = [
    (2, 1, 2, 16, False, True, torch.float32),
    (2, 37, 3, 32, False, False, torch.float32),
    (1, 64, 1, 24, True, False, torch.float32),
    (1, 131, 2, 16, True, True, torch.float32),
    (2, 75, 1, 32, False, False, torch.float16),
    (2, 33, 1, 32, True, True, torch.float16),
    (2, 71, 2, 32, False, False, torch.bfloat16),
    (1, 69, 1, 32, True, True, torch.bfloat16),
]
LARGE = [
    (5, 701, 4, 32, False, False, torch.bfloat16),
    (3, 176, 8, 32, True, True, torch.bfloat16),
    (2, 1501, 4, 32, True, True, torch.float32),
]


def make_inputs(batch, frames, heads, dim, by_query, penalised, dtype, device="cpu"):
    """Small whole numbers and halves, whose scores are exact in any dtype, so that all agree on which are large."""
    torch.manual_seed(frames)
    projection = torch.full((batch + 2, frames, heads * (2 * dim + 4) + 8), torch.nan)  # a stray read shows
    projection[1:-1, :, :-8] = torch.randint(-2, 3, projection[1:-1, :, :-8].shape) * (2 if penalised else 0.5)
    position_key = torch.randint(-2, 3, (2 * frames, heads, 4)) / 2
    valid = torch.arange(frames) < torch.randint(frames // 2 + 1, frames + 1, (batch, 1))
    forbidden = ~valid[:, None, None]
    if by_query:
        forbidden = forbidden | (torch.rand(frames, frames) < 0.3)
        forbidden[:, :, frames // 3] = True  # as for a padding frame whose whole context is padding
    leaves = [x.to(device, dtype).requires_grad_() for x in (projection, position_key)]
    return *leaves, forbidden.to(device), 0.1 * valid.to(device) if penalised else None


def padded_from_projection(projection, position_key, *masks):
    heads = position_key.shape[1]
    width = (projection.shape[2] - 8 - 4 * heads) // 2
    parts = projection[1:-1, :, :-8].split([width, width, 4 * heads], -1)
    return attention_weights(*(x.unflatten(2, (heads, -1)) for x in parts), position_key, *masks)


def from_projection(projection, *others):
    return padded_from_projection(projection, *others)[..., : projection.shape[1]]


def assert_equals_plain(function, inputs):
    exact = [x.detach().double().requires_grad_() for x in inputs[:2]]
    tolerance = max(2e-5, 2 * torch.finfo(inputs[0].dtype).eps)
    for got, expected in zip(results(function, inputs, True), results(from_projection, (*exact, *inputs[2:]), False)):
        assert got.dtype == inputs[0].dtype
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def test_plain_follows_the_definition():
    projection, position_key, forbidden, penalty = inputs = make_inputs(2, 9, 1, 16, True, True, torch.float64)
    query, key, position_query = projection[1:-1, :, :-8].split([16, 16, 4], -1)
    offsets = torch.arange(9) - torch.arange(9)[:, None] + 8
    scores = query @ key.mT + torch.einsum("bqp,qkp->bqk", position_query, position_key[offsets, 0])
    weights = scores[:, None].masked_fill(forbidden, -1000).softmax(-1)
    excess = (penalty[:, :, None] * (penalty[:, None] != 0) * (scores.abs() - 25).relu()).sum()
    assert excess > 0

    got, grad = from_projection(*inputs), torch.randn_like(weights)
    expected = weights, torch.autograd.grad((weights * grad).sum() + excess, inputs[:2])
    torch.testing.assert_close((got, torch.autograd.grad(got, inputs[:2], grad)), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_plain(kernel_device, case):
    assert_equals_plain(from_projection, make_inputs(*case, kernel_device))


def test_padded_rows_weigh_values_as_the_plain_ones_do(kernel_device):
    def attended(projection, *others):
        values = projection[1:-1, None, :, :12].expand(-1, 2, -1, -1)
        return attend(padded_from_projection(projection, *others), values)

    inputs = make_inputs(2, 21, 2, 16, True, True, torch.float32, kernel_device)
    torch.testing.assert_close(results(attended, inputs, True), results(attended, inputs, False), atol=1e-4, rtol=1e-4)


def test_the_host_can_turn_the_penalty_off(kernel_device):
    *inputs, penalty = make_inputs(1, 9, 1, 16, True, True, torch.float32, kernel_device)
    on, off = (results(from_projection, (*inputs, penalty, torch.tensor(switch)), True) for switch in (True, False))
    torch.testing.assert_close(off, results(from_projection, (*inputs, None), True))
    assert not torch.allclose(on[1], off[1])


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_equals_plain_at_full_size(case):
    assert_equals_plain(from_projection, make_inputs(*case, "cuda"))


def test_one_compiled_graph_serves_every_length(kernel_device):
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(from_projection, backend=backend, fullgraph=True, dynamic=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, frames in (3, 21), (2, 16):
            assert_equals_plain(compiled, make_inputs(batch, frames, 2, 16, True, True, torch.float32, kernel_device))


def test_a_recorded_graph_follows_its_inputs(graph_device, request):
    if graph_device.type == "cpu":
        request.getfixturevalue("interpreter")

    def step(projection, position_key, *masks):
        leaves = [x.detach().requires_grad_() for x in (projection, position_key)]
        return results(from_projection, (*leaves, *masks), True)

    graphed = Graphed(step, graph_device)
    projection, *others = (x.detach() for x in make_inputs(1, 9, 1, 16, True, True, torch.float32, graph_device))
    for scale in 1, 0.5, 0.25:
        torch.testing.assert_close(graphed(scale * projection, *others), step(scale * projection, *others))


def test_operator_is_registered_correctly(kernel_device):
    from asr_recipe.kernels.attention_triton import padded_weights

    torch.manual_seed(0)
    shapes = (2, 5, 2, 16), (2, 5, 2, 16), (2, 5, 2, 4), (10, 2, 4)
    leaves = [torch.randn(shape[::-1], device=kernel_device).permute(*range(len(shape))[::-1]) for shape in shapes]
    allowed = (torch.arange(16, device=kernel_device) < 5).to(torch.int8).expand(2, 1, 1, 16)
    outcome = torch.library.opcheck(padded_weights, (*(x.requires_grad_() for x in leaves), allowed, None, None))
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("causal", [False, True])
def test_compiles_once_for_all_sizes(compiled_kernels, causal):
    for batch, frames in (2, 37), (1, 64), (16, 15):
        results(from_projection, make_inputs(batch, frames, 4, 32, causal, causal, torch.bfloat16), True)
    assert len({kernel.hash for kernel in compiled_kernels}) == 2
