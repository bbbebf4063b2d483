"""The sum over the paths of a left-to-right trellis, in plain PyTorch. `trellis_triton` must equal this."""

import torch
from torch import Tensor


def sum_paths(
    arcs: Tensor,
    frame_lengths: Tensor,
    last_state: Tensor,
    moves_keep_frame: bool,
    starts: Tensor | None,
    states: int,
    skips: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `loss.lattice.lattice`. Here `arcs` and the occupancies are [B, T, K, W]."""
    batch, frames, kinds, width = arcs.shape
    frame, move, state = (torch.arange(size, device=arcs.device) for size in (frames, kinds, width))
    frame, move, last = frame[:, None, None], move[:, None], last_state[:, None, None, None]

    # Putting state s of frame t at step t + s makes every arc of a regular transducer take one step.
    skew = int(moves_keep_frame)
    steps, row = frames + skew * (max(states, width) - 1), kinds * width
    by_frame = arcs.shape, (steps * row, row, width, 1 + skew * row)
    trellis = arcs.new_full((batch, steps, kinds, width), -torch.inf)
    outside = frame >= frame_lengths[:, None, None, None]
    if starts is None:
        outside = outside | (state + move > last)
        trellis.as_strided(*by_frame).copy_(arcs.masked_fill(outside, -torch.inf))
    else:  # a step meets at most W neighbouring states of a band, so state s can lie at s mod W of a ring
        first, next_first = (x[:, :, None, None] for x in (starts, torch.cat([starts[:, 1:], starts[:, -1:]], 1)))
        state = state + first
        place = state + move - torch.where(skew * move > 0, first, next_first)
        outside = outside | (state + move > last) | (place < 0) | (place >= width)
        cells = ((frame + skew * state) * row + state % width + move * width).flatten(1)
        trellis.flatten(1).scatter_(1, cells, arcs.masked_fill(outside, -torch.inf).flatten(1))
    end = (last_state % width)[:, None]
    finished = torch.arange(steps, device=arcs.device) >= (frame_lengths + skew * last_state)[:, None]
    stay, at_end = trellis[:, :, 0], end[:, None].expand(-1, steps, 1)
    stay.scatter_(2, at_end, stay.gather(2, at_end).masked_fill_(finished[:, :, None], 0.0))  # wait at the end

    by_move = trellis
    if skips is not None:
        closed = torch.stack([state > last[:, 0], state >= last[:, 0], (state + 1 >= last[:, 0]) | ~skips[:, None]], 2)
        by_move = trellis + arcs.new_zeros(closed.shape).masked_fill_(closed, -torch.inf)
    alpha, beta = _sweep(by_move, end, starts is not None)
    log_likelihood = beta[:, 0, 0] + 0 * trellis.flatten(1).amax(1).clamp(min=0)  # brings back what `_sweep` hides
    if skips is None:
        for kind in range(kinds):
            trellis[:, :, kind].add_(alpha[:, :-1]).add_(beta[:, 1:].roll(-kind, 2) if kind else beta[:, 1:])
    else:
        torch.add(alpha[:, :-1], beta[:, :-1], out=trellis[:, :, 0])
    # A path takes one arc a step, so normalising each step cancels the rounding that alpha and beta have gathered.
    occupancy = trellis.flatten(2).softmax(2)
    torch.threshold_(occupancy, torch.finfo(arcs.dtype).eps ** 2, 0.0)  # denormal gradients are very slow on CPUs
    occupancy = occupancy.as_strided(*by_frame) if starts is None else occupancy.flatten(1).gather(1, cells)
    outside |= log_likelihood.isneginf()[:, None, None, None]
    return log_likelihood, occupancy.view(arcs.shape).contiguous().masked_fill_(outside, 0.0)


def _sweep(arcs: Tensor, end: Tensor, ring: bool) -> tuple[Tensor, Tensor]:
    """Alpha and beta, [B, steps + 1, W], of the paths through `arcs` [B, steps, K, W] from state 0 to `end` [B, 1].

    With `ring` (K = 2), state 0 follows the last. Otherwise moves past the last must be -inf. NaN counts as 0.
    """
    batch, steps, moves, width = arcs.shape
    # The loop's cost is its number of calls. Beta is alpha of the mirrored trellis, so both directions of all
    # utterances lie end to end in one vector. A ring lies there twice, and is then right for W steps in a row.
    arriving = arcs.new_empty(steps, moves, 2, batch, 1 + ring, width)
    for move in range(moves):
        leaving = arcs[:, :, move, None].transpose(0, 1)
        arriving[:, -1 - move, 0] = leaving.roll(move, 3) if move else leaving
        arriving[:, -1 - move, 1] = leaving.flip(0, 3)
    arriving = arriving.flatten(2).nan_to_num_(0.0, 0.0, -torch.inf)  # a NaN would spread to the next utterance

    padded = arcs.new_full((steps + 1, moves - 1 + arriving.shape[2]), -torch.inf)
    vectors = padded[:, moves - 1 :]
    scores = vectors.view(steps + 1, 2, batch, 1 + ring, width)
    scores[0, :, :, -1].scatter_(2, torch.stack([torch.zeros_like(end), width - 1 - end]), 0.0)
    sources, copies, rings = padded.unfold(1, arriving.shape[2], 1), scores[..., 0, :], scores[..., -1, :]

    paths = arcs.new_empty(arriving.shape[1:])
    first, second, *others = paths.unbind()
    for step, (source, arc, target) in enumerate(zip(sources.unbind(), arriving.unbind(), vectors[1:].unbind())):
        if ring and step % width == 0:
            copies[step] = rings[step]
        torch.add(source, arc, out=paths)
        torch.logaddexp(first, second, out=target)
        for other in others:
            torch.logaddexp(target, other, out=target)
    return rings[:, 0].transpose(0, 1), rings[:, 1].flip(0, 2).transpose(0, 1)
