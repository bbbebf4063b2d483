"""Weighted token automata, the one form in which a beam search takes hotwords and language models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.model.heads import BLANK

ROOT = 0
END = BLANK  # no hypothesis holds a blank, so its arcs weigh the end of the utterance


@dataclass(frozen=True, eq=False)
class Automaton:
    """Deterministic, with back-off: a state without an arc for a token pays a weight and asks a shorter state.

    Arcs are kept sparse and sorted, so memory follows their number and not states times vocabulary.
    """

    vocab_size: int
    keys: Tensor  # [arcs]: state * vocab_size + token, rising
    weights: Tensor  # [arcs]
    targets: Tensor  # [arcs]
    chains: Tensor  # [states, depth]: each state and then those that it backs off to, the last of them repeated
    chain_weights: Tensor  # [states, depth]: the cost of getting there
    starts: Tensor  # [1, 1], or [rows, 1] for a union

    @staticmethod
    def build(
        vocab_size: int,
        arcs: Mapping[tuple[int, int], tuple[float, int]],
        backoffs: Sequence[tuple[float, int]],
        start: int,
        device: torch.device,
    ) -> "Automaton":
        """`arcs` maps (state, token) to (weight, target), and each state has a back-off (weight, target).

        Every back-off leads on to `ROOT`, which needs an arc for every token.
        """
        keys, order = torch.tensor([state * vocab_size + token for state, token in arcs]).sort()
        weights, targets = (torch.tensor(column)[order] for column in zip(*arcs.values()))
        backoff_weights, backoff_targets = (torch.tensor(column) for column in zip(*backoffs))
        chains, chain_weights = [torch.arange(len(backoffs))], [torch.zeros(len(backoffs))]
        while (chains[-1] != ROOT).any():
            chain_weights.append(chain_weights[-1] + backoff_weights[chains[-1]])
            chains.append(backoff_targets[chains[-1]])
        tables = keys, weights, targets, torch.stack(chains, 1), torch.stack(chain_weights, 1), torch.tensor([[start]])
        return Automaton(vocab_size, *(table.to(device) for table in tables))

    def step(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From states [B, K], the weight and the target of each of the tokens [B, K, M].

        Callers count states from their row's start, so that they begin at 0 and stay valid in any union.
        """
        starts = self.starts[: len(states)]
        states = states + starts
        wanted = self.chains[states][..., None, :] * self.vocab_size + tokens[..., None]
        arcs = torch.searchsorted(self.keys, wanted).clamp_(max=len(self.keys) - 1)
        _, level = first_true(self.keys[arcs] == wanted)
        arc = arcs.gather(-1, level[..., None])[..., 0]
        return self.weights[arc] + self.chain_weights[states].gather(-1, level), self.targets[arc] - starts[..., None]

    def end(self, states: Tensor) -> Tensor:
        return self.step(states, torch.full_like(states, END)[..., None])[0][..., 0]


def first_true(flags: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: whether any is true, and the place of the first."""
    found, place = flags.int().max(-1)  # of booleans, PyTorch 2.11's compiler can give a GPU the wrong place
    return found.bool(), place


@lru_cache(maxsize=4)  # streams keep their company for many chunks
def union(automata: tuple[Automaton, ...]) -> Automaton:
    """One automaton for a batch whose rows each have their own."""
    distinct = list(dict.fromkeys(automata))
    if len(distinct) == 1:
        return distinct[0]
    shifts = dict(zip(distinct, accumulate((len(part.chains) for part in distinct), initial=0)))
    size, depth = distinct[0].vocab_size, max(part.chains.shape[1] for part in distinct)

    def deepened(table: Tensor) -> Tensor:
        return F.pad(table, (0, depth - table.shape[1]))

    return Automaton(
        size,
        torch.cat([part.keys + shift * size for part, shift in shifts.items()]),
        torch.cat([part.weights for part in distinct]),
        torch.cat([part.targets + shift for part, shift in shifts.items()]),
        torch.cat([deepened(part.chains) + shift for part, shift in shifts.items()]),
        torch.cat([deepened(part.chain_weights) for part in distinct]),
        torch.cat([part.starts + shifts[part] for part in automata]),
    )
