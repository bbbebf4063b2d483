"""Audio as blocks of mono float32 samples at the model's rate, so that no recording is ever held whole."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import soxr

from asr_recipe.audio import open_audio
from asr_recipe.errors import UserError, require

LOUDEST = 100.0  # decoders overshoot 1 a little; far beyond that, the samples are on the scale of integers


def blocks_of(audio: Any, sample_rate: int, channel: int | None = None, seconds: float = 10.0) -> Iterator[np.ndarray]:
    """From a path, an array, or an iterator of arrays."""
    if isinstance(audio, str | os.PathLike):
        with open_audio(os.fspath(audio)) as file:
            require(
                channel is None or 0 <= channel < file.channels,
                f"{audio}: no channel {channel}; it has {file.channels}, counted from 0",
            )

            def mono() -> Iterator[np.ndarray]:
                while len(block := file.read(round(seconds * file.samplerate), dtype="float32", always_2d=True)):
                    yield checked(block.mean(axis=1) if channel is None else block[:, channel], f"{audio}: samples")

            yield from resampled(mono(), file.samplerate, sample_rate)
    else:
        yield from map(checked, audio if isinstance(audio, Iterator) else [audio])


def checked(samples: Any, name: str = "samples") -> np.ndarray:
    """Floats in [-1, 1], or 16-bit integers, as float32."""
    samples = np.asarray(samples)
    # This runs for every packet, so the messages are made only when needed.
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise UserError(f"{name} must be an array of floats in [-1, 1] or of int16, not of {samples.dtype}")
    if samples.ndim != 1:
        raise UserError(f"{name} must be one channel of shape (n,), not {samples.shape}")
    if samples.dtype.kind != "f":
        return samples / np.float32(32768)
    samples = samples.astype(np.float32, copy=False)
    if len(samples) and not (peak := max(samples[samples.argmax()], -samples[samples.argmin()])) <= LOUDEST:
        raise UserError(f"{name} must lie in [-1, 1], but reach {peak:g}")
    return samples


def pcm_blocks(source: Any) -> Iterator[np.ndarray]:
    """Raw 16-bit little-endian mono samples from a binary file, as they arrive. Ctrl-C ends them."""
    interrupts: list[int] = []

    def defer(number: int, _: Any) -> None:  # to break off the decoding of a block would lose the text so far
        interrupts.append(number)
        signal.signal(number, on_interrupt)

    on_interrupt = signal.getsignal(signal.SIGINT)
    with suppress(KeyboardInterrupt):
        data = source.read(4)
        require(
            data not in (b"RIFF", b"fLaC", b"OggS"),
            "standard input must be raw 16-bit mono PCM, but it holds an audio file; give the file's path",
        )
        while True:
            signal.signal(signal.SIGINT, defer if callable(on_interrupt) else on_interrupt)  # it may be ignored
            try:
                yield checked(np.frombuffer(data, "<i2", len(data) // 2))
            finally:
                signal.signal(signal.SIGINT, on_interrupt)
            if interrupts or not (more := source.read1(1 << 16)):
                return
            data = data[len(data) // 2 * 2 :] + more


def resampled(blocks: Iterable[np.ndarray], from_rate: int, to_rate: int) -> Iterator[np.ndarray]:
    if from_rate == to_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(from_rate, to_rate, 1)
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block))
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
