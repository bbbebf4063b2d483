"""An experiment's checkpoints. Each is a model folder, with what training needs to go on from it."""

import errno
import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from asr_recipe.errors import UserError, require
from asr_recipe.files import read_json, remove, write_json, written_whole
from asr_recipe.model.folder import ModelFolder

FORMAT_VERSION = 1


@dataclass
class Progress:
    step: int = 0
    planned_steps: int = 0
    batches: int = 0  # how far into the endless stream of batches, over all processes
    batches_per_epoch: int = 1
    batches_per_step: int = 1
    averaged_steps: int = 0  # the steps that the running mean of the weights covers
    seconds: float = 0  # spent training
    compile_from: int | None = None  # the step that train.compile=null chose at the start

    @property
    def epochs(self) -> float:
        return self.batches / self.batches_per_epoch

    def steps_for(self, epochs: float, max_steps: int | None) -> int:
        """The length of a plan, going on from here with the present batches."""
        return max_steps or self.step + math.ceil(
            (epochs * self.batches_per_epoch - self.batches) / self.batches_per_step
        )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    identity: dict[str, Any]  # the settings that make this experiment what it is

    @staticmethod
    def open(folder: Path) -> "Checkpoint":
        record = read_json(folder / "training.json")
        require(record["format_version"] <= FORMAT_VERSION, f"{folder}: written by a newer asr-recipe; upgrade")
        return Checkpoint(folder, Progress(**record["progress"]), record["identity"])

    def tensors(self) -> dict[str, Tensor]:
        return load_tensors(self.folder / "training.safetensors")

    def require_same_experiment(self, identity: dict[str, Any]) -> None:
        """Settings that only a later release knows are not compared."""
        changes = [
            f"\n  {key}: was {before}, is now {identity[key]}"
            for key, before in self.identity.items()
            if key in identity and identity[key] != before
        ]
        require(
            not changes,
            f"{self.folder.parent.parent} holds another experiment. Undo these changes to resume it, "
            f"or set exp_dir to start a new one:{''.join(changes)}",
        )


def by_step(folder: Path) -> dict[int, Path]:
    """The folder's step-N entries, oldest first."""
    named = ((path.name.removeprefix("step-"), path) for path in folder.glob("step-*"))
    return dict(sorted((int(step), path) for step, path in named if step.isdecimal()))


def latest_checkpoint(exp_dir: Path) -> Checkpoint | None:
    folders = list(by_step(exp_dir / "checkpoints").values())
    return Checkpoint.open(folders[-1]) if folders else None


def save_checkpoint(
    exp_dir: Path,
    model: ModelFolder,
    tensors: dict[str, Tensor],
    progress: Progress,
    identity: dict[str, Any],
    keep: int,
) -> Path:
    folder = exp_dir / "checkpoints" / f"step-{progress.step}"
    try:
        with written_whole(folder) as scratch:
            model.save(scratch)
            save_tensors(scratch / "training.safetensors", tensors)
            record = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "identity": identity}
            write_json(scratch / "training.json", record)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}. Earlier checkpoints are intact") from error
    for old in list(by_step(folder.parent).values())[:-keep]:
        # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
        remove(old.rename(old.with_name(f".partial-{old.name}")))
    return folder


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.write_bytes(save({name: value.to("cpu", copy=True) for name, value in tensors.items()}))


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot be read ({error}); move it away to use the one before it") from error


@contextmanager
def sole_writer(exp_dir: Path) -> Iterator[None]:
    """Hold the experiment's lock. A POSIX record lock dies with this process, even if its loader workers linger."""
    exp_dir.mkdir(parents=True, exist_ok=True)
    with (exp_dir / ".lock").open("w") as file:
        for waited in range(4):  # a run that was just killed may need a moment to go
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
                require(waited < 3, f"another run is writing to {exp_dir}; wait for it, or set exp_dir")
                time.sleep(1)
        for folder in "checkpoints", "averages":
            for leftover in (exp_dir / folder).glob(".partial-*"):
                remove(leftover)
        yield
