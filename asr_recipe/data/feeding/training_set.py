"""The utterances that a model trains on, with their tokens; and the dev batches."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from asr_recipe.data.feeding.augment import AugmentConfig
from asr_recipe.data.feeding.batch import Batch, BatchReader, Example, collate, load_or_note, no_audio
from asr_recipe.data.feeding.extraction import features_of
from asr_recipe.data.feeding.feature_store import PreparedFeatures
from asr_recipe.data.feeding.index import Index, Records
from asr_recipe.data.feeding.plan import BatchPlan, Source
from asr_recipe.data.feeding.workers import in_pool
from asr_recipe.data.parallel import available_cores
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.data.speeds import speed_in_id
from asr_recipe.errors import require, require_not_negative, require_positive
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS, Fbank
from asr_recipe.files import build_once, key_of
from asr_recipe.progress import progress
from asr_recipe.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BLOCK = 20_000  # utterances handled at a time, which bounds memory
REASONS = ("kept", "unreadable", "shorter than data.min_seconds", "longer than data.max_seconds", "too short to align")
STATISTICS_UTTERANCES, ID_SAMPLE = 300, 3000
MUCH = 0.1  # of a source's audio, to be left out
SMALLEST_DEVIATION = 0.5  # speech gives 2 to 4; the empty bins of upsampled audio give almost 0


@dataclass
class LoaderConfig:
    workers: int | None = None  # loader processes for each rank; null is none on the CPU and up to four on a GPU
    buckets: int = 30  # the most duration buckets; a small corpus gets fewer
    min_seconds: float = 0.0  # training utterances outside these limits, at their own speed, are left out
    max_seconds: float = 30.0
    weights: list[float] | None = None  # each training source's share of the audio; null follows their sizes

    def __post_init__(self) -> None:
        require_positive("data", self, "buckets", "max_seconds")
        require_not_negative("data", self, "workers", "min_seconds")
        require(self.min_seconds < self.max_seconds, f"data.min_seconds={self.min_seconds} must be below max_seconds")
        positive = self.weights is None or all(0 < weight < np.inf for weight in self.weights)
        require(positive, f"data.weights={self.weights} must all be above 0")

    def workers_for(self, device: torch.device, local_ranks: int = 1) -> int:
        if self.workers is not None:
            return self.workers
        return 0 if device.type == "cpu" else min(max(available_cores() // local_ranks - 1, 1), 4)


class TrainingSet:
    """`fits(feature frames, token counts)` says what the model can align; all else within the limits is kept."""

    def __init__(
        self,
        corpus: PreparedCorpus,
        features: PreparedFeatures,
        tokenizer: Tokenizer,
        loader: LoaderConfig,
        augment: AugmentConfig,
        work_dir: Path,
        fits: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        require(
            loader.weights is None or len(loader.weights) == len(corpus.train),
            f"data.weights={loader.weights} needs one weight for each of the {len(corpus.train)} training sources",
        )
        self._features, self._loader, self._augment = features, loader, augment
        text_key = key_of(
            [index.folder.parent.name for index in features.train], tokenizer.key, asdict(tokenizer.policy)
        )
        folder = work_dir / "data" / f"training-{text_key}"
        self._tokens = [_tokenized(index, tokenizer, folder / f"tokens-{n}") for n, index in enumerate(features.train)]
        counts = [(np.diff(tokens.offsets) // 4).astype(np.int32) for tokens in self._tokens]
        reasons = [_reasons(index, count, loader, fits) for index, count in zip(features.train, counts)]
        selection_key = key_of([hashlib.sha256(reason.tobytes()).hexdigest() for reason in reasons])
        _report(features.train, reasons, folder / f"selection-{selection_key}")

        frames = [np.where(reason, 0, index.frames).ravel() for index, reason in zip(features.train, reasons)]
        seconds = np.array([kept.sum(dtype=np.int64) for kept in frames]) / FRAMES_PER_SECOND
        passes = np.ones(len(seconds))
        if loader.weights is not None:
            passes = (np.array(loader.weights) / sum(loader.weights) * seconds.sum() / seconds).round(9)
            for index, times in zip(features.train, passes):
                log.info("%s: %.3g passes in each epoch", index.source, times)
        self._sources = list(map(Source, frames, counts, [index.shards for index in features.train], passes))
        self.epoch_seconds = float(seconds.sum())
        self.key = key_of(corpus.training_key, selection_key, passes.tolist())

    def feature_statistics(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each bin's mean and standard deviation, [80] each, over a fixed sample. No deviation is near 0."""
        rng, fbank = np.random.default_rng(0), Fbank(self._features.sample_rate)
        count, sums = 0, np.zeros((2, NUM_BINS))
        failures: list[str] = []
        for index, source in zip(self._features.train, self._sources):
            share = source.passes * source.frames.sum(dtype=np.int64) / FRAMES_PER_SECOND / self.epoch_seconds
            kept = np.flatnonzero(source.frames)
            for item in rng.choice(kept, min(int(np.ceil(STATISTICS_UTTERANCES * share)), len(kept)), replace=False):
                if (inputs := load_or_note(index, int(item), failures)) is not None:
                    frames = (inputs if self._features.stored else features_of(inputs, fbank)).astype(float)
                    count, sums = count + len(frames), sums + np.stack([frames.sum(0), np.square(frames).sum(0)])
        require(count, f"The training audio cannot be read: {failures[:1]}")
        mean, square = torch.from_numpy(sums / count)
        return mean.float(), (square - mean**2).clamp(min=SMALLEST_DEVIATION**2).sqrt().float()

    def plan(self, batch_seconds: float, seed: int) -> BatchPlan:
        features, augment, loader = self._features, self._augment, self._loader
        pauses = _frames(augment.join_pause), _frames(augment.edge_pause)
        mix_noise = augment.noise_probability > 0
        return BatchPlan(
            self._sources,
            BatchReader(features.train, self._tokens, features.noise, features.stored, mix_noise, *pauses),
            cap=max(_frames(batch_seconds), 1),
            seed=seed,
            buckets=loader.buckets,
            join_fraction=augment.join_fraction,
            longest_join=_frames(min(loader.max_seconds, batch_seconds)),
            noise_only_fraction=augment.noise_only_fraction,
        )


