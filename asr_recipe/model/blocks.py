"""Zipformer's small parts. Activations are [batch, frames, channels]."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.compiling import region
from asr_recipe.kernels.linear import Linear
from asr_recipe.model.regulariser import Regulariser, ramp

Weighted = TypeVar("Weighted", nn.Linear, nn.Conv1d)


def swoosh_l(x: Tensor) -> Tensor:
    return _swoosh(x, 4.0, 0.035)


def swoosh_r(x: Tensor) -> Tensor:
    return _swoosh(x, 1.0, 0.313261687)


def _swoosh(x: Tensor, shift: float, offset: float) -> Tensor:
    # The compiler fuses the plain form by itself, and in PyTorch 2.11 it loses the gradient of the other.
    own_derivative = x.requires_grad and not torch.compiler.is_compiling()
    return (_Swoosh.apply if own_derivative else _Swoosh.forward)(x, shift, offset)


class _Swoosh(torch.autograd.Function):
    """Its own derivative takes half the passes over memory that autograd's would."""

    @staticmethod
    def forward(x: Tensor, shift: float, offset: float) -> Tensor:
        shifted, traced = x - shift, torch.compiler.is_compiling() or torch.jit.is_tracing()
        # In place, CUDA's autocast leaves the dtype alone. The compiler and the ONNX exporter do not take that form.
        smooth = F.softplus(shifted, out=None if traced else shifted)  # type: ignore[call-arg]
        return smooth.sub_(x, alpha=0.08).sub_(offset).to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        x, ctx.shift, _ = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (ctx.saved_tensors[0] - ctx.shift).sigmoid_().sub_(0.08).mul_(grad), None, None


def scaled_linear(inputs: int, outputs: int, scale: float, bias: bool = True) -> nn.Linear:
    return rescale(Linear(inputs, outputs, bias=bias), scale)


def rescale(module: Weighted, scale: float) -> Weighted:
    """Change only how a module starts: ScaledAdam learns each tensor's size from there."""
    with torch.no_grad():
        module.weight.mul_(scale)
        if module.bias is not None:
            module.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return module


def add_branch(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    return x + branch if keep is None else torch.addcmul(x, branch, keep)


class BiasNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(dim))

    def forward(self, x: Tensor, regulariser: Regulariser) -> Tensor:
        scale = regulariser.limit(self.log_scale, -1.5, 1.5).exp()
        return x * (scale * (x - self.bias).square().mean(-1, keepdim=True).rsqrt())


class Bypass(nn.Module):
    """A learned mix, channel by channel, of an earlier value and a later one."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, earlier: Tensor, later: Tensor, regulariser: Regulariser, keep: Tensor | None = None) -> Tensor:
        scale = regulariser.limit(self.scale, ramp(0.9, 0.2), 1)
        return torch.addcmul(earlier, later - earlier, scale if keep is None else scale * keep)


class Downsample(nn.Module):
    """A learned average of each group of frames. An utterance's last group is filled with its own last frame."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.bias = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        groups = (x.shape[1] + self.factor - 1) // self.factor
        shares = self.bias.softmax(0)
        places = torch.arange(self.factor, device=x.device)
        with_later = (shares * (places >= places[:, None])).sum(1)
        to_last = (lengths - 1)[:, None, None] - self.factor * torch.arange(groups, device=x.device)[:, None] - places
        weights = torch.where(to_last == 0, with_later, shares * (to_last > 0))
        return _weighted_groups(x, weights, self.factor), (lengths + self.factor - 1) // self.factor


@region
def _weighted_groups(x: Tensor, weights: Tensor, factor: int) -> Tensor:
    """Each group of frames of `x` [B, T, C], summed by `weights` [B, groups, factor]."""
    # A whole spare group: padding that may be empty would be a second case for the compiler.
    x = F.pad(x, (0, 0, 0, factor))[:, : weights.shape[1] * factor]
    return (x.reshape(x.shape[0], -1, factor, x.shape[2]) * weights[..., None]).sum(2)
