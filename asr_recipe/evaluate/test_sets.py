"""Stage 6: decode the test and dev sets by each method, and score them."""

import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from asr_recipe.data.cuts import load_samples, read_cuts
from asr_recipe.errors import UserError, require, require_choice, require_positive
from asr_recipe.evaluate.latency import EmittedWord, TimedWord, measure_latency
from asr_recipe.evaluate.report import SetResults
from asr_recipe.evaluate.scoring import score
from asr_recipe.files import write_text
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.streaming import Chunking
from asr_recipe.progress import progress
from asr_recipe.recognizer import Recognizer
from asr_recipe.search.options import METHODS, method_obstacle

log = logging.getLogger(__name__)

GROUP_SECONDS = 2000  # audio held at once; the recognizer sorts it into batches


@dataclass
class DecodeConfig:
    methods: list[str] | None = None  # null is those of greedy, beam, ctc_greedy and rescore that suit the model
    # A causal model's [chunk size, left context] pairs. Stage 7 exports the first; the others get greedy search only.
    chunks: list[list[int]] = field(default_factory=lambda: [[16, 128], [32, 256]])
    beam: int | None = None  # null is 4, or 8 with hotwords
    blank_penalty: float = 0.0
    hotwords: str | None = None  # a file of phrases, for the beam searches
    lm: str | None = None  # an ARPA file over the model's tokens, for the beam searches
    align_model: str | None = None  # a model folder whose forced alignment stands in for missing reference word times

    def __post_init__(self) -> None:
        for method in self.methods or []:
            require_choice("decode.methods", method, METHODS)
        require_positive("decode", self, "beam")
        pairs = self.chunks and all(len(pair) == 2 for pair in self.chunks)
        require(pairs, f"decode.chunks={self.chunks} must list [chunk size, left context] pairs, as in [[16,128]]")
        for name in "hotwords", "lm":
            path = getattr(self, name)
            require(path is None or Path(path).is_file(), f"decode.{name}={path}: no such file")
        require(
            not self.align_model or Path(self.align_model).is_dir(),
            f"decode.align_model={self.align_model}: no such folder",
        )

    def check(self, model: ModelConfig) -> None:
        for method in self.methods or []:
            obstacle = method_obstacle(model, method)
            require(not obstacle, f"decode.methods has {method}, which {obstacle}")
        require(
            not (self.hotwords or self.lm) or any("greedy" not in name for name in self.runs(model)),
            "decode.hotwords and decode.lm need a beam search, such as ctc_beam, in decode.methods",
        )
        for i, pair in enumerate(self.chunks if model.causal else []):
            model.encoder.check_chunking(Chunking(*pair), streaming=i == 0)

    def runs(self, model: ModelConfig) -> dict[str, dict[str, Any]]:
        """The options of `Recognizer.transcribe` for each name in results.json."""
        usual = ["beam", *["ctc_greedy"] * model.transducer, "rescore"]
        methods = self.methods or [method for method in usual if not method_obstacle(model, method)]
        runs: dict[str, dict[str, Any]] = {}
        for method in ["greedy", *methods]:
            runs[method] = {"method": method, "blank_penalty": self.blank_penalty}
            if "greedy" not in method:
                runs[method] |= {"beam": self.beam, "hotwords": self.hotwords, "lm": self.lm}
        if model.causal:
            first, *others = ({"chunk_size": size, "left_context": left} for size, left in self.chunks)
            runs = {name: options | first for name, options in runs.items()}
            runs |= {"greedy_chunk{chunk_size}_left{left_context}".format(**c): runs["greedy"] | c for c in others}
        return runs


@dataclass
class Decoded:
    """One utterance. It has no hypotheses if its audio could not be read."""

    id: str
    text: str
    speaker: str | None
    duration: float
    word_times: list[TimedWord]
    hypotheses: dict[str, tuple[str, list[EmittedWord]]] = field(default_factory=dict)
    problem: str | None = None


