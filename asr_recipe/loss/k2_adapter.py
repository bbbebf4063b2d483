"""The trainer's transducer losses, computed by k2 itself.

This file stands alone, so that it can be tested beside any k2: it needs only Python 3.9, torch 1.13 and k2 1.23.4.
It reads values from the device, so it cannot be compiled or captured in a CUDA graph.
"""

from collections.abc import Callable

import k2
import torch
import torch.nn.functional as F
from torch import Tensor


def k2_losses(
    simple_am: Tensor,
    simple_lm: Tensor,
    encoder_proj: Tensor,
    predictor_proj: Tensor,
    joiner: Callable[[Tensor, Tensor], Tensor],
    tokens: Tensor,
    frame_lengths: Tensor,
    token_lengths: Tensor,
    *,
    rnnt_type: str,
    prune_range: int,
    lm_only_scale: float,
    am_only_scale: float,
    delay_penalty: float,
    fastemit: float,
) -> tuple[Tensor, Tensor]:
    """The simple and the pruned loss, each [B]. Blank is 0. Utterances of no frames get 0; the rest must fit.

    Shapes are those of `transducer_losses`; `joiner` turns the two pruned projections into logits.
    """
    rows = frame_lengths.nonzero()[:, 0]
    if not len(rows):  # still a function of every input, so that backward reaches every parameter
        logits = joiner(encoder_proj[:, :1], predictor_proj[:, :1])
        return (simple_am[:, 0] + simple_lm[:, 0]).float().sum(1) * 0, logits.float().sum((1, 2)) * 0

    # Some releases refuse a batch padded to no labels, or to more labels than frames.
    more_labels = max(0, 1 - tokens.shape[1])
    more_frames = max(0, tokens.shape[1] - simple_am.shape[1])
    am, encoder = (F.pad(x[rows], (0, 0, 0, more_frames)) for x in (simple_am, encoder_proj))
    lm, predictor = (F.pad(x[rows], (0, 0, 0, more_labels)) for x in (simple_lm, predictor_proj))
    symbols = F.pad(tokens[rows].long(), (0, more_labels))
    boundary = F.pad(torch.stack([token_lengths, frame_lengths], 1)[rows].long(), (2, 0))

    def loss_and_occupancies(px: Tensor, py: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        earliness = (boundary[:, 3:] - 1) / 2 - torch.arange(px.shape[2], device=px.device)
        px = px + delay_penalty * earliness[:, None]
        if px.requires_grad:
            px.register_hook(lambda grad: grad * (1 + fastemit))
        total, occupancies = k2.mutual_information_recursion(px, py, boundary, return_grad=True)
        return frame_lengths.new_zeros(len(frame_lengths), dtype=total.dtype).index_add(0, rows, -total), occupancies

    with torch.autocast(am.device.type, enabled=False):
        simple, (px_grad, py_grad) = loss_and_occupancies(
            *k2.get_rnnt_logprobs_smoothed(
                lm.float(), am.float(), symbols, 0, lm_only_scale, am_only_scale, boundary, rnnt_type
            )
        )
    ranges = k2.get_rnnt_prune_ranges(px_grad, py_grad, boundary, min(prune_range, symbols.shape[1] + 1))
    logits = joiner(*k2.do_rnnt_pruning(encoder, predictor, ranges))
    with torch.autocast(am.device.type, enabled=False):
        pruned, _ = loss_and_occupancies(
            *k2.get_rnnt_logprobs_pruned(logits.float(), symbols, ranges, 0, boundary, rnnt_type)
        )
    return simple, pruned
