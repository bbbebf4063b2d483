"""The training loop."""

import itertools
import logging
import math
import os
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from asr_recipe.data.feeding.augment import Augmenter
from asr_recipe.data.feeding.batch import Batch
from asr_recipe.data.feeding.plan import BatchPlan
from asr_recipe.data.feeding.training_set import TrainingSet
from asr_recipe.errors import Interrupted, UserError, require
from asr_recipe.model.folder import ModelFolder
from asr_recipe.train.average import RunningMean
from asr_recipe.train.batch_size import CPU_BATCH_SECONDS, fit_batches, fits_in_memory
from asr_recipe.train.checkpoints import Checkpoint, Progress, save_checkpoint
from asr_recipe.train.config import TrainingSettings
from asr_recipe.train.monitor import Monitor
from asr_recipe.train.objective import Inputs
from asr_recipe.train.schedule import Position
from asr_recipe.train.speed import first_compiled_step
from asr_recipe.train.start import freeze
from asr_recipe.train.step import TrainStep
from asr_recipe.train.validation import validate
from asr_recipe.train.world import World, caught_signals

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 50
CHECKPOINT_SECONDS = 600


class Trainer:
    def __init__(
        self,
        settings: TrainingSettings,
        model: ModelFolder,
        checkpoint: Checkpoint | None,
        data: TrainingSet,
        dev_batches: Callable[[], Iterable[Batch]],
        exp_dir: Path,
        identity: dict[str, Any],
        world: World,
    ) -> None:
        """`model` is the checkpoint's, if there is one. `dev_batches` gives this process's share."""
        self.settings, self.config, self.model, self.data = settings, settings.train, model, data
        self.dev_batches, self.exp_dir, self.identity, self.world = dev_batches, exp_dir, identity, world
        for name in "graphs", "kernels":
            require(world.device.type == "cuda" or not getattr(self.config, name), f"train.{name}=true needs a GPU")
        freeze(model.model, settings.finetune.freeze)
        self.progress = replace(checkpoint.progress) if checkpoint else Progress(compile_from=self._choose_compiling())
        compile_from = {None: self.progress.compile_from, True: 0, False: None}[self.config.compile]
        self._prepare_at = max(compile_from or 0, self.progress.step)
        self.train_step = TrainStep(model.model, settings.loss, self.config, world, compile_from is not None)
        self.mean = RunningMean(self.train_step.flat, exp_dir, writes=world.leads)
        self.augmenter = Augmenter(settings.augment, model.sample_rate, world.device, settings.loss.views)
        self.plan = self._plan_batches()
        if checkpoint:
            stored = checkpoint.tensors()
            for name, value in self._state().items():
                value.copy_(stored[name])
        self.mean.forget_after(self.progress.step)

    def run(self) -> None:
        progress, config, parent = self.progress, self.config, os.getppid()
        last_step = min(progress.planned_steps, config.stop_at or progress.planned_steps)
        validate_every = config.validate_every or min(3000, max(50, math.ceil(progress.planned_steps / 5)))
        monitor, saved_at = Monitor(self.exp_dir, self.world, progress), time.monotonic()
        with caught_signals() as signals, closing(monitor), closing(self._batches(last_step)) as batches:
            while progress.step < last_step:
                lr = self._step(batches, monitor)
                # One message settles all that depends on this process's own clock or signals.
                orphaned = self.world.size > 1 and os.getppid() != parent
                stop, print_line, overdue = self.world.any(
                    bool(signals) or orphaned, monitor.line_due(), time.monotonic() - saved_at > CHECKPOINT_SECONDS
                )
                ends = stop or progress.step == last_step
                if ends or print_line or progress.step % config.log_every == 0:
                    monitor.flush(lr, print_line or ends)
                    self._require_finite()
                if ends or (progress.step % config.checkpoint_every == 0 if config.checkpoint_every else overdue):
                    self._save()
                    saved_at = time.monotonic()
                if not stop and (ends or progress.step % validate_every == 0):
                    self._validate(monitor)
                    stop = ends and self.world.any(bool(signals))[0]  # no later step would notice
                if stop:
                    cause = signal.Signals(signals[0]).name if signals else "another process's request"
                    raise Interrupted(f"stopped by {cause} and saved step {progress.step}; the same command resumes")

    def _step(self, batches: Iterator[Batch], monitor: Monitor) -> float:
        progress = self.progress
        if progress.step == self._prepare_at:
            self.train_step.prepare(self.plan.shapes())
        after = progress.batches + progress.batches_per_step
        seconds_per_batch = self.data.epoch_seconds / progress.batches_per_epoch
        position = Position(
            progress.batches * seconds_per_batch,
            after * seconds_per_batch,
            progress.epochs,
            progress.step / progress.planned_steps,
        )
        values = self.settings.schedule.at(position)
        seconds = []

        def inputs() -> Iterator[tuple[int, Inputs]]:
            for index, batch in zip(range(progress.batches + self.world.rank, after, self.world.size), batches):
                # Seeded by the batch alone, so that neither a resume nor the number of processes changes a draw.
                seeds = random.Random(f"{self.settings.seed} {index}")
                batch = batch.to(self.world.device)
                seconds.append(batch.seconds)
                features, lengths = self.augmenter(batch, seeds.getrandbits(31))
                yield seeds.getrandbits(31), Inputs(features, lengths, batch.tokens, batch.token_lengths)

        sums = self.train_step(progress.step, values, inputs())
        progress.step, progress.batches = progress.step + 1, after
        self.mean.update(progress)
        monitor.add(sums, sum(seconds))
        return values.lr

    def _choose_compiling(self) -> int | None:
        config, model = self.config, self.model.model
        step_seconds = min(config.step_seconds, self.data.epoch_seconds)
        steps = config.max_steps or config.epochs * self.data.epoch_seconds / step_seconds
        share = step_seconds * self.settings.loss.views / self.world.size
        return first_compiled_step(model.config, model.parameter_count(), steps, share, self.world.device)

    def _plan_batches(self) -> BatchPlan:
        """Choose the batch size, and carry the place in the data over if it differs from the checkpoint's."""
        config, progress, size = self.config, self.progress, self.world.size
        share = min(config.step_seconds, self.data.epoch_seconds) / size

        @cache
        def plan_for(accumulate: int) -> BatchPlan:
            return self.data.plan(share / accumulate, self.settings.seed)

        limit = config.batch_seconds or (CPU_BATCH_SECONDS if self.world.device.type == "cpu" else share)
        accumulate = math.ceil(share / limit)
        if progress.step and not config.batch_seconds and progress.batches_per_step % size == 0:
            accumulate = max(accumulate, progress.batches_per_step // size)
        accumulate = max(self.world.gather(fit_batches(plan_for, partial(fits_in_memory, self.train_step), accumulate)))
        plan = plan_for(accumulate)

        progress.batches = round(progress.epochs * plan.batches_per_epoch)
        progress.batches_per_epoch, progress.batches_per_step = plan.batches_per_epoch, accumulate * size
        progress.planned_steps = progress.steps_for(config.epochs, config.max_steps)
        log.info(
            f"Training {self.model.model.parameter_count():,} parameters on {size} x {self.world.device.type} in "
            f"{str(self.train_step.precision).removeprefix('torch.')}: {progress.planned_steps} steps, each of "
            f"{accumulate * size} batch(es) of at most {share / accumulate:.0f} s; "
            f"an epoch is {self.data.epoch_seconds / 3600:.2f} h"
        )
        return plan

    def _batches(self, last_step: int) -> Any:
        progress, device = self.progress, self.world.device
        end = progress.batches + (last_step - progress.step) * progress.batches_per_step
        indices = range(progress.batches + self.world.rank, end, self.world.size)
        return self.plan.batches(
            indices, self.settings.data.workers_for(device, self.world.local_size), pin=device.type == "cuda"
        )

    def _state(self) -> dict[str, Tensor]:
        return self.train_step.state() | self.mean.state()

    def _save(self) -> None:
        problem = None
        if self.world.leads:
            model = replace(self.model, origin=f"step {self.progress.step} of {self.progress.planned_steps}")
            try:
                keep = self.config.keep_checkpoints
                save_checkpoint(self.exp_dir, model, self._state(), self.progress, self.identity, keep)
            except UserError as error:
                problem = str(error)
        problem = self.world.gather(problem)[0]
        require(not problem, f"{problem}")

    def _validate(self, monitor: Monitor) -> None:
        values = validate(self.model, self.settings.loss, self.dev_batches(), self.augmenter, self.world)
        if not values:
            return
        monitor.record(values)
        log.info(
            f"dev at step {self.progress.step}: loss {values['dev/loss']:.3f}  "
            f"WER {values['dev/wer']:.2f}%  CER {values['dev/cer']:.2f}%"
        )

    def _require_finite(self) -> None:
        skipped, progress = int(self.train_step.optimiser.skipped_in_a_row), self.progress
        if skipped < min(MAX_SKIPPED_STEPS, progress.planned_steps):
            return
        first = max(0, progress.batches - skipped * progress.batches_per_step)
        batches = self.plan.batches(range(first, first + progress.batches_per_step), 0, pin=False)
        ids = list(itertools.chain.from_iterable(batch.ids for batch in batches))
        raise UserError(
            f"the gradient has not been finite for {skipped} steps, since step {progress.step - skipped + 1} "
            f"(batch {first}: {', '.join(ids[:20])}{', ...' if len(ids) > 20 else ''}). None of them changed the "
            "weights, so the checkpoints are good. Try train.precision=float32, or a lower schedule.lr in a new exp_dir"
        )
