"""Decode every audio file once before training, and remember the result across runs and interruptions."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile
from filelock import FileLock

from asr_recipe.audio import UNKNOWN_LENGTH, open_audio
from asr_recipe.data.corpora.listing import AudioInfo
from asr_recipe.data.parallel import map_in_threads
from asr_recipe.errors import UserError, require
from asr_recipe.files import file_state

BLOCK_FRAMES = 1 << 18
# libsndfile opens a WAV file that was cut short as if it were whole, and says so only in its log.
WAV_SIZES = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
UNKNOWN_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe claim this much or more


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
            if file.format == "MP3":  # a real seek changes the next samples, and stored digests were taken with one
                soundfile.SoundFile.seek(file, frames)
        require(frames, f"{path}: holds no samples")
        whole = file.frames in (frames, UNKNOWN_LENGTH) or file.format == "MP3"  # whose header may only estimate
        if sizes := WAV_SIZES.search(file.extra_info):
            claimed, present = map(int, sizes.groups())
            whole = claimed >= UNKNOWN_WAV_SIZE or present > 0.95 * claimed  # some programs miscount a little
        require(whole, f"{path}: cut short at {frames / file.samplerate:g} s")
        return AudioInfo(file.samplerate, file.channels, frames, digest.hexdigest()[:20])
