"""The token-and-duration transducer (Xu et al., arXiv:2304.06795), whose arcs may cross several frames."""

from typing import Any

import torch
from torch import Tensor

from asr_recipe.features import length_mask


def tdt_loss(
    token_scores: Tensor,
    duration_scores: Tensor,
    durations: list[int],
    frame_lengths: Tensor,
    token_lengths: Tensor,
    sigma: float = 0.0,
) -> Tensor:
    """The loss [B] of the paths that end with a blank, exactly at the end of the frames. Without one it is infinite.

    `token_scores` [B, T, S + 1, 2] are the log-probabilities of blank and of the next label, and `duration_scores`
    [B, T, S + 1, D] those of `durations`. Nodes at -inf are never stopped at, but may be jumped over.
    Every arc costs `sigma` more, which favours few and long ones.
    """
    columns = dict(zip(durations, duration_scores.unbind(3)))
    never = torch.full_like(duration_scores[..., 0], -torch.inf)
    by_length = torch.stack([columns.get(length, never) for length in range(max(durations) + 1)], 3)
    return -_lattice((token_scores - sigma)[..., None] + by_length[..., None, :], frame_lengths, token_lengths)[0]


@torch.library.custom_op("asr_recipe::tdt_lattice", mutates_args=())
def _lattice(arcs: Tensor, frame_lengths: Tensor, token_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The log-likelihood [B] and the occupancies. `arcs` [B, T, S + 1, 2, lengths] lead to (t + length, s + 0 or 1)."""
    batch, frames, states, _, lengths = arcs.shape
    length = torch.arange(lengths, device=arcs.device)
    remaining = (frame_lengths[:, None] - torch.arange(frames, device=arcs.device))[..., None]
    in_time = torch.stack([(length > 0) & (length <= remaining), length < remaining], 2)
    in_text = torch.stack([length_mask(token_lengths + 1, states), length_mask(token_lengths, states)], 2)
    outside = ~(in_time[:, :, None] & in_text[:, None, :, :, None])

    # Node (t, s) goes to step t + s, so that every arc leads to a later step. The batch is the innermost axis.
    steps = frames + states - 1
    trellis = arcs.new_full((steps, 2, lengths, states, batch), -torch.inf)
    by_step, by_kind, by_length, by_state, _ = trellis.stride()
    by_frame = arcs.shape, (1, by_step, by_step + by_state, by_kind, by_length)
    trellis.as_strided(*by_frame).copy_(arcs.masked_fill(outside, -torch.inf))

    alpha, beta = (arcs.new_full((steps + lengths, states + 1, batch), -torch.inf) for _ in range(2))
    alpha[0, 0].zero_()
    end = (frame_lengths + token_lengths) * (states + 1) + token_lengths
    beta.view(-1, batch).scatter_(0, end[None], 0.0)
    row = beta.stride(0)
    alpha_at_target, beta_at_target = (
        x.as_strided(trellis.shape, (row, row + batch, row, batch, 1)) for x in (alpha, beta)
    )
    for leaving, source, targets in zip(trellis, alpha[:, :-1], alpha_at_target):
        for target, paths in zip(targets, leaving + source):
            torch.logaddexp(target, paths, out=target)
    for leaving, source, targets in reversed(list(zip(trellis, beta[:, :-1], beta_at_target))):
        torch.logaddexp(source, leaving.add_(targets).logsumexp((0, 1)), out=source)

    log_likelihood = beta[0, 0].clone()
    occupancy = trellis.add_((alpha[:steps, :-1] - log_likelihood)[:, None, None]).exp_()
    torch.threshold_(occupancy, torch.finfo(arcs.dtype).eps ** 2, 0.0)  # denormal gradients are very slow on CPUs
    no_path = log_likelihood.isneginf().view(-1, 1, 1, 1, 1)
    return log_likelihood, occupancy.as_strided(*by_frame).masked_fill(no_path, 0.0).contiguous()


@_lattice.register_fake
def _shapes(arcs: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return arcs.new_empty(arcs.shape[0]), arcs.new_empty(arcs.shape)


def _save_occupancy(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return ctx.saved_tensors[0] * grad.view(-1, 1, 1, 1, 1), None, None


_lattice.register_autograd(_backward, setup_context=_save_occupancy)
