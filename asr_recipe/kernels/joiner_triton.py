# mypy: allow-untyped-defs
"""The functions of `joiner`, for contiguous tensors, each in one trip to memory. Only a model's sizes are compiled."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load(row, column, WIDTH: tl.constexpr, other):
    values = tl.load(row + column, column < WIDTH, other)
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def _hidden_kernel(hidden, rows, encoder, predictor, grad, R: tl.constexpr, J: tl.constexpr, BLOCK: tl.constexpr):
    """A program for each frame. With `grad` it is the backward pass, and `encoder` and `predictor` are gradients."""
    frame, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    shared = _load(encoder + frame * J, column, J, 0.0) if grad is None else 0.0
    for offset in tl.static_range(R):
        node = frame * R + offset
        label = predictor + tl.load(rows + node) * J
        if grad is None:
            tanh = 2 * tl.sigmoid(2 * (shared + _load(label, column, J, 0.0))) - 1
            tl.store(hidden + node * J + column, tanh, column < J)
        else:
            tanh = _load(hidden + node * J, column, J, 0.0)
            own = _load(grad + node * J, column, J, 0.0) * (1 - tanh * tanh)
            tl.atomic_add(label + column, own, column < J, sem="relaxed")
            shared += own
    if grad is not None:
        tl.store(encoder + frame * J + column, shared, column < J)


@triton.jit
def _softmax_kernel(logits, symbols, scores, grad, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """A program for each row. It fills `scores` or, with `grad`, turns the logits into their gradient."""
    node, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += node * V
    values = _load(logits, column, V, float("-inf"))
    top = tl.max(values)
    values = tl.exp(values - top)
    total = tl.sum(values)
    if grad is None:
        for k in tl.static_range(K):
            logit = _load(logits, tl.load(symbols + node * K + k), V, 0.0)
            tl.store(scores + node * K + k, logit - top - tl.log(total))
    else:
        weight, picked = 0.0, 0.0
        for k in tl.static_range(K):
            own = tl.load(grad + node * K + k)
            weight += own
            picked += tl.where(column == tl.load(symbols + node * K + k).to(tl.int32), own, 0.0)
        tl.store(logits + column, picked - values * (weight / total), column < V)


def _launch(kernel, programs, *arguments):
    block = triton.next_power_of_2(arguments[-1])
    with torch.cuda.device_of(arguments[0]):
        kernel[programs,](*arguments, block, num_warps=min(16, max(1, block // 512)))


def hidden_layer(encoder: Tensor, predictor: Tensor, rows: Tensor) -> Tensor:
    hidden = encoder.new_empty(*rows.shape, encoder.shape[1])
    _launch(_hidden_kernel, len(rows), hidden, rows, encoder, predictor, None, *hidden.shape[1:])
    return hidden


def logit_scores(logits: Tensor, symbols: Tensor) -> Tensor:
    scores = logits.new_empty(symbols.shape, dtype=torch.promote_types(logits.dtype, torch.float32))
    _launch(_softmax_kernel, logits[..., 0].numel(), logits, symbols, scores, None, symbols.shape[2], logits.shape[2])
    return scores


def logit_gradient(grad: Tensor, logits: Tensor, symbols: Tensor) -> Tensor:
    _launch(_softmax_kernel, logits[..., 0].numel(), logits, symbols, None, grad, symbols.shape[2], logits.shape[2])
    return logits


def hidden_gradients(grad: Tensor, hidden: Tensor, rows: Tensor, grad_encoder: Tensor, grad_predictor: Tensor) -> None:
    _launch(_hidden_kernel, len(rows), hidden, rows, grad_encoder, grad_predictor, grad, *hidden.shape[1:])