def refuse_mostly_too_long(indexes: list[Index], loader: LoaderConfig) -> None:
    too_long = sum(index.seconds[index.seconds > loader.max_seconds].sum() for index in indexes)
    require(
        2 * too_long <= sum(index.seconds.sum() for index in indexes),
        f"most of the training audio is in utterances longer than data.max_seconds={loader.max_seconds:g}, which are "
        "left out. Split them, with a table's start and end columns, or set data.max_seconds yourself",
    )


def hours_of_speech(index: Index, loader: LoaderConfig) -> np.ndarray:
    """Of the utterances within the limits: without any speed-perturbed copies, and with all."""
    seconds = np.where((index.seconds >= loader.min_seconds) & (index.seconds <= loader.max_seconds), index.seconds, 0)
    share = 1.0
    if index.speeds == [1.0]:  # stage 2 adds speeds only to a source that brings no copies
        sample = np.random.default_rng(0).choice(len(index), min(len(index), ID_SAMPLE), replace=False).tolist()
        originals = [n for n in sample if speed_in_id(index.entry(n)["id"]) is None] or sample
        share = seconds[originals].sum(dtype=float) / max(seconds[sample].sum(dtype=float), 1e-9)
    return np.array([share, len(index.speeds)]) * seconds.sum(dtype=float) / 3600


