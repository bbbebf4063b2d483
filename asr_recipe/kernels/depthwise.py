"""Channels-last depthwise convolution in plain PyTorch. `depthwise_triton` must equal this."""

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
    if chunk is None:
        return _as_image(x, weight, bias, padding)
    if isinstance(chunk, Tensor):
        return _as_masked_sum(x, weight, bias, padding, chunk)
    batch, frames, _, channels = x.shape
    spare = (frames + chunk - 1) // chunk * chunk - frames
    chunks = F.pad(x, (0, 0, 0, 0, 0, spare)).reshape(-1, chunk, 1, channels)
    return _as_image(chunks, weight, bias, padding).reshape(batch, -1, 1, channels)[:, :frames]


def _as_image(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
    """Time is the image's height: on a CPU a wide kernel's weight gradient is eight times slower than a tall one's."""
    before, after = padding
    if before != after:
        x, before = F.pad(x, (0, 0, 0, 0, before, after)), 0
    channels, _, _, width = (int(size) for size in weight.shape)  # constants, also under a tracer
    output = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=(before, width // 2), groups=channels)
    return output.permute(0, 2, 3, 1)


def _as_masked_sum(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], chunk: Tensor) -> Tensor:
    frames = x.shape[1]
    padded = F.pad(x, (0, 0, 0, 0, *padding)).to(weight.dtype)
    place = torch.arange(frames, device=x.device)[:, None, None] % chunk - padding[0]
    total = bias
    for tap, factor in enumerate(weight[:, 0, :, 0].unbind(1)):
        inside = (place + tap >= 0) & (place + tap < chunk)
        total = torch.addcmul(total, torch.where(inside, padded[:, tap : tap + frames], 0), factor)
    return total.to(x.dtype)
