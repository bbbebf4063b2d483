"""What recognition returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from asr_recipe.search.hypothesis import Hypothesis, emissions, last_frame
from asr_recipe.text.policy import join_words
from asr_recipe.text.tokenizer import Tokenizer

WORD_TAIL = 0.24  # seconds that a word lasts from its last token, unless the next word or the audio's end comes first
WORD_GAP = 75  # frames, 3 s: after so long a token begins a word, whatever its spelling
# The tokens of a hypothesis, from the start or from an earlier link of it. No word crosses two spans.
Span = tuple[Hypothesis, Hypothesis | None]


@dataclass(frozen=True)
class Word:
    text: str
    start: float  # seconds, like the other times
    end: float
    confidence: float  # the geometric mean of its tokens' probabilities
    emitted: float  # the frame that gave its last token, which a causal model may put just after the audio's end


class KnownText(NamedTuple):
    """A stream's text up to a link of its hypotheses, so that a partial result spells only what has come since."""

    text: str = ""
    link: Hypothesis | None = None

    def up_to(self, hypothesis: Hypothesis, tokenizer: Tokenizer) -> "KnownText":
        """Its link is None if the hypothesis ends inside a character."""
        emitted = emissions(hypothesis, self.link)
        whole = tokenizer.partial_length(_tokens(emitted))
        text, before = self.text, last_frame(self.link) if self.link and self.link[0] else 0
        for i, run in enumerate(_between_gaps(emitted[:whole], WORD_GAP, before)):
            text = tokenizer.continued(f"{text.rstrip(' ')} " if i else text, _tokens(run))
        return KnownText(text, hypothesis if whole == len(emitted) else None)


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
    _known: KnownText | None = None
    _word_gap: float = WORD_GAP

    @property
    def alternatives(self) -> list["Result"]:
        """Up to `nbest` hypotheses, best first, so this one leads."""
        return [self, *self._runners_up]

    @cached_property
    def token_ids(self) -> list[int]:
        return [token for span in self._emissions for token in _tokens(span)]

    @cached_property
    def token_frames(self) -> list[int]:
        """The encoder frame that emitted each token."""
        return [frame for span in self._emissions for frame in span["frame"].tolist()]

    @cached_property
    def text(self) -> str:
        if self._known is not None:
            return self._known.up_to(self._spans[0][0], self._tokenizer).text.rstrip(" ")
        texts = [self._tokenizer.decode(_tokens(span)) for span in self._emissions]
        return texts[0] if len(texts) == 1 else join_words(filter(None, texts))

    @cached_property
    def words(self) -> list[Word]:
        """In order, without overlaps and inside the audio."""
        spelled = [
            (text, span["frame"][first:last].tolist(), span["log_prob"][first:last].tolist())
            for span in self._emissions
            for text, first, last in self._tokenizer.word_spans(_tokens(span))
        ]
        words, limit = [], self.duration
        for text, frames, log_probs in reversed(spelled):
            emitted = frames[-1] * self._frame_seconds
            end = min(emitted + WORD_TAIL, limit)
            limit = start = max(0.0, min(frames[0] * self._frame_seconds, end - self._frame_seconds))
            confidence = math.exp(sum(log_probs) / len(log_probs))
            words.append(Word(text, _rounded_down(start), _rounded_down(end), confidence, _rounded_down(emitted)))
        return words[::-1]

    @cached_property
    def _emissions(self) -> list[np.ndarray]:
        spans = [emissions(hypothesis, after) for hypothesis, after in self._spans]
        if not self.final:
            spans[-1] = spans[-1][: self._tokenizer.partial_length(_tokens(spans[-1]))]
        return [run for span in spans for run in _between_gaps(span, self._word_gap)]

    def __repr__(self) -> str:
        return f"Result(text={self.text!r}, score={self.score:.2f}, final={self.final})"


def joined(parts: list[Result], nbest: int) -> Result:
    """The results of a recording's pieces as one."""
    chains: list[tuple[float, tuple]] = [(0.0, ())]  # a score, and the results so far as nested (earlier, latest)
    for part in parts:
        longer = [(score + each.score, (chain, each)) for score, chain in chains for each in part.alternatives]
        chains = sorted(longer, key=lambda entry: -entry[0])[:nbest]
    whole = []
    for score, chain in chains:
        spans: list[Span] = []
        while chain:
            chain, each = chain
            spans += each._spans
        whole.append(replace(parts[-1], _spans=spans[::-1], score=score, _runners_up=()))
    return replace(whole[0], _runners_up=whole[1:])


def _between_gaps(emitted: np.ndarray, gap: float, before: int = 0) -> list[np.ndarray]:
    """`before` is the frame of the token before these."""
    frames = emitted["frame"].tolist()
    starts = [i for i, (last, frame) in enumerate(zip([before, *frames], frames)) if frame - last >= gap]
    return [emitted[start:end] for start, end in zip([0, *starts], [*starts, None])]


def _tokens(emitted: np.ndarray) -> list[int]:
    return emitted["token"].tolist()


def _rounded_down(seconds: float) -> float:
    """To milliseconds; rounding up could leave the audio."""
    return math.floor(seconds * 1000 + 1e-6) / 1000
