# mypy: allow-untyped-defs, disable-error-code="assignment"
"""`depthwise.depthwise_conv` with a sliding window in registers.

A thread owns two channels of one band. It holds a tile's frames as a tuple of rows, so each input is loaded once for
all the taps along time, and the rest is multiply-adds. A tile that spans several chunks is done once for each.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(16)  # frames
PARTIAL_SUMS = 2**21  # enough for 1,024 warps or more, which fills a GPU, yet they stay in its cache


@triton.jit
def _lanes(block, bands, channels, LANES: tl.constexpr, ACROSS: tl.constexpr):
    """Each lane's band and channel, and whether they exist. A block is ACROSS channels of LANES / ACROSS bands."""
    lane, channel_blocks = tl.arange(0, LANES), tl.cdiv(channels, ACROSS)
    band = block // channel_blocks * (LANES // ACROSS) + lane // ACROSS
    channel = block % channel_blocks * ACROSS + lane % ACROSS
    return band, channel, (band < bands) & (channel < channels)


@triton.jit
def _chunk_size(chunk):
    return 2**30 if chunk is None else tl.minimum(tl.load(chunk), 2**30).to(tl.int32)


@triton.jit
def _load_rows(column, stride, first, low, high, real, COUNT: tl.constexpr):
    """COUNT rows from `first` on, in float32. Those outside [low, high) are zeros."""
    # Counting from `low` keeps the compiler from holding every address through the loop over chunks.
    rows, span, skip = (), tl.where(real, high - low, 0).to(tl.uint32), first - low
    column = column + low * stride + skip * stride
    for i in tl.static_range(COUNT):
        inside = tl.cast(skip + i, tl.uint32) < span  # a negative number wraps, so this tests both ends
        rows += (tl.load(column + tl.cast(stride, tl.int64) * i, inside, other=0.0).to(tl.float32),)
    return rows


@triton.jit
def _correlate(sums, rows, factors):
    """Each sums[i] plus the sum over k of rows[i + k] * factors[k]."""
    result = ()
    for i in tl.static_range(len(sums)):
        total = sums[i]
        for k in tl.static_range(len(factors)):
            total = tl.fma(rows[i + k], factors[k], total)
        result += (total,)
    return result


