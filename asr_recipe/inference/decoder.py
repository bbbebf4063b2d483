"""Whole utterances through the encoder and a search, in batches of bounded size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields

import torch
from torch import Tensor

from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS, PADDING
from asr_recipe.inference.engine import Engine
from asr_recipe.inference.result import KnownText, Result
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.search.hypothesis import EMPTY, Hypothesis
from asr_recipe.search.options import DecodeOptions
from asr_recipe.search.rescoring import second_pass_scores
from asr_recipe.search.restarts import restarts
from asr_recipe.search.scorers import CtcScorer
from asr_recipe.text.tokenizer import Tokenizer

TAIL_FRAMES = 30  # of padding after a causal model's input, in which it emits the last word
# Seconds in a batch, padding included. A CPU is fastest when the encoder's tensors fit its caches; a GPU needs enough
# work to outlast the host's launches. A search is a loop of small steps, so it wants many more rows on any device.
ENCODER_SECONDS = {"cpu": 10, "accelerator": 1000, "fast": 2000}
SEARCH_SECONDS = {"cpu": 600, "accelerator": 8000, "fast": 8000}
SECONDS_PER_GIGABYTE = 60  # of a GPU's memory; Zipformer-M then needs about a third of it


class Decoder:
    """A model with its options checked and its search built."""

    def __init__(
        self, model: AsrModel, tokenizer: Tokenizer, options: DecodeOptions, engine: Engine | None = None
    ) -> None:
        self.model, self.tokenizer, self.options, self.engine = model, tokenizer, options, engine or Engine()
        self.chunking = options.chunking(model)
        self.device, self.frame_seconds = next(model.parameters()).device, model.encoder.frame_seconds
        with torch.autocast(self.device.type, enabled=False):  # a caller's autocast is for the encoder alone
            search = options.search(model, tokenizer, self.engine.shared)
        # Searches of one kind differ at most in which hotwords they have.
        settings = (getattr(options, field.name) for field in fields(options) if field.name != "hotwords")
        self.kind = *settings, search.automata.get("lm"), "hotwords" in search.automata
        key = self.kind, search.automata.get("hotwords")
        self.search = self.engine.shared(key, search.graphed if self.engine.fast else lambda: search)
        self.tail = TAIL_FRAMES * model.config.causal
        self.rescores = options.method == "rescore"
        kind = "cpu" if self.device.type == "cpu" else "fast" if self.engine.fast else "accelerator"
        self.encoder_seconds, self.search_seconds = ENCODER_SECONDS[kind], SEARCH_SECONDS[kind]
        if self.device.type == "cuda":
            gigabytes = torch.cuda.get_device_properties(self.device).total_memory >> 30
            self.encoder_seconds = min(self.encoder_seconds, SECONDS_PER_GIGABYTE * gigabytes)

    @torch.inference_mode()
    def decode(
        self, features: Sequence[Tensor], starts: Sequence[int], ends: Sequence[float], tails: Sequence[int]
    ) -> list[Result]:
        """Utterances [T, 80], with the encoder frame at which each starts, the second at which it ends and its tail."""
        search, encoder, results = self.search, self.model.encoder, {}
        lengths = [len(row) + tail for row, tail in zip(features, tails)]
        for rows in batches(lengths, self.search_seconds * FRAMES_PER_SECOND):
            empty, offsets = [[EMPTY] * search.width] * len(rows), [starts[i] for i in rows]
            with self.engine.lock:
                frames, counts, marks = self.encode([features[i] for i in rows], [tails[i] for i in rows])
                state, hypotheses = search.advance(search.start(len(rows)), empty, frames, counts, offsets, marks)
            scores = search.scores(state, final=True)
            if self.rescores:
                heard = [row[: max(encoder.output_frames(len(features[i])), 0)] for i, row in zip(rows, frames)]
                scores = scores + torch.stack(list(map(self.second_pass, heard, offsets, hypotheses, scores)))
            for i, row, row_scores in zip(rows, hypotheses, scores.tolist()):
                results[i] = self.result(row, row_scores, ends[i])
        return [results[i] for i in range(len(features))]

    @torch.inference_mode()
    def encode(self, features: Sequence[Tensor], tails: Sequence[int]) -> tuple[Tensor, list[int], Tensor]:
        """Utterances [T, 80], longest first, to frames [B, T', dim], their counts, and the search's restarts [B, T'].

        Each is lengthened by its tail of padding. One that is too short for a frame of its own gets none.
        """
        encoder = self.model.encoder
        lengths = [len(row) + tail for row, tail in zip(features, tails) if encoder.output_frames(len(row)) > 0]
        counts = [encoder.output_frames(length) for length in lengths] + [0] * (len(features) - len(lengths))
        frames = torch.zeros(len(features), counts[0], encoder.dim, device=self.device)
        marks = frames.new_zeros(frames.shape[:2], dtype=torch.bool)
        filler = features[0].new_full((len(features[0]) + tails[0], NUM_BINS), PADDING)
        on_device = torch.tensor(lengths, device=self.device)
        for batch in batches(lengths, self.encoder_seconds * FRAMES_PER_SECOND):
            rows, longest, count = slice(batch[0], batch[-1] + 1), lengths[batch[0]], counts[batch[0]]
            # Unlike pad_sequence, this is not one copy for each row.
            inputs = torch.cat([part for row in features[rows] for part in (row, filler[len(row) : longest])])
            inputs = inputs.view(-1, longest, NUM_BINS).to(self.device, torch.float32)
            # A single row, or a very short one, would be compiled as a case of its own.
            with self.engine.encoding(self.device, learn=len(batch) > 1 and longest > FRAMES_PER_SECOND):
                frames[rows, :count], _ = self.model.encode(inputs, on_device[rows], self.chunking)
            marks[rows, :count] = restarts(inputs, count)
        return frames, counts, marks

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
        known: KnownText | None = None,
    ) -> Result:
        """The best hypothesis, with its runners-up."""

        def of(slot: int, runners_up: Sequence[Result] = ()) -> Result:
            spans = ((hypotheses[slot], after),)
            return Result(spans, self.tokenizer, self.frame_seconds, scores[slot], duration, final, runners_up, known)

        if self.options.nbest == 1:
            return of(scores.index(max(scores)))
        first, *others = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self.options.nbest]
        return of(first, [of(slot) for slot in others if scores[slot] > -math.inf])


def batches(lengths: Sequence[int], limit: float) -> Iterator[list[int]]:
    """Indices, longest first, in groups whose padded lengths add up to at most `limit`."""
    order, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
    while start < len(order):
        count = max(1, int(limit) // max(lengths[order[start]], 1))
        yield order[start : start + count]
        start += count
