"""Recognition of audio as it arrives."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_recipe.errors import require
from asr_recipe.features import PADDING, Fbank, length_mask
from asr_recipe.inference.decoder import TAIL_FRAMES, Decoder
from asr_recipe.inference.result import Result
from asr_recipe.inference.sources import checked
from asr_recipe.model.streaming import State
from asr_recipe.search.base import Hypothesis

# In encoder frames: the most that a stream keeps to rescore (30 s), and how much of a pause leads the next segment in.
RESCORED_FRAMES, LEAD_IN_FRAMES = 750, 10


class Windows:
    """Cuts packets into the overlapping stretches of samples that the encoder's steps read."""

    def __init__(self, fbank: Fbank, size: int, step: int, has_output: Callable[[int], bool]) -> None:
        self.fbank, self.size, self.step, self.has_output = fbank, size, step, has_output
        self.span = (size - 1) * fbank.shift + fbank.window
        self.packets = [np.zeros(0, np.float32)]
        self.received = 0  # samples
        self.position = 0  # the next window's first feature frame
        self.closed = False

    def add(self, samples: np.ndarray) -> None:
        self.packets.append(samples.copy())  # the caller may reuse its buffer
        self.received += len(samples)

    def ready(self) -> bool:
        if not self.closed:
            return self.position * self.fbank.shift + self.span <= self.fbank.lead + self.received
        frames = self.fbank.num_frames(self.received)
        return self.has_output(frames) and self.position < frames + self.size - self.step + TAIL_FRAMES

    def take(self) -> tuple[np.ndarray, int]:
        """A window, mirrored at the ends of the audio as offline, and how many of its frames are real."""
        samples = np.concatenate(self.packets) if len(self.packets) > 1 else self.packets[0]
        if self.position == 0:
            samples = np.pad(samples, (self.fbank.lead, 0), mode="symmetric")
        if len(samples) < self.span:
            samples = np.pad(samples, (0, self.span), mode="symmetric")  # later windows need the same mirror image
        real = self.fbank.num_frames(self.received) - self.position
        self.packets, self.position = [samples[self.step * self.fbank.shift :]], self.position + self.step
        return samples[: self.span], real


class Stream:
    """One speaker's audio. Make it with `Recognizer.stream`."""

    def __init__(self, decoder: Decoder, fbank: Fbank, endpointing: bool, pause: float) -> None:
        assert decoder.chunking is not None
        encoder = decoder.model.encoder
        self.segments: list[Result] = []  # with endpointing, the text between pauses; an entry never changes
        self._decoder, self._endpointing, self._pause = decoder, endpointing, pause
        self._windows = Windows(fbank, *encoder.window(decoder.chunking), lambda n: encoder.output_frames(n) > 0)
        self._encoder_kind = decoder.model, decoder.chunking
        # Streams can share a step of the search if they differ only in which hotwords they have.
        settings, automata = astuple(replace(decoder.options, hotwords=None)), decoder.search.automata
        self._search_kind = settings, automata.get("lm"), "hotwords" in automata
        state = encoder.initial_state(1, decoder.chunking)
        self._layout = {name: (value.dtype, value.shape[1:]) for name, value in state.items()}
        [self._encoder_state] = _packed_rows(state)
        self._search_state = decoder.search.start(1)
        self._hypotheses = [Hypothesis()] * decoder.search.width
        self._settled = self._hypotheses[0]  # as of the last pause; every hypothesis begins with it
        self._frames = 0
        self._heard = torch.zeros(0, encoder.dim, device=decoder.device)  # the latest frames, if they will be rescored
        self._final = False

    def accept(self, samples: Any) -> Result:
        """Take a packet of any size at the model's rate, and return the whole stream's transcript so far."""
        self.feed(samples)
        return advance([self])[0]

    def finish(self) -> Result:
        """End the audio, and return the whole stream's final transcript."""
        self.close()
        return advance([self])[0]

    def feed(self, samples: Any) -> None:
        """Queue a packet for `Recognizer.advance`."""
        require(not self._windows.closed, "this stream is finished; open a new one with Recognizer.stream()")
        self._windows.add(checked(samples))

    def close(self) -> None:
        """End the audio. The next `Recognizer.advance` gives the final result."""
        self._windows.closed = True

    @property
    def open_segment(self) -> Result:
        """The text since the last pause."""
        return self._result(self._final, self._settled)

    def _result(self, final: bool, after: Hypothesis | None = None) -> Result:
        scores = self._decoder.search.scores(self._search_state, final)[0].tolist()
        duration = self._windows.received / self._windows.fbank.sample_rate
        return self._decoder.result(self._hypotheses, scores, duration, final, after)

    def _settle_at_pause(self) -> None:
        """The search does this with or without endpointing, so both give the same text."""
        best = self._hypotheses[0]
        if best is self._settled or (self._frames - best.run[-1][1]) * self._decoder.frame_seconds < self._pause:
            return
        tokens = [emission.token for emission in best.emissions(self._settled)]
        if self._decoder.tokenizer.partial_length(tokens) == len(tokens):
            self._settle()

    def _settle(self) -> None:
        search = self._decoder.search
        if self._decoder.rescores:
            self._rescore()
        if self._endpointing and (segment := self._result(True, self._settled)).text:
            self.segments.append(segment)
        if not self._final:
            slot = int(search.scores(self._search_state, final=True).argmax())
            self._search_state, self._settled = search.keep_only(self._search_state, slot), self._hypotheses[slot]
            self._hypotheses = [self._settled] * search.width

    def _rescore(self) -> None:
        """Rank the hypotheses anew by their tokens since the last pause. Frames of the closing padding are left out."""
        decoder, state, start = self._decoder, self._search_state, self._frames - len(self._heard)
        end = decoder.model.encoder.output_frames(self._windows.fbank.num_frames(self._windows.received))
        heard, scores = self._heard[: max(0, end - start)], decoder.search.scores(state, final=True)[0]
        state["bonus"] = state["bonus"] + decoder.second_pass(heard, start, self._hypotheses, scores, self._settled)
        self._heard = self._heard[-LEAD_IN_FRAMES:]


