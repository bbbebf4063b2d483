"""The frame loop that every search shares, and the hypotheses that it leaves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.automaton import Automaton
from asr_recipe.search.scorers import Scorer

BLOCK = 64  # frames projected at once, which bounds memory with a large vocabulary


class Emission(NamedTuple):
    token: int
    frame: int
    log_prob: float


class Hypothesis(NamedTuple):
    """A hypothesis's tokens as a chain of runs. Hypotheses share their past, so extending one takes constant time."""

    run: Sequence[tuple[int, int, float]] = ()  # the fields of `Emission`
    previous: "Hypothesis | None" = None

    def emissions(self, after: "Hypothesis | None" = None) -> list[Emission]:
        """From the start, or from an earlier link of this chain."""
        runs = []
        link: Hypothesis | None = self
        while link is not None and link is not after:
            runs.append(link.run)
            link = link.previous
        return [Emission(*fields) for run in reversed(runs) for fields in run]


class Step(NamedTuple):
    """What each of K hypotheses did, all [B, K]. Zeros mean nothing: it kept its slot and emitted no token."""

    token: Tensor
    log_prob: Tensor
    moved: Tensor | None = None  # its parent's slot less its own; None in a search with one hypothesis


class Search(ABC):
    """A state machine over a batch. The state is named tensors, batch first, so rows can join and leave."""

    width = 1  # K, the hypotheses of each row
    steps_per_frame = 1

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.automata: dict[str, Automaton] = {}

    @abstractmethod
    def start(self, rows: int) -> State:
        """The state before the first frame. Its "score" [B, K] holds log-probabilities."""

    @abstractmethod
    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        """Move the state over one projected frame [B, ...], without reading a value from the device."""

    def scores(self, state: State, final: bool) -> Tensor:
        """[B, K], to rank the hypotheses by; minus infinity marks an empty slot."""
        return state["score"]

    def keep_only(self, state: State, slot: int) -> State:
        """Drop every hypothesis but one, which moves to slot 0."""
        return state

    def for_rows(self, searches: Sequence["Search"]) -> "Search":
        """This search for a batch whose rows each have their own, alike but for the automata."""
        return self

    def advance(
        self, state: State, hypotheses: list[list[Hypothesis]], frames: Tensor, lengths: list[int], offsets: list[int]
    ) -> tuple[State, list[list[Hypothesis]]]:
        """Search encoder frames [B, T, dim], whose `lengths` must not rise from row to row.

        `hypotheses` are each row's K hypotheses so far, and `offsets` the number of frames that they cover.
        """
        steps: list[Step] = []
        ended: list[State] = []
        state, rows = dict(state), len(lengths)
        with torch.autocast(frames.device.type, enabled=False):
            for start in range(0, lengths[0], BLOCK):
                block = self.scorer.project(frames[:rows, start : min(start + BLOCK, lengths[0])].float())
                for t, frame in enumerate(block.unbind(1), start):
                    if lengths[rows - 1] <= t:
                        rows = sum(length > t for length in lengths)
                        ended.append({name: value[rows:] for name, value in state.items()})
                        state = {name: value[:rows] for name, value in state.items()}
                    steps.extend(self.step(state, frame[:rows]))
        if ended:
            state = {name: torch.cat([part[name] for part in (state, *reversed(ended))]) for name in state}
        return state, self._extended(hypotheses, steps, offsets) if steps else hypotheses

    def _extended(
        self, hypotheses: list[list[Hypothesis]], steps: list[Step], offsets: list[int]
    ) -> list[list[Hypothesis]]:
        """Follow each hypothesis back through the steps, on the host."""
        columns = [column for column in zip(*steps) if column[0] is not None]
        tokens, log_probs, *moved = (pad_sequence(list(column), batch_first=True).cpu().numpy() for column in columns)
        rows = np.arange(tokens.shape[1])[:, None]
        slots = np.tile(np.arange(self.width), (len(rows), 1))
        for t in reversed(range(len(steps) if moved else 0)):
            tokens[t], log_probs[t] = tokens[t][rows, slots], log_probs[t][rows, slots]
            slots += moved[0][t][rows, slots]

        row, slot, step = np.nonzero(tokens.transpose(1, 2, 0) != BLANK)
        frames = step // self.steps_per_frame + np.asarray(offsets)[row]
        emissions = list(zip(tokens[step, row, slot].tolist(), frames.tolist(), log_probs[step, row, slot].tolist()))
        ends = np.bincount(row * self.width + slot, minlength=slots.size).cumsum().tolist()
        runs = (emissions[start:end] for start, end in zip([0, *ends], ends))
        extended = [
            [Hypothesis(run, before[origin]) if run else before[origin] for origin, run in zip(origins, runs)]
            for before, origins in zip(hypotheses, slots.tolist())
        ]
        return extended + hypotheses[len(extended) :]  # rows without frames took no step
