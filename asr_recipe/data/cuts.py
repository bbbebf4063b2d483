"""Reading prepared manifests and Shar folders: their cuts, and the cuts' audio."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asr_recipe.audio import read_audio, resample
from asr_recipe.errors import UserError

if TYPE_CHECKING:
    from lhotse.cut import Cut

UNREADABLE = "unreadable"  # the custom field of a dev or test cut that says why it has no audio

Record = dict[str, Any]  # a cut, or a part of one, as plain JSON


def shard_manifests(source: Path) -> list[Path]:
    """Those of a Shar folder, in order. Anything else has none."""
    return sorted(source.glob("cuts.[0-9]*.jsonl.gz"))


def cut_lines(source: Path) -> Iterator[bytes]:
    """The JSON of each cut of a gzipped manifest or a Shar folder."""
    for manifest in shard_manifests(source) or [source]:
        try:
            with gzip.open(manifest) as file:
                for number, line in enumerate(map(bytes.strip, file), 1):
                    if line.endswith(b"}") and b'"id"' in line:
                        yield line
                    elif line:
                        raise UserError(f"{manifest}, line {number}: not a Lhotse cut")
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{manifest}: not a whole gzip file ({error})") from error


def lhotse_cut(line: bytes | str) -> "Cut":
    from lhotse.cut.set import deserialize_cut  # slow to import, and stored features are read without it

    return deserialize_cut(json.loads(line))


def read_cuts(source: Path) -> Iterator["Cut"]:
    return map(lhotse_cut, cut_lines(source))


def supervisions_of(cut: Record) -> list[Record]:
    if "tracks" in cut:  # a mix
        return [said for track in cut["tracks"] for said in supervisions_of(track["cut"])]
    return cut.get("supervisions", [])


def load_samples(cut: "Cut", sample_rate: int) -> np.ndarray:
    """Mono float32 samples (n,) at `sample_rate`: the cut's channel, or the mean of its channels."""
    if cause := (getattr(cut, "custom", None) or {}).get(UNREADABLE):
        raise UserError(f"{cut.id}: {cause}")
    if not cut.has_recording:
        raise UserError(f"{cut.id}: the cut has features but no audio")
    recording = getattr(cut, "recording", None)  # a mix has none of its own
    if recording and not recording.transforms and [source.type for source in recording.sources] == ["file"]:
        source = recording.sources[0]
        if isinstance(cut.channel, int) or cut.channel == source.channels:
            channel = source.channels.index(cut.channel) if isinstance(cut.channel, int) else None
            return read_audio(source.source, sample_rate, channel, cut.start, cut.duration)
    try:
        samples = cut.load_audio()
    except Exception as error:  # lhotse wraps its backends' errors in several types of its own
        raise UserError(f"{cut.id}: its audio cannot be read ({str(error).strip().splitlines()[0]})") from error
    return resample(samples.mean(axis=0), cut.sampling_rate, sample_rate)
