"""Relative-position attention weights, and the two modules that share them within a layer."""

import math

import torch
from torch import Tensor, nn

from asr_recipe.kernels.attention import attend, attention_weights
from asr_recipe.kernels.linear import Linear
from asr_recipe.model.blocks import scaled_linear
from asr_recipe.model.config import StackShape
from asr_recipe.model.regulariser import Balance, Regulariser, ramp
from asr_recipe.model.streaming import Caches


def position_encoding(queries: int, keys: int, dim: int, device: torch.device) -> Tensor:
    """[queries + keys, dim] for the offsets (key minus query) from 1 - keys upwards; the last row is spare."""
    offsets = torch.arange(1 - keys, queries + 1, device=device).float()
    compressed = offsets.sign() * math.sqrt(dim) * (1 + offsets.abs() / math.sqrt(dim)).log()
    angles = (2 * math.pi / dim * compressed).atan()[:, None] * torch.arange(1, dim // 2 + 1, device=device)
    waves = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
    return torch.cat([waves[:, :-1], torch.ones_like(waves[:, :1])], dim=1)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], heads, -1)


class AttentionWeights(nn.Module):
    def __init__(self, shape: StackShape, encoding_dim: int) -> None:
        super().__init__()
        self.heads = shape.heads
        self.sizes = [shape.heads * size for size in (shape.query_dim, shape.query_dim, shape.position_dim)]
        self.in_proj = scaled_linear(shape.dim, sum(self.sizes), shape.query_dim**-0.25)
        self.position_proj = scaled_linear(encoding_dim, self.sizes[2], 0.05, bias=False)

    def forward(
        self,
        x: Tensor,
        encoding: Tensor,
        forbidden: Tensor,
        penalty: Tensor | None,
        caches: Caches,
        regulariser: Regulariser,
    ) -> Tensor:
        """[B, heads, queries, keys]; see `attention_weights`."""
        query, key, position_query = self.in_proj(x).split(self.sizes, dim=-1)
        key = regulariser.balance(key, Balance(0.4, 0.6, 0, 100, probability=0.025))
        key = caches.with_past("key", regulariser.whiten(key, ramp(3, 6), 0.025, groups=self.heads))
        position_key = _split_heads(self.position_proj(encoding)[None], self.heads)[0]
        if regulariser.active:
            position_key = position_key * regulariser.survivors(((0, 0.5), (4000, 0)))
        query, key, position_query = (_split_heads(part, self.heads) for part in (query, key, position_query))
        return attention_weights(query, key, position_query, position_key, forbidden, penalty, regulariser.constrain)


class SelfAttention(nn.Module):
    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.in_proj = Linear(shape.dim, shape.heads * shape.value_dim)
        self.out_proj = scaled_linear(shape.heads * shape.value_dim, shape.dim, 0.05)

    def forward(self, x: Tensor, weights: Tensor, caches: Caches, regulariser: Regulariser) -> Tensor:
        values = _split_heads(caches.with_past("value", self.in_proj(x)), self.heads).transpose(1, 2)
        return regulariser.whiten(self.out_proj(attend(weights, values).transpose(1, 2).flatten(2)), ramp(7.5, 22.5))


class NonlinearAttention(nn.Module):
    """Gated attention over wide values, with the first head's weights."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.hidden = 3 * dim // 4
        self.in_proj = Linear(dim, 3 * self.hidden)
        self.out_proj = scaled_linear(self.hidden, dim, 0.05)

    def forward(self, x: Tensor, weights: Tensor, caches: Caches, regulariser: Regulariser) -> Tensor:
        weights = weights[:, 0]
        if regulariser.active:
            seen = (weights > 0).to(weights.dtype)
            uniform = (seen / seen.sum(-1, keepdim=True)).to(weights.dtype)
            weights = torch.where(regulariser.survivors(((0, 0.25), (4000, 0.025))), weights, uniform)
        gate, values, output_gate = self.in_proj(x).split([self.hidden] * 3, dim=-1)
        gate = regulariser.balance(gate, Balance(ramp(0.25, 0.05), ramp(0.75, 0.95), 0.5, 5))
        values = caches.with_past("value", regulariser.whiten(values, ramp(5, 10)) * gate.tanh())
        output = regulariser.whiten(self.out_proj(attend(weights, values) * output_gate), ramp(5, 15))
        return regulariser.balance(output, Balance(0.3, 0.7, ((0, 0.004), (4000, 0.02)), 100, probability=0.05))