@triton.jit
def _repeat(value, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit(do_not_specialize=["frames_in", "frames_out", "before", "transposed"])
def convolve_kernel(
    x, taps, bias, chunk, output, frames_in, frames_out, before, transposed, bands, channels,
    KF: tl.constexpr, KT: tl.constexpr, LANES: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """With `transposed` = 1 the taps are read backwards and there is no bias, which gives the input's gradient."""
    band, channel, real = _lanes(tl.program_id(0), bands, channels, LANES, ACROSS)
    start, utterance, stride = tl.program_id(1) * TILE, tl.program_id(2).to(tl.int64), bands * channels
    x += utterance * frames_in * stride + band * channels + channel
    output += (utterance * frames_out + start) * stride + band * channels + channel
    taps += transposed * (KF * KT - 1) * channels + channel
    tap_stride = (1 - 2 * transposed) * channels
    initial = tl.load(bias + channel, mask=real & (transposed == 0), other=0.0).to(tl.float32)

    size = _chunk_size(chunk)
    for low in range(start // size * size, tl.minimum(start + TILE, frames_out), size):
        sums = _repeat(initial, TILE)
        for shift in range(-(KF // 2), KF // 2 + 1):
            inside, high = real & (band + shift >= 0) & (band + shift < bands), tl.minimum(low + size, frames_in)
            rows = _load_rows(x + shift * channels, stride, start - before, low, high, inside, TILE + KT - 1)
            factors = _load_rows(taps + (shift + KF // 2) * KT * tap_stride, tap_stride, 0, 0, KT, real, KT)
            sums = _correlate(sums, rows, factors)
        end = tl.where(real, tl.minimum(low + size, frames_out), low)
        for i in tl.static_range(TILE):
            tl.store(output + i * stride, sums[i], mask=(start + i >= low) & (start + i < end))


@triton.jit(do_not_specialize=["batch", "frames_in", "frames_out", "before"])
def parameter_gradient_kernel(
    x, grad, chunk, partial, batch, frames_in, frames_out, before, bands, channels,
    KF: tl.constexpr, KT: tl.constexpr, LANES: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """`partial` [programs along axis 1, bands, KF, KT + 1, channels] gets the sums for the taps, and that of `grad`.

    A lane has one band of `x` and one column of the kernel.
    """
    pair, channel, real = _lanes(tl.program_id(0), bands * KF, channels, LANES, ACROSS)
    band, grad_band = pair // KF, pair // KF - pair % KF + KF // 2
    inside = real & (grad_band >= 0) & (grad_band < bands)
    stride, tiles, size = bands * channels, tl.cdiv(frames_out, TILE), _chunk_size(chunk)
    grad_sum = tl.zeros([LANES], tl.float32)
    sums = _repeat(grad_sum, KT)

    for tile in range(tl.program_id(1), batch * tiles, tl.num_programs(1)):
        start, utterance = tile % tiles * TILE, tl.cast(tile // tiles, tl.int64)
        x_column = x + utterance * frames_in * stride + band * channels + channel
        grad_column = grad + utterance * frames_out * stride + grad_band * channels + channel
        for low in range(start // size * size, tl.minimum(start + TILE, frames_out), size):
            grads = _load_rows(grad_column, stride, start, low, tl.minimum(low + size, frames_out), inside, TILE)
            high = tl.minimum(low + size, frames_in)
            sums = _correlate(sums, _load_rows(x_column, stride, start - before, low, high, real, TILE + KT - 1), grads)
            for i in tl.static_range(TILE):
                grad_sum += grads[i]

    partial += (tl.program_id(1) * bands * KF + pair) * (KT + 1) * channels + channel
    for i in tl.static_range(KT):
        tl.store(partial + i * channels, sums[i], mask=real)
    tl.store(partial + KT * channels, grad_sum, mask=real)


def _blocks(bands: int, channels: int) -> tuple[int, dict[str, int]]:
    """How many programs cover a frame, and their layout."""
    warps = 4 if bands > 1 else 1  # neighbouring bands read the same inputs, so they share a cache
    lanes, across = 64 * warps, min(64, triton.next_power_of_2(channels))
    blocks = triton.cdiv(channels, across) * triton.cdiv(bands, lanes // across)
    return blocks, {"LANES": lanes, "ACROSS": across, "num_warps": warps}


def _launch(
    x: Tensor, taps: Tensor, bias: Tensor, chunk: Tensor | None, before: int, frames: int, transposed: bool
) -> Tensor:
    output = x.new_empty(x.shape[0], frames, *x.shape[2:])
    blocks, layout = _blocks(*x.shape[2:])
    tensors = x.contiguous(), taps.contiguous(), bias.contiguous(), chunk, output
    with torch.cuda.device_of(x):
        convolve_kernel[blocks, triton.cdiv(frames, TILE.value), x.shape[0]](
            *tensors, x.shape[1], frames, before, int(transposed), *x.shape[2:], *taps.shape[:2], **layout
        )
    return output


@torch.library.custom_op("asr_recipe::depthwise", mutates_args=())
def convolve(x: Tensor, taps: Tensor, bias: Tensor, chunk: Tensor | None, before: int, after: int) -> Tensor:
    """`taps` is [KF, KT, C]."""
    return _launch(x, taps, bias, chunk, before, x.shape[1] + before + after - taps.shape[1] + 1, False)


@convolve.register_fake
def _(x: Tensor, taps: Tensor, bias: Tensor, chunk: Tensor | None, before: int, after: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] + before + after - taps.shape[1] + 1, *x.shape[2:])


@torch.library.custom_op("asr_recipe::depthwise_backward", mutates_args=())
def gradients(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor, chunk: Tensor | None, before: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and [KF, KT + 1, C]: that of the taps, then in the middle column that of the bias."""
    grad, (batch, frames, bands, channels), (width, height, _) = grad.contiguous(), x.shape, taps.shape
    blocks, layout = _blocks(bands * width, channels)
    tiles = batch * triton.cdiv(grad.shape[1], TILE.value)
    groups = max(1, min(tiles, PARTIAL_SUMS // (blocks * layout["LANES"] * (height + 1))))
    partial = x.new_empty(groups * bands, width, height + 1, channels, dtype=torch.float32)
    sizes = batch, frames, grad.shape[1], before, bands, channels, width, height
    with torch.cuda.device_of(x):
        parameter_gradient_kernel[blocks, groups](x.contiguous(), grad, chunk, partial, *sizes, **layout)
    return _launch(grad, taps, bias, chunk, height - 1 - before, frames, True), partial.sum(0)


@gradients.register_fake
def _(grad: Tensor, x: Tensor, taps: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(taps.shape[0], taps.shape[1] + 1, x.shape[3], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.before = inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, taps, bias, chunk = ctx.saved_tensors
    x_grad, sums = gradients(grad, x, taps, bias, chunk, ctx.before)
    return x_grad, sums[:, :-1], sums[taps.shape[0] // 2, -1], None, None, None


convolve.register_autograd(_backward, setup_context=_save)


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], chunk: int | Tensor | None
) -> Tensor:
    """See `depthwise.depthwise_conv`."""
    if chunk is not None and not isinstance(chunk, Tensor):
        chunk = torch.full((), chunk, device=x.device)
    return convolve(x, weight[:, 0].permute(2, 1, 0).contiguous(), bias, chunk, *padding)
