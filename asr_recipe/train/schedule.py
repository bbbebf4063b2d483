"""Learning rate and warm-ups. They follow the audio seen and the planned length, never the number of batches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from asr_recipe.errors import require, require_choice, require_not_negative, require_positive


class Position(NamedTuple):
    """Where a step stands in the run."""

    seconds_before: float  # of audio
    seconds_after: float
    epochs_before: float
    fraction_before: float  # of the planned steps


class ScheduleValues(NamedTuple):
    lr: float
    regulariser_count: float
    warmth: float  # 0 to 1: shifts weight from the simple loss to the pruned one
    latency_scale: float  # 0 to 1: FastEmit and the delay penalty, which stop convergence if they start at once


@dataclass
class ScheduleConfig:
    kind: str = "eden"  # eden is icefall's, for long runs; plan stretches over the planned length and ends at zero
    lr: float = 0.045
    warmup_start: float = 0.1  # the share of the learning rate that the first step gets
    # eden, in icefall's batches of reference_seconds each:
    reference_seconds: float = 4000
    lr_batches: float = 7500
    lr_epochs: float = 3.5
    lr_warmup_batches: float = 500
    loss_warmup_batches: float = 2000
    # plan, in fractions of the run:
    lr_warmup: float = 0.03
    loss_warmup: float = 0.1
    latency_start: float = 0.4  # FastEmit and the delay penalty wait until even a short run emits words
    decay: float = 0.5  # the last part, over which the learning rate falls to zero
    regulariser_start: float = 0  # the regularisers' schedules run from this count
    regulariser_end: float = 120000  # to this one; most of them settle at 20000

    def __post_init__(self) -> None:
        require_choice("schedule.kind", self.kind, ("eden", "plan"))
        require_positive("schedule", self, "lr", "reference_seconds", "lr_batches", "lr_epochs", "decay")
        require_not_negative("schedule", self, "lr_warmup_batches", "loss_warmup_batches")
        require_not_negative("schedule", self, "regulariser_start", "regulariser_end")
        for name in "warmup_start", "lr_warmup", "loss_warmup", "latency_start", "decay":
            require(0 <= getattr(self, name) <= 1, f"schedule.{name}={getattr(self, name)} must be from 0 to 1")

    def at(self, position: Position) -> ScheduleValues:
        if self.kind == "eden":
            clock, lr_warmup = position.seconds_after / self.reference_seconds, self.lr_warmup_batches
            epochs, loss_warmup = math.floor(position.epochs_before), self.loss_warmup_batches
            decay = ((1 + (clock / self.lr_batches) ** 2) * (1 + (epochs / self.lr_epochs) ** 2)) ** -0.25
            count, latency = position.seconds_before / 600, _ramp(clock - loss_warmup, loss_warmup)
        else:
            clock, lr_warmup, loss_warmup = position.fraction_before, self.lr_warmup, self.loss_warmup
            decay = _ramp(1 - clock, self.decay)
            count = self.regulariser_start + clock * (self.regulariser_end - self.regulariser_start)
            latency = _ramp(clock - max(self.latency_start, loss_warmup), loss_warmup)
        lr = self.lr * decay * (self.warmup_start + (1 - self.warmup_start) * _ramp(clock, lr_warmup))
        return ScheduleValues(lr, count, _ramp(clock, loss_warmup), latency)


def _ramp(time: float, length: float) -> float:
    return 1.0 if time >= length else max(0.0, time / length)
