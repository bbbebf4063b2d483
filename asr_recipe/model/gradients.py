"""Closed-form gradient corrections that keep activations and parameters in a trainable range.

Activations have their channels last. `valid` broadcasts against them and is false on padding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TINY = 1e-20


class _Corrected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, correction: Callable[..., Tensor], *settings: Tensor) -> Tensor:
        ctx.correction = correction
        ctx.save_for_backward(x, *settings)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *settings = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            corrected = ctx.correction(grad.float(), x.float(), *settings)
        return corrected.to(grad.dtype), None, *(None for _ in settings)


def corrected(x: Tensor, correction: Callable[..., Tensor], *settings: Tensor) -> Tensor:
    """`x` itself, whose gradient becomes `correction(grad, x, *settings)`."""
    return _Corrected.apply(x, correction, *settings)


def balance(grad: Tensor, x: Tensor, valid: Tensor, limits: Tensor, strength: Tensor) -> Tensor:
    """Push each channel's fraction of positive values and mean magnitude into `limits` (low, high, low, high)."""
    rows, weight, count = _valid_rows(x, valid)
    mean = rows.sum(0) / count
    # From the raw moments, a nearly constant channel's variance would be rounding noise, and its gradient enormous.
    variance = (torch.addcmul(rows, weight, mean, value=-1).square_().sum(0) / count).clamp(min=TINY)
    deviation, square = variance.sqrt(), variance + mean.square()
    # The limits are turned into mean / deviation and RMS, as they would be for a Gaussian.
    ratio_limits = 0.8139535143 * 0.5 * ((2 * limits[:2] + 1e-10) / (2 - 2 * limits[:2] + 1e-10)).log()
    ratio_side, rms_side = _side(mean / deviation, ratio_limits), _side(square.sqrt(), 1.25331413732 * limits[2:])
    # The penalty's gradient is linear in x, so its RMS follows from the moments without another pass.
    slope = rms_side / square - ratio_side * mean / (variance * deviation)
    at_mean = ratio_side / deviation + rms_side * mean / square
    scale = strength / torch.hypot(at_mean, slope * deviation).clamp(min=TINY)
    return torch.addcmul(grad, grad.abs(), torch.addcmul(scale * at_mean, x - mean, scale * slope))


def whiten(grad: Tensor, x: Tensor, valid: Tensor, limit: Tensor, strength: Tensor) -> Tensor:
    """Push the covariance of `x` [..., groups, channels] towards the identity, if it is further off than `limit`."""
    groups, width = x.shape[-2:]
    rows, weight, count = _valid_rows(x.flatten(-2), valid)
    centred = torch.addcmul(rows, weight, rows.sum(0) / count, value=-1).unflatten(1, (groups, width)).transpose(0, 1)
    covariance = centred.mT @ centred
    covariance = covariance / (covariance.diagonal(dim1=1, dim2=2).mean() + TINY)
    metric = covariance.square().sum() / (groups * width)
    direction = (centred @ (covariance - metric * torch.eye(width, device=x.device))).transpose(0, 1).reshape(x.shape)
    return torch.addcmul(grad, direction, (metric >= limit) * strength * grad.norm() / (direction.norm() + TINY))


def keep_within(grad: Tensor, parameter: Tensor, limits: Tensor, active: Tensor) -> Tensor:
    """Flip the gradient where it would push a parameter further outside `limits` (low, high)."""
    return torch.where(active & (_side(parameter, limits) * grad < 0), -grad, grad)


def _valid_rows(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows with padding zeroed, their 0/1 weights, and how many count."""
    weight = valid.expand(*x.shape[:-1], 1).reshape(-1, 1).to(x.dtype)
    return x.reshape(-1, x.shape[-1]) * weight, weight, weight.sum().clamp(min=1)


def _side(values: Tensor, limits: Tensor) -> Tensor:
    """-1 below the limits, 1 above them, 0 within."""
    return (values > limits[1]).to(values.dtype) - (values < limits[0]).to(values.dtype)
