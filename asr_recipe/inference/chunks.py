"""The encoder's step for many streams at once: packets to windows, and windows to frames."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from asr_recipe.features import PADDING, Fbank, length_mask
from asr_recipe.graphs import Graphed
from asr_recipe.inference.decoder import TAIL_FRAMES
from asr_recipe.inference.engine import Engine
from asr_recipe.inference.pauses import LONG_SILENCE, silence_at_end
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.streaming import Chunking, State
from asr_recipe.search.base import padded, rounded_up
from asr_recipe.search.restarts import BANDS, PAUSE_FRAMES, restarts

INITIAL, SCRATCH = 0, 1  # the rows of a `StateTable` that no stream owns


class Windows:
    """Cuts packets into the overlapping stretches of samples that the encoder's steps read."""

    def __init__(self, fbank: Fbank, size: int, step: int, has_output: Callable[[int], bool]) -> None:
        self.fbank, self.size, self.step, self.has_output = fbank, size, step, has_output
        self.span = (size - 1) * fbank.shift + fbank.window
        # The last whole window must still reach well into it.
        self.long_silence = max(LONG_SILENCE * fbank.sample_rate, self.span + fbank.sample_rate)
        self.packets = [np.zeros(0, np.float32)]
        self.received = self.silence = 0  # samples: all, and the silent ones at their end
        self.position = 0  # the next window's first feature frame
        self.closed = False

    def add(self, samples: np.ndarray) -> None:
        """Copies them, since the caller may reuse its buffer."""
        before = [self.packets.pop()] if len(self.packets[-1]) < self.span else []
        self.packets.append(np.concatenate([*before, samples]))
        self.received, self.silence = self.received + len(samples), silence_at_end(samples, self.silence)

    def ready(self) -> bool:
        if not self.closed or self.silence >= min(self.received, self.long_silence):
            return self.position * self.fbank.shift + self.span <= self.fbank.lead + self.received
        frames = self.fbank.num_frames(self.received)
        return self.has_output(frames) and self.position < frames + self.size - self.step + TAIL_FRAMES

    def take(self, out: np.ndarray) -> int:
        """Write a window, mirrored at the ends of the audio as offline, and return how many of its frames are real."""
        samples = np.concatenate(self.packets) if len(self.packets) > 1 else self.packets[0]
        if self.position == 0:
            samples = np.pad(samples, (self.fbank.lead, 0), mode="symmetric")
        if len(samples) < self.span:
            samples = np.pad(samples, (0, self.span), mode="symmetric")  # later windows need the same mirror image
        out[:], real = samples[: self.span], self.fbank.num_frames(self.received) - self.position
        self.packets, self.position = [samples[self.step * self.fbank.shift :]], self.position + self.step
        return real


class StateTable:
    """The states of many streams as rows of shared tensors, so that any set of them moves in a few operations."""

    def __init__(self, initial: State) -> None:
        self.tensors = {name: padded(value, 2) for name, value in initial.items()}
        self.owners: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # to drop a stream frees its row

    def rows(self, owners: Sequence[object], count: int) -> Tensor:
        """[2, count]: the rows to read and those to write, of the owners and then of padding. May replace `tensors`."""
        reads = [self.owners.get(owner, INITIAL) for owner in owners]
        writes, some = list(reads), next(iter(self.tensors.values()))
        if joining := [i for i, row in enumerate(reads) if row == INITIAL]:
            taken = {INITIAL, SCRATCH, *self.owners.values()}
            size = max(len(some), rounded_up(len(self.owners) + len(joining)) + 2)
            if size > len(some):
                self.tensors = {name: padded(value, size) for name, value in self.tensors.items()}
            for i, row in zip(joining, (row for row in range(size) if row not in taken)):
                writes[i] = self.owners[owners[i]] = row
        spare = count - len(owners)
        return torch.from_numpy(np.array([reads + [INITIAL] * spare, writes + [SCRATCH] * spare])).to(some.device)


def read_rows(tensors: State, rows: Tensor) -> State:
    return {name: value.index_select(0, rows[0]) for name, value in tensors.items()}


def write_rows(tensors: State, rows: Tensor, state: State) -> None:
    for name, value in tensors.items():
        value.index_copy_(0, rows[1], state[name])


class ChunkEncoder:
    """Serves all of a recognizer's streams that have the same chunk sizes."""

    def __init__(self, model: AsrModel, fbank: Fbank, chunking: Chunking, engine: Engine) -> None:
        state = model.encoder.initial_state(1, chunking)
        state = {name: value.to(engine.dtype) if value.is_floating_point() else value for name, value in state.items()}
        state["levels"] = fbank.taper.new_zeros(1, PAUSE_FRAMES, BANDS)
        self.states, self._fbank, self._fast = StateTable(state), fbank, engine.fast
        self._step = partial(_step, model, chunking, engine.encoding)
        self._bound_to: State | None = None

    def __call__(self, windows: list[Windows]) -> tuple[Tensor, Tensor]:
        """The frames [B, T, dim] of each stream's next window, and the search's restarts [B, T]."""
        fbank, device = self._fbank, self._fbank.taper.device
        samples = torch.empty(len(windows), windows[0].span, pin_memory=device.type == "cuda")
        real = torch.from_numpy(np.array([each.take(row) for each, row in zip(windows, samples.numpy())])).to(device)
        rows = self.states.rows(windows, rounded_up(len(windows)) if self._fast else len(windows))
        if self._bound_to is not self.states.tensors:  # graphs hold the addresses of the table's tensors
            self._bound_to, step = self.states.tensors, partial(self._step, self.states.tensors)
            self._run = Graphed(step, device) if self._fast else step
        # These few kernels stay out of the graph, which could outlive the FFT's plan in PyTorch's cache.
        features = fbank.of_windows(samples.to(device, non_blocking=True).unfold(1, fbank.window, fbank.shift))
        features.masked_fill_(~length_mask(real, features.shape[1])[..., None], PADDING)
        frames, marks = self._run(padded(features, rows.shape[1]), rows)
        return frames[: len(windows)], marks[: len(windows)]


def _step(
    model: AsrModel, chunking: Chunking, encoding: Callable, tensors: State, features: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    state = read_rows(tensors, rows)
    with encoding(features.device):
        frames, _ = model.encode(features, torch.full_like(rows[0], features.shape[1]), chunking, state)
    marks = restarts(features, frames.shape[1], state)
    write_rows(tensors, rows, state)
    return frames, marks
