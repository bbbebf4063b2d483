"""A compact on-disk index of one manifest: what the sampler needs as arrays, and the rest read on demand."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import lilcom
import numpy as np
import soundfile

from asr_recipe.audio import resample
from asr_recipe.data.cuts import lhotse_cut, load_samples
from asr_recipe.data.speeds import at_speed, id_at_speed
from asr_recipe.errors import UserError, require
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS
from asr_recipe.files import read_json


def read_span(path: str | Path, offset: int, size: int) -> bytes:
    """No file stays open, so any number of them can be in use."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    require(len(data) == size, f"{path}: the file is cut short")
    return data


class Records:
    """Byte strings of any length in one file, read by number without being held in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offsets = np.asarray(np.load(path.with_suffix(".npy"), mmap_mode="r"))

    @staticmethod
    def write(path: Path, blocks: Iterable[Sequence[bytes]]) -> None:
        sizes = [np.zeros(1, np.int32)]
        with path.open("wb") as file:
            for block in blocks:
                file.writelines(block)
                sizes.append(np.fromiter(map(len, block), np.int32))
        np.save(path.with_suffix(".npy"), np.concatenate(sizes).cumsum(dtype=np.int64))

    def __reduce__(self) -> tuple:
        return Records, (self.path,)  # workers map the file themselves

    def __getitem__(self, number: int) -> bytes:
        start, end = self.offsets[number : number + 2].tolist()
        return read_span(self.path, start, end - start)

    def block(self, first: int, count: int) -> list[bytes]:
        offsets = self.offsets[first : first + count + 1].tolist()
        data = read_span(self.path, offsets[0], offsets[-1] - offsets[0])
        return [data[start - offsets[0] : end - offsets[0]] for start, end in pairwise(offsets)]


class Index:
    """The N utterances of a manifest or Shar folder, each at K speeds. Item n * K + k is utterance n at speed k.

    An utterance's entry is a JSON object with its `id` and one of: `features` (for each speed, a file and lhotse's
    "offset,size,size..." key), `audio` (a tar file, offset and size), `cut` (a manifest line), or `error`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        settings = read_json(folder / "settings.json")
        self.source: str = settings["source"]
        self.sample_rate: int = settings["sample_rate"]
        self.speeds: list[float] = settings["speeds"]
        self.entries, self.texts = Records(folder / "entries.bin"), Records(folder / "texts.bin")
        self.frames = self._column("frames")  # [N, K]; 0 where there is an error
        self.seconds = self._column("seconds")  # [N]; before any change of speed
        self.shards = self._column("shards")  # [N]; all 0 for a plain manifest

    def _column(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def __reduce__(self) -> tuple:
        return Index, (self.folder,)

    def __len__(self) -> int:
        return len(self.seconds)

    def entry(self, utterance: int) -> dict[str, Any]:
        return json.loads(self.entries[utterance])

    def name(self, item: int) -> str:
        utterance, column = divmod(item, len(self.speeds))
        return id_at_speed(self.entry(utterance)["id"], self.speeds[column])

    def load(self, item: int) -> np.ndarray:
        """Features [T, 80] if they are stored, else samples [N], of just the indexed frames; or a UserError."""
        utterance, column = divmod(item, len(self.speeds))
        entry, frames = self.entry(utterance), int(self.frames[utterance, column])
        if "error" in entry:
            raise UserError(entry["error"])
        if "features" in entry:
            path, key = entry["features"][column]
            return _read_features(self.folder.parent / path, key, frames)
        if "audio" in entry:
            archive, offset, size = entry["audio"]
            samples = _read_packed_audio(archive, offset, size, self.sample_rate)
        else:
            samples = load_samples(lhotse_cut(entry["cut"]), self.sample_rate)
        samples = at_speed(samples, self.speeds[column], self.sample_rate)
        shift = self.sample_rate // FRAMES_PER_SECOND
        require(len(samples) >= (frames - 10) * shift, "the audio is shorter than its manifest says")
        shortest, longest = max(frames * shift - shift // 2, 0), frames * shift + shift // 2 - 1
        return np.pad(samples[:longest], (0, max(shortest - len(samples), 0)))


def _read_features(path: Path, key: str, frames: int) -> np.ndarray:
    offset, *sizes = map(int, key.split(","))
    data = io.BytesIO(read_span(path, offset, sum(sizes)))
    try:
        features = np.concatenate(list(_decoded(data, sizes)), dtype=np.float32)
    except (ValueError, MemoryError) as error:
        raise UserError(f"{path}: damaged features ({error})") from error
    require(features.shape == (frames, NUM_BINS), f"{path}: the features are not the size that the manifest gives")
    return features


def _decoded(data: io.BytesIO, sizes: list[int]) -> Iterator[np.ndarray]:
    for chunk in map(data.read, sizes):
        yield np.load(io.BytesIO(chunk)) if chunk.startswith(b"\x93NUMPY") else lilcom.decompress(chunk)


def _read_packed_audio(path: str, offset: int, size: int, sample_rate: int) -> np.ndarray:
    try:
        samples, rate = soundfile.read(io.BytesIO(read_span(path, offset, size)), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise UserError(f"{path}: damaged audio ({error.error_string})") from error
    require(np.isfinite(samples).all(), f"{path}: holds samples that are NaN or infinite")
    return resample(samples.mean(axis=1), rate, sample_rate)
