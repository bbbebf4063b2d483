"""Beam searches over token sequences. Equal sequences are merged before pruning, so every slot holds a new one."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.automaton import Automaton, first_true, union
from asr_recipe.search.base import Search, Step
from asr_recipe.search.scorers import Scorer, TransducerScorer, extended_context

IMPOSSIBLE = -math.inf
SHORTLIST = 16  # automata weigh only this many of each hypothesis's likeliest next tokens, or the beam if it is wider
_HASH_FACTOR = 6364136223846793005  # a sequence is known by a polynomial hash that wraps around at 64 bits


class Choice(NamedTuple):
    """The hypotheses that go on, all [B, K]. A cell is slot * V + symbol."""

    parent: Tensor
    token: Tensor
    likeliest_cell: Tensor  # of two merged ways to a sequence, the one that gives its times
    merged_in: Tensor  # by the old slots: the log-probability that each got from its prefix


class BeamSearch(Search):
    """At most one token a frame. "score" is the model's log-probability, and "bonus" what the automata added.

    Hypotheses that share their last tokens and automaton states have the same future, so only the best of them can
    win. With `pooling`, a full beam gives that one the others' probability and frees their slots. That finds better
    transcripts, but forgets the runners-up that an n-best list needs.
    """

    log_prob_names: tuple[str, ...] = ("score",)

    def __init__(
        self, scorer: Scorer, width: int, automata: dict[str, Automaton] | None = None, pooling: bool = True
    ) -> None:
        super().__init__(scorer)
        self.width, self.automata, self.pooling = width, automata or {}, pooling
        self.slots = torch.arange(width, device=scorer.device)
        self.earlier = self.slots < self.slots[:, None]

    def start(self, rows: int) -> State:
        zeros = self.slots.new_zeros(rows, self.width)
        return {
            "score": torch.where(self.slots == 0, 0.0, IMPOSSIBLE).repeat(rows, 1),
            "bonus": zeros.float(),
            "hash": zeros + 1,
            "last": zeros + BLANK,
            **dict.fromkeys(self.automata, zeros),
        }

    def scores(self, state: State, final: bool) -> Tensor:
        ends = [automaton.end(state[name]) for name, automaton in self.automata.items()] if final else []
        return sum(ends, state["score"] + state["bonus"])

    def keep_only(self, state: State, slots: Tensor) -> State:
        order = (self.slots + slots.clamp(min=0)[:, None]) % self.width
        rows, kept = torch.arange(len(slots), device=slots.device)[:, None], (self.slots == 0) | (slots < 0)[:, None]
        state = {name: value[rows, order] for name, value in state.items()}
        return state | {name: state[name].where(kept, IMPOSSIBLE) for name in self.log_prob_names}

    def for_rows(self, searches: Sequence[Search]) -> Search:
        if len(set(searches)) == 1:
            return self
        joined = copy.copy(self)
        joined.automata = {name: union(tuple(search.automata[name] for search in searches)) for name in self.automata}
        joined.graphs = None  # they would last only until the company changes
        return joined

    def _pool(self, state: State, context: Tensor) -> None:
        future = torch.cat([context, *(state[name][..., None] for name in self.automata)], dim=-1)
        alike = (future[:, :, None] == future[:, None]).all(-1)
        outdone = (alike & self.earlier).any(-1, keepdim=True)  # slots are in order of rank
        full = state["score"][:, -1:] > IMPOSSIBLE
        shares = (state["bonus"][:, None] - state["bonus"][:, :, None]).where(alike & ~outdone, IMPOSSIBLE)
        for name in self.log_prob_names:
            state[name] = (state[name][:, None] + shares).logsumexp(-1).where(full, state[name])

    def _choose(self, state: State, scores: Tensor) -> Choice:
        """Move the state on, given the log-probabilities [B, K, V] of each hypothesis and symbol. Blank means stay."""
        size = scores.shape[-1]
        merged_in, likeliest = self._merge(state, scores)
        cell = self._prune_with_automata(state, scores) if self.automata else scores.flatten(1).topk(self.width).indices
        parent, token = cell // size, cell % size
        stays, old_hash = token == BLANK, state["hash"].gather(1, parent)
        state.update(
            score=scores.flatten(1).gather(1, cell),
            hash=torch.where(stays, old_hash, old_hash * _HASH_FACTOR + token),
            last=torch.where(stays, state["last"].gather(1, parent), token),
        )
        return Choice(parent, token, torch.where(stays, likeliest.gather(1, parent), cell), merged_in)

    def _merge(self, state: State, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Where one hypothesis plus a token spells another, move that probability to the other's blank, in place."""
        last, alive = state["last"], state["score"] > IMPOSSIBLE
        spells = (state["hash"] - last)[:, :, None] == (state["hash"] * _HASH_FACTOR)[:, None]
        has_prefix, prefix = first_true(spells & alive[:, :, None] & alive[:, None])
        own = self.slots * scores.shape[-1] + BLANK
        cell = torch.where(has_prefix, prefix * scores.shape[-1] + last, own)
        merged_in = scores.flatten(1).gather(1, cell).where(has_prefix, IMPOSSIBLE)
        likeliest = torch.where(merged_in > scores[..., BLANK], cell, own)
        merged = torch.logaddexp(scores[..., BLANK], merged_in)
        scores.flatten(1).scatter_(1, cell, IMPOSSIBLE)
        scores[..., BLANK] = merged
        return merged_in, likeliest

    def _prune_with_automata(self, state: State, scores: Tensor) -> Tensor:
        size = scores.shape[-1]
        tokens = scores[..., 1:].topk(min(max(SHORTLIST, self.width), size - 1), sorted=False).indices + 1
        steps = {name: automaton.step(state[name], tokens) for name, automaton in self.automata.items()}
        symbols = F.pad(tokens, (1, 0), value=BLANK)
        bonus = state["bonus"][..., None] + sum(F.pad(weights, (1, 0)) for weights, _ in steps.values())
        kept = (scores.gather(2, symbols) + bonus).flatten(1).topk(self.width).indices
        for name, (_, targets) in steps.items():
            state[name] = torch.cat([state[name][..., None], targets], dim=2).flatten(1).gather(1, kept)
        state["bonus"] = bonus.flatten(1).gather(1, kept)
        return (self.slots[:, None] * size + symbols).flatten(1).gather(1, kept)


