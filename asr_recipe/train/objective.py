"""The training forward pass: one batch to its loss. It compiles whole and never reads a device value."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.compiling import region
from asr_recipe.data.feeding.plan import Shape
from asr_recipe.features import NUM_BINS, length_mask
from asr_recipe.loss.training import DurationHead, LossConfig, consistency_loss, ctc_loss, transducer_losses
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.attention_decoder import LABEL_SMOOTHING
from asr_recipe.model.regulariser import Regulariser
from asr_recipe.model.streaming import Chunking

_transducer_losses, _ctc_loss = region(transducer_losses), region(ctc_loss)


class Inputs(NamedTuple):
    features: Tensor  # [B, T, 80]; for CR-CTC [2B, T, 80], a second view of the batch after the first
    lengths: Tensor
    tokens: Tensor  # [B, S]
    token_lengths: Tensor

    @staticmethod
    def random(shape: Shape, loss: LossConfig, device: torch.device) -> "Inputs":
        """A batch that fills `shape`."""
        ones = torch.ones(shape.utterances, dtype=torch.int64, device=device)
        features = torch.randn(shape.utterances * loss.views, shape.frames, NUM_BINS, device=device)
        tokens = ones.new_ones(shape.utterances, shape.tokens)
        return Inputs(features, shape.frames * ones.repeat(loss.views), tokens, shape.tokens * ones)

    def padded(self, shapes: list[Shape]) -> "Inputs":
        """To the first of `shapes` that holds it. Rows of length 0 have no effect on the loss or the gradients."""
        own = Shape(len(self.tokens), self.features.shape[1], self.tokens.shape[1])
        shape = next(shape for shape in [*shapes, own] if all(limit >= size for limit, size in zip(shape, own)))
        rows, frames, tokens = (limit - size for limit, size in zip(shape, own))
        return Inputs(
            F.pad(self.features.unflatten(0, (-1, own.utterances)), (0, 0, 0, frames, 0, rows)).flatten(0, 1),
            F.pad(self.lengths.view(-1, own.utterances), (0, rows)).flatten(),
            F.pad(self.tokens, (0, tokens, 0, rows)),
            F.pad(self.token_lengths, (0, rows)),
        )


def objective(
    model: AsrModel,
    config: LossConfig,
    inputs: Inputs,
    chunking: Chunking | None,
    regulariser: Regulariser,
    warmth: Tensor,
    latency_scale: Tensor,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, summed over the batch, and the sums to log: each term, frames, and utterances that a term left out."""
    views = len(inputs.features) // len(inputs.tokens)
    tokens, token_lengths = inputs.tokens.repeat(views, 1), inputs.token_lengths.repeat(views)
    frames, frame_lengths = model.encode(inputs.features, inputs.lengths, chunking, regulariser=regulariser)
    loss, sums = torch.zeros_like(warmth), {"frames": frame_lengths.sum()}
    left_out = torch.zeros_like(frame_lengths, dtype=torch.bool)

    if model.config.transducer:
        valid = length_mask(token_lengths + (frame_lengths > 0), tokens.shape[1] + 1)
        predicted = model.predictor(model.predictor.with_start(tokens), regulariser.over(valid))
        joiner, durations = model.joiner, model.config.durations
        losses = transducer_losses if config.backend == "k2" else _transducer_losses  # k2 cannot be compiled
        simple, pruned, usable = losses(
            config,
            model.simple_am(frames),
            model.simple_lm(predicted),
            joiner.encoder_proj(frames),
            joiner.predictor_proj(predicted),
            joiner.output.weight,
            joiner.output.bias,
            tokens,
            frame_lengths,
            token_lengths,
            latency_scale,
            DurationHead(durations, model.duration_head.weight, model.duration_head.bias) if durations else None,
        )
        sums["simple"], sums["pruned"], left_out = simple.sum(), pruned.sum(), ~usable
        # The pruning band is only as good as the simple loss, so that one leads at first.
        loss = (1 - (1 - config.simple_weight) * warmth) * sums["simple"] + (0.1 + 0.9 * warmth) * sums["pruned"]

    if model.config.ctc:
        log_probs = model.ctc_log_probs(frames, regulariser)
        ctc, usable = _ctc_loss(log_probs, tokens, frame_lengths, token_lengths, config.backend)
        sums["ctc"], left_out = ctc.sum(), left_out | ~usable
        loss = loss + config.ctc_weight * sums["ctc"]
        if views == 2:
            sums["consistency"] = consistency_loss(log_probs, frame_lengths).sum()
            loss = loss + config.consistency_weight * warmth * sums["consistency"]

    if model.config.attention_decoder:
        sums["attention"] = -model.attention_decoder.log_likelihood(
            frames, frame_lengths, tokens, token_lengths, regulariser, LABEL_SMOOTHING
        ).sum()
        loss = loss + config.attention_weight * sums["attention"]

    sums |= {"loss": loss, "left_out": (left_out & (inputs.lengths > 0)).sum()}
    return loss / views, {name: value.detach().float() / views for name, value in sums.items()}
