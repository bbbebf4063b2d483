"""The settings of decoding, and the search that they ask for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from asr_recipe.errors import require, require_choice
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.streaming import Chunking
from asr_recipe.search.base import Search
from asr_recipe.search.beam import CtcBeam, TransducerBeam
from asr_recipe.search.greedy import CtcGreedy, TransducerGreedy
from asr_recipe.search.hotwords import load_hotwords
from asr_recipe.search.ngram import load_ngram
from asr_recipe.search.scorers import CtcScorer, Scorer, TdtScorer, TransducerScorer
from asr_recipe.search.tdt import TdtGreedy
from asr_recipe.text.tokenizer import Tokenizer

METHODS = ("greedy", "beam", "ctc_greedy", "ctc_beam", "rescore")
# The transducer's predictor is a small language model already, so it wants less of another.
LM_WEIGHTS = {"beam": 0.15, "ctc_beam": 0.5}
BONUS_PER_LM_WEIGHT = 4.0  # about what a token costs in nats, so that the language model does not delete words


def method_obstacle(model: ModelConfig, method: str) -> str | None:
    """Why the model cannot be decoded by that method, if that is so."""
    if "ctc" in method and not model.ctc:
        return "needs a CTC head, and this model has none; training one needs loss.ctc_weight above 0"
    if method == "rescore" and not model.attention_decoder:
        return "needs an attention decoder, and this model has none; training one needs loss.attention_weight above 0"
    if method == "beam" and model.durations:
        way_out = "choose greedy or ctc_beam" if model.ctc else "hotwords, lm and nbest need a model with a CTC head"
        return f"cannot skip frames, so it cannot search a token-and-duration transducer; {way_out}"
    return None


@dataclass
class DecodeOptions:
    method: str | None = None  # None is greedy, or beam if another option needs it
    chunk_size: int | None = None  # of a causal model, in 20 ms frames: 16 unless given, or -1 for full context
    left_context: int | None = None  # likewise: 128 unless given, rounded up to whole chunks
    beam: int | None = None  # hypotheses kept: 4, or 8 with hotwords, whose partial matches take up slots
    nbest: int = 1  # hypotheses returned
    max_symbols_per_frame: int = 1  # for greedy transducer search
    blank_penalty: float = 0.0  # taken off the blank's logit: fewer deletions, more insertions
    hotwords: str | Path | Sequence[str] | None = None  # phrases, or a file of them
    hotword_weight: float = 1.0  # added for each token of a phrase
    lm: str | Path | None = None  # an ARPA file over the model's pieces
    lm_weight: float | None = None  # None takes it from LM_WEIGHTS
    lm_bonus: float | None = None  # added for each token; None is BONUS_PER_LM_WEIGHT * lm_weight
    rescore_weight: float = 0.5  # of the second pass's log-probabilities; the first pass has 1

    @staticmethod
    def of(method: str | None, options: dict[str, Any]) -> "DecodeOptions":
        known = [field.name for field in fields(DecodeOptions)]
        for name in options:
            require(name in known, f"unknown option {name}; the options are {', '.join(known)}")
        return DecodeOptions(method, **{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        for name in "beam", "nbest", "max_symbols_per_frame", "chunk_size", "left_context":
            value = getattr(self, name)
            if value is not None and not (value == -1 and name in ("chunk_size", "left_context")):
                require(
                    isinstance(value, Integral) and int(value) > 0, f"{name}={value!r} must be a whole number above 0"
                )
        for name in "blank_penalty", "hotword_weight", "lm_weight", "lm_bonus", "rescore_weight":
            value = getattr(self, name)
            require(
                value is None or (isinstance(value, Real) and math.isfinite(value)),
                f"{name}={value!r} must be a number",
            )
        require(self.lm or (self.lm_weight, self.lm_bonus) == (None, None), "lm_weight and lm_bonus need an lm")
        needs_beam = "hotwords" if self.hotwords else "lm" if self.lm else "nbest" if self.nbest > 1 else None
        self.method = self.method or ("beam" if needs_beam or self.beam else "greedy")
        require_choice("method", self.method, METHODS)
        require(
            not needs_beam or "greedy" not in self.method,
            f"method={self.method} cannot use {needs_beam}; choose beam or ctc_beam",
        )

    def chunking(self, model: AsrModel, streaming: bool = False) -> Chunking | None:
        """None stands for full context."""
        if not streaming and (self.chunk_size == -1 or not (model.config.causal or self.chunk_size)):
            return None
        size = self.chunk_size or 16
        chunking = Chunking(size, self.left_context or -(-128 // size) * size)
        model.encoder.check_chunking(chunking, streaming)
        return chunking

    def search(self, model: AsrModel, tokenizer: Tokenizer, shared: Callable[..., Any]) -> Search:
        """`shared(key, make)` gives the scorer, whose tables are as large as the predictor."""

        def scorer_of(kind: Callable[[AsrModel, float], Scorer]) -> Any:
            return shared((kind, self.blank_penalty), lambda: kind(model, self.blank_penalty))

        method = str(self.method)
        obstacle = method_obstacle(model.config, method)
        require(not obstacle, f"method={method} {obstacle}")
        if method == "rescore":
            method = "ctc_beam" if model.config.durations else "beam"
        if not model.config.transducer:
            method = "ctc_" + method.removeprefix("ctc_")
        require(
            method == "greedy" or self.max_symbols_per_frame == 1,
            f"max_symbols_per_frame is for greedy transducer search, not {method}",
        )
        if method == "greedy" and model.config.durations:
            require(self.max_symbols_per_frame == 1, "max_symbols_per_frame is not for a model that predicts durations")
            return TdtGreedy(scorer_of(TdtScorer))
        if method == "greedy":
            return TransducerGreedy(scorer_of(TransducerScorer), self.max_symbols_per_frame)
        if method == "ctc_greedy":
            return CtcGreedy(scorer_of(CtcScorer))

        search, scorer_type = (TransducerBeam, TransducerScorer) if method == "beam" else (CtcBeam, CtcScorer)
        scorer, automata = scorer_of(scorer_type), {}
        if self.hotwords:
            automata["hotwords"] = load_hotwords(self.hotwords, tokenizer, self.hotword_weight, scorer.device)
        if self.lm:
            weight = LM_WEIGHTS[method] if self.lm_weight is None else self.lm_weight
            bonus = BONUS_PER_LM_WEIGHT * weight if self.lm_bonus is None else self.lm_bonus
            automata["lm"] = load_ngram(Path(self.lm), tokenizer, weight, bonus, scorer.device)
        return search(
            scorer,
            max(self.beam or (8 if self.hotwords else 4), self.nbest),
            automata,
            pooling=self.nbest == 1 and self.method != "rescore",
        )
