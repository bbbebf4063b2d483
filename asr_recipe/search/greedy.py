"""Greedy searches: the likeliest symbol at each step."""

from collections.abc import Iterator

import torch
from torch import Tensor

from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.base import Search, Step
from asr_recipe.search.scorers import TransducerScorer, extended_context


class TransducerGreedy(Search):
    scorer: TransducerScorer

    def __init__(self, scorer: TransducerScorer, max_symbols_per_frame: int = 1) -> None:
        super().__init__(scorer)
        self.steps_per_frame = max_symbols_per_frame

    def start(self, rows: int) -> State:
        return {"context": self.scorer.start.repeat(rows, 1), "score": torch.zeros(rows, 1, device=self.scorer.device)}

    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        token = None
        for _ in range(self.steps_per_frame):
            before = token
            log_prob, token = self.scorer.join(frame, self.scorer.predict(state["context"])).max(-1, keepdim=True)
            if before is not None:  # a row that chose blank has left this frame
                log_prob, token = log_prob * (before != BLANK), token * (before != BLANK)
            state.update(context=extended_context(state["context"], token), score=state["score"] + log_prob)
            yield Step(token, log_prob)


class CtcGreedy(Search):
    def start(self, rows: int) -> State:
        score = torch.zeros(rows, 1, device=self.scorer.device)
        return {"last": torch.full_like(score, BLANK, dtype=torch.int64), "score": score}

    def step(self, state: State, frame: Tensor) -> Iterator[Step]:
        log_prob, symbol = frame.max(-1, keepdim=True)
        token = symbol.masked_fill(symbol == state["last"], BLANK)
        state.update(last=symbol, score=state["score"] + log_prob)
        yield Step(token, log_prob)
