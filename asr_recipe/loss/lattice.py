"""The one lattice under every loss: the log-likelihood of all paths, and how much of it passes each arc."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.errors import require
from asr_recipe.features import length_mask
from asr_recipe.kernels.trellis import sweep


def _sweep(arcs: Tensor, last_state: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    # Triton is opt-in until it has passed `pytest -m gpu`. To make it the default on CUDA, test `arcs.is_cuda` here.
    if backend != "triton":
        return sweep(arcs, last_state)
    require(arcs.is_cuda, f"loss.backend=triton needs a CUDA device, not {arcs.device}; use loss.backend=native")
    from asr_recipe.kernels import trellis_triton

    return trellis_triton.sweep(arcs, last_state)


@torch.library.custom_op("asr_recipe::lattice", mutates_args=())
def lattice(
    arcs: Tensor,
    frame_lengths: Tensor,
    last_state: Tensor,
    moves_keep_frame: bool,
    gradient_scale: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Sum the paths from state 0 at frame 0 to `last_state` [B] at frame `frame_lengths` [B].

    `arcs` [B, T, states, K] scores the move from state s to s + k at frame t; values outside an utterance are
    ignored. Every arc consumes its frame, except that with `moves_keep_frame` (the regular transducer, K = 2) only
    staying does. `gradient_scale` [K] multiplies the gradient of each kind of arc.

    Returns the log-likelihood [B] and the arcs' occupancies, shaped as `arcs` and not differentiable.
    Without a path they are -inf and 0.
    """
    batch, frames, states, moves = arcs.shape
    state = torch.arange(states, device=arcs.device)
    past_end = state[:, None] + torch.arange(moves, device=arcs.device) > last_state[:, None, None]
    outside = ~length_mask(frame_lengths, frames)[:, :, None, None] | past_end[:, None]

    # Putting state s of frame t at step t + s makes every arc of a regular transducer take one step.
    skew = int(moves_keep_frame)
    steps = frames + skew * (states - 1)
    row = states * moves
    by_frame = (arcs.shape, (steps * row, row, moves + skew * row, 1))
    trellis = arcs.new_full((batch, steps, states, moves), -torch.inf)
    trellis.as_strided(*by_frame).copy_(arcs.masked_fill(outside, -torch.inf))
    finished = ~length_mask(frame_lengths + skew * last_state, steps)
    trellis[..., 0].masked_fill_(finished[:, :, None] & (state == last_state[:, None, None]), 0.0)  # wait at the end

    alpha, beta = _sweep(trellis, last_state, backend)
    log_likelihood = beta[:, 0, 0].clone(memory_format=torch.contiguous_format)
    trellis += alpha[:, :-1, :, None]
    trellis += F.pad(beta[:, 1:], (0, moves - 1), value=-torch.inf).unfold(2, moves, 1)
    # A path takes one arc a step, so normalising each step cancels the rounding that alpha and beta have gathered.
    occupancy = trellis.view(batch, steps, row).softmax(2)
    torch.threshold_(occupancy, torch.finfo(arcs.dtype).eps ** 2, 0.0)  # denormal gradients are very slow on CPUs
    no_path = log_likelihood.isneginf()[:, None, None, None]
    return log_likelihood, occupancy.as_strided(*by_frame).masked_fill(outside | no_path, 0.0).contiguous()


@lattice.register_fake
def _lattice_shapes(arcs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return arcs.new_empty(arcs.shape[0]), arcs.new_empty(arcs.shape)


def _save_occupancy(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], inputs[4])


def _lattice_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    occupancy, gradient_scale = ctx.saved_tensors
    grad = grad[:, None, None, None]
    return occupancy * (grad if gradient_scale is None else grad * gradient_scale), None, None, None, None, None


lattice.register_autograd(_lattice_backward, setup_context=_save_occupancy)
