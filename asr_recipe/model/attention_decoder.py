"""A Transformer decoder that reads all the encoder's frames, and scores whole transcripts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.features import length_mask
from asr_recipe.kernels.attention import penalised
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.regulariser import INFERENCE, Regulariser

SENTENCE_MARK = 1  # <sos/eos>
LABEL_SMOOTHING = 0.1


class AttentionDecoder(nn.Module):
    """`frames` are [B, T, dim], or one utterance's [1, T, dim] for all the rows of `tokens` [B, S]."""

    def __init__(self, config: ModelConfig, encoder_dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.attention_dim)
        self.layers = nn.ModuleList(DecoderLayer(config, encoder_dim) for _ in range(config.attention_layers))
        self.output = nn.Linear(config.attention_dim, config.vocab_size)

    def forward(
        self, frames: Tensor, frame_lengths: Tensor, tokens: Tensor, token_lengths: Tensor, regulariser: Regulariser
    ) -> Tensor:
        """Logits [B, S + 1, V] of each token, and then of the end, given those before it."""
        x = self.embedding(F.pad(tokens, (1, 0), value=SENTENCE_MARK))
        _, size, dim = x.shape
        place, channel = torch.arange(size, device=x.device), torch.arange(dim, device=x.device)
        angles = place[:, None] * 10000 ** (channel // 2 * (-2 / dim))
        x = _dropout(x * math.sqrt(dim) + torch.where(channel % 2 == 0, angles.sin(), angles.cos()), regulariser)
        real = length_mask(token_lengths + 1, size)[:, None, :, None]
        earlier = real & (place <= place[:, None])
        heard = real & length_mask(frame_lengths, frames.shape[1])[:, None, None]
        for layer in self.layers:
            x = layer(x, earlier, frames, heard, regulariser)
        return self.output(x)

    def log_likelihood(
        self,
        frames: Tensor,
        frame_lengths: Tensor,
        tokens: Tensor,
        token_lengths: Tensor,
        regulariser: Regulariser = INFERENCE,
        smoothing: float = 0.0,
    ) -> Tensor:
        """[B]: of each transcript and its end, or 0 without frames. `smoothing` is spread over all the tokens."""
        log_probs = self(frames, frame_lengths, tokens, token_lengths, regulariser).float().log_softmax(2)
        size = log_probs.shape[1]
        targets = F.pad(tokens, (0, 1)).where(length_mask(token_lengths, size), SENTENCE_MARK)
        each = torch.lerp(log_probs.gather(2, targets[..., None].long())[..., 0], log_probs.mean(2), smoothing)
        return each.where(length_mask((token_lengths + 1) * (frame_lengths > 0), size), 0.0).sum(1)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, encoder_dim: int) -> None:
        super().__init__()
        dim = config.attention_dim
        self.token_norm, self.token_attention = nn.LayerNorm(dim), Attention(config, dim)
        self.frame_norm, self.frame_attention = nn.LayerNorm(dim), Attention(config, encoder_dim)
        self.feedforward_norm = nn.LayerNorm(dim)
        self.expand = nn.Linear(dim, config.attention_feedforward_dim)
        self.contract = nn.Linear(config.attention_feedforward_dim, dim)

    def forward(self, x: Tensor, earlier: Tensor, frames: Tensor, heard: Tensor, regulariser: Regulariser) -> Tensor:
        normed = self.token_norm(x)
        x = x + self.token_attention(normed, normed, earlier, regulariser)
        x = x + self.frame_attention(self.frame_norm(x), frames, heard, regulariser)
        hidden = _dropout(F.silu(self.expand(self.feedforward_norm(x))), regulariser)
        return x + _dropout(self.contract(hidden), regulariser)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, source_dim: int) -> None:
        super().__init__()
        self.heads, inner = config.attention_heads, config.attention_heads * config.attention_head_dim
        self.query, self.out_proj = nn.Linear(config.attention_dim, inner), nn.Linear(inner, config.attention_dim)
        self.key, self.value = nn.Linear(source_dim, inner), nn.Linear(source_dim, inner)

    def forward(self, x: Tensor, source: Tensor, allowed: Tensor, regulariser: Regulariser) -> Tensor:
        """`x` [B, U, dim] reads `source` [B or 1, T, source_dim] where `allowed` [B, 1, U, T] is true."""
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(x), self.key(source), self.value(source))
        )
        scores = (query / math.sqrt(query.shape[3])) @ key.mT
        if regulariser.active:
            scores = penalised(scores, allowed, regulariser.value(1e-4), 50.0)
        weights = scores.where(allowed, torch.finfo(scores.dtype).min).softmax(3)
        return _dropout(self.out_proj((weights @ value).transpose(1, 2).flatten(2)), regulariser)


def _dropout(x: Tensor, regulariser: Regulariser) -> Tensor:
    return regulariser.dropout(x, 0.1, shared_over_time=False)
