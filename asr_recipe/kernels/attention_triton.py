# mypy: allow-untyped-defs
"""`attention.attention_weights` in one kernel each way. A program has one head's tile of queries and sweeps the keys.

A square tile meets two tiles of offsets, but each query needs only a tile's worth of them. Those are picked from two
matrix products and rotated into place; the gradient is rotated back. Sums over queries leave as one part for each
tile, so nothing is atomic.

Rows of weights are padded with zeros to a multiple of 16, so that they are aligned whatever the number of frames.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from asr_recipe.kernels import attention

TILE = tl.constexpr(64)
MASKED_SCORE = tl.constexpr(attention.MASKED_SCORE)
SCORE_LIMIT = tl.constexpr(attention.SCORE_LIMIT)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def _padded(width):
    return max(16, triton.next_power_of_2(width))


@triton.jit
def _tile(matrix, first, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to a tile of rows of a narrow [count, WIDTH] matrix, widened for the matrix units, and their mask."""
    row, column = first + tl.arange(0, TILE)[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    return matrix + row * STRIDE + column, (row >= 0) & (row < count) & (column < WIDTH)


@triton.jit
def _load(matrix, first, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = _tile(matrix, first, count, STRIDE, WIDTH)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(matrix, first, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr, values):
    pointers, mask = _tile(matrix, first, count, STRIDE, WIDTH)
    tl.store(pointers, values, mask)


@triton.jit
def _square(matrix, first_query, first_key, frames, width):
    """Pointers to a tile of a [frames, width] matrix, and their mask."""
    row, column = first_query + tl.arange(0, TILE)[:, None], first_key + tl.arange(0, TILE)[None, :]
    return matrix + row * width + column, (row < frames) & (column < width)


@triton.jit
def _load_square(matrix, first_query, first_key, frames, width):
    pointers, mask = _square(matrix, first_query, first_key, frames, width)
    return tl.load(pointers, mask, other=0)


@triton.jit
def _is_allowed(allowed, first_query, first_key, frames, width, BY_QUERY: tl.constexpr):
    utterance = tl.program_id(2).to(tl.int64)
    if BY_QUERY:
        flags = _load_square(allowed + utterance * frames * width, first_query, first_key, frames, width)
    else:
        column = first_key + tl.arange(0, TILE)
        flags = tl.load(allowed + utterance * width + column, column < width, other=0)[None, :]
    return flags != 0


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="tf32x3")  # float32 stays accurate; no effect on 16-bit inputs


@triton.jit
def _rotate(x, DIRECTION: tl.constexpr):
    """Row i moves i places to the right (1) or to the left (-1)."""
    place = tl.arange(0, TILE)
    return tl.gather(x, (place[None, :] - DIRECTION * place[:, None]) & (TILE - 1), 1)


@triton.jit
def _is_ahead():
    """In a tile rotated to the left: where the key is on or after the tile's diagonal, and so did not wrap around."""
    place = tl.arange(0, TILE)
    return place[:, None] + place[None, :] < TILE


@triton.jit
def _scores(q, position_q, k, position_key, offset, frames, H: tl.constexpr, P: tl.constexpr):
    """`offset` is the row of `position_key` for the tile's diagonal."""
    ahead = _dot(position_q, _load(position_key, offset, 2 * frames, H * P, P).T)
    behind = _dot(position_q, _load(position_key, offset - TILE, 2 * frames, H * P, P).T)
    return _dot(q, k.T, _rotate(tl.where(_is_ahead(), ahead, behind).to(q.dtype), 1).to(tl.float32))


@triton.jit(do_not_specialize=["frames"])
def forward_kernel(
    query, key, position_query, position_key, allowed, weights, frames, width,
    H: tl.constexpr, D: tl.constexpr, P: tl.constexpr, STRIDES: tl.constexpr, BY_QUERY: tl.constexpr,
):  # fmt: skip
    first, head, utterance = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    q = _load(query + utterance * frames * STRIDES[0] + head * D, first, frames, STRIDES[0], D)
    key += utterance * frames * STRIDES[1] + head * D
    position_q = _load(position_query + utterance * frames * STRIDES[2] + head * P, first, frames, STRIDES[2], P)
    position_key += head * P
    weights += (utterance * H + head) * frames * width

    top, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    for writing in tl.static_range(2):  # the first sweep finds the softmax's denominators
        for start in range(0, width, TILE):
            k = _load(key, start, frames, STRIDES[1], D)
            scores = _scores(q, position_q, k, position_key, start - first + frames - 1, frames, H, P)
            masked = tl.where(start + tl.arange(0, TILE)[None, :] < frames, MASKED_SCORE, float("-inf"))
            scores = tl.where(_is_allowed(allowed, first, start, frames, width, BY_QUERY), scores, masked)
            if writing:
                pointers, mask = _square(weights, first, start, frames, width)
                tl.store(pointers, tl.exp2(scores * LOG2_E - top[:, None]) * (1 / total)[:, None], mask)
            else:
                new_top = tl.maximum(top, tl.max(scores, 1) * LOG2_E)
                total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(scores * LOG2_E - new_top[:, None]), 1)
                top = new_top


