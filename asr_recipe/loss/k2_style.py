"""Transducer losses with k2's signatures, layouts and results, to drop into code that was written for k2.

`lm` is [B, S + 1, V], `am` [B, T, V], `symbols` [B, S] and `ranges` [B, T, R]. `boundary` [B, 4] has the rows (first
label, first frame, end label, end frame). `px` (label arcs) is [B, S, T + 1] for the regular type and otherwise
[B, S, T]; `py` (blank arcs) is [B, S + 1, T]. Unlike the trainer's losses, these read lengths on the host.
"""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.errors import require, require_choice
from asr_recipe.features import length_mask
from asr_recipe.kernels.joiner import logit_scores
from asr_recipe.loss.pruning import connected_ranges, in_ranges, spread, window_losses
from asr_recipe.loss.transducer import (
    RNNT_TYPES,
    arc_symbols,
    arcs_of_type,
    at_least_float32,
    smoothed_scores,
    transducer_loss,
)

logger = logging.getLogger(__name__)

Pair = tuple[Tensor, Tensor]


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
    fastemit: float = 0.0,
) -> Tensor | tuple[Tensor, Pair]:
    """The loss of a joiner that adds `am` and `lm`; with `return_grad`, also the occupancies (px_grad, py_grad)."""
    return rnnt_loss_smoothed(
        lm, am, symbols, termination_symbol, 0, 0, boundary, rnnt_type, delay_penalty, reduction, return_grad, fastemit
    )


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
    fastemit: float = 0.0,
) -> Tensor | tuple[Tensor, Pair]:
    """`rnnt_loss_simple` with the log-probabilities of `lm` alone and of `am` alone mixed in."""
    scores = _smoothed_scores(lm, am, symbols, termination_symbol, lm_only_scale, am_only_scale)
    loss, occupancy = _loss(scores, boundary, rnnt_type, delay_penalty, reduction, fastemit)
    return (loss, _to_px_py(occupancy, rnnt_type == "regular")) if return_grad else loss


def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    fastemit: float = 0.0,
) -> Tensor:
    """The full loss of unnormalised `logits` [B, T, S + 1, V]."""
    scores = _joint_scores(logits, symbols, termination_symbol)
    return _loss(scores, boundary, rnnt_type, delay_penalty, reduction, fastemit)[0]


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    use_hat_loss: bool = False,
    fastemit: float = 0.0,
) -> Tensor:
    """The loss of the paths inside `ranges`, from unnormalised `logits` [B, T, R, V].

    With `use_hat_loss` blank has a sigmoid of its own, and the other symbols share the rest by a softmax.
    """
    if use_hat_loss:
        require(termination_symbol == 0, f"use_hat_loss needs termination_symbol=0, not {termination_symbol}")
        blank, others = at_least_float32(logits[..., :1]), at_least_float32(logits[..., 1:])
        logits = torch.cat([F.logsigmoid(blank), F.logsigmoid(-blank) + others.log_softmax(3)], 3)
    scores = _pruned_scores(logits, symbols, ranges, termination_symbol)
    return _loss(scores, boundary, rnnt_type, delay_penalty, reduction, fastemit)[0]


def get_rnnt_prune_ranges(px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int) -> Tensor:
    """Each frame's window of label positions, [B, T, R]. R is `s_range`, widened until a path fits, at most S + 1."""
    _, positions, frames = py_grad.shape
    regular = px_grad.shape[2] == frames + 1
    _, _, token_lengths, frame_lengths = _checked_boundary(boundary, py_grad.mT).unbind(1)
    require(s_range >= 1 + regular, f"s_range={s_range} must be at least {1 + regular}")
    if regular and (needed := int((token_lengths / frame_lengths.clamp(min=1)).ceil().max()) + 1) > s_range:
        logger.warning("s_range=%d leaves an utterance no path; using %d", s_range, needed)
        s_range = needed
    width = min(s_range, positions)
    losses = window_losses(_from_px_py(px_grad[:, :, :frames], py_grad), width)
    starts = losses[:, :, : positions + 1 - width].argmin(2)
    return connected_ranges(starts, frame_lengths, token_lengths, width, regular)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> Pair:
    """Line up per-frame `am` [B, T, C] and per-position `lm` [B, S + 1, D] in the windows: [B, T, R, C or D]."""
    return am[:, :, None].expand(-1, -1, ranges.shape[2], -1), in_ranges(lm, ranges)


def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> Pair:
    """The (px, py) of `rnnt_loss_simple`."""
    return get_rnnt_logprobs_smoothed(lm, am, symbols, termination_symbol, 0, 0, boundary, rnnt_type)


def get_rnnt_logprobs_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> Pair:
    """The (px, py) of `rnnt_loss_smoothed`."""
    scores = _smoothed_scores(lm, am, symbols, termination_symbol, lm_only_scale, am_only_scale)
    return _logprobs(scores, boundary, rnnt_type)


def get_rnnt_logprobs_joint(
    logits: Tensor, symbols: Tensor, termination_symbol: int, rnnt_type: str = "regular", boundary: Tensor | None = None
) -> Pair:
    """The (px, py) of `rnnt_loss`."""
    return _logprobs(_joint_scores(logits, symbols, termination_symbol), boundary, rnnt_type)


def get_rnnt_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str = "regular",
) -> Pair:
    """The (px, py) of `rnnt_loss_pruned`; -inf outside the windows."""
    return _logprobs(_pruned_scores(logits, symbols, ranges, termination_symbol), boundary, rnnt_type)


