"""A model's heads in the form that searches want. Each is a snapshot: make a new one after the weights change."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.heads import BLANK, NO_TOKEN


class Scorer:
    """An output layer whose blank logit is lowered by a penalty."""

    def __init__(self, output: nn.Linear, blank_penalty: float) -> None:
        self.weight, self.bias = output.weight.detach().float(), output.bias.detach().float().clone()
        self.bias[BLANK] -= blank_penalty
        self.device, self.vocab_size = self.bias.device, len(self.bias)

    def project(self, frames: Tensor) -> Tensor:
        """The part of the work that needs only the encoder's frames [..., dim]."""
        raise NotImplementedError

    def _log_probs(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias).log_softmax(-1)


class CtcScorer(Scorer):
    def __init__(self, model: AsrModel, blank_penalty: float = 0.0) -> None:
        super().__init__(model.ctc_head, blank_penalty)

    def project(self, frames: Tensor) -> Tensor:
        return self._log_probs(frames)


class TransducerScorer(Scorer):
    """The predictor's convolution is linear in each token, so it folds into one table for each place in the context."""

    def __init__(self, model: AsrModel, blank_penalty: float = 0.0) -> None:
        super().__init__(model.joiner.output, blank_penalty)
        predictor, joiner = model.predictor, model.joiner
        self.encoder_proj = [part.detach().float() for part in (joiner.encoder_proj.weight, joiner.encoder_proj.bias)]
        self.encoder_proj[1] = self.encoder_proj[1] + joiner.predictor_proj.bias.detach()
        self.predictor_proj = joiner.predictor_proj.weight.detach().float()
        self.context_size = predictor.context_size
        self.start = predictor.with_start(torch.zeros(1, 0, dtype=torch.int64, device=self.device))
        embedding = F.pad(predictor.embedding.weight.detach().float(), (0, 0, -NO_TOKEN, 0))
        if predictor.conv is None:
            self.table = F.linear(embedding, self.predictor_proj)
        else:
            taps = predictor.conv.weight.detach().float().unflatten(0, (predictor.conv.groups, -1))
            grouped = embedding.unflatten(1, (predictor.conv.groups, -1))
            self.table = torch.einsum("vgi,goip->pvgo", grouped, taps).reshape(-1, embedding.shape[1]).contiguous()
        self.places = torch.arange(self.context_size, device=self.device) * len(embedding) - NO_TOKEN
        self.evaluations = 0  # of the joiner that searches have needed: one for each hypothesis at each step

    def project(self, frames: Tensor) -> Tensor:
        return F.linear(frames, *self.encoder_proj)

    def predict(self, context: Tensor) -> Tensor:
        """The last tokens [..., context_size] to the predictor's share of the joiner's input [..., dim]."""
        summed = F.embedding(context + self.places, self.table).sum(-2)
        return summed if self.context_size == 1 else F.linear(summed.relu_(), self.predictor_proj)

    def restarted(self, context: Tensor, restart: Tensor) -> Tensor:
        """Contexts [B, ..., context_size], with an utterance's first in the rows that `restart` [B] marks."""
        return torch.where(restart.view(-1, *[1] * (context.ndim - 1)), self.start[0], context)

    def join(self, projected: Tensor, predicted: Tensor) -> Tensor:
        """Log-probabilities [..., V]."""
        return self._log_probs((projected + predicted).tanh_())


class TdtScorer(TransducerScorer):
    def __init__(self, model: AsrModel, blank_penalty: float = 0.0) -> None:
        super().__init__(model, blank_penalty)
        self.durations = model.config.durations
        self.duration_head = [part.detach().float() for part in (model.duration_head.weight, model.duration_head.bias)]

    def join_with_duration(self, projected: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities [..., V], and the likeliest duration's place [...] in `durations`."""
        hidden = (projected + predicted).tanh_()
        return self._log_probs(hidden), F.linear(hidden, *self.duration_head).argmax(-1)


def extended_context(context: Tensor, token: Tensor) -> Tensor:
    """Contexts [..., context_size] after the tokens [..., 1]; a blank changes nothing."""
    return torch.where(token == BLANK, context, torch.cat([context[..., 1:], token], dim=-1))
