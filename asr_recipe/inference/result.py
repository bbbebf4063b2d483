"""What recognition returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from asr_recipe.search.base import Emission, Hypothesis
from asr_recipe.text.policy import join_words
from asr_recipe.text.tokenizer import Tokenizer

WORD_TAIL = 0.24  # seconds that a word lasts from its last token, unless the next word or the audio's end comes first


@dataclass(frozen=True)
class Word:
    text: str
    start: float  # seconds, like the other times
    end: float
    confidence: float  # the geometric mean of its tokens' probabilities
    emitted: float  # the frame that gave its last token, which a causal model may put just after the audio's end


class Span(NamedTuple):
    """The tokens of a hypothesis, from the start or from an earlier link of it. No word crosses two spans."""

    hypothesis: Hypothesis
    after: Hypothesis | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A transcript. Its text and words are worked out on first use, so a partial result that nobody reads is free."""

    _spans: Sequence[Span]
    _tokenizer: Tokenizer
    _frame_seconds: float
    score: float  # the log-probability, with what hotwords and a language model added
    duration: float  # seconds of audio
    final: bool = True
    _runners_up: Sequence["Result"] = ()

    @property
    def alternatives(self) -> list["Result"]:
        """Up to `nbest` hypotheses, best first, so this one leads."""
        return [self, *self._runners_up]

    @cached_property
    def token_ids(self) -> list[int]:
        return [emission.token for span in self._emissions for emission in span]

    @cached_property
    def token_frames(self) -> list[int]:
        """The encoder frame that emitted each token."""
        return [emission.frame for span in self._emissions for emission in span]

    @cached_property
    def text(self) -> str:
        return join_words(filter(None, (self._tokenizer.decode(_tokens(span)) for span in self._emissions)))

    @cached_property
    def words(self) -> list[Word]:
        """In order, without overlaps and inside the audio."""
        spelled = [
            (text, span[first:last])
            for span in self._emissions
            for text, first, last in self._tokenizer.word_spans(_tokens(span))
        ]
        words, limit = [], self.duration
        for text, emissions in reversed(spelled):
            emitted = emissions[-1].frame * self._frame_seconds
            end = min(emitted + WORD_TAIL, limit)
            limit = start = max(0.0, min(emissions[0].frame * self._frame_seconds, end - self._frame_seconds))
            confidence = math.exp(sum(emission.log_prob for emission in emissions) / len(emissions))
            words.append(Word(text, _rounded_down(start), _rounded_down(end), confidence, _rounded_down(emitted)))
        return words[::-1]

    @cached_property
    def _emissions(self) -> list[list[Emission]]:
        spans = [hypothesis.emissions(after) for hypothesis, after in self._spans]
        if not self.final:
            del spans[-1][self._tokenizer.partial_length(_tokens(spans[-1])) :]
        return spans

    def __repr__(self) -> str:
        return f"Result(text={self.text!r}, score={self.score:.2f}, final={self.final})"


def ranked(results: list[Result], nbest: int) -> Result:
    """The best, with its runners-up."""
    best, *others = sorted(results, key=lambda result: -result.score)[:nbest]
    return replace(best, _runners_up=[other for other in others if other.score > -math.inf])


def joined(parts: list[Result], nbest: int) -> Result:
    """The results of a recording's pieces as one."""
    whole = [replace(parts[-1], _spans=[], score=0.0, _runners_up=())]
    for part in parts:
        pairs = [(before, result) for before in whole for result in part.alternatives]
        pairs.sort(key=lambda pair: -pair[0].score - pair[1].score)
        whole = [replace(a, _spans=[*a._spans, *b._spans], score=a.score + b.score) for a, b in pairs[:nbest]]
    return ranked(whole, nbest)


def _tokens(emissions: list[Emission]) -> list[int]:
    return [emission.token for emission in emissions]


def _rounded_down(seconds: float) -> float:
    """To milliseconds; rounding up could leave the audio."""
    return math.floor(seconds * 1000 + 1e-6) / 1000
