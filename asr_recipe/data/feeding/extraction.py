"""The work of stage 2 on one part of a manifest: find or compute its features, and describe them for the index."""

import gzip
import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from asr_recipe.data.cuts import Record, lhotse_cut, load_samples
from asr_recipe.data.feeding.index import Records
from asr_recipe.data.feeding.shar import member_spans, shard_archive
from asr_recipe.data.speeds import at_speed, id_at_speed, speed_in_id
from asr_recipe.errors import UserError, require
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS, Fbank
from asr_recipe.files import written_whole

_STORAGE_TYPES = ("lilcom_chunky", "lilcom_files", "numpy_files", "shar")


@dataclass(frozen=True)
class Extraction:
    """What to do with each cut of one source."""

    sample_rate: int
    speeds: list[float]
    stored: bool
    reuse: bool  # whether the features that cuts carry are the same as ours
    training: bool  # training cuts need a transcript


@dataclass(frozen=True)
class Part:
    """Some lines of a manifest, or one whole shard."""

    folder: Path
    extraction: Extraction
    lines: list[bytes]
    shard: Path | None


def has_usable_features(cut: Record, sample_rate: int) -> bool:
    features = cut.get("features") or {}
    return (
        features.get("type") in ("kaldi-fbank", "kaldifeat-fbank")
        and features["storage_type"] in _STORAGE_TYPES
        and (features["num_features"], features["sampling_rate"]) == (NUM_BINS, sample_rate)
        and features["frame_shift"] == 1 / FRAMES_PER_SECOND
    )


def features_of(samples: np.ndarray, fbank: Fbank) -> np.ndarray:
    return fbank(torch.from_numpy(samples)[None], torch.tensor([len(samples)]))[0][0].numpy()


def carried_features(line: bytes) -> np.ndarray:
    cut = lhotse_cut(line)
    try:
        return cut.load_features()
    except Exception as error:  # lhotse passes on whatever its storage back end raises
        raise UserError(f"{cut.features.storage_path}: unreadable features ({error})") from error


def build_part(part: Part) -> int:
    """Fill the part's folder unless an earlier run has, and return its number of cuts."""
    if not part.folder.is_dir():
        with written_whole(part.folder) as scratch, ExitStack() as files:
            scratch.mkdir()
            builder = _PartBuilder(part, scratch, files)
            frames, seconds, entries, texts = zip(*map(builder.describe, part.lines))
            np.save(scratch / "frames.npy", np.array(frames, np.int32))
            np.save(scratch / "seconds.npy", np.array(seconds, np.float32))
            Records.write(scratch / "entries.bin", [entries])
            Records.write(scratch / "texts.bin", [texts])
            (scratch / "cuts.jsonl.gz").write_bytes(gzip.compress(b"".join(builder.manifest), compresslevel=1))
    return len(part.lines)


class _PartBuilder:
    def __init__(self, part: Part, scratch: Path, files: ExitStack) -> None:
        from lhotse import LilcomChunkyWriter  # slow to import, and stored features are read without it

        self.part, self.extraction = part, part.extraction
        self.fbank = Fbank(self.extraction.sample_rate)
        self.writer = files.enter_context(LilcomChunkyWriter(scratch / "features.lca"))
        self.manifest: list[bytes] = []
        self.archive = part.shard and shard_archive(part.shard, "features" if self.extraction.stored else "recording")
        self.stores = self.extraction.stored and not self.archive
        self.spans = member_spans(self.archive) if self.archive else {}

    def describe(self, line: bytes) -> tuple[list[int], float, bytes, bytes]:
        """A cut's frames at each speed, its original seconds, its entry and its text."""
        cut = json.loads(line)
        if "tracks" in cut:  # only lhotse can say what a mix adds up to
            mix = lhotse_cut(line)
            cut = {"id": mix.id, "duration": mix.duration, "supervisions": [s.to_dict() for s in mix.supervisions]}
        texts = [said["text"] for said in cut.get("supervisions", []) if said.get("text") is not None]
        try:
            require(texts or not self.extraction.training, "no transcript")
            frames, entry = self._store(cut, line, texts) if self.stores else self._locate(cut, line)
        except UserError as error:
            frames, entry = [0] * len(self.extraction.speeds), {"error": str(error)}
        seconds = round(cut["duration"] * (speed_in_id(cut["id"]) or 1), 3)
        return frames, seconds, json.dumps({"id": cut["id"], **entry}).encode(), " ".join(texts).encode()

    def _locate(self, cut: Record, line: bytes) -> tuple[list[int], Record]:
        extraction = self.extraction
        frames = [
            self.fbank.num_frames(round(cut["duration"] * extraction.sample_rate / speed))
            for speed in extraction.speeds
        ]
        if not self.archive:
            require("recording" in cut or "features" not in cut, "features but no audio; set features.stored=true")
            return frames, {"cut": line.decode()}
        require(cut["id"] in self.spans, f"{self.archive}: nothing stored for this cut")
        offset, size = self.spans[cut["id"]]
        if extraction.stored:
            return [cut["features"]["num_frames"]], {"features": [[str(self.archive), f"{offset},{size}"]]}
        return frames, {"audio": [str(self.archive), offset, size]}

    def _store(self, cut: Record, line: bytes, texts: list[str]) -> tuple[list[int], Record]:
        rate, samples = self.extraction.sample_rate, None
        reusable = self.extraction.reuse and has_usable_features(cut, rate)
        frames, places, lines = [], [], []
        for speed in self.extraction.speeds:
            carried = cut["features"] if speed == 1 and reusable else None
            if carried and carried["storage_type"] == "lilcom_chunky" and carried["duration"] == cut["duration"]:
                frames.append(carried["num_frames"])
                places.append([str(Path(carried["storage_path"]).absolute()), carried["storage_key"]])
                lines.append(line + b"\n")
                continue
            if carried:
                features = carried_features(line)
            else:
                samples = load_samples(lhotse_cut(line), rate) if samples is None else samples
                features = features_of(at_speed(samples, speed, rate), self.fbank)
            require(len(features), "no audio")
            key = self.writer.write(cut["id"], features)
            frames.append(len(features))
            places.append([f"parts/{self.part.folder.name}/features.lca", key])  # relative: the folder can move
            lines.append(self._manifest_line(id_at_speed(cut["id"], speed), texts, len(features), key))
        self.manifest += lines
        return frames, {"features": places}

    def _manifest_line(self, name: str, texts: list[str], frames: int, key: str) -> bytes:
        """A lhotse cut of features and text; the audio is in the manifests of stage 1."""
        span = {"start": 0, "duration": frames / FRAMES_PER_SECOND}
        features = span | {
            "type": "kaldi-fbank",
            "num_frames": frames,
            "num_features": NUM_BINS,
            "frame_shift": 1 / FRAMES_PER_SECOND,
            "sampling_rate": self.extraction.sample_rate,
            "storage_type": self.writer.name,
            "storage_path": str(self.part.folder / "features.lca"),
            "storage_key": key,
            "recording_id": name,
            "channels": 0,
        }
        said = [span | {"id": name, "recording_id": name, "text": " ".join(texts)}] if texts else []
        cut = {"id": name, **span, "channel": 0, "supervisions": said, "features": features, "type": "MonoCut"}
        return json.dumps(cut).encode() + b"\n"
