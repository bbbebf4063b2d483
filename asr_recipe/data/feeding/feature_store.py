"""Stage 2: store or locate the features of the training, dev and noise cuts, and index them."""

import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from asr_recipe.data.cuts import cut_lines, lhotse_cut, load_samples, shard_manifests
from asr_recipe.data.feeding.extraction import (
    Extraction,
    Part,
    build_part,
    carried_features,
    features_of,
    has_usable_features,
)
from asr_recipe.data.feeding.index import Index, Records
from asr_recipe.data.feeding.shar import shard_archive
from asr_recipe.data.feeding.workers import in_pool
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.data.speeds import speed_in_id
from asr_recipe.errors import UserError
from asr_recipe.features import Fbank, check_sample_rate
from asr_recipe.files import build_once, key_of, remove, write_json
from asr_recipe.progress import progress

log = logging.getLogger(__name__)

FORMAT = 1  # raised when the same manifest would give other features
PART_CUTS = 500  # the unit of work that an interruption can cost, when features are computed
POOL_PARTS = 4  # fewer parts than this are done before a pool would have started


@dataclass
class FeatureConfig:
    sample_rate: int | None = 16000  # audio is resampled to this; null chooses it from the corpus
    stored: bool = True  # compute features once and keep them; false computes them in each step, on the device

    def __post_init__(self) -> None:
        if self.sample_rate is not None:
            check_sample_rate(self.sample_rate)


@dataclass(frozen=True)
class PreparedFeatures:
    """What stage 2 hands to training. With stored features, each index's folder has a lhotse `cuts.jsonl.gz`."""

    sample_rate: int
    stored: bool  # whether the indexes give features or samples
    train: list[Index]
    dev: dict[str, Index]
    noise: Index | None


def prepare_features(
    corpus: PreparedCorpus, config: FeatureConfig, speeds: list[float], work_dir: Path
) -> PreparedFeatures:
    rate, speeds = corpus.sample_rate, [float(speed) for speed in speeds]
    stored = config.stored and not any(_streams_audio(source, rate, speeds) for source in corpus.train)
    if stored != config.stored:
        log.info("Features: the Shar shards are read as audio, so features are computed in each step")
    folder = (work_dir / "data" / "features").absolute()
    built = []

    def index(role: str, source: Path, may_fail: bool = False) -> Index:
        wanted = Extraction(rate, speeds if role == "train" else [1.0], stored, False, role == "train")
        name = f"{role}-{key_of(FORMAT, corpus.digests[source], asdict(wanted))}"

        def build(scratch: Path) -> None:
            _build_index(source, wanted, scratch)
            _report_failures(Index(scratch), may_fail)

        built.append(build_once(folder / name / "index", build))
        return Index(folder / name / "index")

    train = [index("train", source) for source in corpus.train]
    dev = {name: index("dev", source, may_fail=True) for name, source in corpus.dev.items()}
    noise = index("noise", corpus.noise) if corpus.noise else None
    log.info("Features %s: %s", "ready" if any(built) else "already done", folder)
    return PreparedFeatures(rate, stored, train, dev, noise)


def _survey(source: Path) -> tuple[int, bool]:
    """The number of cuts, and whether some are speed-perturbed copies."""
    count, perturbed = 0, False
    for line in cut_lines(source):
        count += 1
        perturbed = perturbed or bool(b"_sp" in line and speed_in_id(json.loads(line)["id"]))
    return count, perturbed


def _streams_audio(source: Path, sample_rate: int, speeds: list[float]) -> bool:
    """Whether this is a Shar folder whose own features, if it has any, are not all that training needs."""
    if not source.is_dir():
        return False
    first = shard_manifests(source)[0]
    cut = json.loads(next(cut_lines(first), b"{}"))
    if not (shard_archive(first, "features").exists() and has_usable_features(cut, sample_rate)):
        return True
    return shard_archive(first, "recording").exists() and speeds != [1.0] and not _survey(first)[1]


def _same_features(line: bytes, sample_rate: int) -> bool:
    """Manifests do not record the filters' edges or the samples' scale, so compare one cut's values with ours."""
    if not has_usable_features(json.loads(line), sample_rate):
        return False
    try:
        ours = features_of(load_samples(lhotse_cut(line), sample_rate), Fbank(sample_rate))
    except UserError:
        return True  # without the audio, they are all that there is
    try:
        theirs = carried_features(line)
    except UserError:
        return False
    frames = min(len(ours), len(theirs))
    return frames > 0 and float(np.abs(ours[:frames] - theirs[:frames]).mean()) < 0.1


