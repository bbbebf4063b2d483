"""Decode every audio file once before training, and remember the result across runs and interruptions."""

import hashlib
import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from asr_recipe.audio import open_audio
from asr_recipe.data.parallel import map_in_threads
from asr_recipe.errors import UserError, require

BLOCK_FRAMES = 1 << 18


class AudioInfo(NamedTuple):
    sample_rate: int
    channels: int
    frames: int
    digest: str  # of the decoded samples, so a WAV file and its FLAC copy agree

    @property
    def duration(self) -> float:
        return self.frames / self.sample_rate


def file_state(path: str) -> str:
    """Changes when the file does; empty if it is not there."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would double the time over a million files)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_mode}"


def check_audio_files(paths: Collection[str], journal: Path) -> dict[str, AudioInfo | str]:
    """Each file's description, or the cause of its being unreadable. `journal` spares unchanged files a second read."""
    with FileLock(journal.with_suffix(".lock")), journal.open("a+", encoding="ascii") as lines:
        lines.seek(0)
        known = {}
        for line in lines:
            with suppress(ValueError):  # a line cut short by a kill
                path, state, *info = json.loads(line)
                if path in paths:
                    known[path] = state, AudioInfo(*info)
        lines.write("\n")

        def check(path: str) -> tuple[str, AudioInfo | str]:
            state = file_state(path)
            if path in known and known[path][0] == state:
                return known[path]
            try:
                return state, decode_whole(path)
            except UserError as error:
                return state, str(error)

        results = {}
        for path, (state, result) in zip(paths, map_in_threads(check, paths, "Checking audio")):
            results[path] = result
            if isinstance(result, AudioInfo) and known.get(path) != (state, result):
                lines.write(json.dumps([path, state, *result]) + "\n")
    return results


def decode_whole(path: str) -> AudioInfo:
    digest, frames = hashlib.sha256(), 0
    with open_audio(path) as file:
        while len(block := file.read(BLOCK_FRAMES, dtype="float32")):
            require(np.isfinite(block).all(), f"{path}: holds samples that are NaN or infinite")
            digest.update(block)
            frames += len(block)
        require(frames, f"{path}: holds no samples")
        # An MP3 header's length may be an estimate.
        require(frames == file.frames or file.format == "MP3", f"{path}: cut short at {frames / file.samplerate:g} s")
        return AudioInfo(file.samplerate, file.channels, frames, digest.hexdigest()[:20])
