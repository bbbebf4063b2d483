"""One optimiser step over one or more batches. Nothing here waits for the device."""

import logging
import random
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.compiling import compiled_regions
from asr_recipe.data.feeding.plan import Shape
from asr_recipe.errors import require
from asr_recipe.graphs import Graphed
from asr_recipe.host import tune_for_training
from asr_recipe.kernels import triton_kernels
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
from asr_recipe.train.speed import choose_precision
from asr_recipe.train.world import World

log = logging.getLogger(__name__)

WHOLE_UTTERANCE = Chunking(2**30)

Sums = dict[str, Tensor]


def add_sums(total: Sums, more: Sums) -> Sums:
    return total | {name: total[name] + value if name in total else value for name, value in more.items()}


class TrainStep:
    def __init__(
        self, model: AsrModel, loss: LossConfig, config: TrainConfig, world: World, compiled: bool = False
    ) -> None:
        """A `compiled` step runs plainly until `prepare` is called. With `config.graphs`, that must come first."""
        self.model, self.loss, self.config, self.world = model.to(world.device), loss, config, world
        if world.device.type == "cpu":
            tune_for_training()
        self.flat = FlatParameters({name: value for name, value in model.named_parameters() if value.requires_grad})
        own = choose_precision(config.precision, world.device, self.flat.values.numel(), compiled)
        # If one GPU is too old for bfloat16, all must scale their gradients as it does.
        self.precision = torch.float16 if torch.float16 in world.gather(own) else own
        self.optimiser = Muon(self.flat, self.precision) if config.optimiser == "muon" else ScaledAdam(self.flat)
        self.loss_scale = torch.ones((), device=world.device)  # stays at 1 unless the precision is float16
        self.compiled = compiled
        self._schedule = torch.zeros(len(ScheduleValues._fields), device=world.device)
        self._shapes: list[Shape] = []
        self._chunkings: list[Any] = [None]
        if model.config.causal:
            self._chunkings = [each and (each.size, each.left_context) for each in config.chunkings()]
            if compiled or config.graphs:  # as tensors, so that one graph serves them all
                whole = WHOLE_UTTERANCE.size, WHOLE_UTTERANCE.left_context
                self._chunkings = list(torch.tensor([each or whole for each in self._chunkings], device=world.device))
        self._accumulate: Callable[..., Sums] = self.accumulate
        self._update: Callable[[Tensor], Tensor] = self.update
        if config.graphs:
            self._accumulate, self._update = Graphed(self.accumulate, world.device), Graphed(self.update, world.device)

    def __call__(self, step: int, values: ScheduleValues, batches: Iterable[tuple[int, Inputs]]) -> Sums:
        """Take this process's batches, each with the seed of its random draws, and update every process alike."""
        self._schedule.copy_(torch.tensor(values), non_blocking=True)
        sums: Sums = {}
        with self._regions(learn=False):
            for seed, inputs in batches:
                torch.manual_seed(seed)
                chunking = random.Random(seed).choice(self._chunkings)
                sums = add_sums(sums, self._accumulate(self._rounded_up(inputs), chunking, step % RHYTHM == 0))
            # A sum, not a mean, so that its size does not depend on how the step is split.
            self.world.sum(self.flat.grads)
            finite = self._update(self._schedule[0])
        # A skipped step would turn the whole logged interval into NaN.
        sums = {name: torch.where(finite, value, 0) for name, value in sums.items()}
        return sums | {"skipped": ~finite / self.world.size}

    def prepare(self, shapes: list[Shape]) -> None:
        """Compile and record all that batches inside `shapes` will need. No weight or state changes."""
        if not self.compiled and not self.config.graphs:
            return
        self._shapes = sorted(set(shapes), key=lambda shape: (shape.frames, shape.utterances, shape.tokens))
        # The compiler tunes its kernels to the first sizes that it sees, and takes a size of 1 as fixed.
        typical = self._shapes[len(self._shapes) // 2]
        rehearsed = [typical._replace(utterances=max(2, typical.utterances))]
        if self.config.graphs or self.world.device.type == "cuda":
            rehearsed = list(dict.fromkeys(rehearsed + self._shapes))
        if self.config.graphs:
            # The second call with a shape records it. The largest come first, so that the others fit their memory.
            rehearsed += sorted(self._shapes, key=lambda shape: -shape.utterances * shape.frames**2)
        if self.compiled:
            log.info("Compiling, which takes minutes the first time; train.compile=false does without")
        try:
            self._rehearse(rehearsed)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().splitlines()[0]
            require(self.config.compile is None, f"train.compile=true, but this machine cannot compile: {cause:.300}")
            log.warning(f"Training uncompiled, and so more slowly, because this machine cannot compile: {cause:.300}")
            self.compiled = False
            self._rehearse(rehearsed if self.config.graphs else [])

    def _rehearse(self, shapes: list[Shape]) -> None:
        with self._regions(learn=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch._inductor")  # its own deprecations
            for shape in shapes:
                for constrain in True, False:
                    self._accumulate(Inputs.random(shape, self.loss, self.world.device), self._chunkings[0], constrain)
            self.optimiser.rehearse()

    def accumulate(self, inputs: Inputs, chunking: Any, constrain: bool) -> Sums:
        """Add one batch's gradient. `chunking` is None, or a size and a left context."""
        _, count, warmth, latency_scale = self._schedule
        switch = torch.tensor(constrain) if self._compiles else constrain
        regulariser = Regulariser(count, switch) if self.config.regularise else INFERENCE
        chunking = None if chunking is None else Chunking(*chunking)
        autocast = torch.autocast(self.world.device.type, self.precision, enabled=self.precision != torch.float32)
        with triton_kernels(self.config.kernels), autocast:
            loss, sums = objective(self.model, self.loss, inputs, chunking, regulariser, warmth, latency_scale)
        self.flat.add_gradient(loss * self.loss_scale)
        return sums

    def update(self, lr: Tensor) -> Tensor:
        """Use up the gradient, and say whether it was finite."""
        if self.precision != torch.float16:
            return self.optimiser.step(lr)
        self.flat.grads.div_(self.loss_scale)
        finite = self.optimiser.step(lr)
        # Doubles in 25 clean steps while it is small, and in 2000 from 32 on.
        growth = torch.where(self.loss_scale < 32, 2 ** (1 / 25), 2 ** (1 / 2000))
        self.loss_scale *= torch.where(finite, growth, 0.5)
        return finite

    def state(self) -> dict[str, Tensor]:
        """The live tensors beside the weights; copy into them to restore."""
        return self.optimiser.state() | {"loss_scale": self.loss_scale}

    def _rounded_up(self, inputs: Inputs) -> Inputs:
        if self.config.graphs:
            return inputs.padded(self._shapes)
        if self.world.device.type == "cpu" and self.precision != torch.float32:
            # oneDNN generates code for each shape, and slows down as a run overflows its cache.
            return inputs._replace(tokens=F.pad(inputs.tokens, (0, -inputs.tokens.shape[1] % 8)))
        return inputs

    @property
    def _compiles(self) -> bool:
        return self.compiled and bool(self._shapes)

    def _regions(self, learn: bool) -> Any:
        return compiled_regions(learn) if self._compiles else nullcontext()
