"""Voice activity detection that splits long recordings at pauses.

Loudness only chooses where to cut. Audio is left out only where its spectrum stays steady, as in silence, hiss and
hum but never in speech, so a quiet speaker beside a loud one is not lost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LONGEST_SECONDS = 30
DIGITAL_SILENCE = 1e-4  # three steps of 16-bit audio
BAND_EDGES = np.array([200, 700, 1500, 3600])  # Hz
STEADY_DB = 7.0  # no band varies by more than this during a pause ...
QUIET_DB = 25.0  # ... or it lies this far below the speech around it
# These count encoder frames, 25 a second.
PAUSE, GAP, MARGIN, SHORTEST, SHORTEST_WITHOUT_PAUSE = 13, 5, 8, 50, 250


class Piece(NamedTuple):
    start: int  # in encoder frames
    samples: np.ndarray


def split_at_pauses(blocks: Iterator[np.ndarray], sample_rate: int, frame_seconds: float) -> Iterator[Piece]:
    """Pieces of at most 30 s; a recording that is no longer stays whole. The last piece ends where the audio does."""
    longest, hop = LONGEST_SECONDS * sample_rate, round(frame_seconds * sample_rate)
    start, pending = 0, np.zeros(0, np.float32)
    while True:
        while len(pending) <= longest and (block := next(blocks, None)) is not None:
            pending = np.concatenate([pending, block]) if len(pending) else block
        is_last = len(pending) <= longest
        if is_last and (start == 0 or len(pending) < PAUSE * hop):
            break
        is_speech, length = _next_stretch(_band_levels(pending[:longest], sample_rate, hop), is_last)
        if length is None:
            break
        if is_speech:
            yield Piece(start, pending[: length * hop].copy())  # a view would keep the whole block alive
        start, pending = start + length, pending[length * hop :]
    yield Piece(start, pending)


def is_silent(samples: np.ndarray) -> bool:
    return bool(np.abs(samples).max(initial=0.0) < DIGITAL_SILENCE)


def _next_stretch(levels: np.ndarray, is_last: bool) -> tuple[bool, int | None]:
    """Whether the frames begin with speech, and for how long. None means that the speech lasts to the end."""
    steady = (_around(levels, PAUSE).max(-1) - _around(levels, PAUSE).min(-1)).max(-1) < STEADY_DB
    active = np.flatnonzero(~_around(steady, PAUSE).any(-1))
    if not len(active):
        return False, len(levels) if is_last else len(levels) - PAUSE - MARGIN
    if active[0] > MARGIN:
        return False, int(active[0]) - MARGIN

    loudness = levels.max(-1)
    gaps = _around(loudness, GAP).max(-1)
    pause = steady | (_around(loudness, PAUSE).max(-1) < np.percentile(loudness, 95) - QUIET_DB)
    pause[:SHORTEST] = pause[-PAUSE:] = False
    if pause.any():
        first = int(pause.argmax())
        length = min(int(pause[first:].argmin()), 2 * PAUSE)
        reaches_end = is_last and first + length >= len(pause) - PAUSE
        return True, None if reaches_end else first + int(gaps[first : first + length].argmin())
    return True, None if is_last else SHORTEST_WITHOUT_PAUSE + int(gaps[SHORTEST_WITHOUT_PAUSE:-GAP].argmin())


def _band_levels(samples: np.ndarray, sample_rate: int, hop: int) -> np.ndarray:
    """[frames, bands] in decibels, each averaged over three frames."""
    frames = samples[: len(samples) // hop * hop].reshape(-1, hop)
    power = np.abs(np.fft.rfft(frames * np.hanning(hop))) ** 2
    bands = np.add.reduceat(power, BAND_EDGES * hop // sample_rate, axis=1)[:, :-1]
    return 10 * np.log10(_around(bands, 3).mean(-1) / hop**2 + (DIGITAL_SILENCE / 10) ** 2)


def _around(values: np.ndarray, size: int) -> np.ndarray:
    """For each frame, the `size` frames centred on it, along a new last axis."""
    padding = [(size // 2, size // 2)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, mode="edge"), size, axis=0)
