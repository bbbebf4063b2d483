"""Voice activity detection that splits long recordings at pauses.

Loudness only chooses where to cut. Audio is left out only where no band of its spectrum rises and falls as syllables
do, as in silence, hiss and hum, so a quiet speaker beside a loud one is not lost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LONGEST_SECONDS = 30
DIGITAL_SILENCE = 1e-4  # three steps of 16-bit audio
LONG_SILENCE = 2  # seconds. After it a causal model has no word left to flush, and padding would make it invent one
BAND_EDGES = np.array([200, 700, 1500, 3600])  # Hz
PEAK_DB = 7.0  # above the background, in any band, may be speech
QUIET_DB = 25.0  # below the speech around it is a pause, whatever it holds
# These count encoder frames, 25 a second.
SYLLABLE = 25  # at its longest
MARGIN, LEAST_MARGIN = 12, 3  # kept on each side of speech; the least will do in digital silence
SHORTEST, USUAL = 50, 400  # a piece is longer than usual only if it has no gap at all
_SILENCE = np.full((SYLLABLE - 1, len(BAND_EDGES) - 1), -np.inf)  # beyond a recording, since a word may touch its ends


class Piece(NamedTuple):
    start: int  # in encoder frames
    samples: np.ndarray


def split_at_pauses(blocks: Iterator[np.ndarray], sample_rate: int, frame_seconds: float) -> Iterator[Piece]:
    """Pieces of at most 30 s; a recording that is no longer stays whole. The last piece ends where the audio does."""
    longest, hop = LONGEST_SECONDS * sample_rate, round(frame_seconds * sample_rate)
    start, pending, levels_before = 0, np.zeros(0, np.float32), _SILENCE
    while True:
        while len(pending) <= longest and (block := next(blocks, None)) is not None:
            pending = np.concatenate([pending, block]) if len(pending) else block
        is_last = len(pending) <= longest
        if is_last and (start == 0 or len(pending) < hop):
            break
        frames = pending[: min(len(pending), longest) // hop * hop].reshape(-1, hop)
        levels = _band_levels(frames, sample_rate)
        is_speech, length = _next_stretch(_peaks(levels_before, levels), levels.max(-1), is_silent(frames), is_last)
        if length is None:
            break
        if is_speech:
            yield Piece(start, pending[: length * hop].copy())  # a view would keep the whole block alive
        start, pending = start + length, pending[length * hop :]
        levels_before = np.concatenate([levels_before, levels[:length]])[length:]
    yield Piece(start, pending)


def is_silent(samples: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return np.abs(samples).max(-1, initial=0.0) < DIGITAL_SILENCE


def silence_at_end(samples: np.ndarray, before: int = 0) -> int:
    """How many of the last samples are digital silence, given that count for those `before` them."""
    if len(samples) and abs(samples[-1]) >= DIGITAL_SILENCE:
        return 0
    sounds = np.flatnonzero(np.abs(samples) >= DIGITAL_SILENCE)
    return len(samples) - 1 - int(sounds[-1]) if len(sounds) else before + len(samples)


def _next_stretch(
    peaks: np.ndarray, loudness: np.ndarray, silent: np.ndarray, is_last: bool
) -> tuple[bool, int | None]:
    """Whether the frames begin with speech, and for how many. None means speech to the end."""
    if not peaks.any():
        return False, len(peaks) if is_last else len(peaks) - SYLLABLE - MARGIN
    lead = max(int(peaks.argmax()) - MARGIN, 0)
    if lead := lead + int(silent[lead:].argmin()):
        return False, lead

    room = _room(peaks & (loudness >= np.percentile(loudness[peaks], 90) - QUIET_DB), silent)
    cuts = np.arange(len(peaks))[SHORTEST:USUAL]
    if len(pauses := cuts[room[cuts] == MARGIN]):
        return True, None if is_last and not peaks[pauses[0] :].any() else int(pauses[0])
    if is_last and len(peaks) <= USUAL:
        return True, None
    if room[cuts].max() < LEAST_MARGIN:
        cuts = np.arange(SHORTEST, len(peaks) - MARGIN)
    return True, int(cuts[np.lexsort((loudness[cuts], -room[cuts]))[0]])  # the widest gap, and of those the quietest


def _peaks(before: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where a band stands above its background, which follows steps and dips but nothing as short as a syllable."""
    floors = sliding_window_view(np.concatenate([before, levels, _SILENCE]), SYLLABLE, axis=0).min(-1)
    return (levels - sliding_window_view(floors, SYLLABLE, axis=0).max(-1)).max(-1) > PEAK_DB


def _room(speech: np.ndarray, silent: np.ndarray) -> np.ndarray:
    """Each frame's distance from speech, up to the margin."""
    distances = np.abs(np.arange(-MARGIN, MARGIN + 1))
    room = np.where(_around(speech, len(distances)), distances, MARGIN).min(-1)
    return np.where(silent & (room > LEAST_MARGIN), MARGIN, room)


def _band_levels(frames: np.ndarray, sample_rate: int) -> np.ndarray:
    """[T, bands] in decibels, each averaged over three frames."""
    hop = frames.shape[1]
    power = np.abs(np.fft.rfft(frames * np.hanning(hop).astype(np.float32))) ** 2
    bands = np.add.reduceat(power, BAND_EDGES * hop // sample_rate, axis=1)[:, :-1]
    return 10 * np.log10(_around(bands, 3).mean(-1) / hop**2 + (DIGITAL_SILENCE / 10) ** 2)


def _around(values: np.ndarray, size: int) -> np.ndarray:
    """For each frame, the `size` frames centred on it, along a new last axis."""
    padding = [(size // 2, size // 2)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, mode="edge"), size, axis=0)
