"""Channels-last depthwise convolution in plain PyTorch. `depthwise_triton` must equal this."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.kernels import use_triton


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], chunk: int | Tensor | None = None
) -> Tensor:
    """Convolve each channel of `x` [B, T, F, C] with its own kernel of `weight` [C, 1, KT, KF], and add `bias` [C].

    Time gets `padding` (before, after) zeros, and F gets KF // 2 on either side. With `chunk`, which needs F = 1 and
    a padding of KT // 2 on either side, each frame sees zeros outside its own chunk of that many frames. As a 0-dim
    tensor it is never read by the host, so one graph serves every size.
    """
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if use_triton():
        from asr_recipe.kernels import depthwise_triton

        return depthwise_triton.depthwise_conv(x, weight, bias, padding, chunk)
    if isinstance(chunk, Tensor) and not chunk.is_cpu:
        return _as_masked_sum(x, weight, bias, padding, chunk)
    before, after = padding
    if before != after:
        x, before = F.pad(x, (0, 0, 0, 0, before, after)), 0
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        size = None if chunk is None else torch.as_tensor(chunk)
        return _opaque(x, weight.to(x.dtype), bias.to(x.dtype), before, size)
    return _as_image(x, weight, bias, before, None if chunk is None else int(chunk))


def _as_image(x: Tensor, weight: Tensor, bias: Tensor, padding: int, chunk: int | None) -> Tensor:
    """Time is the image's height: on a CPU a wide kernel's weight gradient is eight times slower than a tall one's."""
    channels, _, _, width = (int(size) for size in weight.shape)  # constants, also under a tracer
    return _from_images(F.conv2d(_images(x, chunk), weight, bias, 1, (padding, width // 2), 1, channels), x, chunk)


def _images(x: Tensor, chunk: int | None) -> Tensor:
    """[B, T, F, C] as [B or chunks, C, T or chunk, F], with the channels still last in memory."""
    if chunk is not None:
        spare = (x.shape[1] + chunk - 1) // chunk * chunk - x.shape[1]
        x = F.pad(x, (0, 0, 0, 0, 0, spare)).reshape(-1, chunk, 1, x.shape[3])
    return x.permute(0, 3, 1, 2)


def _from_images(images: Tensor, like: Tensor, chunk: int | None) -> Tensor:
    x = images.permute(0, 2, 3, 1)
    return x if chunk is None else x.reshape(like.shape[0], -1, 1, like.shape[3])[:, : like.shape[1]]


@torch.library.custom_op("asr_recipe::library_depthwise", mutates_args=())
def _opaque(x: Tensor, weight: Tensor, bias: Tensor, padding: int, chunk: Tensor | None) -> Tensor:
    """Hidden from the compiler, which would compile a convolution again for each length."""
    size = None if chunk is None else min(int(chunk), x.shape[1])
    return _as_image(x.contiguous(), weight, bias, padding, size).contiguous()


@torch.library.custom_op("asr_recipe::library_depthwise_gradients", mutates_args=())
def _gradients(grad: Tensor, x: Tensor, weight: Tensor, padding: int, chunk: Tensor | None) -> tuple[Tensor, Tensor]:
    size = None if chunk is None else min(int(chunk), x.shape[1])
    reach, by_column = weight.shape[3] // 2, x.is_cpu and weight.shape[3] > 1

    def backward(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
        geometry = [1, 1], [padding, weight.shape[3] // 2], [1, 1], False, [0, 0], len(weight)
        images = _images(grad.contiguous(), size), _images(x.contiguous(), size)
        return torch.ops.aten.convolution_backward(*images, weight, None, *geometry, [*wanted, False])

    x_grad, weight_grad, _ = backward(grad, x, weight, True, not by_column)
    if by_column:  # oneDNN is many times faster on a kernel of one column. Moving along memory shifts the bands.
        grad, wide = F.pad(grad, (0, 0, 0, reach)), F.pad(x, (0, 0, 0, reach))
        shifted = F.pad(wide.flatten(0, 2), (0, 0, reach, reach)).unfold(0, wide.shape[:3].numel(), 1)
        column = weight[..., :1].contiguous()
        weight_grad = torch.cat([backward(grad, s.T.view(wide.shape), column, False, True)[1] for s in shifted], 3)
    return _from_images(x_grad, x, size).contiguous(), weight_grad.contiguous()


@_opaque.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, padding: int, chunk: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] + 2 * padding - weight.shape[2] + 1, *x.shape[2:])


@_gradients.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, ctx.padding, chunk = inputs
    ctx.save_for_backward(x, weight, chunk)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, chunk = ctx.saved_tensors
    return *_gradients(grad, x, weight, ctx.padding, chunk), grad.sum((0, 1, 2)), None, None


_opaque.register_autograd(_backward, setup_context=_save)


def _as_masked_sum(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], chunk: Tensor) -> Tensor:
    frames = x.shape[1]
    padded = F.pad(x, (0, 0, 0, 0, *padding)).to(weight.dtype)
    place = torch.arange(frames, device=x.device)[:, None, None] % chunk - padding[0]
    total = bias
    for tap, factor in enumerate(weight[:, 0, :, 0].unbind(1)):
        inside = (place + tap >= 0) & (place + tap < chunk)
        total = torch.addcmul(total, torch.where(inside, padded[:, tap : tap + frames], 0), factor)
    return total.to(x.dtype)
