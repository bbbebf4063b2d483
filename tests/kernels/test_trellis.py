"""The plain trellis against a recursion over nodes with autograd, and the Triton one against the plain one."""

import pytest
import torch

from asr_recipe.kernels import trellis
from asr_recipe.loss.pruning import connected_ranges

FORMS = ["regular", "modified", "regular band", "modified band", "skips"]


def make_case(form, frame_lengths, last_state, dtype, device="cpu", width=3):
    """The arguments of `sum_paths`. Some arcs are missing, and all that lies outside an utterance is NaN."""
    frame_lengths, last_state = torch.tensor(frame_lengths), torch.tensor(last_state)
    batch, frames, states = len(last_state), int(frame_lengths.max()) + 1, int(last_state.max()) + 2
    regular, kinds, starts = "regular" in form, 1 if form == "skips" else 2, None
    state = torch.arange(states).expand(batch, frames, -1)
    if "band" in form:
        guess = torch.arange(frames) * last_state[:, None] // frames + torch.randint(-2, 2, (batch, frames))
        state = connected_ranges(guess.clamp(min=0), frame_lengths, last_state, width, regular)
        starts = state[:, :, 0]
    arcs = torch.randn(batch, frames, kinds, state.shape[2], dtype=dtype) * 3
    arcs[torch.rand(arcs.shape) < 0.03] = -torch.inf
    arcs[torch.arange(frames) >= frame_lengths[:, None]] = torch.nan
    arcs[state[:, :, None] + torch.arange(kinds)[:, None] > last_state[:, None, None, None]] = torch.nan
    skips = torch.rand(batch, states) < 0.5 if form == "skips" else None
    arguments = arcs, frame_lengths, last_state, regular, starts, states, skips
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]


def by_nodes(row, arcs, frame_lengths, last_state, regular, starts, _, skips):
    frames, last = int(frame_lengths[row]), int(last_state[row])
    alpha = {(0, 0): 0 * arcs.nan_to_num(0, 0, 0).sum()}
    for t in range(frames):
        for place in range(arcs.shape[3]):
            s = place + (0 if starts is None else int(starts[row, t]))
            for move in range(3 if skips is not None and skips[row, s] else 2):
                arc, target = arcs[row, t, move % arcs.shape[2], place], (t + (not (regular and move)), s + move)
                if (t, s) in alpha and s + move <= last and arc > -torch.inf:
                    path = alpha[t, s] + arc
                    alpha[target] = path.logaddexp(alpha[target]) if target in alpha else path
    return alpha.get((frames, last), alpha[0, 0] - torch.inf)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("width", "spread"), [(2, 1), (3, 1000), (5, 1)])
def test_the_plain_one_equals_the_recursion(form, width, spread):
    torch.manual_seed(width)
    arcs, *others = make_case(form, [17, 9, 0, 1, 12], [11, 2, 0, 1, 0], torch.float64, width=width)
    arcs = (spread * arcs).requires_grad_()
    expected = torch.stack([by_nodes(row, arcs, *others) for row in range(5)])
    gradient = torch.autograd.grad(expected.sum(), arcs)[0]
    torch.testing.assert_close(trellis.sum_paths(arcs.detach(), *others), (expected, gradient))


@pytest.fixture
def trellis_triton():
    return pytest.importorskip("asr_recipe.kernels.trellis_triton")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on log(0)
@pytest.mark.parametrize("form", FORMS)
def test_triton_equals_the_plain_one(form, kernel_device, trellis_triton):
    cases = [([5, 0, 1, 2], [4, 0, 1, 0], torch.float32)]
    if "band" not in form:
        cases += [([1, 2], [4, 1], torch.float64)]  # the first has a path only if it is regular
    if kernel_device.type == "cuda":
        cases += [([401, 333, 77], [most, 131, 0], torch.float64) for most in (131, 254, 301)]
        cases += [([1301, 1], [1025, 1], torch.float64), ([61, 47, 5], [33, 40, 2], torch.float32)]
    for seed, case in enumerate(cases):
        torch.manual_seed(seed)
        arguments = make_case(form, *case, kernel_device)
        if seed > 1:  # long utterances would have no path
            arguments[0].clamp_(min=-20)
        results = (module.sum_paths(*arguments) for module in (trellis_triton, trellis))
        torch.testing.assert_close(*results, atol=2e-4 if case[2] == torch.float32 else 1e-9, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_in_its_own_utterance_alone(kernel_device, trellis_triton):
    torch.manual_seed(0)
    arguments = make_case("modified", [3, 3, 3], [1, 1, 1], torch.float32, kernel_device)
    arguments[0][1, 1, 0, 0] = torch.nan
    for module in trellis_triton, trellis:
        totals, occupancy = module.sum_paths(*arguments)
        assert totals.isnan().tolist() == occupancy.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("form", ["regular", "modified band", "regular band", "skips"])
def test_one_compilation_serves_many_sizes(form, compiled_kernels, trellis_triton):
    for lengths in ([15], [14]), ([31, 7], [126, 3]), ([0], [0]):
        trellis_triton.sum_paths(*make_case(form, *lengths, torch.float32))
    assert len(compiled_kernels) == 3 and len({kernel.hash for kernel in compiled_kernels}) == 1
