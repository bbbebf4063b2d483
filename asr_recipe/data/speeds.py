"""Speed-perturbed copies: their samples, and the mark that Lhotse puts in their ids."""

import re

import numpy as np

from asr_recipe.audio import resample

_MARK = re.compile(r"_sp(\d+\.\d+)")


def at_speed(samples: np.ndarray, speed: float, sample_rate: int) -> np.ndarray:
    return resample(samples, round(sample_rate * speed), sample_rate)


def id_at_speed(id: str, speed: float) -> str:
    return id if speed == 1 else f"{id}_sp{speed}"


def speed_in_id(id: str) -> float | None:
    mark = _MARK.search(id)
    return float(mark[1]) if mark else None


def without_speed_mark(id: str) -> str:
    return _MARK.sub("", id)
