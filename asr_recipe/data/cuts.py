"""Reading the audio of the cuts in prepared manifests."""

import re
from typing import TYPE_CHECKING

import numpy as np

from asr_recipe.audio import read_audio, resample
from asr_recipe.errors import UserError

if TYPE_CHECKING:  # importing lhotse takes seconds, and a prepared corpus is found without it
    from lhotse.cut import Cut

UNREADABLE = "unreadable"  # the custom field of a dev or test cut that says why it has no audio
SPEED_MARK = re.compile(r"_sp(\d+\.\d+)")  # how Lhotse marks the id of a speed-perturbed copy


def without_speed_mark(id: str) -> str:
    return SPEED_MARK.sub("", id)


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
