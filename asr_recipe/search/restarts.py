"""Where sound begins after a long pause, so that a search can start afresh there.

A model learns from single utterances, so the last tokens of one make its predictor miss the first words of the next.
The restart waits for the sound: a fresh predictor expects a word at once, and would make one up from the pause's noise.
"""

import torch.nn.functional as F
from torch import Tensor

from asr_recipe.features import NUM_BINS, PADDING
from asr_recipe.model.streaming import Caches, State

PAUSE_FRAMES = 50  # of the encoder: 2 s
RISE = 1.2  # of a band's log-energy over the pause's mean: 5 dB, which steady noise does not reach
BANDS = 4
LEAD, STRIDE = 5, 4  # an encoder frame's own features begin at LEAD + STRIDE * its number


def restarts(features: Tensor, count: int, state: State | None = None) -> Tensor:
    """Features [B, T, 80] to [B, count]: the encoder frames in which a band rises, after a pause in which none did.

    A stream's `state` holds the latest "levels" [B, PAUSE_FRAMES, BANDS], zeros at first.
    """
    groups = features[:, LEAD : LEAD + STRIDE * count].reshape(-1, count, STRIDE, BANDS, NUM_BINS // BANDS)
    levels = groups.mean((2, 4)) - PADDING
    levels = F.pad(levels, (0, 0, PAUSE_FRAMES, 0)) if state is None else Caches(state).with_past("levels", levels)
    windows = levels.unfold(1, PAUSE_FRAMES + 1, 1)
    limit = windows[..., : PAUSE_FRAMES // 2].mean(-1) + RISE  # a hush just before the sound does not lower it
    return (windows[..., :-1].amax(-1) <= limit).all(-1) & (windows[..., -1] > limit).any(-1)