@torch.inference_mode()
def advance(streams: list[Stream]) -> list[Result]:
    """Run every queued chunk, the streams' next chunks as one batch, and return each stream's result."""
    waiting = list(dict.fromkeys(streams))
    while waiting := [stream for stream in waiting if stream._windows.ready()]:
        for rows in _alike(stream._encoder_kind for stream in waiting):
            batch = [waiting[i] for i in rows]
            frames = _encode(batch)
            for alike in _alike(stream._search_kind for stream in batch):
                _search([batch[i] for i in alike], frames[alike])
    for stream in streams:
        if stream._windows.closed and not stream._final:
            stream._final, stream._encoder_state = True, {}
            stream._settle()
    return [stream._result(stream._final) for stream in streams]


def _encode(streams: list[Stream]) -> Tensor:
    first = streams[0]
    decoder, fbank = first._decoder, first._windows.fbank
    windows, real = zip(*(stream._windows.take() for stream in streams))
    with torch.autocast(decoder.device.type, enabled=False):
        samples = torch.from_numpy(np.stack(windows)).to(decoder.device)
        features = fbank.of_windows(samples.unfold(1, fbank.window, fbank.shift))
    counts = torch.tensor(real, device=decoder.device)
    features.masked_fill_(~length_mask(counts, features.shape[1])[..., None], PADDING)
    state = _unpacked([stream._encoder_state for stream in streams], first._layout)
    frames, _ = decoder.model.encode(features, torch.full_like(counts, features.shape[1]), decoder.chunking, state)
    for stream, row in zip(streams, _packed_rows({name: state[name] for name in first._layout})):
        stream._encoder_state = row
    return frames


def _search(streams: list[Stream], frames: Tensor) -> None:
    search = streams[0]._decoder.search.for_rows([stream._decoder.search for stream in streams])
    state, hypotheses = search.advance(
        {name: torch.cat([stream._search_state[name] for stream in streams]) for name in streams[0]._search_state},
        [stream._hypotheses for stream in streams],
        frames,
        [frames.shape[1]] * len(streams),
        [stream._frames for stream in streams],
    )
    for stream, heard, row, *values in zip(streams, frames, hypotheses, *(value.split(1) for value in state.values())):
        stream._search_state, stream._hypotheses = dict(zip(state, values)), row
        stream._frames += frames.shape[1]
        if stream._decoder.rescores:
            stream._heard = torch.cat([stream._heard, heard])[-RESCORED_FRAMES:]
        stream._settle_at_pause()


def _alike(kinds: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for i, kind in enumerate(kinds):
        groups[kind].append(i)
    return list(groups.values())


def _packed_rows(state: State) -> list[dict[torch.dtype, Tensor]]:
    """Each stream's many caches as one vector for each dtype, so that any set of streams stacks in a few steps."""
    dtypes = {value.dtype for value in state.values()}
    columns = [
        torch.cat([value.reshape(len(value), -1) for value in state.values() if value.dtype == dtype], dim=1)
        for dtype in dtypes
    ]
    # A view would keep the whole batch alive for as long as one of its streams waits.
    return [{part.dtype: part.clone() for part in row} for row in zip(*columns)]


def _unpacked(rows: list[dict[torch.dtype, Tensor]], layout: dict[str, tuple[torch.dtype, torch.Size]]) -> State:
    state: State = {}
    for dtype in rows[0]:
        shapes = {name: shape for name, (kind, shape) in layout.items() if kind == dtype}
        parts = torch.stack([row[dtype] for row in rows]).split([shape.numel() for shape in shapes.values()], dim=1)
        state |= {name: part.view(len(rows), *shape) for (name, shape), part in zip(shapes.items(), parts)}
    return state
