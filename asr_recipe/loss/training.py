"""The losses as the trainer calls them: no host sync, no shape that depends on a value, no effect of padding."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.errors import UserError, require, require_choice, require_not_negative
from asr_recipe.features import length_mask
from asr_recipe.loss.joiner import joiner_scores
from asr_recipe.loss.lattice import lattice
from asr_recipe.loss.pruning import connected_ranges, last_start, spread, window_losses
from asr_recipe.loss.tdt import tdt_loss
from asr_recipe.loss.transducer import RNNT_TYPES, arc_symbols, at_least_float32, smoothed_scores, transducer_loss


@dataclass
class LossConfig:
    backend: str = "native"  # native (plain PyTorch), triton (CUDA only) or k2 (k2 itself; cannot be compiled)
    rnnt_type: str = "regular"  # regular: any number of tokens a frame; modified, constrained: at most one
    prune_range: int = 5  # label positions a frame on which the joiner is evaluated
    lm_only_scale: float = 0.25  # share of the predictor alone in the simple loss
    am_only_scale: float = 0.0  # share of the encoder alone in the simple loss
    simple_weight: float = 0.5  # weight of the simple loss after warm-up
    ctc_weight: float = 0.0  # weight of the CTC loss
    fastemit: float = 0.0  # extra gradient on label arcs, for earlier emission; typically 0.001 to 0.01
    delay_penalty: float = 0.0  # reward for each frame by which a token comes earlier
    attention_weight: float = 0.0  # weight of the attention decoder's loss
    consistency_weight: float = 0.0  # CR-CTC: weight of the disagreement between two maskings of each utterance
    tdt_sigma: float = 0.05  # with model.durations: the cost of each joiner step, which favours long skips

    def __post_init__(self) -> None:
        require_choice("loss.backend", self.backend, ("native", "triton", "k2"))
        require_choice("loss.rnnt_type", self.rnnt_type, RNNT_TYPES)
        require(self.prune_range >= 2, f"loss.prune_range={self.prune_range} must be at least 2")
        require_not_negative("loss", self, "lm_only_scale", "am_only_scale", "simple_weight", "ctc_weight")
        require_not_negative("loss", self, "fastemit", "delay_penalty")
        require_not_negative("loss", self, "attention_weight", "consistency_weight", "tdt_sigma")
        require(self.ctc_weight or not self.consistency_weight, "loss.consistency_weight needs loss.ctc_weight above 0")
        require(
            self.lm_only_scale + self.am_only_scale < 1,
            f"loss.lm_only_scale={self.lm_only_scale} and loss.am_only_scale={self.am_only_scale} must sum to below 1",
        )
        if self.backend == "triton":
            require(
                torch.cuda.is_available() and importlib.util.find_spec("triton"),
                "loss.backend=triton needs a CUDA device and the triton package; use loss.backend=native",
            )
        if self.backend == "k2":
            try:
                importlib.import_module("k2")
            except ImportError as error:
                raise UserError(
                    f"loss.backend=k2 needs k2, which cannot be imported ({error}). Install the wheel built for torch "
                    f"{torch.__version__} from https://k2-fsa.github.io/k2/installation/from_wheels.html, "
                    "or use loss.backend=native, which computes the same losses"
                ) from error

    @property
    def views(self) -> int:
        """How many times training passes each utterance through the model."""
        return 2 if self.consistency_weight else 1

    def max_tokens(self, encoder_frames: Any) -> Any:
        """The most tokens that fit the pruning windows of so many frames (an int, an array or a tensor)."""
        return encoder_frames * (self.prune_range - 1 if self.rnnt_type == "regular" else 1)


class DurationHead(NamedTuple):
    """A second output layer of the joiner, which makes it a token-and-duration transducer."""

    durations: list[int]
    weight: Tensor  # [D, J]
    bias: Tensor


def transducer_losses(
    config: LossConfig,
    simple_am: Tensor,
    simple_lm: Tensor,
    encoder_proj: Tensor,
    predictor_proj: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    tokens: Tensor,
    frame_lengths: Tensor,
    token_lengths: Tensor,
    latency_scale: Tensor,
    duration_head: DurationHead | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The simple loss, the pruned loss, and whether the utterance is usable; each [B].

    The simple joiner adds `simple_am` [B, T, V] and `simple_lm` [B, S + 1, V]. The real one is
    linear(tanh(`encoder_proj` [B, T, J] + `predictor_proj` [B, S + 1, J])) with `output_weight` [V, J] and
    `output_bias` [V]. `tokens` is [B, S] and blank is 0. `latency_scale` (0-dim) multiplies the delay penalty and
    FastEmit. An utterance without frames, or with more than `config.max_tokens`, gets no loss and no gradient.
    With a `duration_head`, the pruned loss is that of the TDT paths which stop only inside the windows.
    """
    usable = (frame_lengths > 0) & (token_lengths <= config.max_tokens(frame_lengths))
    # An utterance of no frames and no tokens has one path, the empty one, of probability 1.
    frame_lengths, token_lengths = frame_lengths.long() * usable, token_lengths.long() * usable
    lengths = frame_lengths, token_lengths
    tokens = tokens * length_mask(token_lengths, tokens.shape[1])

    if config.backend == "k2":
        from asr_recipe.loss.k2_adapter import k2_losses

        simple, pruned = k2_losses(
            simple_am,
            simple_lm,
            encoder_proj,
            predictor_proj,
            lambda encoder, predictor: F.linear((encoder + predictor).tanh(), output_weight, output_bias),
            tokens,
            *lengths,
            rnnt_type=config.rnnt_type,
            prune_range=config.prune_range,
            lm_only_scale=config.lm_only_scale,
            am_only_scale=config.am_only_scale,
            delay_penalty=config.delay_penalty * float(latency_scale),
            fastemit=config.fastemit * float(latency_scale),
        )
        return simple, pruned, usable

    delay_penalty = config.delay_penalty * latency_scale if config.delay_penalty else None
    fastemit = config.fastemit * latency_scale if config.fastemit else None
    options = *lengths, config.rnnt_type, delay_penalty, fastemit, config.backend
    symbols = arc_symbols(tokens)
    positions = symbols.shape[1]

    rows = length_mask(token_lengths + usable, positions)
    scores = smoothed_scores(simple_am, simple_lm, symbols, config.lm_only_scale, config.am_only_scale, rows)
    simple, occupancy = transducer_loss(scores, *options)

    ranges = _prune_ranges(config, occupancy, *lengths)
    scores = joiner_scores(encoder_proj, predictor_proj, output_weight, output_bias, symbols, ranges, config.backend)
    if duration_head is None:
        return simple, transducer_loss(scores, *options, ranges[:, :, 0], positions)[0], usable
    durations, weight, bias = duration_head
    every = torch.arange(len(durations), device=tokens.device).expand(len(tokens), positions, -1)
    skips = joiner_scores(encoder_proj, predictor_proj, weight, bias, every, ranges, config.backend)
    scores, skips = spread(scores, ranges, positions), spread(skips, ranges, positions)
    return simple, tdt_loss(scores, skips, durations, *lengths, config.tdt_sigma), usable


