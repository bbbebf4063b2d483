"""A stack of layers that runs at its own frame rate."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.compiling import region
from asr_recipe.features import length_mask
from asr_recipe.model.attention import position_encoding
from asr_recipe.model.blocks import Bypass, Downsample
from asr_recipe.model.config import StackShape
from asr_recipe.model.convolution import Chunks
from asr_recipe.model.layer import Frames, Layer
from asr_recipe.model.regulariser import Regulariser
from asr_recipe.model.streaming import Caches, Chunking


class Stack(nn.Module):
    def __init__(self, shape: StackShape, encoding_dim: int, causal: bool, index: int, stacks: int) -> None:
        super().__init__()
        self.shape, self.encoding_dim, self.causal = shape, encoding_dim, causal
        layer = Layer(shape, encoding_dim, causal)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(shape.layers))
        if shape.factor > 1:
            self.downsample = Downsample(shape.factor)
            self.bypass = Bypass(shape.dim)
        # Layers come into full use one after another, from the bottom of the encoder up.
        turns = [4000 * (index + 1 + i / shape.layers) / (stacks + 1) for i in range(shape.layers + 1)]
        self.skip_rates = [
            ((turns[i], 0.5), (turns[i + 1], 0.035 * math.sqrt(shape.factor))) for i in range(shape.layers)
        ]

    def forward(
        self,
        start: Tensor,
        lengths: Tensor,
        chunking: Chunking | None,
        caches: Caches,
        regulariser: Regulariser,
        channel_keep: Tensor | None,
    ) -> Tensor:
        """[B, T, dim] at 50 Hz, in and out. `channel_keep` [B, 1, 2] is for the two halves of the maskable channels."""
        factor = self.shape.factor
        x, lengths = self.downsample(start, lengths) if factor > 1 else (start, lengths)
        frames = self._frames(x.shape[1], lengths, chunking, caches, regulariser, channel_keep)
        within = regulariser.over(frames.valid)
        x = x if frames.channel_mask is None else x * frames.channel_mask
        for i, layer in enumerate(self.layers):
            with caches.apart(str(i)) as own:
                x = layer(x, frames, own, within, regulariser.keep(self.skip_rates[i], x))
        return x if factor == 1 else self._upsampled(start, x, regulariser)

    @region
    def _upsampled(self, start: Tensor, x: Tensor, regulariser: Regulariser) -> Tensor:
        # With a spare group, the cut below is never a case of its own for the compiler.
        repeated = F.pad(x, (0, 0, 0, 1))[:, :, None].expand(-1, -1, self.shape.factor, -1).flatten(1, 2)
        return self.bypass(start, repeated[:, : start.shape[1]], regulariser)

    def _frames(
        self,
        count: int,
        lengths: Tensor,
        chunking: Chunking | None,
        caches: Caches,
        regulariser: Regulariser,
        channel_keep: Tensor | None,
    ) -> Frames:
        factor, device = self.shape.factor, lengths.device
        valid = length_mask(lengths, count)
        forbidden, keys = ~valid[:, None, None], count
        if chunking is not None and caches.state is not None:
            keys = count + chunking.left_context // factor
            unfilled = chunking.left_context - caches.state["frames_seen"]
            forbidden = factor * torch.arange(keys, device=device) < unfilled[:, None, None, None]
        elif chunking is not None:
            chunk = torch.arange(count, device=device) // (chunking.size // factor)
            chunks_back = chunk[:, None] - chunk
            reach = chunking.left_context // chunking.size  # below 0 is unlimited
            forbidden = forbidden | (chunks_back < 0) | ((chunks_back > reach) & (chunks_back > 1) & (reach >= 0))
        encoding = position_encoding(count, keys, self.encoding_dim, device)
        size = None if chunking is None else chunking.size // factor
        chunks = Chunks.of(size, lengths, count, self.shape.kernel) if self.causal else None
        encoding = regulariser.dropout(encoding, 0.15, shared_over_time=False)
        return Frames(
            valid, forbidden, encoding, chunks, regulariser.score_penalty(valid), self._channel_mask(channel_keep)
        )

    def _channel_mask(self, channel_keep: Tensor | None) -> Tensor | None:
        maskable = self.shape.dim - self.shape.unmasked_dim
        if channel_keep is None or maskable <= 0:
            return None
        first, second = channel_keep.split(1, dim=-1)
        parts = (torch.ones_like(first), self.shape.unmasked_dim), (first, maskable // 2), (second, -(-maskable // 2))
        return torch.cat([keep.expand(-1, -1, width) for keep, width in parts], dim=-1)
