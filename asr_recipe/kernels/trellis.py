"""Forward and backward scores of a left-to-right trellis, in plain PyTorch. `trellis_triton` must equal this."""

import torch
from torch import Tensor


def sweep(arcs: Tensor, last_state: Tensor) -> tuple[Tensor, Tensor]:
    """Sum, in the log domain, the paths that take one arc a step from state 0 to `last_state` [B].

    `arcs` [B, steps, states, K] scores the move from state s to s + k, for K >= 2; -inf means no arc.
    Returns alpha (paths from the start) and beta (paths to the end), both [B, steps + 1, states].
    """
    batch, steps, states, moves = arcs.shape
    # The loop's cost is its number of calls. Beta is alpha of the mirrored trellis, so both run as one batch,
    # which is the innermost axis so that every call sees contiguous memory. Longest moves come first.
    arriving = arcs.new_full((steps, moves, states, 2 * batch), -torch.inf)
    arriving[..., batch:] = arcs.flip(1, 2, 3).permute(1, 3, 2, 0)
    for move in range(min(moves, states)):
        arriving[:, -1 - move, move:, :batch] = arcs[:, :, : states - move, move].permute(1, 2, 0)

    padded = arcs.new_full((steps + 1, moves - 1 + states, 2 * batch), -torch.inf)
    scores = padded[:, moves - 1 :]
    scores[0].scatter_(0, torch.cat([torch.zeros_like(last_state), states - 1 - last_state])[None], 0.0)
    sources = padded.unfold(1, states, 1).transpose(2, 3)

    paths = arcs.new_empty(arriving.shape[1:])
    first, second, *others = paths.unbind()
    for source, arc, target in zip(sources.unbind(), arriving.unbind(), scores[1:].unbind()):
        torch.add(source, arc, out=paths)
        torch.logaddexp(first, second, out=target)
        for other in others:
            torch.logaddexp(target, other, out=target)

    scores = scores.permute(2, 0, 1)
    return scores[:batch], scores[batch:].flip(1, 2)