def _fitted(wanted: Extraction, source: Path, perturbed: bool) -> Extraction:
    """Reuse the features that the source carries, and make no speed-perturbed copies where it cannot use them."""
    line, sharded, speeds = next(cut_lines(source), b"{}"), source.is_dir(), wanted.speeds
    reuse = wanted.stored and (sharded or _same_features(line, wanted.sample_rate))
    if reuse:
        log.info("%s: using the features that it carries", source)
    features_only = reuse and (sharded or not json.loads(line).get("recording"))
    if speeds != [1.0] and (perturbed or features_only):
        log.info("%s: no speed-perturbed copies are made, as it has %s", source, "some" if perturbed else "no audio")
        speeds = [1.0]
    return replace(wanted, speeds=speeds, reuse=reuse)


def _build_index(source: Path, wanted: Extraction, folder: Path) -> None:
    """Build the parts that an earlier run has not, beside `folder`, and join their descriptions in it."""
    shards, (count, perturbed) = shard_manifests(source), _survey(source)
    extraction = _fitted(wanted, source, perturbed)
    speeds = extraction.speeds
    computes = extraction.stored and not (extraction.reuse and speeds == [1.0])
    size = PART_CUTS if computes else 20 * PART_CUTS
    parts: list[Path] = []

    def jobs() -> Iterator[Part]:
        for manifest in shards or [source]:
            lines = cut_lines(manifest)
            while block := list(itertools.islice(lines, None if shards else size)):
                parts.append(folder.parent / "parts" / f"{len(parts):06d}")
                yield Part(parts[-1], extraction, block, manifest if shards else None)

    for leftover in [*folder.parent.glob("parts/.partial-*"), *folder.parent.glob(".partial-*")]:
        if leftover != folder:
            remove(leftover)  # of a run that was killed
    with progress(None, f"Features of {source.name}", total=count, unit=" cuts") as bar:
        for done in in_pool(build_part, jobs(), parallel=count >= POOL_PARTS * size):
            bar.update(done)
    _join_parts(parts, folder, len(speeds), sharded=bool(shards))
    write_json(
        folder / "settings.json", {"source": str(source), "sample_rate": extraction.sample_rate, "speeds": speeds}
    )
    if extraction.stored and not shards:
        with (folder / "cuts.jsonl.gz").open("wb") as file:  # gzip files can be joined as they are
            file.writelines((part / "cuts.jsonl.gz").read_bytes() for part in parts)


def _join_parts(parts: list[Path], folder: Path, num_speeds: int, sharded: bool) -> None:
    frames = [np.load(part / "frames.npy") for part in parts]
    seconds = [np.load(part / "seconds.npy") for part in parts]
    sizes = np.array([len(block) for block in seconds], np.int64)
    np.save(folder / "frames.npy", np.concatenate([np.zeros((0, num_speeds), np.int32), *frames]))
    np.save(folder / "seconds.npy", np.concatenate([np.zeros(0, np.float32), *seconds]))
    np.save(folder / "shards.npy", np.repeat(np.arange(len(parts), dtype=np.int32) * sharded, sizes))
    for name in ("entries.bin", "texts.bin"):
        Records.write(folder / name, (Records(part / name).block(0, size) for part, size in zip(parts, sizes)))


def _report_failures(index: Index, may_fail: bool) -> None:
    failed = np.flatnonzero(index.frames[:, 0] == 0)
    causes = [f"{entry['id']}: {entry.get('error', 'no audio')}" for entry in map(index.entry, failed[:10])]
    summary = f"{len(failed)} of the {len(index)} cuts in {index.source} cannot be read:\n  " + "\n  ".join(causes)
    if 2 * len(failed) > len(index) and not may_fail:
        for part in (index.folder.parent / "parts").iterdir():
            if not np.load(part / "frames.npy").all():
                remove(part)  # so that the next run tries these again
        raise UserError(summary)
    if causes:
        log.warning(f"{summary}\nIf the cause was passing, delete {index.folder.parent} to try again")
