"""Transducer arc scores and their loss, shared by the trainer and the k2-style functions.

Scores are [B, T, S + 1, 2]: the log-probabilities of blank and of the next label, at frame t after s labels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.loss.lattice import lattice

RNNT_TYPES = ("regular", "modified", "constrained")


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def arc_symbols(tokens: Tensor, blank: int = 0) -> Tensor:
    """[B, S + 1, 2]: the ids on the two arcs that leave each label position of `tokens` [B, S]."""
    return F.pad(tokens.long()[:, :, None], (1, 0, 0, 1), value=blank)


def smoothed_scores(
    am: Tensor, lm: Tensor, symbols: Tensor, lm_only_scale: float, am_only_scale: float, rows: Tensor | None = None
) -> Tensor:
    """Scores of the joiner that only adds `am` [B, T, V] and `lm` [B, S + 1, V], mixed with those of each alone.

    `symbols` comes from `arc_symbols`. `rows` [B, S + 1] marks the rows of `lm` that make the unigram; None is all.
    """
    lm = at_least_float32(lm)
    lm, tiny = lm - lm.detach().amax(2, keepdim=True), torch.finfo(lm.dtype).tiny
    lm_exp, positions = lm.exp(), lm.shape[1]
    lm_total = lm_exp.sum(2, keepdim=True)
    # Arcs are [B, T, 2, S + 1] in memory: a last axis of 2 would keep a CPU from using its vector units.
    symbols = symbols.mT
    by_label = (1.0 - am_only_scale) * lm.mT.gather(1, symbols) - lm_only_scale * lm_total.log().mT
    if am_only_scale:
        lm_probs = lm_exp / lm_total
        if rows is not None:
            lm_probs = lm_probs.where(rows[:, :, None], 0.0)
        unigram = lm_probs.mean((0, 1)) + tiny  # its scale cancels below
        by_label = by_label + am_only_scale * unigram.log()[symbols]
        lm_exp = torch.cat([lm_exp, unigram.expand(lm.shape[0], 1, -1)], 1)

    am_arcs, totals = _AmTerms.apply(am, lm_exp, symbols.flatten(1)[:, None].expand(-1, am.shape[1], -1))
    log_totals = (totals + tiny).log()
    by_node = (lm_only_scale + am_only_scale - 1.0) * log_totals[:, :, :positions]
    if am_only_scale:
        by_node = by_node - am_only_scale * log_totals[:, :, positions:]
    arcs = torch.add(by_label[:, None], am_arcs.unflatten(2, (2, -1)), alpha=1.0 - lm_only_scale)
    return (arcs + by_node[:, :, None]).mT


class _AmTerms(torch.autograd.Function):
    """With x = `am` [B, T, V] less its maximum: x at `symbols` [B, T, N], and exp(x) times `weights` [B, M, V].

    Autograd would hold five float32 tensors of that size, not two, and compile the gradients' products in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, am: Tensor, weights: Tensor, symbols: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(am.device.type, enabled=False):
            top = at_least_float32(am.amax(2, keepdim=True))
            am_exp = (am - top).exp_()
            ctx.save_for_backward(am_exp, weights, symbols)
            return am.gather(2, symbols) - top, am_exp @ weights.mT

    @staticmethod
    def backward(ctx: Any, grad_arcs: Tensor, grad_totals: Tensor) -> tuple[Tensor, Tensor, None]:
        am_exp, weights, symbols = ctx.saved_tensors
        with torch.autocast(am_exp.device.type, enabled=False):
            return (
                (grad_totals @ weights).mul_(am_exp).scatter_add_(2, symbols, grad_arcs),
                grad_totals.mT @ am_exp,
                None,
            )


def arcs_of_type(scores: Tensor, rnnt_type: str) -> Tensor:
    """A constrained label arc also pays for the blank that must follow it in the same frame."""
    if rnnt_type != "constrained":
        return scores
    return scores + F.pad(F.pad(scores[:, :, 1:, :1], (0, 0, 0, 1), value=-torch.inf), (1, 0))


def transducer_loss(
    scores: Tensor,
    frame_lengths: Tensor,
    token_lengths: Tensor,
    rnnt_type: str,
    delay_penalty: Tensor | None = None,
    fastemit: Tensor | None = None,
    backend: str = "native",
    starts: Tensor | None = None,
    positions: int = 0,
) -> tuple[Tensor, Tensor]:
    """The loss [B] and the occupancies (shaped as `scores`). `delay_penalty` and `fastemit` are 0-dim.

    With `starts` [B, T], `scores` holds only the windows that begin there, of `positions` = S + 1 in all.
    """
    arcs = arcs_of_type(scores, rnnt_type)
    if delay_penalty is not None:
        earliness = (frame_lengths[:, None] - 1) / 2 - torch.arange(arcs.shape[1], device=arcs.device)
        arcs = arcs + F.pad((delay_penalty * earliness.to(arcs.dtype))[:, :, None, None], (1, 0))
    gradient_scale = None if fastemit is None else 1 + F.pad(fastemit.to(arcs.dtype)[None], (1, 0))
    regular = rnnt_type == "regular"
    total, occupancy = lattice(arcs, frame_lengths, token_lengths, regular, gradient_scale, backend, starts, positions)
    return -total, occupancy
