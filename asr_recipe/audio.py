"""Reading and resampling audio, the same way for training and for recognition."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat, takewhile
from pathlib import Path

import numpy as np
import soundfile
import soxr

from asr_recipe.errors import UserError, require

AUDIO_SUFFIXES = {".wav", ".flac", ".opus", ".ogg", ".oga", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64"}
AUDIO_SUFFIXES |= {".aifc", ".rf64"}
UNREADABLE_SUFFIXES = {".m4a", ".mp4", ".webm", ".aac", ".wma", ".amr"}  # audio too, but not for libsndfile
UNKNOWN_LENGTH = 2**63 - 1  # the frames of a FLAC file that was written to a pipe


class _SoundFile(soundfile.SoundFile):
    def seek(self, frames: int, whence: int = os.SEEK_SET) -> int:
        """soundfile seeks to where it is after every read, which slows Opus, distorts MP3 and can fail in FLAC."""
        if whence == os.SEEK_SET and frames == self.tell():
            return frames
        return super().seek(frames, whence)


@contextmanager
def open_audio(path: str | Path) -> Iterator[soundfile.SoundFile]:
    """Open a file for reading. A failure, here or while decoding in the block, names the file and the cause."""
    try:
        with _SoundFile(os.fsencode(path)) as file:
            yield file
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file, which has no header
        try:
            Path(path).open("rb").close()  # libsndfile calls all of these "System error"
        except (OSError, ValueError) as cause:
            raise UserError(f"{path}: {getattr(cause, 'strerror', cause)}") from error
        detail = str(getattr(error, "error_string", error)).rstrip(".")
        raise UserError(f"{path}: damaged, or not WAV, FLAC, Ogg, Opus or MP3 audio ({detail})") from error


def read_audio(
    path: str | Path, sample_rate: int, channel: int | None = None, start: float = 0.0, duration: float | None = None
) -> np.ndarray:
    """Mono float32 samples (n,) at `sample_rate`: one channel, counted from 0, or else the mean of all.

    `start` and `duration` are seconds. A span that runs past the end of the file stops there.
    """
    with open_audio(path) as file:
        rate, first = file.samplerate, round(start * file.samplerate)
        require(
            channel is None or 0 <= channel < file.channels,
            f"{path}: no channel {channel}; it has {file.channels}, counted from 0",
        )
        if first:
            require(0 < first < file.frames, f"{path}: no audio at {start:g} s; it lasts {file.frames / rate:g} s")
            file.seek(first)
        read = partial(file.read, dtype="float32", always_2d=True)
        if duration is None and file.frames == UNKNOWN_LENGTH:
            samples = np.concatenate([read(0), *takewhile(len, map(read, repeat(rate)))])
        else:
            samples = read(-1 if duration is None else round(duration * rate))
    mono = samples.mean(axis=1) if channel is None and samples.shape[1] > 1 else samples[:, channel or 0]
    require(np.isfinite(mono).all(), f"{path}: holds samples that are NaN or infinite")
    return resample(mono, rate, sample_rate)


def resample(samples: np.ndarray, from_rate: float, to_rate: float) -> np.ndarray:
    """Mono samples (n,) at another rate, as float32."""
    samples = np.ascontiguousarray(samples, dtype=np.float32)
    return samples if from_rate == to_rate else soxr.resample(samples, from_rate, to_rate)
