"""The frame loop that every search shares."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.compiling import compiled_regions
from asr_recipe.features import length_mask
from asr_recipe.graphs import Graphed
from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.automaton import Automaton
from asr_recipe.search.hypothesis import EMISSION, Hypothesis
from asr_recipe.search.scorers import Scorer, TransducerScorer

BLOCK = 16  # frames searched at once. Rows that have ended leave only between blocks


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
        self.graphs: Graphed | None = None

    @abstractmethod
    def start(self, rows: int) -> State:
        """The state before the first frame. "score" [B, K] holds log-probabilities; "context" is the predictor's."""

    @abstractmethod
    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        """Replace the state's entries for one projected frame [B, ...], without reading a value from the device."""

    def scores(self, state: State, final: bool) -> Tensor:
        """[B, K], to rank the hypotheses by; minus infinity marks an empty slot."""
        return state["score"]

    def keep_only(self, state: State, slots: Tensor) -> State:
        """In each row, drop all hypotheses but the one in `slots` [B], which moves to slot 0. A -1 keeps them all."""
        return state

    def for_rows(self, searches: Sequence["Search"]) -> "Search":
        """This search for a batch whose rows each have their own, alike but for the automata."""
        return self

    def graphed(self) -> "Search":
        """This search with its step compiled, on a GPU, and each block of frames replayed as a CUDA graph."""
        block: Callable = partial(self._block, self._one_frame)
        if self.scorer.device.type == "cuda":  # the context lets every kind of search have its own compilation
            block = compiled_regions()(partial(self._block, torch.compile(self._one_frame)))
        graphed = copy.copy(self)
        graphed.graphs = Graphed(block, self.scorer.device)
        return graphed

    def advance(
        self,
        state: State,
        hypotheses: list[list[Hypothesis]],
        frames: Tensor,
        lengths: list[int],
        offsets: list[int],
        restarts: Tensor,
    ) -> tuple[State, list[list[Hypothesis]]]:
        """Search encoder frames [B, T, dim], whose `lengths` must not rise from row to row.

        `hypotheses` are each row's K hypotheses so far, and `offsets` the number of frames that they cover. Before
        each frame that `restarts` [B, T] marks, the predictor forgets its context.
        """
        run: Callable = self.graphs or partial(self._block, self._one_frame)
        on_host = np.array(lengths)
        state, blocks = {name: value.clone() for name, value in state.items()}, []
        ends = torch.from_numpy(on_host).to(frames.device, non_blocking=True)
        for start in range(0, lengths[0], BLOCK):
            rows, count = int((on_host > start).sum()), min(BLOCK, lengths[0] - start)
            shape = (rounded_up(rows), rounded_up(count)) if self.graphs else (rows, count)
            moved, steps = run(
                {name: padded(value[:rows], shape[0]) for name, value in state.items()},
                *(padded(each[:rows, start : start + count], *shape) for each in (frames, restarts)),
                padded((ends[:rows] - start).clamp(max=count), shape[0]),
            )
            for name, value in moved.items():
                state[name][:rows] = value[:rows]
            blocks.append([padded(column[:rows], len(lengths)) for column in steps])
        if isinstance(self.scorer, TransducerScorer):
            self.scorer.evaluations += sum(lengths) * self.width * self.steps_per_frame
        return state, self._extended(hypotheses, blocks, offsets) if blocks else hypotheses

    def _one_frame(self, state: State, frame: Tensor, restart: Tensor) -> tuple[State, list[Step]]:
        state = dict(state)
        if "context" in state and isinstance(self.scorer, TransducerScorer):
            state["context"] = self.scorer.restarted(state["context"], restart)
        steps = list(self.step(state, frame))
        return state, steps

    def _block(
        self, one_frame: Callable, state: State, frames: Tensor, restarts: Tensor, counts: Tensor
    ) -> tuple[State, list[Tensor]]:
        """Each row's state after its `counts` [B] frames, and the fields of its steps as [B, K, steps].

        Every row takes every frame: to undo the surplus at the end is cheaper than to mask each step.
        """
        states, steps = [state], []
        with torch.autocast(frames.device.type, enabled=False):
            # Time comes first, so that a frame's strides, which a compiled step depends on, are the same in any block.
            for frame, restart in zip(self.scorer.project(frames.transpose(0, 1).float()), restarts.T.contiguous()):
                state, taken = one_frame(state, frame, restart)
                states.append(state)
                steps += taken
        rows = torch.arange(len(counts), device=counts.device)
        inside = length_mask(counts * self.steps_per_frame, len(steps))[:, None]
        columns = [torch.stack(column, 2).masked_fill_(~inside, 0) for column in zip(*steps) if column[0] is not None]
        return {name: torch.stack([each[name] for each in states])[counts, rows] for name in state}, columns

    def _extended(
        self, hypotheses: list[list[Hypothesis]], blocks: list[list[Tensor]], offsets: list[int]
    ) -> list[list[Hypothesis]]:
        """Follow each hypothesis back through the steps. Only its tokens come to the host."""
        tokens, log_probs, *moved = (torch.cat(column, 2) for column in zip(*blocks))
        origins = [[0]] * len(hypotheses)
        if moved:
            # Each pass doubles how far back `slots` sees, until it has each final hypothesis's slot before every step.
            slots = F.pad(moved[0], (0, 1)) + torch.arange(self.width, device=tokens.device)[:, None]
            for span in (2**power for power in range(tokens.shape[2].bit_length())):
                slots[..., :-span] = slots[..., :-span].gather(1, slots[..., span:])
            tokens, log_probs = tokens.gather(1, slots[..., 1:]), log_probs.gather(1, slots[..., 1:])
            origins = slots[..., 0].tolist()

        places = (tokens != BLANK).flatten().nonzero()[:, 0]
        cell, step = np.divmod(places.cpu().numpy(), tokens.shape[2])
        emissions = np.empty(len(cell), EMISSION)
        emissions["token"], emissions["log_prob"] = (each.flatten()[places].cpu() for each in (tokens, log_probs))
        emissions["frame"] = step // self.steps_per_frame + np.asarray(offsets)[cell // self.width]
        ends = (np.bincount(cell, minlength=len(origins) * self.width).cumsum() * EMISSION.itemsize).tolist()
        packed = emissions.tobytes()
        runs = (packed[start:end] for start, end in zip([0, *ends], ends))
        return [
            [(run, before[origin]) if run else before[origin] for origin, run in zip(row, runs)]
            for before, row in zip(hypotheses, origins)
        ]


def rounded_up(size: int) -> int:
    """To 8, 12, 16, 24, 32, 48, ...: a graph holds one shape, so there must be few."""
    unit = 2 ** max(size.bit_length() - 2, 2)
    return max(8, -(-size // unit) * unit)


def padded(x: Tensor, *sizes: int) -> Tensor:
    """With zeros, until its first dimensions have these sizes."""
    if x.shape[: len(sizes)] == sizes:
        return x
    grown = x.new_zeros(*sizes, *x.shape[len(sizes) :])
    grown[tuple(map(slice, x.shape))] = x
    return grown
