"""Arc scores of the real joiner inside the pruning windows, without ever holding all of its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.kernels.joiner import logit_scores
from asr_recipe.loss.lattice import kernels
from asr_recipe.loss.pruning import in_ranges, rows_in_ranges
from asr_recipe.loss.transducer import at_least_float32

SMALL_JOINER = 2**16  # up to so many weights, keeping the activations costs less than computing them twice
PIECE_SIZE = {"cpu": 2**19, "cuda": 2**24}  # activations in a piece: stay in the cache; keep launches few


def joiner_scores(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, symbols: Tensor, ranges: Tensor, backend: str
) -> Tensor:
    """Scores [B, T, R, K] of linear(tanh(`encoder` [B, T, J] + `predictor` [B, S + 1, J])) at `ranges` [B, T, R].

    `symbols` [B, S + 1, K] are the outputs to score at each label position.
    The choice of method depends on the model alone, so that no batch shape needs a graph of its own.
    """
    symbols, device = in_ranges(symbols, ranges), encoder.device.type
    if device == "cpu" and weight.numel() <= SMALL_JOINER:
        # tanh(x) = 2 sigmoid(2x) - 1, and on some CPUs the sigmoid is ten times as fast.
        hidden = (2 * encoder[:, :, None] + in_ranges(2 * predictor, ranges)).sigmoid_()
        return logit_scores(F.linear(hidden, 2 * weight, bias - weight.sum(1)), symbols)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    extra = -weight.shape[0] % 8  # outputs of probability 0: a GPU's fast matrix products need rows of 16 bytes
    weight, bias = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=-torch.inf)
    inputs = [x.to(dtype).contiguous() for x in (encoder.flatten(0, 1), predictor.flatten(0, 1), weight, bias)]
    rows = rows_in_ranges(ranges, predictor.shape[1])
    return _in_pieces(*inputs, rows.flatten(0, 1), symbols.flatten(0, 1), backend).unflatten(0, ranges.shape[:2])


def _pieces(rows: Tensor, weight: Tensor) -> list[slice]:
    """Runs of frames. They begin at multiples of 16, since Triton compiles anew for another alignment."""
    size = PIECE_SIZE.get(rows.device.type, PIECE_SIZE["cuda"]) // (rows.shape[1] * sum(weight.shape))
    size = 16 * max(1, size // 16)
    return [slice(first, first + size) for first in range(0, len(rows), size)]


@torch.library.custom_op("asr_recipe::joiner_scores", mutates_args=())
def _in_pieces(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, symbols: Tensor, backend: str
) -> Tensor:
    """`encoder` is [N, J], `rows` [N, R] indexes `predictor` [M, J], and `symbols` and the result are [N, R, K]."""
    steps, scores = kernels("joiner", backend, encoder), []
    for piece in _pieces(rows, weight):
        logits = F.linear(steps.hidden_layer(encoder[piece], predictor, rows[piece]), weight, bias)
        scores.append(steps.logit_scores(logits, symbols[piece]))
        del logits  # the next piece then gets the same memory, which is in the cache
    return torch.cat(scores)


@torch.library.custom_op("asr_recipe::joiner_gradients", mutates_args=())
def _gradients(grad: Tensor, inputs: list[Tensor], backend: str) -> list[Tensor]:
    encoder, predictor, weight, bias, rows, symbols = inputs
    steps, grad_encoder = kernels("joiner", backend, encoder), encoder.new_empty(encoder.shape)
    grad_predictor, grad_weight, grad_bias = sums = [grad.new_zeros(x.shape) for x in (predictor, weight, bias)]
    for piece in _pieces(rows, weight):
        hidden = steps.hidden_layer(encoder[piece], predictor, rows[piece])
        grad_logits = steps.logit_gradient(grad[piece], F.linear(hidden, weight, bias), symbols[piece])
        grad_bias += grad_logits.sum((0, 1), dtype=grad.dtype)
        grad_weight += grad_logits.flatten(0, 1).T @ hidden.flatten(0, 1)
        steps.hidden_gradients(grad_logits @ weight, hidden, rows[piece], grad_encoder[piece], grad_predictor)
        del hidden, grad_logits
    return [grad_encoder, *(x.to(weight.dtype) for x in sums)]


_in_pieces.register_fake(lambda encoder, *inputs: at_least_float32(encoder.new_empty(inputs[4].shape)))
_gradients.register_fake(lambda grad, inputs, backend: [x.new_empty(x.shape) for x in inputs[:4]])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad.contiguous(), list(ctx.saved_tensors), ctx.backend), None, None, None


_in_pieces.register_autograd(_backward, setup_context=_save_inputs)
