"""Word and character error rates. Each CJK character is a word, so on mixed text WER is the mixed error rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from asr_recipe.evaluate.edits import GAP, align_words, edit_distance
from asr_recipe.text.policy import TextConfig, is_cjk, split_words

_RESAMPLES = 1000


def percent(errors: float, total: float) -> float:
    """An error rate. With nothing to recognise, each inserted word counts as 100%."""
    return 100 * errors / max(total, 1)


@dataclass(frozen=True, slots=True)
class UtteranceScore:
    id: str
    reference: str  # normalised, as is the hypothesis
    hypothesis: str
    words: int
    substitutions: int
    deletions: int
    insertions: int
    cjk_words: int
    cjk_errors: int  # an error belongs to the reference word's script; an insertion to its own
    characters: int  # without spaces
    character_errors: int

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    def alignment(self) -> list[tuple[str, str]]:
        return align_words(split_words(self.reference), split_words(self.hypothesis))


class Score:
    """The totals over a test set. Rates are in percent."""

    def __init__(self, details: list[UtteranceScore], missing: list[str], unknown: list[str], policy: TextConfig):
        self.details = details
        self.missing = missing  # references without a hypothesis, which count as deletions
        self.unknown = unknown  # hypotheses without a reference, which are not scored
        self.policy = policy
        self.utterances = len(details)
        self.words = self._total("words")
        self.characters = self._total("characters")
        self.substitutions = self._total("substitutions")
        self.deletions = self._total("deletions")
        self.insertions = self._total("insertions")
        self.errors = self._total("errors")
        self.wer = percent(self.errors, self.words)
        self.cer = percent(self._total("character_errors"), self.characters)

    @cached_property
    def wer_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the WER, by a seeded bootstrap over utterances."""
        counts = sorted((utterance.errors, utterance.words) for utterance in self.details) or [(0, 0)]
        errors, words = np.array(counts).T
        generator = np.random.default_rng(0)
        draws = (generator.integers(len(counts), size=len(counts)) for _ in range(_RESAMPLES))
        low, high = np.percentile([percent(errors[draw].sum(), words[draw].sum()) for draw in draws], [2.5, 97.5])
        return float(low), float(high)

    @property
    def mixed_rates(self) -> dict[str, float]:
        """For references with both CJK characters and other words, the mixed error rate and its two parts."""
        words, errors = self._total("cjk_words"), self._total("cjk_errors")
        if words in (0, self.words):
            return {}
        other = percent(self.errors - errors, self.words - words)
        return {"mer": self.wer, "cjk_cer": percent(errors, words), "other_wer": other}

    def as_dict(self) -> dict[str, Any]:
        """One entry of results.json."""
        return {
            "wer": round(self.wer, 2),
            "cer": round(self.cer, 2),
            "utterances": self.utterances,
            "words": self.words,
            "characters": self.characters,
            "substitutions": self.substitutions,
            "deletions": self.deletions,
            "insertions": self.insertions,
            "wer_interval": [round(bound, 2) for bound in self.wer_interval],
            "missing": len(self.missing),
            **{name: round(rate, 2) for name, rate in self.mixed_rates.items()},
        }

    def summary(self) -> str:
        """What `asr-recipe score` prints."""
        low, high = self.wer_interval
        lines = [
            f"WER {self.wer:.2f}% (95% interval {low:.2f} to {high:.2f}): {self.errors} errors in {self.words} words",
            f"    {self.substitutions} substitutions, {self.deletions} deletions, {self.insertions} insertions",
            f"CER {self.cer:.2f}%: {self._total('character_errors')} errors in {self.characters} characters",
        ]
        if rates := self.mixed_rates:
            parts = f"{rates['cjk_cer']:.2f}% on CJK characters, {rates['other_wer']:.2f}% on other words"
            lines.append(f"MER {rates['mer']:.2f}% (mixed error rate): {parts}")
        lines.append(f"Utterances: {self.utterances}")
        if self.missing:
            lines.append(f"No hypothesis, counted as deletions ({len(self.missing)}): {name_some(self.missing)}")
        if self.unknown:
            lines.append(f"Not in the reference, not scored ({len(self.unknown)}): {name_some(self.unknown)}")
        return "\n".join([*lines, f"Normalisation: {self.policy.describe()}"])

    def _total(self, count: str) -> int:
        return sum(getattr(utterance, count) for utterance in self.details)


def score(references: Mapping[str, str], hypotheses: Mapping[str, str], policy: TextConfig) -> Score:
    """Score raw texts by utterance id, after normalising both sides. Every reference counts."""
    details = [
        _score_utterance(name, policy.normalise(reference), policy.normalise(hypotheses.get(name, "")))
        for name, reference in references.items()
    ]
    missing = [name for name in references if name not in hypotheses]
    return Score(details, missing, [name for name in hypotheses if name not in references], policy)


def name_some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _score_utterance(name: str, reference: str, hypothesis: str) -> UtteranceScore:
    words = split_words(reference)
    pairs = [] if reference == hypothesis else align_words(words, split_words(hypothesis))
    wrong = [(said, heard) for said, heard in pairs if said != heard]
    deletions, insertions = sum(heard == GAP for _, heard in wrong), sum(said == GAP for said, _ in wrong)
    characters = reference.replace(" ", "")
    return UtteranceScore(
        id=name,
        reference=reference,
        hypothesis=hypothesis,
        words=len(words),
        substitutions=len(wrong) - deletions - insertions,
        deletions=deletions,
        insertions=insertions,
        cjk_words=sum(map(is_cjk, words)),
        cjk_errors=sum(is_cjk(said or heard) for said, heard in wrong),
        characters=len(characters),
        character_errors=edit_distance(characters, hypothesis.replace(" ", "")) if wrong else 0,
    )
