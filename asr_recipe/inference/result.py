"""What recognition returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from asr_recipe.search.base import Emission, Path
from asr_recipe.text.tokenizer import Tokenizer

WORD_TAIL = 0.24  # seconds that a word lasts from its last token, unless the next word or the audio's end comes first


@dataclass(frozen=True)
class Word:
    text: str
    start: float  # seconds, like the other times
    end: float
    confidence: float  # the geometric mean of its tokens' probabilities
    emitted: float  # the frame that gave its last token, which a causal model may put just after the audio's end


class Result:
    """A transcript. Its fields are worked out on first use, so a partial result that nobody reads costs nothing."""

    def __init__(
        self,
        path: Path,
        score: float,
        duration: float,
        tokenizer: Tokenizer,
        frame_seconds: float,
        final: bool = True,
        alternatives: Sequence["Result"] = (),
        after: Path | None = None,
    ) -> None:
        self.score = score  # the log-probability, with what hotwords and a language model added
        self.duration = duration  # seconds of audio
        self.final = final
        self.alternatives = list(alternatives)  # the `nbest` best hypotheses, this one first
        self._path, self._after, self._tokenizer, self._frame_seconds = path, after, tokenizer, frame_seconds

    @cached_property
    def emissions(self) -> list[Emission]:
        emissions = self._path.emissions(self._after)
        if self.final:
            return emissions
        return emissions[: self._tokenizer.partial_length([emission.token for emission in emissions])]

    @cached_property
    def token_ids(self) -> list[int]:
        return [emission.token for emission in self.emissions]

    @cached_property
    def token_frames(self) -> list[int]:
        """The encoder frame that emitted each token."""
        return [emission.frame for emission in self.emissions]

    @cached_property
    def text(self) -> str:
        return self._tokenizer.decode(self.token_ids)

    @cached_property
    def words(self) -> list[Word]:
        """In order, without overlaps and inside the audio."""
        words = []
        limit = self.duration
        for text, first, last in reversed(self._tokenizer.word_spans(self.token_ids)):
            emissions = self.emissions[first:last]
            emitted = emissions[-1].frame * self._frame_seconds
            end = min(emitted + WORD_TAIL, limit)
            limit = start = max(0.0, min(emissions[0].frame * self._frame_seconds, end - self._frame_seconds))
            confidence = math.exp(sum(emission.log_prob for emission in emissions) / len(emissions))
            words.append(Word(text, _milliseconds(start), _milliseconds(end), confidence, _milliseconds(emitted)))
        return words[::-1]

    def __repr__(self) -> str:
        return f"Result(text={self.text!r}, score={self.score:.2f}, final={self.final})"


def _milliseconds(seconds: float) -> float:
    """Rounded down, to stay inside the audio."""
    return math.floor(seconds * 1000 + 1e-6) / 1000
