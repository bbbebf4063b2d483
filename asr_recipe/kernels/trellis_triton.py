"""`trellis.sweep` in one launch: a program for each utterance and direction, with a step's states in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _logaddexp(a, b):  # type: ignore[no-untyped-def]
    top = tl.maximum(a, b)
    top = tl.where(top == float("-inf"), 0.0, top)
    return top + tl.log(tl.exp(a - top) + tl.exp(b - top))


# Sizes change from batch to batch, and must not cause another compilation.
@triton.jit(do_not_specialize=["steps", "states"])
def sweep_kernel(arcs, last_state, scores, steps, states, MOVES: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    utterance = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)
    direction = 1 - 2 * backward
    state = tl.arange(0, BLOCK)
    real = state < states

    # Both pointers start at the end that this direction starts from.
    arcs += (utterance * steps + backward * (steps - 1)) * states * MOVES
    scores += ((utterance * 2 + backward) * (steps + 1) + backward * steps) * states
    start = tl.load(last_state + utterance) * backward
    score = tl.where(state == start, 0.0, float("-inf")).to(scores.dtype.element_ty)
    tl.store(scores + state, score, mask=real)

    step = 0
    while step < steps:  # Triton 3.6 cannot interpret `range` with a run-time bound
        total = score + tl.load(arcs + state * MOVES, mask=real, other=float("-inf"))
        for move in tl.static_range(1, MOVES):
            neighbour = state - direction * move
            joined = real & (neighbour >= 0) & (neighbour < states)
            arc = tl.load(arcs + tl.minimum(state, neighbour) * MOVES + move, mask=joined, other=float("-inf"))
            total = _logaddexp(total, arc + tl.gather(score, tl.where(joined, neighbour, state), 0))
        score = total
        arcs += direction * states * MOVES
        scores += direction * states
        tl.store(scores + state, score, mask=real)
        step += 1


def sweep(arcs: Tensor, last_state: Tensor) -> tuple[Tensor, Tensor]:
    """See `trellis.sweep`."""
    batch, steps, states, moves = arcs.shape
    scores = arcs.new_empty(batch, 2, steps + 1, states)
    block = max(32, triton.next_power_of_2(states))
    warps = min(8, max(1, block // 128))  # within one warp, neighbours are read without shared memory
    with torch.cuda.device_of(arcs):
        sweep_kernel[batch, 2](
            arcs.contiguous(), last_state.contiguous(), scores, steps, states, moves, block, num_warps=warps
        )
    return scores[:, 0], scores[:, 1]
