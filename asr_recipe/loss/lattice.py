"""The one lattice under every loss: the log-likelihood of all paths, and how much of it passes each arc."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from asr_recipe.errors import require


def kernels(name: str, backend: str, like: Tensor) -> ModuleType:
    """The plain module `asr_recipe.kernels.name`, or its Triton twin."""
    if backend == "triton":
        require(like.is_cuda, f"loss.backend=triton needs a CUDA device, not {like.device}; use loss.backend=native")
        name += "_triton"
    return import_module(f"asr_recipe.kernels.{name}")


@torch.library.custom_op("asr_recipe::lattice", mutates_args=())
def lattice(
    arcs: Tensor,
    frame_lengths: Tensor,
    last_state: Tensor,
    moves_keep_frame: bool,
    gradient_scale: Tensor | None,
    backend: str,
    starts: Tensor | None = None,
    states: int = 0,
    skips: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sum the paths from state 0 at frame 0 to `last_state` [B] at frame `frame_lengths` [B].

    `arcs` [B, T, W, 2] scores, for each of W states at frame t, staying and moving on to the next; values outside an
    utterance are ignored. Both consume the frame, except that with `moves_keep_frame` (the regular transducer) only
    staying does. `gradient_scale` [2] multiplies the gradient of each kind of arc. There are two other forms:

    - With `starts` [B, T], `arcs` holds only a band: the W states from `starts` on, of `states` in all. The band
      begins at 0, never goes back, and holds `last_state` from the last frame on.
    - With `skips` [B, W] (CTC), the states marked there may also move on by two, and `arcs` [B, T, W, 1] has one
      score for all the moves of a state.

    Returns the log-likelihood [B] and the occupancies, shaped as `arcs` and not differentiable.
    Without a path they are -inf and 0.
    """
    sum_paths = kernels("trellis", backend, arcs).sum_paths
    total, occupancy = sum_paths(arcs.mT, frame_lengths, last_state, moves_keep_frame, starts, states, skips)
    return total, occupancy.mT


@lattice.register_fake
def _lattice_shapes(arcs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return arcs.new_empty(arcs.shape[0]), arcs.new_empty(arcs.mT.shape).mT


def _save_occupancy(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[4])


def _lattice_backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    occupancy, gradient_scale = ctx.saved_tensors
    grad = grad[:, None, None, None]
    return occupancy * (grad if gradient_scale is None else grad * gradient_scale), *[None] * 8


lattice.register_autograd(_lattice_backward, setup_context=_save_occupancy)