def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Tensor | None = None, return_grad: bool = False
) -> Tensor | tuple[Tensor, Pair]:
    """The log of the summed paths through any arc scores, [B]; with `return_grad`, also their occupancies."""
    batch, positions, frames = py.shape
    shapes = [(batch, positions - 1, frames), (batch, positions - 1, frames + 1)]
    require(px.shape in shapes, f"px is {tuple(px.shape)}; py of {tuple(py.shape)} needs {shapes[0]} or {shapes[1]}")
    regular = px.shape == shapes[1]
    boundary = _checked_boundary(boundary, py.mT)
    if regular:  # k2 allows label arcs after the last frame: give them a frame of their own, whose blanks are free
        py = F.pad(py, (0, 1)).where(length_mask(boundary[:, 3], frames + 1)[:, None], 0.0)
        boundary = boundary + boundary.new_tensor([0, 0, 0, 1])
    loss, occupancy = _loss(at_least_float32(_from_px_py(px, py)), boundary, "regular" if regular else "modified")
    px_grad, py_grad = _to_px_py(occupancy, regular=False)
    py_grad = py_grad[:, :, :frames] * length_mask(boundary[:, 3] - int(regular), frames)[:, None]
    return (-loss, (px_grad, py_grad)) if return_grad else -loss


def _smoothed_scores(lm: Tensor, am: Tensor, symbols: Tensor, blank: int, lm_scale: float, am_scale: float) -> Tensor:
    expected = (len(am), symbols.shape[1] + 1, am.shape[2])
    require(lm.shape == expected, f"lm is {tuple(lm.shape)}, not [B, S + 1, V] = {expected}; lm comes before am")
    return smoothed_scores(am, lm, arc_symbols(symbols, blank), lm_scale, am_scale)


def _joint_scores(logits: Tensor, symbols: Tensor, blank: int) -> Tensor:
    expected = (len(symbols), logits.shape[1], symbols.shape[1] + 1)
    require(logits.shape[:-1] == expected, f"logits is {tuple(logits.shape)}, not [B, T, S + 1] = {expected} by V")
    return logit_scores(logits, arc_symbols(symbols, blank)[:, None].expand(*expected, 2))


def _pruned_scores(logits: Tensor, symbols: Tensor, ranges: Tensor, blank: int) -> Tensor:
    require(logits.shape[:-1] == ranges.shape, f"logits is {tuple(logits.shape)}, but ranges {tuple(ranges.shape)}")
    scores = logit_scores(logits, in_ranges(arc_symbols(symbols, blank), ranges))
    return spread(scores, ranges, symbols.shape[1] + 1)


def _checked_boundary(boundary: Tensor | None, scores: Tensor) -> Tensor:
    batch, frames, positions = scores.shape[:3]
    whole = torch.tensor([0, 0, positions - 1, frames], device=scores.device).expand(batch, 4)
    if boundary is None:
        return whole
    require(boundary.shape == whole.shape, f"boundary is {tuple(boundary.shape)}, not {tuple(whole.shape)}")
    boundary = boundary.to(whole)
    first, end = boundary[:, :2], boundary[:, 2:]
    require(
        ((first >= 0) & (first <= end) & (end <= whole[:, 2:])).all(),
        f"boundary rows are (first label, first frame, end label, end frame), within (0, 0, {positions - 1}, {frames})",
    )
    return boundary


def _loss(
    scores: Tensor,
    boundary: Tensor | None,
    rnnt_type: str,
    delay_penalty: float = 0.0,
    reduction: str = "none",
    fastemit: float = 0.0,
) -> Pair:
    require_choice("rnnt_type", rnnt_type, RNNT_TYPES)
    require_choice("reduction", reduction, ("none", "sum", "mean"))
    first, end = _checked_boundary(boundary, scores).split(2, 1)
    token_lengths, frame_lengths = (end - first).unbind(1)
    penalty, boost = (scores.new_tensor(value) if value > 0 else None for value in (delay_penalty, fastemit))
    scores = _start_at(scores, first)
    loss, occupancy = transducer_loss(scores, frame_lengths, token_lengths, rnnt_type, penalty, boost)
    return loss if reduction == "none" else getattr(loss, reduction)(), _start_at(occupancy, -first)


def _start_at(scores: Tensor, first: Tensor) -> Tensor:
    """Roll each utterance so that its `first` (label, frame) comes to (0, 0)."""
    if not first.any():
        return scores
    return torch.stack([row.roll((-frame, -label), (0, 1)) for row, (label, frame) in zip(scores, first.tolist())])


def _logprobs(scores: Tensor, boundary: Tensor | None, rnnt_type: str) -> Pair:
    require_choice("rnnt_type", rnnt_type, RNNT_TYPES)
    px, py = _to_px_py(arcs_of_type(scores, rnnt_type), rnnt_type == "regular", -torch.inf)
    if rnnt_type == "regular":
        end_frame = _checked_boundary(boundary, scores)[:, 3, None, None]
        px = px.masked_fill(torch.arange(px.shape[2], device=px.device) == end_frame, -torch.inf)
    return px, py


def _to_px_py(scores: Tensor, regular: bool, extra_frame: float = 0.0) -> Pair:
    py, px = scores.permute(3, 0, 2, 1)
    return F.pad(px[:, :-1], (0, int(regular)), value=extra_frame).contiguous(), py.contiguous()


def _from_px_py(px: Tensor, py: Tensor) -> Tensor:
    return torch.stack([py.mT, F.pad(px.mT, (0, 1))], 3)
