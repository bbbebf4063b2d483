"""Choose, for each frame, the window of label positions on which the real joiner is evaluated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.features import length_mask


def window_losses(occupancy: Tensor, width: int) -> Tensor:
    """[B, T, S + 1]: how much of `occupancy` [B, T, S + 1, 2] the window that starts at each position cuts off.

    k2 compares what is kept, which is the same rule; but several windows often keep almost 1, and rounding decides.
    """
    blank, label = occupancy.unbind(3)
    below = F.pad(blank.cumsum(2) + label, (1, -1))
    above = F.pad(blank.flip(2).cumsum(2).flip(2), (0, width))[:, :, width:]
    return below + above


def last_start(token_lengths: Tensor, width: int) -> Tensor:
    """[B]: the start of the window that holds the end of each transcript."""
    return (token_lengths + 1 - width).clamp(min=0)


def connected_ranges(starts: Tensor, frame_lengths: Tensor, token_lengths: Tensor, width: int, regular: bool) -> Tensor:
    """Move the windows' `starts` [B, T] until a path runs through them. Returns their positions, [B, T, width]."""
    frames = starts.shape[1]
    steepest = torch.arange(frames, device=starts.device) * (width - 1 if regular else 1)
    starts = starts.where(length_mask(frame_lengths - 1, frames), last_start(token_lengths, width)[:, None])
    starts = starts.flip(1).cummin(1).values  # never go back
    lead = (starts - steepest.flip(0)).cummax(1).values.flip(1)  # never climb faster than a path can
    return (steepest + lead.clamp(max=0))[:, :, None] + torch.arange(width, device=starts.device)


def rows_in_ranges(ranges: Tensor, positions: int) -> Tensor:
    """`ranges` [B, T, R] as indices into the batch's B x `positions` rows. Those past the end repeat the last."""
    first_rows = positions * torch.arange(ranges.shape[0], device=ranges.device)
    return ranges.clamp(max=positions - 1) + first_rows[:, None, None]


def in_ranges(per_position: Tensor, ranges: Tensor) -> Tensor:
    """Pick `ranges` [B, T, R] from [B, S + 1, C], giving [B, T, R, C]."""
    rows = rows_in_ranges(ranges, per_position.shape[1])
    return per_position.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, ranges.shape)


def spread(scores: Tensor, ranges: Tensor, positions: int) -> Tensor:
    """Put the windows' `scores` [B, T, R, K] in their places in [B, T, positions, K], with -inf around them."""
    width = ranges.shape[2]
    place = torch.arange(positions, device=ranges.device) - ranges[:, :, :1]
    bordered = F.pad(scores, (0, 0, 1, 1), value=-torch.inf)
    return bordered.gather(2, (place.clamp(-1, width) + 1)[..., None].expand(-1, -1, -1, scores.shape[3]))
