"""Weight averaging. Training keeps one running mean; two snapshots of it give the mean over the steps between."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from asr_recipe.errors import require, require_positive
from asr_recipe.files import remove, written_whole
from asr_recipe.model.folder import ModelFolder
from asr_recipe.train.checkpoints import Checkpoint, Progress, load_tensors, save_tensors
from asr_recipe.train.flat import FlatParameters

log = logging.getLogger(__name__)

MAX_EPOCH_SNAPSHOTS = 100
MAX_SEARCHED = 10


@dataclass
class AverageConfig:
    fraction: float = 0.3  # average this last part of the run, from its first snapshot on; 0 takes the last weights
    epoch: int | None = None  # or, as in icefall: end after this epoch
    avg: int | None = None  # and average this many epochs
    search: bool = False  # or try several starts, and keep the best on dev

    def __post_init__(self) -> None:
        require(0 <= self.fraction < 1, f"average.fraction={self.fraction} must be at least 0 and below 1")
        require_positive("average", self, "epoch", "avg")
        require(not (self.search and self.avg), "average.search chooses average.avg: set only one of them")


@dataclass(frozen=True)
class Snapshot:
    step: int
    epoch: int  # the epoch that ended at this step, or 0
    path: Path


def snapshots(exp_dir: Path) -> list[Snapshot]:
    names = ((path.stem.split("-"), path) for path in (exp_dir / "averages").glob("step-*-epoch-*.safetensors"))
    return sorted((Snapshot(int(name[1]), int(name[3]), path) for name, path in names), key=lambda found: found.step)


class RunningMean:
    def __init__(self, flat: FlatParameters, exp_dir: Path, writes: bool) -> None:
        self.flat, self.exp_dir, self.writes = flat, exp_dir, writes
        self.mean = flat.values.clone()

    def state(self) -> dict[str, Tensor]:
        return {f"mean.{name}": value for name, value in self.flat.named(self.mean).items()}

    def forget_after(self, step: int) -> None:
        for snapshot in snapshots(self.exp_dir):
            if self.writes and snapshot.step > step:
                remove(snapshot.path)

    def update(self, progress: Progress) -> None:
        """Call after each step. A snapshot is written at each tenth of the plan, and at each epoch if those are few."""
        step, per_epoch, per_step = progress.step, progress.batches_per_epoch, progress.batches_per_step
        few_epochs = (progress.planned_steps - 1) * per_step <= MAX_EPOCH_SNAPSHOTS * per_epoch
        ends_epoch = few_epochs and progress.batches % per_epoch < per_step
        snapshot_due = ends_epoch or 10 * step % progress.planned_steps < 10
        # Sampling less and less often keeps each update well above float32's rounding.
        if snapshot_due or step - progress.averaged_steps > step // 500:
            self.mean.lerp_(self.flat.values, 1 - progress.averaged_steps / step)
            progress.averaged_steps = step
        if snapshot_due and self.writes:
            name = f"step-{step}-epoch-{math.floor(progress.epochs) if ends_epoch else 0}.safetensors"
            with written_whole(self.exp_dir / "averages" / name) as scratch:
                save_tensors(scratch, self.state())


def averaged_model(
    checkpoint: Checkpoint, config: AverageConfig, dev_error_rate: Callable[[ModelFolder], float]
) -> ModelFolder:
    """The model of stage 5."""
    progress = checkpoint.progress
    stored = [found for found in snapshots(checkpoint.folder.parent.parent) if found.step <= progress.step]
    end = Snapshot(progress.averaged_steps, math.floor(progress.epochs), checkpoint.folder / "training.safetensors")
    if config.epoch or config.avg:
        end = _at_epoch(stored, config.epoch or end.epoch)
    earlier = [found for found in stored if found.step < end.step]

    if config.search:
        starts = [found for found in earlier if found.step >= 0.4 * end.step]
        best: tuple[float, ModelFolder] | None = None
        for start in [*starts[:: math.ceil(len(starts) / MAX_SEARCHED) or 1], *([] if config.epoch else [None])]:
            model = _between(checkpoint, start, end)
            error_rate = dev_error_rate(model)
            log.info(f"{model.origin}: dev WER {error_rate:.2f}%")
            best = (error_rate, model) if best is None or error_rate < best[0] else best
        if best:
            return best[1]
    if config.avg:
        require(config.avg < end.epoch, f"average.avg={config.avg} must be below the last epoch averaged, {end.epoch}")
        return _between(checkpoint, _at_epoch(stored, end.epoch - config.avg), end)
    start = next((found for found in earlier if found.step >= (1 - config.fraction) * end.step - 1e-6), None)
    require(start or not config.epoch, f"average.epoch={config.epoch} also needs average.avg")
    return _between(checkpoint, start if config.fraction else None, end)


def _at_epoch(stored: list[Snapshot], epoch: int) -> Snapshot:
    epochs = {found.epoch: found for found in stored if found.epoch}
    require(
        epoch in epochs,
        f"there is no snapshot of epoch {epoch}; this run has {', '.join(map(str, epochs)) or 'none'}. "
        f"Plans of over {MAX_EPOCH_SNAPSHOTS} epochs keep none: use average.fraction",
    )
    return epochs[epoch]


def _between(checkpoint: Checkpoint, start: Snapshot | None, end: Snapshot) -> ModelFolder:
    """The mean weights after `start` and up to `end`; without a start, the checkpoint's own."""
    folder = ModelFolder.load(checkpoint.folder)
    if start is None:
        return folder
    late, weights = load_tensors(end.path), folder.model.state_dict()
    for name, early in load_tensors(start.path).items():
        mean = (end.step * late[name].double() - start.step * early.double()) / (end.step - start.step)
        weights[name.removeprefix("mean.")].copy_(mean)
    return replace(
        folder, origin=f"the mean of steps {start.step + 1} to {end.step} of {checkpoint.progress.planned_steps}"
    )
