"""What a run tells about itself: the progress line, TensorBoard, and metrics.jsonl for the report."""

import json
import logging
import statistics
import time
from collections import Counter, deque
from datetime import timedelta
from pathlib import Path

import torch

from asr_recipe.files import write_text
from asr_recipe.train.checkpoints import Progress
from asr_recipe.train.step import Sums, add_sums
from asr_recipe.train.world import World

log = logging.getLogger(__name__)

_COUNTS = ("frames", "left_out", "skipped", "audio_seconds")


def read_metrics(exp_dir: Path) -> list[dict[str, float]]:
    path = exp_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill can cut the last one


def per_frame(totals: dict[str, float], prefix: str) -> dict[str, float]:
    return {prefix + name: value / max(totals["frames"], 1) for name, value in totals.items() if name not in _COUNTS}


class Monitor:
    """Sums stay on the device until `flush`, which every process must call at the same step."""

    def __init__(self, exp_dir: Path, world: World, progress: Progress) -> None:
        self._world, self._progress, self._path = world, progress, exp_dir / "metrics.jsonl"
        self._sums: Sums = {}
        self._audio_seconds = 0.0
        self._seconds_before = progress.seconds
        self._step_times: deque[float] = deque(maxlen=200)
        self._started = self._stepped = self._flushed = self._printed = time.monotonic()
        self._unprinted: Counter[str] = Counter()  # the last flush before a line may cover a single step
        if world.leads:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            kept = [row for row in read_metrics(exp_dir) if row["step"] <= progress.step]
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in kept))
            self._board = SummaryWriter(str(exp_dir / "tensorboard"), purge_step=progress.step + 1)

    def add(self, sums: Sums, audio_seconds: float) -> None:
        self._sums = add_sums(self._sums, sums)
        self._audio_seconds += audio_seconds
        before, self._stepped = self._stepped, time.monotonic()
        self._step_times.append(self._stepped - before)
        self._progress.seconds = self._seconds_before + self._stepped - self._started

    def line_due(self) -> bool:
        """Every ten seconds at first, and every minute in a long run."""
        now = time.monotonic()
        return now - self._printed >= min(60, max(10, (now - self._started) / 30))

    def flush(self, lr: float, print_line: bool) -> None:
        values = torch.tensor([*torch.stack(list(self._sums.values())).tolist(), self._audio_seconds])
        totals = dict(zip([*self._sums, "audio_seconds"], self._world.sum(values).tolist()))
        now = time.monotonic()
        losses, speed = per_frame(totals, ""), totals["audio_seconds"] / (now - self._flushed)
        self._sums, self._audio_seconds, self._flushed = {}, 0.0, now
        self._unprinted.update(totals)
        others = {"lr": lr, "audio_s_per_s": speed, "left_out": totals["left_out"], "skipped": totals["skipped"]}
        self.record({f"train/{name}": value for name, value in (losses | others).items()})
        if print_line:
            self._print(lr)

    def record(self, values: dict[str, float]) -> None:
        if self._world.leads:
            with self._path.open("a") as file:
                file.write(json.dumps({"step": self._progress.step} | values) + "\n")
            for name, value in values.items():
                self._board.add_scalar(name, value, self._progress.step)

    def close(self) -> None:
        if self._world.leads:
            self._board.close()

    def _print(self, lr: float) -> None:
        progress, totals = self._progress, self._unprinted
        losses, speed = per_frame(dict(totals), ""), totals["audio_seconds"] / (self._flushed - self._printed)
        self._unprinted, self._printed = Counter(), self._flushed
        # Without the slowest recent step, which may hold the start-up, compiling or a validation.
        usual = sorted(self._step_times)[:-1]
        parts = [
            f"step {progress.step}/{progress.planned_steps}",
            f"epoch {progress.epochs:.1f}",
            *(f"{name} {value:.3f}" for name, value in losses.items() if name != "loss"),
            f"lr {lr:.2g}",
            f"{speed:,.0f} audio s/s",
        ]
        if usual:
            seconds = statistics.fmean(usual) * (progress.planned_steps - progress.step)
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        if left_out := round(totals["left_out"]):
            parts.append(f"({left_out} utterances had too many tokens for a loss)")
        if skipped := round(totals["skipped"]):
            parts.append(f"({skipped} steps skipped: gradient not finite)")
        log.info("  ".join(parts))
