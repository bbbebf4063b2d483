"""Arc scores of the real joiner inside the pruning windows, without ever holding all of its logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.loss.pruning import in_ranges, rows_in_ranges
from asr_recipe.loss.transducer import at_least_float32, logit_scores

SMALL_JOINER = 2**16  # up to so many weights, keeping the activations costs less than computing them twice
PIECE_SIZE = {"cpu": 2**19, "cuda": 2**24}  # activations in a piece: stay in the cache; keep launches few


def joiner_scores(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, symbols: Tensor, ranges: Tensor
) -> Tensor:
    """Scores [B, T, R, K] of linear(tanh(`encoder` [B, T, J] + `predictor` [B, S + 1, J])) at `ranges` [B, T, R].

    `symbols` [B, S + 1, K] are the outputs to score at each label position.
    The choice of method depends on the model alone, so that no batch shape needs a graph of its own.
    """
    symbols = in_ranges(symbols, ranges)
    if weight.numel() <= SMALL_JOINER:
        # tanh(x) = 2 sigmoid(2x) - 1, and on some CPUs the sigmoid is ten times as fast.
        hidden = (2 * encoder[:, :, None] + in_ranges(2 * predictor, ranges)).sigmoid_()
        return logit_scores(F.linear(hidden, 2 * weight, bias - weight.sum(1)), symbols)
    device = encoder.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    rows = rows_in_ranges(ranges, predictor.shape[1])
    encoder, predictor, rows, symbols = (x.flatten(0, 1) for x in (encoder, predictor, rows, symbols))
    scores = _in_pieces(encoder.to(dtype), predictor.to(dtype), weight.to(dtype), bias.to(dtype), rows, symbols)
    return scores.unflatten(0, ranges.shape[:2])


def _pieces(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, rows: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each run of n frames: its slice, the hidden layer [n, R, J] and the logits [n, R, V]."""
    size = max(1, PIECE_SIZE.get(encoder.device.type, PIECE_SIZE["cuda"]) // (rows.shape[1] * sum(weight.shape)))
    for first in range(0, len(encoder), size):
        piece = slice(first, first + size)
        hidden = F.embedding(rows[piece], predictor).add_(encoder[piece, None]).tanh_()
        yield piece, hidden, F.linear(hidden, weight, bias)


@torch.library.custom_op("asr_recipe::joiner_scores", mutates_args=())
def _in_pieces(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, symbols: Tensor
) -> Tensor:
    """`encoder` is [N, J], `rows` [N, R] indexes `predictor` [M, J], and `symbols` and the result are [N, R, K]."""
    pieces = _pieces(encoder, predictor, weight, bias, rows)
    return torch.cat([logit_scores(logits, symbols[piece]) for piece, _, logits in pieces])


@torch.library.custom_op("asr_recipe::joiner_gradients", mutates_args=())
def _gradients(
    grad: Tensor, encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, symbols: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_encoder = encoder.new_empty(encoder.shape)
    grad_predictor, grad_weight, grad_bias = (grad.new_zeros(x.shape) for x in (predictor, weight, bias))
    for piece, hidden, logits in _pieces(encoder, predictor, weight, bias, rows):
        grad_logits = logits.softmax(2, dtype=grad.dtype).mul_(-grad[piece].sum(2, keepdim=True))
        grad_logits = grad_logits.scatter_add_(2, symbols[piece], grad[piece]).to(weight.dtype)
        grad_bias += grad_logits.sum((0, 1), dtype=grad.dtype)
        grad_weight += grad_logits.flatten(0, 1).T @ hidden.flatten(0, 1)
        grad_sum = torch.ops.aten.tanh_backward(grad_logits @ weight, hidden)
        grad_encoder[piece] = grad_sum.sum(1)
        grad_predictor.index_add_(0, rows[piece].flatten(), grad_sum.flatten(0, 1).to(grad.dtype))
    return grad_encoder, grad_predictor.to(predictor.dtype), grad_weight.to(weight.dtype), grad_bias.to(bias.dtype)


@_in_pieces.register_fake
def _scores_shape(encoder: Tensor, *inputs: Tensor) -> Tensor:
    return at_least_float32(encoder.new_empty(inputs[-1].shape))


@_gradients.register_fake
def _gradient_shapes(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:4])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors), None, None


_in_pieces.register_autograd(_backward, setup_context=_save_inputs)
