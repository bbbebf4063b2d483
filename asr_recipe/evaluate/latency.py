"""How long after a word ends a streaming model emits it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from asr_recipe.evaluate.edits import GAP, align_words
from asr_recipe.text.policy import TextConfig, split_words

TimedWord = tuple[str, float, float]  # a reference word, its start and its end in seconds
EmittedWord = tuple[str, float]  # a recognised word, and when its last token was emitted


@dataclass(frozen=True)
class Latency:
    """Emission delays in seconds, over correctly recognised words. A word emitted before its end counts negative."""

    words: int
    mean: float
    median: float
    p90: float
    last_word: float | None  # the mean over the utterances whose last word is correct, if any is

    def as_dict(self) -> dict[str, int | None]:
        """For results.json, in milliseconds."""
        delays = {"mean": self.mean, "median": self.median, "p90": self.p90, "last_word": self.last_word}
        rounded = {f"{name}_ms": None if delay is None else round(1000 * delay) for name, delay in delays.items()}
        return {"words": self.words, **rounded}


def measure_latency(
    references: Mapping[str, Sequence[TimedWord]], emissions: Mapping[str, Sequence[EmittedWord]], policy: TextConfig
) -> Latency | None:
    """The delays of the utterances that both mappings have, or None if no word of theirs is correct."""
    delays: list[float] = []
    last_delays: list[float] = []
    for name in sorted(references.keys() & emissions.keys()):
        words, ends = _normalised([(word, end) for word, _, end in references[name]], policy)
        heard, times = _normalised(emissions[name], policy)
        said_index = heard_index = -1
        for said_word, heard_word in align_words(words, heard):
            said_index += said_word != GAP
            heard_index += heard_word != GAP
            if said_word == heard_word and not math.isnan(delay := times[heard_index] - ends[said_index]):
                delays.append(delay)
                if said_index == len(words) - 1:
                    last_delays.append(delay)
    if not delays:
        return None
    median, p90 = map(float, np.percentile(delays, [50, 90]))
    last_word = float(np.mean(last_delays)) if last_delays else None
    return Latency(len(delays), float(np.mean(delays)), median, p90, last_word)


def _normalised(timed: Sequence[tuple[str, float]], policy: TextConfig) -> tuple[list[str], list[float]]:
    """Words as scoring sees them. Where one becomes several, only the last has a time, and the others get NaN."""
    words: list[str] = []
    times: list[float] = []
    for word, time in timed:
        if parts := split_words(policy.normalise(word)):
            words += parts
            times += [math.nan] * (len(parts) - 1) + [time]
    return words, times