class TransducerBeam(BeamSearch):
    scorer: TransducerScorer

    def start(self, rows: int) -> State:
        return super().start(rows) | {"context": self.scorer.start.repeat(rows, self.width, 1)}

    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        if self.pooling:
            self._pool(state, state["context"])
        log_probs = self.scorer.join(frame[:, None], self.scorer.predict(state["context"]))
        parent, token, cell, _ = self._choose(state, state["score"][..., None] + log_probs)
        context, size = state["context"].gather(1, parent[..., None].expand_as(state["context"])), log_probs.shape[-1]
        state["context"] = extended_context(context, token[..., None])
        yield Step(cell % size, log_probs.flatten(1).gather(1, cell), cell // size - self.slots)


class CtcBeam(BeamSearch):
    """Prefix search: a score is split between the alignments that end in a blank and those that end in the token."""

    log_prob_names = ("score", "in_blank", "in_token")

    def start(self, rows: int) -> State:
        state = super().start(rows)
        return state | {"in_blank": state["score"], "in_token": torch.full_like(state["score"], IMPOSSIBLE)}

    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        last = state["last"][..., None]
        if self.pooling:
            self._pool(state, last)
        again = frame.gather(1, state["last"])
        in_blank, in_token = state["score"] + frame[:, BLANK, None], state["in_token"] + again
        scores = state["score"][..., None] + frame[:, None]
        scores.scatter_(2, last, (state["in_blank"] + again)[..., None])  # a doubled token needs a blank between
        scores[..., BLANK] = torch.logaddexp(in_blank, in_token)
        parent, token, cell, merged_in = self._choose(state, scores)
        stays, size = token == BLANK, frame.shape[-1]
        state["in_blank"] = in_blank.gather(1, parent).where(stays, IMPOSSIBLE)
        state["in_token"] = torch.logaddexp(in_token, merged_in).gather(1, parent).where(stays, state["score"])
        yield Step(cell % size, frame.gather(1, cell % size), cell // size - self.slots)
