"""Recognition of audio as it arrives."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_recipe.errors import require
from asr_recipe.features import Fbank
from asr_recipe.inference.chunks import ChunkEncoder, StateTable, Windows, read_rows, write_rows
from asr_recipe.inference.decoder import Decoder
from asr_recipe.inference.result import KnownText, Result
from asr_recipe.inference.sources import checked
from asr_recipe.model.streaming import State
from asr_recipe.search.base import Search
from asr_recipe.search.hypothesis import EMPTY, Hypothesis, emissions, last_frame

# In encoder frames: the most that a stream keeps to rescore (30 s), and how much of a pause leads the next segment in.
RESCORED_FRAMES, LEAD_IN_FRAMES = 750, 10


class Stream:
    """One speaker's audio. Make it with `Recognizer.stream`."""

    def __init__(self, decoder: Decoder, fbank: Fbank, endpointing: bool, pause: float) -> None:
        model, search, engine = decoder.model, decoder.search, decoder.engine
        encoder, start, chunking = model.encoder, search.start(1), decoder.options.chunking(model, streaming=True)
        assert chunking is not None
        self.segments: list[Result] = []  # with endpointing, the text between pauses; an entry never changes
        self._decoder, self._endpointing, self._pause = decoder, endpointing, pause
        self._windows = Windows(fbank, *encoder.window(chunking), lambda n: encoder.output_frames(n) > 0)
        # A stream's tensors are rows in the tables of these two, which it shares with the streams of its kind.
        self._encoder = engine.shared(chunking, lambda: ChunkEncoder(model, fbank, chunking, engine))
        self._search_states = engine.shared(decoder.kind, lambda: StateTable(start))
        self._hypotheses = [EMPTY] * search.width
        [self._scores] = _scores(search, start)
        self._kept = -1  # the slot that was chosen at a pause, until the search's state has dropped the others
        self._rescored = 0.0  # what second passes have added to the settled hypothesis
        self._settled = self._hypotheses[0]  # as of the last pause; every hypothesis begins with it
        self._known = KnownText()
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
        scores = [score + self._rescored for score in self._scores[int(final)].tolist()]
        duration = self._windows.received / self._windows.fbank.sample_rate
        known = self._known if after is None and not final else None
        return self._decoder.result(self._hypotheses, scores, duration, final, after, known)

    def _settle_at_pause(self) -> None:
        """The search does this with or without endpointing, so both give the same text."""
        best = self._hypotheses[0]
        if best is self._settled:
            return
        if (self._frames - last_frame(best)) * self._decoder.frame_seconds >= self._pause:
            tokens = emissions(best, self._settled)["token"].tolist()
            if self._decoder.tokenizer.partial_length(tokens) == len(tokens):
                self._settle()

    def _settle(self) -> None:
        width = len(self._hypotheses)
        before, added = self._scores, self._second_pass() if self._decoder.rescores else [0.0] * width
        self._scores = before + added
        if self._endpointing and (segment := self._result(True, self._settled)).text:
            self.segments.append(segment)
        if not self._final:
            slot = self._kept = int(self._scores[1].argmax())
            self._settled, self._rescored = self._hypotheses[slot], self._rescored + added[slot]
            self._hypotheses = [self._settled] * width
            if (known := self._known.up_to(self._settled, self._decoder.tokenizer)).link is not None:
                self._known = known
            self._scores = np.full_like(before, -math.inf)
            self._scores[:, 0] = before[:, slot]

    def _second_pass(self) -> list[float]:
        """For each hypothesis's tokens since the last pause. Frames of the closing padding are left out."""
        decoder, start = self._decoder, self._frames - len(self._heard)
        end = decoder.model.encoder.output_frames(self._windows.fbank.num_frames(self._windows.received))
        heard, self._heard = self._heard[: max(0, end - start)], self._heard[-LEAD_IN_FRAMES:]
        scores = torch.tensor(self._scores[1].tolist())
        return decoder.second_pass(heard, start, self._hypotheses, scores, self._settled).tolist()


@torch.inference_mode()
def advance(streams: list[Stream]) -> list[Result]:
    """Run every queued chunk, the streams' next chunks as one batch, and return each stream's result."""
    waiting = list(dict.fromkeys(streams))
    while waiting := [stream for stream in waiting if stream._windows.ready()]:
        for rows in _alike(stream._encoder for stream in waiting):
            batch = [waiting[i] for i in rows]
            with batch[0]._decoder.engine.lock:
                frames, restarts = batch[0]._encoder([stream._windows for stream in batch])
                for alike in _alike(stream._search_states for stream in batch):
                    index = slice(None) if len(alike) == len(batch) else alike
                    _search([batch[i] for i in alike], frames[index], restarts[index])
    for stream in streams:
        if stream._windows.closed and not stream._final:
            stream._final = True
            with stream._decoder.engine.lock:
                stream._encoder.states.owners.pop(stream._windows, None)
                stream._search_states.owners.pop(stream, None)
            stream._settle()
    return [stream._result(stream._final) for stream in streams]


def _search(streams: list[Stream], frames: Tensor, restarts: Tensor) -> None:
    search = streams[0]._decoder.search.for_rows([stream._decoder.search for stream in streams])
    table, count, kept = streams[0]._search_states, frames.shape[1], [stream._kept for stream in streams]
    rows = table.rows(streams, len(streams))
    state = read_rows(table.tensors, rows)
    if max(kept) >= 0:
        state = search.keep_only(state, torch.tensor(kept, device=frames.device))
    before, offsets = [stream._hypotheses for stream in streams], [stream._frames for stream in streams]
    state, hypotheses = search.advance(state, before, frames, [count] * len(streams), offsets, restarts)
    write_rows(table.tensors, rows, state)
    for i, (stream, row, scores) in enumerate(zip(streams, hypotheses, _scores(search, state))):
        stream._hypotheses, stream._scores, stream._kept, stream._frames = row, scores, -1, stream._frames + count
        if stream._decoder.rescores:
            stream._heard = torch.cat([stream._heard, frames[i]])[-RESCORED_FRAMES:]
        stream._settle_at_pause()


def _scores(search: Search, state: State) -> np.ndarray:
    """[B, 2, K]: the hypotheses' scores if more audio follows, and if none does."""
    return torch.stack([search.scores(state, final) for final in (False, True)], dim=1).double().cpu().numpy()


def _alike(kinds: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for i, kind in enumerate(kinds):
        groups[kind].append(i)
    return list(groups.values())
