"""Time and memory from a large synthetic corpus to its first training batch.

    python -m benchmarks.startup --cuts 850000
    python -m benchmarks.startup --cuts 8500000 --shards

The manifest's cuts carry features and speed-perturbed ids, as icefall's do. The shards hold audio, which is read at
three speeds. Each start is a new process: "cold" also runs stages 1 to 3, and "warm" finds them done and resumes at
batch 50,000. Peak memory is that of the largest process. The last line is JSON.
"""

import argparse
import gzip
import io
import json
import random
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SHARD_CUTS = 2000
DURATIONS = [tenths / 10 for tenths in range(20, 170)]
RATE = 16000


def write_cuts(path: Path, numbers: Iterable[int], names: Iterable[str], fields: list[dict[str, Any]]) -> None:
    """Every cut has its own text, of about LibriSpeech's three words a second; `fields` has its data by duration."""
    spelling = random.Random(0)
    words = ["".join(spelling.choices("ETAOINSHRDLUCMWFGYPB", k=spelling.randint(2, 7))) for _ in range(2000)]
    rng = random.Random(path.name)
    with gzip.open(path, "wt", compresslevel=1) as file:
        for number, name in zip(numbers, names):
            kind = number % len(DURATIONS)
            span = {"id": name, "start": 0, "duration": DURATIONS[kind], "channel": 0}
            text = " ".join(rng.choices(words, k=round(3 * DURATIONS[kind])))
            said = span | {"recording_id": name, "text": text}
            file.write(json.dumps(span | {"supervisions": [said], "type": "MonoCut"} | fields[kind]) + "\n")


def make_manifests(folder: Path, cuts: int) -> None:
    import numpy as np
    from lhotse import LilcomChunkyWriter

    rng, fields = np.random.default_rng(0), []
    with LilcomChunkyWriter(folder / "features") as writer:
        for duration in DURATIONS:
            frames = round(duration * 100)
            key = writer.write("", rng.normal(-5, 3, (frames, 80)).astype(np.float32))
            features = {"type": "kaldi-fbank", "num_frames": frames, "num_features": 80, "frame_shift": 0.01}
            features |= {"sampling_rate": RATE, "start": 0, "duration": duration, "channels": 0}
            features |= {"storage_type": writer.name, "storage_path": writer.storage_path, "storage_key": key}
            fields.append({"features": features})
    names = (f"train-{number // 3}{('', '_sp0.9', '_sp1.1')[number % 3]}" for number in range(cuts))
    write_cuts(folder / "train.jsonl.gz", range(cuts), names, fields)


def make_audio(folder: Path, shards: int) -> None:
    """A dev set, and shards of silence that are all links to one tar file, to spare the disk."""
    import numpy as np
    import soundfile

    soundfile.write(folder / "dev.wav", np.zeros(RATE), RATE)
    (folder / "dev.tsv").write_text("audio\ttext\ndev.wav\tTEA\n")
    if not shards:
        return
    clips, fields = [], []
    for duration in DURATIONS:
        clips.append(io.BytesIO())
        soundfile.write(clips[-1], np.zeros(round(duration * RATE)), RATE, format="FLAC")
        recording = {"id": "", "sources": [{"type": "shar", "channels": [0], "source": ""}], "channel_ids": [0]}
        size = {"sampling_rate": RATE, "num_samples": round(duration * RATE), "duration": duration}
        fields.append({"recording": {**recording, **size}})
    names = [f"cut-{number}" for number in range(SHARD_CUTS)]
    with tarfile.open(folder / "shard.tar", "w") as archive:
        for number, name in enumerate(names):
            kind = number % len(DURATIONS)
            for suffix, data in ("flac", clips[kind].getvalue()), ("json", json.dumps(fields[kind]).encode()):
                member = tarfile.TarInfo(f"{name}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (folder / "shar").mkdir()
    for shard in range(shards):
        (folder / "shar" / f"recording.{shard:06d}.tar").hardlink_to(folder / "shard.tar")
        write_cuts(folder / "shar" / f"cuts.{shard:06d}.jsonl.gz", range(SHARD_CUTS), names, fields)


def start(folder: Path, first_batch: int) -> dict[str, float]:
    """Do what training does before its first step, apart from building the model."""
    times = {"": time.perf_counter()}
    from asr_recipe.data.corpora.config import CorpusConfig
    from asr_recipe.data.feeding.augment import AugmentConfig
    from asr_recipe.data.feeding.feature_store import FeatureConfig, prepare_features
    from asr_recipe.data.feeding.training_set import LoaderConfig, TrainingSet
    from asr_recipe.data.manifests.prepare import prepare_corpus
    from asr_recipe.data.vocabulary import prepare_vocabulary
    from asr_recipe.text.policy import TextConfig
    from asr_recipe.text.vocabulary import VocabConfig

    times["imports_s"] = time.perf_counter()
    work, augment = folder / "work", AugmentConfig()
    train = folder / ("shar" if (folder / "shar").exists() else "train.jsonl.gz")
    corpus = prepare_corpus(CorpusConfig(train=str(train), dev=str(folder / "dev.tsv")), work, RATE)
    times["manifests_s"] = time.perf_counter()
    features = prepare_features(corpus, FeatureConfig(), augment.speeds, work)
    times["features_s"] = time.perf_counter()
    tokenizer = prepare_vocabulary(corpus, VocabConfig(), TextConfig(), work)
    times["vocabulary_s"] = time.perf_counter()
    data = TrainingSet(corpus, features, tokenizer, LoaderConfig(), augment, work, lambda t, s: s <= (t - 5) // 4)
    data.feature_statistics()
    times["training_set_s"] = time.perf_counter()
    plan = data.plan(batch_seconds=1000, seed=0)
    batch = next(plan.batches([first_batch], workers=0, pin=False))
    assert batch.ids and not batch.failures
    times["first_batch_s"] = time.perf_counter()

    marks = list(times.values())
    result = {name: end - begin for name, begin, end in zip(list(times)[1:], marks, marks[1:])}
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    result |= {"total_s": marks[-1] - marks[0], "cpu_s": sum(each.ru_utime + each.ru_stime for each in usage)}
    result["peak_gb"] = max(each.ru_maxrss for each in usage) / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return {name: round(value, 2) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuts", type=int, default=850_000)
    parser.add_argument("--shards", action="store_true", help="read Lhotse Shar shards instead of one manifest")
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)  # FOLDER BATCH: what each new process runs
    arguments = parser.parse_args()
    if arguments.start:
        print(json.dumps(start(Path(arguments.start[0]), int(arguments.start[1]))))
        return
    results: dict[str, Any] = {"cuts": arguments.cuts, "shards": arguments.shards}
    with tempfile.TemporaryDirectory() as folder:
        make_audio(Path(folder), shards=-(-arguments.cuts // SHARD_CUTS) if arguments.shards else 0)
        if not arguments.shards:
            make_manifests(Path(folder), arguments.cuts)
        for name, first_batch in ("cold", 0), ("warm", 50_000):
            command = [sys.executable, "-m", "benchmarks.startup", "--start", folder, str(first_batch)]
            results[name] = json.loads(subprocess.check_output(command))
            print(name, results[name], flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
