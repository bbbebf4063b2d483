"""The transducer's stateless predictor and additive joiner."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.model.blocks import scaled_linear
from asr_recipe.model.regulariser import INFERENCE, Balance, Regulariser

BLANK = 0
NO_TOKEN = -1  # embedded as zeros; it fills the context before an utterance's opening blank


class Predictor(nn.Module):
    def __init__(self, vocab_size: int, dim: int, context_size: int) -> None:
        super().__init__()
        self.context_size = context_size
        self.embedding = nn.Embedding(vocab_size, dim)
        self.conv = nn.Conv1d(dim, dim, context_size, groups=dim // 4, bias=False) if context_size > 1 else None

    def with_start(self, tokens: Tensor) -> Tensor:
        """Tokens [B, S] behind the context that every utterance starts from: [B, context_size + S]."""
        return F.pad(F.pad(tokens, (1, 0), value=BLANK), (self.context_size - 1, 0), value=NO_TOKEN)

    def forward(self, tokens: Tensor, regulariser: Regulariser = INFERENCE) -> Tensor:
        """One output for each whole context in `tokens` [B, U]: [B, U - context_size + 1, dim]."""
        site = Balance(0, 1, 0.5, 1, probability=0.05)
        x = self.embedding(tokens.clamp(min=0)) * (tokens >= 0)[..., None]
        if self.conv is None:
            return regulariser.balance(x, site)
        if regulariser.active:
            lead, x = x.split([self.context_size - 1, x.shape[1] - self.context_size + 1], dim=1)
            x = torch.cat([lead, regulariser.balance(x, site)], dim=1)
        return regulariser.balance(self.conv(x.transpose(1, 2)).transpose(1, 2).relu(), site)


class Joiner(nn.Module):
    def __init__(self, encoder_dim: int, predictor_dim: int, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.encoder_proj = scaled_linear(encoder_dim, dim, 0.25)
        self.predictor_proj = scaled_linear(predictor_dim, dim, 0.25)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, encoder_projected: Tensor, predictor_projected: Tensor) -> Tensor:
        """Logits. The caller applies the two projections, since each is reused many times."""
        return self.output(torch.tanh(encoder_projected + predictor_projected))
