"""Zipformer's training-time dropout, skipping and constraints, without any host decision inside a step.

icefall tosses a coin at every Balancer and Whiten. Here all of them act together on every fourth batch, each with its
strength multiplied by four times icefall's probability, so a step launches one of just two sequences of kernels.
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
    constrain: bool | Tensor = False  # true on one batch in RHYTHM; as a host tensor, one compilation serves both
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
        if self.constrain is False:
            return x
        return self._constrained(x, "balance", *map(_as_ramp, site[:4]), _as_ramp(site.probability, 0.04 * RHYTHM))

    def whiten(self, x: Tensor, limit: Schedule, strength: float = 0.01, groups: int = 1) -> Tensor:
        if self.constrain is False:
            return x
        grouped = x.unflatten(-1, (groups, -1))
        return self._constrained(grouped, "whiten", _as_ramp(limit), _as_ramp(strength, 0.25 * RHYTHM)).flatten(-2)

    def limit(self, parameter: Tensor, low: Schedule, high: Schedule) -> Tensor:
        if not self.active:
            return parameter
        return gradients.kept_within(parameter, torch.stack([self.value(low), self.value(high)]), self.survivors(0.4))

    def score_penalty(self, valid: Tensor) -> Tensor | None:
        """[B, T]: the gradient that each frame's attention scores get when they are too large."""
        return None if self.constrain is False else self.value(0.1 * RHYTHM * 1e-4 * bool(self.constrain)) * valid

    def scale_gradient(self, x: Tensor, scale: float) -> Tensor:
        return torch.lerp(x.detach(), x, scale) if self.active and scale != 1 else x

    def _constrained(self, x: Tensor, kind: str, *ramps: gradients.Ramp) -> Tensor:
        assert self.count is not None and self.valid is not None
        return gradients.constrained(x, kind, list(ramps), self.count, self.valid, torch.as_tensor(self.constrain))


def _as_ramp(schedule: Schedule, scale: float = 1.0) -> gradients.Ramp:
    """A constraint's settings are constants, or one line from count 0."""
    (_, first), (end, last) = schedule if isinstance(schedule, tuple) else ((0, schedule), (1, schedule))
    return scale * first, scale * last, end


INFERENCE = Regulariser()
