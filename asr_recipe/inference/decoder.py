"""Whole utterances through the encoder and a search, in batches of bounded size."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.features import FRAMES_PER_SECOND, PADDING
from asr_recipe.inference.result import Result, Span, ranked
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.search.base import Hypothesis
from asr_recipe.search.options import DecodeOptions
from asr_recipe.search.rescoring import second_pass_scores
from asr_recipe.search.scorers import CtcScorer
from asr_recipe.text.tokenizer import Tokenizer

TAIL_FRAMES = 30  # of padding after a causal model's input, in which it emits the last word
# Seconds in a batch, padding included. A CPU is fastest when the encoder's tensors fit its caches. A search is a
# loop of small steps, so it wants many more rows on any device.
ENCODER_SECONDS = {"cpu": 10, "accelerator": 1000}
SEARCH_SECONDS = {"cpu": 600, "accelerator": 8000}


class Decoder:
    """A model with its options checked and its search built."""

    def __init__(self, model: AsrModel, tokenizer: Tokenizer, options: DecodeOptions, streaming: bool = False) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.chunking = options.chunking(model, streaming)
        self.device, self.frame_seconds = next(model.parameters()).device, model.encoder.frame_seconds
        with torch.autocast(self.device.type, enabled=False):  # a caller's autocast is for the encoder alone
            self.search = options.search(model, tokenizer)
        self.rescores = options.method == "rescore"
        kind = "cpu" if self.device.type == "cpu" else "accelerator"
        self.encoder_seconds, self.search_seconds = ENCODER_SECONDS[kind], SEARCH_SECONDS[kind]

    @torch.inference_mode()
    def decode(self, features: Sequence[Tensor], starts: Sequence[int], ends: Sequence[float]) -> list[Result]:
        """Utterances [T, 80], with the encoder frame at which each starts and the second at which it ends."""
        results: dict[int, Result] = {}
        for rows in _batches(features, self.search_seconds):
            frames = self.encode([features[i] for i in rows])
            state, hypotheses = self.search.advance(
                self.search.start(len(rows)),
                [[Hypothesis()] * self.search.width] * len(rows),
                pad_sequence(frames, batch_first=True),
                [len(row) for row in frames],
                [starts[i] for i in rows],
            )
            scores = self.search.scores(state, final=True)
            if self.rescores:
                heard = [row[: self.model.encoder.output_frames(len(features[i]))] for i, row in zip(rows, frames)]
                each = zip(heard, [starts[i] for i in rows], hypotheses, scores)
                scores = scores + torch.stack([self.second_pass(*utterance) for utterance in each])
            for i, row, row_scores in zip(rows, hypotheses, scores.tolist()):
                results[i] = self.result(row, row_scores, ends[i])
        return [results[i] for i in range(len(features))]

    @torch.inference_mode()
    def encode(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Utterances [T, 80] to their frames [T', dim]. One that is too short for a frame of its own gets none."""
        frames: dict[int, Tensor] = {}
        output_frames, tail = self.model.encoder.output_frames, TAIL_FRAMES * self.model.config.causal
        for rows in _batches(features, self.encoder_seconds):
            lengths = [len(features[i]) for i in rows]
            batch = pad_sequence([features[i] for i in rows], batch_first=True, padding_value=PADDING)
            batch = F.pad(batch.to(self.device, torch.float32), (0, 0, 0, tail), value=PADDING)
            encoded, _ = self.model.encode(batch, torch.tensor(lengths, device=self.device) + tail, self.chunking)
            for i, row, length in zip(rows, encoded, lengths):
                frames[i] = row[: output_frames(length + tail) if output_frames(length) > 0 else 0]
        return [frames[i] for i in range(len(features))]

    def second_pass(
        self, frames: Tensor, start: int, hypotheses: list[Hypothesis], scores: Tensor, after: Hypothesis | None = None
    ) -> Tensor:
        """What rescoring adds to one utterance's `scores` [K]; see `second_pass_scores`."""
        with_ctc = self.model.config.ctc and not isinstance(self.search.scorer, CtcScorer)  # or it has spoken already
        added = second_pass_scores(self.model, with_ctc, frames, start, hypotheses, scores, after)
        return self.options.rescore_weight * added

    def result(
        self,
        hypotheses: list[Hypothesis],
        scores: list[float],
        duration: float,
        final: bool = True,
        after: Hypothesis | None = None,
    ) -> Result:
        results = [
            Result([Span(hypothesis, after)], self.tokenizer, self.frame_seconds, score, duration, final)
            for hypothesis, score in zip(hypotheses, scores)
        ]
        return ranked(results, self.options.nbest)


def _batches(features: Sequence[Tensor], seconds: float) -> Iterator[list[int]]:
    """Indices, longest first."""
    order = sorted(range(len(features)), key=lambda i: -len(features[i]))
    while order:
        count = max(1, int(seconds * FRAMES_PER_SECOND) // max(len(features[order[0]]), 1))
        yield order[:count]
        del order[:count]
