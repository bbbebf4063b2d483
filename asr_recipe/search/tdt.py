"""Greedy search of a token-and-duration transducer, which evaluates the joiner only on the frames that it stops at."""

import numpy as np
import torch
from torch import Tensor

from asr_recipe.model.heads import BLANK
from asr_recipe.model.streaming import State
from asr_recipe.search.greedy import TransducerGreedy
from asr_recipe.search.hypothesis import EMISSION, Hypothesis
from asr_recipe.search.scorers import TdtScorer, extended_context

MOST_TOKENS_PER_FRAME = 8  # only a model that is stuck reaches this


class TdtGreedy(TransducerGreedy):
    """Each row keeps its own time, so this has its own loop, which reads every step's choices on the host."""

    scorer: TdtScorer

    def start(self, rows: int) -> State:
        """The state's "ahead" is how far the last skip went past the frames so far."""
        return super().start(rows) | {"ahead": torch.zeros(rows, dtype=torch.int64, device=self.scorer.device)}

    def advance(
        self,
        state: State,
        hypotheses: list[list[Hypothesis]],
        frames: Tensor,
        lengths: list[int],
        offsets: list[int],
        restarts: Tensor,
    ) -> tuple[State, list[list[Hypothesis]]]:
        scorer, context, score = self.scorer, state["context"].clone(), state["score"].clone()
        times, stays = state["ahead"].tolist(), [0] * len(lengths)
        runs: list[list[tuple[int, int, float]]] = [[] for _ in lengths]
        pending, numbers = restarts.clone(), torch.arange(frames.shape[1], device=scorer.device)
        with torch.autocast(frames.device.type, enabled=False):
            projected = scorer.project(frames.float())
            while active := [row for row, length in enumerate(lengths) if times[row] < length]:
                rows, at = torch.tensor([active, [times[row] for row in active]], device=scorer.device)
                due = pending[rows] & (numbers <= at[:, None])  # also the restarts on frames that were skipped
                before = scorer.restarted(context[rows], due.any(1))
                pending[rows] ^= due
                scorer.evaluations += len(active)
                log_probs, choices = scorer.join_with_duration(projected[rows, at], scorer.predict(before))
                log_probs, tokens = log_probs.max(-1, keepdim=True)
                context[rows] = extended_context(before, tokens)
                score.index_add_(0, rows, log_probs)
                for row, [token], [log_prob], choice in zip(
                    active, tokens.tolist(), log_probs.tolist(), choices.tolist()
                ):
                    if token != BLANK:
                        runs[row].append((token, offsets[row] + times[row], log_prob))
                    must_move = token == BLANK or stays[row] + 1 == MOST_TOKENS_PER_FRAME
                    skip = max(scorer.durations[choice], must_move)
                    times[row], stays[row] = times[row] + skip, 0 if skip else stays[row] + 1
        ahead = state["ahead"].new_tensor([time - length for time, length in zip(times, lengths)])
        packed = (np.array(run, EMISSION).tobytes() for run in runs)
        extended = [[(run, last) if run else last] for run, [last] in zip(packed, hypotheses)]
        return {"context": scorer.restarted(context, pending.any(1)), "score": score, "ahead": ahead}, extended