def _prune_ranges(config: LossConfig, occupancy: Tensor, frame_lengths: Tensor, token_lengths: Tensor) -> Tensor:
    """k2's windows at a fixed width, chosen as if each utterance had no padding."""
    width = config.prune_range
    allowed = length_mask(last_start(token_lengths, width) + 1, occupancy.shape[2])
    starts = window_losses(occupancy, width).where(allowed[:, None], torch.inf).argmin(2)
    return connected_ranges(starts, frame_lengths, token_lengths, width, config.rnnt_type == "regular")


def ctc_loss(
    log_probs: Tensor, tokens: Tensor, frame_lengths: Tensor, token_lengths: Tensor, backend: str = "native"
) -> tuple[Tensor, Tensor]:
    """The CTC loss of `tokens` [B, S] under `log_probs` [B, T, V], and whether the utterance is usable; each [B].

    Blank is 0. An utterance without frames, or with too few for its tokens, gets no loss and no gradient.
    `backend` is that of `LossConfig`; only "triton" makes a difference here.
    """
    real = length_mask(token_lengths, tokens.shape[1])
    labels = F.pad(tokens * real, (0, 1))
    repeats = (labels == F.pad(labels, (1, -1))) & (labels != 0)
    usable = (frame_lengths > 0) & (token_lengths + repeats.sum(1) <= frame_lengths)
    frame_lengths, token_lengths = frame_lengths.long() * usable, token_lengths.long() * usable

    # The states are blank, label, blank, ... A path scores its state's symbol at each frame, and then moves.
    states = arc_symbols(labels).flatten(1)[:, :-1]  # [B, 2S + 3]; the last two are only looked ahead to
    emitted = at_least_float32(log_probs.gather(2, states[:, None, :-2].expand(-1, log_probs.shape[1], -1)))
    # One more frame in front, free of charge, leads from the first blank to both beginnings.
    arcs, skips = F.pad(emitted, (0, 0, 1, 0))[..., None], states[:, 2:] != states[:, :-2]
    return -lattice(arcs, frame_lengths + 1, 2 * token_lengths, False, None, backend, None, 0, skips)[0], usable


def consistency_loss(log_probs: Tensor, frame_lengths: Tensor) -> Tensor:
    """[2B]: the KL divergence of each row of `log_probs` [2B, T, V] from its other view, B rows away and held fixed."""
    other = log_probs.detach().roll(len(log_probs) // 2, 0)
    divergence = (other.exp() * (other - log_probs)).sum(2)
    return divergence.where(length_mask(frame_lengths, log_probs.shape[1]), 0.0).sum(1)