def dev_batches(
    corpus: PreparedCorpus,
    features: PreparedFeatures,
    tokenizer: Tokenizer,
    batch_seconds: float,
    rank: int,
    world_size: int,
    max_seconds: float,
) -> Iterator[Batch]:
    """This rank's share of the dev utterances up to `max_seconds`, longest first. An unreadable one has length 0."""
    indexes = [features.dev[name] for name in corpus.dev]
    utterances = [(frames, index, n) for index in indexes for n, frames in enumerate(index.frames[:, 0].tolist())]
    utterances = [each for each in utterances if each[0] <= max_seconds * FRAMES_PER_SECOND]
    utterances = sorted(utterances, key=lambda utterance: -utterance[0])[rank::world_size]
    done = 0
    while done < len(utterances):
        size = max(_frames(batch_seconds) // max(utterances[done][0], 1), 1)
        chosen, done = utterances[done : done + size], done + size
        texts, examples = [index.texts[n].decode() for _, index, n in chosen], []
        failures: list[str] = []
        for (_, index, n), tokens in zip(chosen, tokenizer.encode_many(texts)):
            inputs = load_or_note(index, n, failures)
            examples.append(
                Example(index.name(n), no_audio(features.stored) if inputs is None else inputs, np.array(tokens))
            )
        batch = collate(examples, features.sample_rate)
        batch.texts, batch.failures = texts, failures
        yield batch


def _frames(seconds: float) -> int:
    return int(round(seconds * FRAMES_PER_SECOND, 6))


def _encode_block(texts: Records, tokenizer: Tokenizer, first: int) -> list[bytes]:
    block = texts.block(first, BLOCK)
    distinct = list(dict.fromkeys(block))  # speed-perturbed copies share their text
    ids = tokenizer.encode_many([text.decode() for text in distinct])
    encoded = {text: np.array(tokens, np.int32).tobytes() for text, tokens in zip(distinct, ids)}
    return [encoded[text] for text in block]


def _tokenized(index: Index, tokenizer: Tokenizer, folder: Path) -> Records:
    def build(scratch: Path) -> None:
        firsts = range(0, len(index), BLOCK)
        blocks = in_pool(partial(_encode_block, index.texts, tokenizer), firsts, parallel=len(firsts) > 8)
        Records.write(scratch / "tokens.bin", progress(blocks, "Tokenizing", total=len(firsts)))

    build_once(folder, build)
    return Records(folder / "tokens.bin")


def _reasons(index: Index, token_counts: np.ndarray, loader: LoaderConfig, fits: Callable) -> np.ndarray:
    """[utterances, speeds]: each item's place in REASONS."""
    reasons = np.zeros(index.frames.shape, np.int8)
    for first in range(0, len(index), BLOCK):
        block = slice(first, first + BLOCK)
        frames, seconds = index.frames[block].astype(np.int64), index.seconds[block, None]
        counts = np.repeat(token_counts[block].astype(np.int64), frames.shape[1])
        aligns = np.asarray(fits(frames.ravel(), counts)).reshape(frames.shape)
        outside = seconds < np.float32(loader.min_seconds), seconds > np.float32(loader.max_seconds)
        reasons[block] = np.select([frames == 0, *outside, ~aligns], [1, 2, 3, 4])
    return reasons


def _report(indexes: list[Index], reasons: list[np.ndarray], folder: Path) -> None:
    """Log the hours kept and left out, and list what is left out in a file."""
    listing = folder / "left_out.jsonl"

    def write(scratch: Path) -> None:
        with (scratch / listing.name).open("w", encoding="utf-8") as file:
            for index, reason in zip(indexes, reasons):
                for item in np.flatnonzero(reason).tolist():
                    error = index.entry(item // len(index.speeds)).get("error")
                    line = {"id": index.name(item), "reason": REASONS[reason.flat[item]]}
                    file.write(json.dumps(line | ({"error": error} if error else {}), ensure_ascii=False) + "\n")

    build_once(folder, write)
    for index, reason in zip(indexes, reasons):
        summary = []
        for number, name in enumerate(REASONS):
            if (chosen := reason == number).any():
                hours = sum(index.seconds[chosen[:, k]].sum(dtype=float) / v for k, v in enumerate(index.speeds)) / 3600
                summary.append(f"{chosen.sum()} {name} ({hours:.3f} h)")
        where = f"; what is left out is listed in {listing}" if reason.any() else ""
        log.info("Training utterances of %s at speeds %s: %s%s", index.source, index.speeds, ", ".join(summary), where)
        require(not reason.all(), f"{index.source} has nothing to train on: {', '.join(summary) or 'empty'}{where}")
        if (lost := np.average(reason.all(1), weights=index.seconds + 1e-9)) > MUCH:
            log.warning("%.0f%% of the audio of %s is left out of training", 100 * lost, index.source)
