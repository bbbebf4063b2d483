"""Forced alignment: the likeliest way for a model to say a given transcript."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.base import Search, Step
from asr_recipe.search.scorers import Scorer, TransducerScorer

BAND = 512  # places in the transcript that are kept at once; a clip has fewer, so it is aligned exactly
# Steers the band only. A path that lags has yet to pay for its tokens, and would otherwise look best.
CREDIT_PER_TOKEN = 3.5


class Alignment(Search):
    """Viterbi search of one row along a chain of places. The slots are a band that follows the best of them."""

    def __init__(self, scorer: Scorer, symbols: list[int], places_per_token: int) -> None:
        """Entering a place emits its symbol. The last token's places complete the transcript."""
        super().__init__(scorer)
        self.symbols, self.first_end = torch.tensor(symbols, device=scorer.device), len(symbols) - places_per_token
        self.width = min(len(symbols), BAND)
        self.slots = torch.arange(self.width, device=scorer.device)
        self.credit = CREDIT_PER_TOKEN / places_per_token * self.slots

    @abstractmethod
    def arcs(self, frame: Tensor, places: Tensor) -> Tensor:
        """[K, moves]: the log-probability of going on by 0, 1, ... places."""

    def start(self, rows: int) -> State:
        return {"score": torch.where(self.slots == 0, 0.0, -math.inf)[None], "places": self.slots[None]}

    def scores(self, state: State, final: bool) -> Tensor:
        return state["score"].where(state["places"] >= self.first_end * final, -math.inf)

    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        score, places = state["score"][0], state["places"][0]
        arcs = self.arcs(frame, places)
        moves = torch.arange(arcs.shape[1], device=arcs.device)
        off_centre = (score + self.credit).argmax() - self.width // 2
        shift = off_centre.clamp(0, len(moves)).minimum(len(self.symbols) - 1 - places[-1])
        sources = self.slots[:, None] + shift - moves
        inside = sources.clamp(0, self.width - 1)
        entering = arcs[inside, moves].where(sources == inside, -math.inf)
        score, move = (score[inside] + entering).max(1, keepdim=True)
        state.update(score=score.T, places=state["places"] + shift)
        token = self.symbols[state["places"]].where(move.T > 0, BLANK)
        yield Step(token, entering.gather(1, move).T, inside.gather(1, move).T - self.slots)


class TransducerAlignment(Alignment):
    scorer: TransducerScorer

    def __init__(self, scorer: TransducerScorer, tokens: list[int]) -> None:
        super().__init__(scorer, [BLANK, *tokens], places_per_token=1)
        history = torch.cat([scorer.start[0], self.symbols[1:]])
        self.predicted = scorer.predict(history.unfold(0, scorer.context_size, 1))
        self.choices = F.pad(self.symbols.roll(-1)[:, None], (1, 0), value=BLANK)

    def arcs(self, frame: Tensor, places: Tensor) -> Tensor:
        return self.scorer.join(frame, self.predicted[places]).gather(1, self.choices[places])


class CtcAlignment(Alignment):
    def __init__(self, scorer: Scorer, tokens: list[int]) -> None:
        super().__init__(
            scorer, [BLANK, *(symbol for token in tokens for symbol in (token, BLANK))], places_per_token=2
        )
        self.choices = F.pad(self.symbols, (0, 2), value=BLANK).unfold(0, 3, 1)
        self.forbidden = F.pad(self.choices[:, 2:] == self.choices[:, :1], (2, 0))  # skips go between unlike tokens

    def arcs(self, frame: Tensor, places: Tensor) -> Tensor:
        return frame[0, self.choices[places]].masked_fill(self.forbidden[places], -math.inf)
