"""Zipformer's training-time dropout, skipping and constraints, without any host decision inside a step.

icefall tosses a coin at every Balancer and Whiten. Here all of them act together on every fourth batch, each with its
strength multiplied by four times icefall's probability, so a step takes one of just two paths.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from asr_recipe.model import gradients

RHYTHM = 4

# A constant, or (count, value) points joined by straight lines and flat outside them. A count is 600 s of audio.
Schedule = float | tuple[tuple[float, float], ...]

DROPOUT: Schedule = ((0, 0.3), (20000, 0.1))


class Balance(NamedTuple):
    """Limits on each channel's fraction of positive values and on its mean magnitude."""

    min_positive: Schedule
    max_positive: Schedule
    min_magnitude: Schedule
    max_magnitude: Schedule
    probability: Schedule = ((0, 0.5), (8000, 0.125))


HIDDEN_BALANCE = Balance(0.3, 1, 0.75, 5)


def ramp(start: float, end: float) -> Schedule:
    """The schedule that most limits follow."""
    return (0, start), (20000, end)


@dataclass(frozen=True)
class Regulariser:
    """Passed down through the model. The default one leaves everything as it is, which is inference."""

    count: Tensor | None = None  # where the schedules stand; a device scalar
    constrain: bool = False  # true on one batch in RHYTHM
    valid: Tensor | None = None  # [B, T], false on padding
    known: dict[Schedule, Tensor] = field(default_factory=dict)  # most schedules recur in every layer

    @property
    def active(self) -> bool:
        return self.count is not None

    def over(self, valid: Tensor) -> "Regulariser":
        return replace(self, valid=valid)

    def value(self, schedule: Schedule) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler merges repeats by itself
            return self._evaluate(schedule)
        if schedule not in self.known:
            self.known[schedule] = self._evaluate(schedule)
        return self.known[schedule]

    def _evaluate(self, schedule: Schedule) -> Tensor:
        assert self.count is not None
        if not isinstance(schedule, tuple):
            return torch.full_like(self.count, schedule)
        value = torch.full_like(self.count, schedule[0][1])
        for (start, low), (end, high) in pairwise(schedule):
            value = value.add((self.count - start).clamp(0, end - start), alpha=(high - low) / (end - start))
        return value

    def survivors(self, rate: Schedule, *shape: int) -> Tensor:
        """Random booleans, false at the given rate."""
        threshold = self.value(rate)
        return torch.rand(shape, device=threshold.device) >= threshold

    def dropout(self, x: Tensor, rate: Schedule, shared_over_time: bool = True) -> Tensor:
        if not self.active:
            return x
        shape = (x.shape[0], 1, x.shape[2]) if shared_over_time else x.shape
        return x * (self.survivors(rate, *shape) / (1 - self.value(rate))).to(x.dtype)

    def keep(self, rate: Schedule, x: Tensor) -> Tensor | None:
        """One 0 or 1 for each utterance of `x`, shaped to broadcast; None at inference."""
        return self.survivors(rate, x.shape[0], *[1] * (x.ndim - 1)).to(x.dtype) if self.active else None

    def balance(self, x: Tensor, site: Balance) -> Tensor:
        if not self.constrain:
            return x
        limits = torch.stack([self.value(limit) for limit in site[:4]])
        strength = 0.04 * RHYTHM * self.value(site.probability)
        return gradients.corrected(x, gradients.balance, self._valid_like(x), limits, strength)

    def whiten(self, x: Tensor, limit: Schedule, strength: float = 0.01, groups: int = 1) -> Tensor:
        if not self.constrain:
            return x
        settings = self._valid_like(x), self.value(limit), self.value(0.25 * RHYTHM * strength)
        return gradients.corrected(x.unflatten(-1, (groups, -1)), gradients.whiten, *settings).flatten(-2)

    def limit(self, parameter: Tensor, low: Schedule, high: Schedule) -> Tensor:
        if not self.active:
            return parameter
        limits = torch.stack([self.value(low), self.value(high)])
        return gradients.corrected(parameter, gradients.keep_within, limits, self.survivors(0.4))

    def score_penalty(self) -> Tensor | None:
        """[B, T]: the gradient that each frame's attention scores get when they are too large."""
        return self.value(0.1 * RHYTHM * 1e-4) * self.valid if self.constrain and self.valid is not None else None

    def scale_gradient(self, x: Tensor, scale: float) -> Tensor:
        return torch.lerp(x.detach(), x, scale) if self.active and scale != 1 else x

    def _valid_like(self, x: Tensor) -> Tensor:
        assert self.valid is not None
        return self.valid.view(*self.valid.shape, *[1] * (x.ndim - 2))


INFERENCE = Regulariser()