@triton.jit(do_not_specialize=["frames"])
def backward_kernel(
    query, key, position_query, position_key, allowed, penalty, weights, grad,
    query_grad, key_parts, position_query_grad, position_key_parts, frames, width,
    H: tl.constexpr, D: tl.constexpr, P: tl.constexpr, STRIDES: tl.constexpr, BY_QUERY: tl.constexpr,
):  # fmt: skip
    first, head, utterance = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    q = _load(query + utterance * frames * STRIDES[0] + head * D, first, frames, STRIDES[0], D)
    key += utterance * frames * STRIDES[1] + head * D
    position_q = _load(position_query + utterance * frames * STRIDES[2] + head * P, first, frames, STRIDES[2], P)
    position_key += head * P
    weights += (utterance * H + head) * frames * width
    grad += (utterance * H + head) * frames * width
    tl.assume(frames > 0)  # given a path around the loop, ptxas makes each matrix product wait for the last
    part = utterance * tl.num_programs(0) + tl.program_id(0)
    key_parts += (part * frames * H + head) * D
    position_key_parts += (part * H + head) * 2 * frames * P

    # This sweep runs backwards, so that the next starts on what is still in the cache.
    products, totals = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    last = (frames - 1) // TILE * TILE
    for back in tl.range(0, frames, TILE, num_stages=3):
        w = _load_square(weights, first, last - back, frames, width).to(tl.float32)
        products += w * _load_square(grad, first, last - back, frames, width)
        totals += w
    # Rounded weights do not quite sum to 1, and rows past the end sum to 0.
    mean = tl.sum(products, 1) / tl.maximum(tl.sum(totals, 1), 0.5)

    q_grad, position_q_grad = tl.zeros(q.shape, tl.float32), tl.zeros(position_q.shape, tl.float32)
    unfinished = tl.zeros_like(position_q_grad)
    stages: tl.constexpr = 1 if q.dtype == tl.float32 else 2  # some GPUs have only 99 KB of shared memory
    for start in tl.range(0, frames, TILE, num_stages=stages):
        k, offset = _load(key, start, frames, STRIDES[1], D), start - first + frames - 1
        w = _load_square(weights, first, start, frames, width).to(tl.float32)
        by_key = w * (_load_square(grad, first, start, frames, width) - mean[:, None])
        by_key = tl.where(_is_allowed(allowed, first, start, frames, width, BY_QUERY), by_key, 0.0)
        if penalty is not None:
            place, strengths = tl.arange(0, TILE), penalty + utterance * frames
            strength = tl.load(strengths + first + place, first + place < frames, other=0.0)[:, None]
            strength *= (tl.load(strengths + start + place, start + place < frames, other=0.0) != 0)[None, :]
            scores = _scores(q, position_q, k, position_key, offset, frames, H, P)
            by_key += tl.where(scores > SCORE_LIMIT, strength, tl.where(scores < -SCORE_LIMIT, -strength, 0.0))
        by_key = by_key.to(q.dtype)
        q_grad = _dot(by_key, k, q_grad)
        _store(key_parts, start, frames, H * D, D, _dot(by_key.T, q))

        by_offset = _rotate(by_key, -1)
        ahead, behind = tl.where(_is_ahead(), by_offset, 0.0), tl.where(_is_ahead(), 0.0, by_offset)
        position_q_grad = _dot(ahead, _load(position_key, offset, 2 * frames, H * P, P), position_q_grad)
        position_q_grad = _dot(behind, _load(position_key, offset - TILE, 2 * frames, H * P, P), position_q_grad)
        _store(position_key_parts, offset - TILE, 2 * frames, P, P, _dot(behind.T, position_q, unfinished))
        unfinished = _dot(ahead.T, position_q)  # these offsets are behind the next tile

    _store(position_key_parts, last - first + frames - 1, 2 * frames, P, P, unfinished)
    _store(query_grad + (utterance * frames * H + head) * D, first, frames, H * D, D, q_grad)
    _store(position_query_grad + (utterance * frames * H + head) * P, first, frames, H * P, P, position_q_grad)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], *others: Tensor | None) -> None:
    query, key, position_query, position_key, allowed = inputs
    batch, frames, heads, dim = query.shape
    rows = [x.reshape(batch * frames, -1) for x in (query, key, position_query)]  # a projection's slices stay views
    rows = [x if x.stride(1) == 1 else x.contiguous() for x in rows]
    with torch.cuda.device_of(query):
        kernel[triton.cdiv(frames, TILE.value), heads, batch](
            *rows, position_key.contiguous(), allowed.contiguous(), *others, frames, allowed.shape[3],
            heads, dim, position_query.shape[3], tuple(x.stride(0) for x in rows), allowed.shape[2] > 1,
            num_warps=2 * query.itemsize, num_stages=2,
        )  # fmt: skip


