"""Closed-form gradient corrections that keep activations and parameters in a trainable range."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from asr_recipe.compiling import region

TINY = 1e-20
Ramp = tuple[float, float, float]  # a setting's first value, its last, and the count at which it gets there


def constrained(x: Tensor, kind: str, ramps: list[Ramp], count: Tensor, valid: Tensor, active: Tensor) -> Tensor:
    """`x` [B, T, ...] itself, whose gradient `kind` corrects: "balance" or "whiten", with these settings.

    `valid` [B, T] is false on padding. `active` is a boolean on the host. The correction is hidden from the compiler,
    so one compiled layer serves the steps with and without it.
    """
    return _Constrained.apply(x, kind, [float(number) for ramp in ramps for number in ramp], count, valid, active)


class _Constrained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, ramps: list[float], *tensors: Tensor) -> Tensor:
        ctx.settings = kind, ramps
        ctx.save_for_backward(x, *tensors)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        _correct(grad, *ctx.saved_tensors, *ctx.settings)
        return grad, None, None, None, None, None


@torch.library.custom_op("asr_recipe::correct", mutates_args=["grad"])
def _correct(
    grad: Tensor, x: Tensor, count: Tensor, valid: Tensor, active: Tensor, kind: str, ramps: list[float]
) -> None:
    if not active:
        return
    # Dense tensors that are no views, so that few compilations serve every place.
    grad, x, valid = grad.detach(), x.contiguous().detach(), valid.view(*valid.shape, *[1] * (x.ndim - 2)).detach()
    with torch.autocast(x.device.type, enabled=False):
        {"balance": _balance, "whiten": _whiten}[kind](grad, x, valid, count, _table(tuple(ramps), x.device))


@cache
def _table(ramps: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(ramps, device=device).view(-1, 3)


def _settings(ramps: Tensor, count: Tensor) -> Tensor:
    return torch.lerp(ramps[:, 0], ramps[:, 1], (count / ramps[:, 2]).clamp(max=1))


@region
def _balance(grad: Tensor, x: Tensor, valid: Tensor, count: Tensor, ramps: Tensor) -> None:
    """Push each channel's fraction of positive values, and its mean magnitude, between a low and a high limit.

    The settings are those four limits and the strength.
    """
    positive, magnitude, strength = _settings(ramps, count).split([2, 2, 1])
    mean, centred = _centred(x, valid, 1)
    # From the raw moments, a nearly constant channel's variance would be rounding noise, and its gradient enormous.
    variance = _mean(centred.square(), valid, 1).clamp(min=TINY)
    deviation, square = variance.sqrt(), variance + mean.square()
    # The limits are turned into mean / deviation and RMS, as they would be for a Gaussian.
    ratio_limits = 0.8139535143 * 0.5 * ((2 * positive + 1e-10) / (2 - 2 * positive + 1e-10)).log()
    ratio_side, rms_side = _side(mean / deviation, ratio_limits), _side(square.sqrt(), 1.25331413732 * magnitude)
    # The penalty's gradient is linear in x, so its RMS follows from the moments without another pass.
    slope = rms_side / square - ratio_side * mean / (variance * deviation)
    at_mean = ratio_side / deviation + rms_side * mean / square
    scale = strength / torch.hypot(at_mean, slope * deviation).clamp(min=TINY)
    grad.addcmul_(grad.abs(), torch.addcmul(scale * at_mean, x - mean, scale * slope))


@region
def _whiten(grad: Tensor, x: Tensor, valid: Tensor, count: Tensor, ramps: Tensor) -> None:
    """Push the covariance of `x` [..., groups, channels] towards the identity, if it is further off than a limit.

    The settings are that limit and the strength.
    """
    (limit, strength), (groups, width) = _settings(ramps, count), x.shape[-2:]
    dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32  # the sums would overflow in float16
    centred = _centred(x, valid, 2)[1].to(dtype).flatten(0, -3).transpose(0, 1)
    covariance = (centred.mT @ centred).float()
    covariance = covariance / (covariance.diagonal(dim1=1, dim2=2).mean() + TINY)
    metric = covariance.square().sum() / (groups * width)
    direction = (centred @ (covariance - metric * torch.eye(width, device=x.device)).to(dtype)).transpose(0, 1)
    norm, own_norm = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (grad, direction))
    grad.addcmul_(direction.reshape(x.shape), (metric >= limit) * strength * norm / (own_norm + TINY))


def _centred(x: Tensor, valid: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """In float32: the mean, and `x` less that with zeros on padding."""
    weight = valid.float()
    masked = x * weight
    mean = _mean(masked, valid, kept)
    return mean, masked.addcmul_(weight, mean, value=-1)


def _mean(masked: Tensor, valid: Tensor, kept: int) -> Tensor:
    """Over all but the last `kept` dimensions."""
    # Time first: the compiler would split one long sum to suit only the first shape that it sees.
    return masked.sum(1).flatten(0, -kept - 1).sum(0) / (valid.sum().clamp(min=1) * math.prod(masked.shape[2:-kept]))


def kept_within(parameter: Tensor, limits: Tensor, active: Tensor) -> Tensor:
    """`parameter` itself, whose gradient is flipped where it would push further outside `limits` (low, high)."""
    return _KeptWithin.apply(parameter, limits, active)


class _KeptWithin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, limits: Tensor, active: Tensor) -> Tensor:
        ctx.save_for_backward(parameter, limits, active)
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parameter, limits, active = ctx.saved_tensors
        return torch.where(active & (_side(parameter, limits) * grad < 0), -grad, grad), None, None


def _side(values: Tensor, limits: Tensor) -> Tensor:
    """-1 below the limits, 1 above them, 0 within."""
    return (values > limits[1]).to(values.dtype) - (values < limits[0]).to(values.dtype)
