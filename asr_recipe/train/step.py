"""One optimiser step over one or more batches. Nothing here waits for the device."""

import random
from collections.abc import Iterable

import torch
from torch import Tensor

from asr_recipe.host import keep_freed_memory
from asr_recipe.loss.training import LossConfig
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.regulariser import INFERENCE, RHYTHM, Regulariser
from asr_recipe.model.streaming import Chunking
from asr_recipe.train.config import TrainConfig
from asr_recipe.train.flat import FlatParameters
from asr_recipe.train.muon import Muon
from asr_recipe.train.objective import Inputs, objective
from asr_recipe.train.scaled_adam import ScaledAdam
from asr_recipe.train.schedule import ScheduleValues
from asr_recipe.train.world import World

Sums = dict[str, Tensor]


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def add_sums(total: Sums, more: Sums) -> Sums:
    return total | {name: total[name] + value if name in total else value for name, value in more.items()}


class TrainStep:
    def __init__(self, model: AsrModel, loss: LossConfig, config: TrainConfig, world: World) -> None:
        self.model, self.loss, self.config, self.world = model.to(world.device), loss, config, world
        if world.device.type == "cpu":
            keep_freed_memory()
        self.flat = FlatParameters({name: value for name, value in model.named_parameters() if value.requires_grad})
        self.optimiser = {"scaled_adam": ScaledAdam, "muon": Muon}[config.optimiser](self.flat)
        self.precision = choose_precision(config.precision, world.device)
        self.loss_scale = torch.ones((), device=world.device)  # stays at 1 unless the precision is float16
        self._chunkings = config.chunkings() if model.config.causal else [None]
        self._schedule = torch.zeros(len(ScheduleValues._fields), device=world.device)

    def __call__(self, step: int, values: ScheduleValues, batches: Iterable[tuple[int, Inputs]]) -> Sums:
        """Take this process's batches, each with the seed of its random draws, and update every process alike."""
        self._schedule.copy_(torch.tensor(values), non_blocking=True)
        sums: Sums = {}
        for seed, inputs in batches:
            torch.manual_seed(seed)
            chunking = random.Random(seed).choice(self._chunkings)
            sums = add_sums(sums, self.accumulate(inputs, chunking, constrain=step % RHYTHM == 0))
        # A sum, not a mean, so that its size does not depend on how the step is split.
        self.world.sum(self.flat.grads).div_(self.loss_scale)
        finite = self.optimiser.step(lr=self._schedule[0])
        if self.precision == torch.float16:
            # Doubles in 25 clean steps while it is small, and in 2000 from 32 on.
            growth = torch.where(self.loss_scale < 32, 2 ** (1 / 25), 2 ** (1 / 2000))
            self.loss_scale *= torch.where(finite, growth, 0.5)
        # A skipped step would turn the whole logged interval into NaN.
        sums = {name: torch.where(finite, value, 0) for name, value in sums.items()}
        return sums | {"skipped": ~finite / self.world.size}

    def accumulate(self, inputs: Inputs, chunking: Chunking | None, constrain: bool) -> Sums:
        _, count, warmth, latency_scale = self._schedule
        regulariser = Regulariser(count, constrain) if self.config.regularise else INFERENCE
        with self.autocast():
            loss, sums = objective(self.model, self.loss, inputs, chunking, regulariser, warmth, latency_scale)
        self.flat.add_gradient(loss * self.loss_scale)
        return sums

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.precision, enabled=self.precision != torch.float32)

    def state(self) -> dict[str, Tensor]:
        """The live tensors beside the weights; copy into them to restore."""
        return self.optimiser.state() | {"loss_scale": self.loss_scale}