def _empty_weights(query: Tensor, allowed: Tensor) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], allowed.shape[3])


@torch.library.custom_op("asr_recipe::attention_weights", mutates_args=())
def padded_weights(
    query: Tensor, key: Tensor, position_query: Tensor, position_key: Tensor, allowed: Tensor,
    penalty: Tensor | None, penalising: Tensor | None,
) -> Tensor:  # fmt: skip
    """`allowed` is int8. Its rows are padded with zeros to the result's width."""
    weights = _empty_weights(query, allowed)
    _launch(forward_kernel, (query, key, position_query, position_key, allowed), weights)
    return weights


padded_weights.register_fake(lambda *inputs: _empty_weights(inputs[0], inputs[4]))


@torch.library.custom_op("asr_recipe::attention_weights_backward", mutates_args=())
def gradients(
    inputs: list[Tensor], penalty: Tensor | None, penalising: Tensor | None, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`inputs` are the first five of `padded_weights`; the first four get gradients."""
    query, _, position_query, _, _ = inputs
    batch, frames, heads, dim = query.shape
    tiles = triton.cdiv(frames, TILE.value)
    query_grad, position_query_grad = query.new_empty(query.shape), query.new_empty(position_query.shape)
    key_parts = query.new_empty(batch, tiles, frames, heads, dim)
    position_key_parts = query.new_zeros(batch * tiles, heads, 2 * frames, position_query.shape[3])
    # Without a penalty the kernel need not compute the scores again.
    given = (
        penalty.contiguous() if penalty is not None and penalising else None,
        weights.contiguous(),
        grad.contiguous(),
    )
    _launch(backward_kernel, tuple(inputs), *given, query_grad, key_parts, position_query_grad, position_key_parts)
    key_grad = key_parts.sum(1, dtype=query.dtype)  # autocast would make it float32
    position_key_grad = position_key_parts.sum(0, dtype=query.dtype).transpose(0, 1).contiguous()
    return query_grad, key_grad, position_query_grad, position_key_grad


gradients.register_fake(lambda inputs, *_: tuple(x.new_empty(x.shape) for x in inputs[:4]))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, penalty, penalising, weights = ctx.saved_tensors
    return *gradients(inputs, penalty, penalising, weights, grad), None, None, None


padded_weights.register_autograd(_backward, setup_context=_save)


def attention_weights(
    query: Tensor, key: Tensor, position_query: Tensor, position_key: Tensor, forbidden: Tensor,
    penalty: Tensor | None, penalising: bool | Tensor,
) -> Tensor:  # fmt: skip
    """See `attention.attention_weights`; there must be as many keys as queries."""
    batch, frames = query.shape[:2]
    width = (frames // 16 + 1) * 16  # never equal to `frames`: the compiler would make that a second graph
    allowed = F.pad((~forbidden).to(torch.int8).expand(batch, 1, -1, frames), (0, width - frames))
    others = [x.to(query.dtype) for x in (key, position_query, position_key)]
    return padded_weights(query, *others, allowed, penalty, None if penalty is None else torch.as_tensor(penalising))
