# mypy: allow-untyped-defs
"""`trellis.sum_paths` in one launch: a program for each utterance, with a frame's states in registers.

It goes back through the frames to find the chance of each move from each state, given that the path must reach the
end. Then it goes forward and lets a probability of 1 flow along those chances. Alpha and beta are never stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _finite(score):
    return tl.where(score == NEVER, 0.0, score)


@triton.jit
def _chain_logs(move, score, factor, next_move, next_score, next_factor):
    """Joins two steps of x = logaddexp(x + move, score + log(factor)). The factor puts the slow logarithm off."""
    top = tl.maximum(score + next_move, next_score)
    factor = factor * tl.exp(score + next_move - _finite(top)) + next_factor * tl.exp(next_score - _finite(top))
    return move + next_move, top, factor


@triton.jit
def _chain(move, flow, next_move, next_flow):
    return move * next_move, flow * next_move + next_flow


@triton.jit
def _at(values, lane, width, other):
    inside = (lane >= 0) & (lane < width)
    return tl.where(inside, tl.gather(values, tl.where(inside, lane, 0), 0), other)


@triton.jit(do_not_specialize=["padded_frames", "width"])
def _kernel(
    arcs, frame_lengths, last_state, starts, skips, chances, totals, occupancy, padded_frames, width,
    KEEP_FRAME: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    KINDS: tl.constexpr = 2 if skips is None else 1
    MOVES: tl.constexpr = 2 if skips is None else 3
    row = tl.program_id(0).to(tl.int64)
    frames, last = tl.load(frame_lengths + row).to(tl.int32), tl.load(last_state + row).to(tl.int32)
    lane, first_frame = tl.arange(0, BLOCK), row * padded_frames
    real = lane < width

    place = width - 1 - lane  # on the way back the states are mirrored, so that the scan runs from the last
    first = 0
    if starts is not None:
        first = tl.load(starts + first_frame + frames - 1, frames > 0, 0).to(tl.int32)
    if skips is not None:
        may_skip = tl.load(skips + row * width + place, real, 0) != 0
    beta = tl.where(first + place == last, 0.0, NEVER).to(totals.dtype.element_ty)
    for back in tl.range(frames, num_stages=3):
        frame, shift = first_frame + frames - 1 - back, 0
        if starts is not None:
            earlier = tl.load(starts + frame).to(tl.int32)
            first, shift = earlier, first - earlier
        here = arcs + frame * KINDS * width + place
        stay = tl.load(here, real & (first + place <= last), NEVER)
        step = tl.load(here + (KINDS - 1) * width, real & (first + place < last), NEVER)
        skip = NEVER if skips is None else tl.where(may_skip, step + _at(beta, lane - 2, width, NEVER), NEVER)
        stay += beta if starts is None else _at(beta, lane + shift, width, NEVER)
        if KEEP_FRAME:
            _, score, factor = tl.associative_scan((step, stay, tl.full([BLOCK], 1, stay.dtype)), 0, _chain_logs)
            beta, shift = score + tl.log(factor), 0
        step += _at(beta, lane + shift - 1, width, NEVER)

        top = _finite(tl.maximum(tl.maximum(stay, step), skip))
        stay, step, skip = tl.exp(stay - top), tl.exp(step - top), tl.exp(skip - top)
        total = stay + step + skip
        if not KEEP_FRAME:
            beta = top + tl.log(total)
        share = tl.where(total == 0, 0.0, 1 / total)
        here = chances + frame * MOVES * width + place
        tl.store(here, stay * share, real)
        tl.store(here + width, step * share, real)
        if skips is not None:
            tl.store(here + 2 * width, skip * share, real)
    tl.store(totals + row + place, beta, place == 0)
    tl.debug_barrier()  # other threads wrote the chances that this one reads

    flow = tl.where(lane == 0, 1.0, 0.0).to(beta.dtype)
    for frame in tl.range(first_frame, first_frame + frames, num_stages=3):
        shift = 0
        if starts is not None:
            later = tl.load(starts + tl.minimum(frame + 1, first_frame + frames - 1)).to(tl.int32)
            first, shift = later, later - first
        there = chances + frame * MOVES * width + lane
        stay, step = tl.load(there, real, 0.0), tl.load(there + width, real, 0.0)
        if KEEP_FRAME:
            flow = tl.associative_scan((_at(step, lane - 1, width, 0.0), flow), 0, _chain)[1]
        stay, step = flow * stay, flow * step
        result = occupancy + frame * KINDS * width + lane
        if skips is None:
            tl.store(result, stay, real)
            tl.store(result + width, step, real)
        else:
            skip = flow * tl.load(there + 2 * width, real, 0.0)
            tl.store(result, stay + step + skip, real)
            stay += _at(skip, lane - 2, width, 0.0)
        flow = stay if starts is None else _at(stay, lane + shift, width, 0.0)
        if not KEEP_FRAME:
            flow += _at(step, lane + shift - 1, width, 0.0)


def sum_paths(
    arcs: Tensor,
    frame_lengths: Tensor,
    last_state: Tensor,
    moves_keep_frame: bool,
    starts: Tensor | None,
    states: int,
    skips: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `trellis.sum_paths`."""
    batch, frames, _, width = arcs.shape
    totals, occupancy = arcs.new_empty(batch), arcs.new_zeros(arcs.shape)
    chances = occupancy if skips is None else arcs.new_empty(batch, frames, 3, width)
    inputs = (x if x is None else x.contiguous() for x in (arcs, frame_lengths, last_state, starts, skips))
    block = max(128 if starts is None else 32, triton.next_power_of_2(width))  # few sizes, so few compilations
    with torch.cuda.device_of(arcs):
        _kernel[batch,](
            *inputs, chances, totals, occupancy, frames, width, moves_keep_frame, block, num_warps=min(16, block // 32)
        )
    return totals, occupancy