def decode_share(
    recognizer: Recognizer,
    manifest: Path,
    runs: dict[str, dict[str, Any]],
    rank: int,
    ranks: int,
    aligner: Recognizer | None,
) -> list[Decoded]:
    """Every `ranks`-th utterance, from the `rank`-th on."""
    decoded: list[Decoded] = []
    group: list[tuple[Decoded, np.ndarray]] = []

    def decode_group() -> None:
        for name, options in runs.items():
            for (utterance, _), result in zip(group, recognizer.transcribe([audio for _, audio in group], **options)):
                utterance.hypotheses[name] = result.text, [(word.text, word.emitted) for word in result.words]
        group.clear()

    seconds = 0.0
    cuts = itertools.islice(read_cuts(manifest), rank, None, ranks)
    for cut in progress(cuts, f"Decoding {manifest.name}", unit=" utterances", disable=rank > 0):
        supervision = cut.supervisions[0]
        words = [(word.symbol, word.start, word.end) for word in (supervision.alignment or {}).get("word", [])]
        decoded.append(Decoded(cut.id, supervision.text or "", supervision.speaker, cut.duration, words))
        try:
            group.append((decoded[-1], load_samples(cut, recognizer.sample_rate)))
        except UserError as error:
            decoded[-1].problem = str(error)
        if aligner and not words:
            with suppress(UserError):  # what cannot be aligned is still scored, but has no delay
                aligned = aligner.align(load_samples(cut, aligner.sample_rate), decoded[-1].text)
                words += [(word.text, word.start, word.emitted) for word in aligned.words]
        if (seconds := seconds + cut.duration) > GROUP_SECONDS:
            decode_group()
            seconds = 0
    decode_group()
    return decoded


def score_set(
    name: str, decoded: list[Decoded], runs: dict[str, dict[str, Any]], recognizer: Recognizer, folder: Path
) -> SetResults:
    """Also writes each method's transcripts, and the references, as Kaldi text files in `folder`."""
    policy, decoded = recognizer.tokenizer.policy, sorted(decoded, key=lambda utterance: utterance.id)
    for utterance in decoded:
        if utterance.problem:
            log.warning(f"{name}: counted as deletions: {utterance.problem}")
    readable = [utterance for utterance in decoded if not utterance.problem]
    references = {utterance.id: utterance.text for utterance in decoded}
    word_times = {utterance.id: utterance.word_times for utterance in decoded if utterance.word_times}

    def save(file: str, texts: dict[str, str]) -> None:
        lines = (f"{id}\t{policy.normalise(text)}\n" for id, text in texts.items())
        write_text(folder / name / f"{file}.txt", "".join(lines))

    save("reference", references)
    scores, latencies = {}, {}
    for method in runs:
        hypotheses = {utterance.id: utterance.hypotheses[method][0] for utterance in readable}
        save(method, hypotheses)
        scores[method] = score(references, hypotheses, policy)
        emitted = {utterance.id: utterance.hypotheses[method][1] for utterance in readable}
        if recognizer.model.config.causal and (latency := measure_latency(word_times, emitted, policy)):
            latencies[method] = latency
    speakers = {utterance.id: utterance.speaker for utterance in decoded}
    return SetResults(name, scores, speakers, {utterance.id: utterance.duration for utterance in decoded}, latencies)


def results_table(sets: list[SetResults], runs: dict[str, dict[str, Any]], recognizer: Recognizer) -> dict[str, Any]:
    """The contents of results.json."""
    table: dict[str, Any] = {}
    for results in sets:
        table[results.name] = {method: scored.as_dict() for method, scored in results.scores.items()}
        for method, latency in results.latencies.items():
            window, _ = recognizer.model.encoder.window(Chunking(runs[method]["chunk_size"]))
            table[results.name][method] |= {"delay": latency.as_dict(), "look_ahead_ms": 10 * window}
    return table
