"""The trainer's losses on the Triton kernels against the plain ones, and the joiner's kernels one by one."""

from importlib import import_module

import pytest
import torch

from asr_recipe.kernels import joiner as plain
from asr_recipe.loss import joiner, lattice
from asr_recipe.loss.training import LossConfig, ctc_loss, transducer_losses

joiner_triton = pytest.importorskip("asr_recipe.kernels.joiner_triton")
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # halves: 4 eps


def run_steps(steps, frames, window, width, vocab, kinds, dtype, device):
    torch.manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)
    shapes = (frames, width), (7, width), (frames, window, width), (frames, window, width), (frames, window, vocab)
    encoder, predictor, hidden, grad_hidden, logits = (torch.randn(shape).to(device, dtype) for shape in shapes)
    encoder[0, :2], logits[..., -1] = encoder.new_tensor([-200, 200]), -torch.inf
    logits[0] *= 100
    rows = torch.randint(7, (frames, window)).to(device)
    symbols = torch.randint(vocab - 1, (frames, window, kinds)).to(device)
    symbols[0] = 0  # one symbol twice, as blank is after the last label
    grad_inputs = torch.full_like(encoder, torch.nan), torch.ones_like(predictor, dtype=wide)
    steps.hidden_gradients(grad_hidden, hidden.tanh(), rows, *grad_inputs)
    outputs = steps.hidden_layer(encoder, predictor, rows), steps.logit_scores(logits, symbols)
    return *outputs, steps.logit_gradient(torch.randn(symbols.shape).to(device, wide), logits, symbols), *grad_inputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on overflow
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_kernel_equals_its_twin(dtype, kernel_device):
    sizes, tolerance = [(3, 2, 7, 11, 2), (1, 3, 33, 70, 5)], TOLERANCES[dtype]
    if kernel_device.type == "cuda":
        sizes += [(9, 5, 512, 4336, 2)]
    for size in sizes:
        results = (run_steps(steps, *size, dtype, kernel_device) for steps in (joiner_triton, plain))
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def all_losses(frames, labels, vocab, width, dtype, device):
    torch.manual_seed(0)
    shapes = [(len(frames), size, last) for last in (vocab, width) for size in (max(frames), max(labels) + 2)]
    leaves = [torch.randn(shape).to(device, dtype) for shape in shapes]
    leaves += [(torch.randn(shape) / width**0.5).to(device) for shape in [(vocab, width), (vocab,)]]
    tokens = torch.randint(1, vocab, (len(frames), max(labels) + 1))
    others = [x.to(device) for x in (tokens, torch.tensor(frames), torch.tensor(labels), torch.ones(()))]
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        simple, pruned, _ = transducer_losses(LossConfig(prune_range=3), *(x.requires_grad_() for x in leaves), *others)
        ctc, _ = ctc_loss(leaves[0].float().log_softmax(2), *others[:3])
    return simple, pruned, ctc, *torch.autograd.grad((0.5 * simple + pruned + 0.2 * ctc).sum(), leaves)


def use_triton(monkeypatch):
    """On any device, and in several pieces."""
    for module in joiner, lattice:
        monkeypatch.setattr(module, "kernels", lambda name, *_: import_module(f"asr_recipe.kernels.{name}_triton"))
    monkeypatch.setattr(joiner, "SMALL_JOINER", 0)
    monkeypatch.setitem(joiner.PIECE_SIZE, "cpu", 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_losses_equal_the_plain_ones(kernel_device, monkeypatch):
    case = [6, 0, 3], [3, 0, 1], 11, 7, torch.float32, kernel_device
    expected = all_losses(*case)
    use_triton(monkeypatch)
    torch.testing.assert_close(all_losses(*case), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [500, 2002, 4336])
def test_the_losses_equal_the_plain_ones_in_bfloat16_at_full_size(vocab, monkeypatch):
    case = [401, 0, *range(150, 400, 13)], [97, 0, *range(20, 80, 3)], vocab, 512, torch.bfloat16, torch.device("cuda")
    expected = all_losses(*case)
    use_triton(monkeypatch)
    for actual, wanted in zip(all_losses(*case), expected):  # rounding may pick another window here and there
        assert (actual - wanted).float().norm() < 0.05 * wanted.float().norm()


def test_one_compilation_serves_many_sizes(compiled_kernels):
    for frames in 1, 16, 21:
        run_steps(joiner_triton, frames, 5, 512, 4336, 2, torch.bfloat16, "cpu")
    assert len(compiled_kernels) == 12 and len({kernel.hash for kernel in compiled_kernels}) == 4
