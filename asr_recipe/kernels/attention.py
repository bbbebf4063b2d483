"""Relative-position attention weights in plain PyTorch. `attention_triton` must equal this."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.kernels import use_triton

MASKED_SCORE = -1000.0
SCORE_LIMIT = 25.0


def attention_weights(
    query: Tensor,
    key: Tensor,
    position_query: Tensor,
    position_key: Tensor,
    forbidden: Tensor,
    penalty: Tensor | None = None,
    penalising: bool | Tensor = True,
) -> Tensor:
    """The softmax over keys of content plus position scores: [B, H, queries, keys], in the query's dtype.

    `query` is [B, queries, H, D], `key` [B, keys, H, D] and `position_query` [B, queries, H, P]. `position_key`
    [queries + keys, H, P] has a row for each offset (key minus query) from 1 - keys upwards; the last is spare.
    `forbidden` is [B, 1, queries or 1, keys]. `penalty` [B, T] is 0 on padding and a strength elsewhere: between real
    frames, the gradient of a score beyond SCORE_LIMIT gains that strength times the score's sign. `penalising`, on
    the host, is false if the penalty is all zeros. The kernel's rows are longer, and end in zeros; see `attend`.
    """
    if use_triton() and query.shape[1] == key.shape[1]:
        from asr_recipe.kernels import attention_triton

        inputs = query, key, position_query, position_key
        return attention_triton.attention_weights(*inputs, forbidden, penalty, penalising)
    by_offset = position_query.transpose(1, 2) @ position_key.permute(1, 2, 0)[None]
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) + _by_key(by_offset, key.shape[1])
    if penalty is not None:
        scores = penalised(scores, penalty[:, None, None] != 0, penalty[:, None, :, None], SCORE_LIMIT)
    return scores.masked_fill(forbidden, MASKED_SCORE).softmax(-1).to(query.dtype)


def attend(weights: Tensor, values: Tensor) -> Tensor:
    """`values` [..., keys, C] summed by rows of `attention_weights`: [..., queries, C]."""
    if not use_triton():
        return weights @ values
    # A GPU's fast matrix products need every row to be a multiple of 16 bytes, in the gradients too.
    keys, channels = values.shape[-2:]
    return (weights @ F.pad(values, (0, -channels % 8, 0, weights.shape[-1] - keys)))[..., :channels]


def _by_key(by_offset: Tensor, keys: int) -> Tensor:
    """[B, H, queries, offsets] to [B, H, queries, keys]. Reading rows one shorter shifts each without a gather."""
    if torch.compiler.is_compiling():
        return _GatheredByKey.apply(by_offset)
    batch, heads, queries, offsets = by_offset.shape
    return by_offset.flatten(2)[..., queries - 1 : -1].reshape(batch, heads, queries, offsets - 1)[..., :keys]


class _GatheredByKey(torch.autograd.Function):
    """The compiler cannot follow the reshape for unknown sizes, but turns these two gathers into plain reads."""

    @staticmethod
    def forward(ctx: Any, by_offset: Tensor) -> Tensor:
        queries, offsets = by_offset.shape[2:]
        return _skewed(by_offset, offsets - queries, queries - 1, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        queries, keys = grad.shape[2:]
        return _skewed(F.pad(grad, (queries - 1, queries)), queries + keys, 0, 1)


def _skewed(x: Tensor, width: int, start: int, slope: int) -> Tensor:
    """`width` columns of each row i from column start + slope * i on."""
    rows = torch.arange(x.shape[2], device=x.device)[:, None]
    columns = torch.arange(width, device=x.device) + start + slope * rows
    return x.gather(3, columns.expand(*x.shape[:3], width))


def penalised(scores: Tensor, counted: Tensor, strength: Tensor, limit: float) -> Tensor:
    """`scores` itself. Where a `counted` one is beyond `limit`, its gradient gains `strength` times its sign."""
    return _Penalised.apply(scores, counted, strength, limit)


class _Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, counted: Tensor, strength: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward(scores, counted, strength)
        ctx.limit = limit
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scores, counted, strength = ctx.saved_tensors
        large = counted & (scores.abs() > ctx.limit)
        return torch.where(large, grad + strength * scores.sign(), grad).to(grad.dtype), None, None, None
