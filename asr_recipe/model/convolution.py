"""The convolution module, with its ordinary and its chunk-causal depthwise convolution."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr_recipe.kernels.depthwise import depthwise_conv
from asr_recipe.kernels.linear import Linear
from asr_recipe.model.blocks import rescale, scaled_linear, swoosh_r
from asr_recipe.model.regulariser import Balance, Regulariser, ramp
from asr_recipe.model.streaming import Caches


class Chunks(NamedTuple):
    """How a causal stack's frames fall into chunks."""

    size: int | Tensor | None  # in the stack's own frames; None makes each utterance one chunk
    edges: Tensor  # [B, T, 2 * kernel]: one-hot places, counted from the chunk's start and then up to its end

    @staticmethod
    def of(size: int | Tensor | None, lengths: Tensor, frames: int, kernel: int) -> "Chunks":
        places = torch.arange(frames, device=lengths.device).expand(lengths.shape[0], frames)
        if size is not None:
            places, lengths = places % size, lengths.clamp(max=size)
        from_both_ends = torch.stack([places, places + kernel - lengths[:, None]], dim=-1)
        one_hot = from_both_ends[..., None] == torch.arange(kernel, device=lengths.device)
        return Chunks(size, one_hot.flatten(2).float())


def _along_time(conv: nn.Conv1d, x: Tensor, padding: tuple[int, int], chunk: int | Tensor | None = None) -> Tensor:
    assert conv.bias is not None
    return depthwise_conv(x[:, :, None], conv.weight[..., None], conv.bias, padding, chunk).flatten(1, 2)


class ChunkCausalConv(nn.Module):
    """A causal half-kernel that crosses chunks, plus a full kernel that stays inside each chunk."""

    def __init__(self, dim: int, kernel: int) -> None:
        super().__init__()
        self.reach = kernel // 2
        self.causal = rescale(nn.Conv1d(dim, dim, self.reach + 1, groups=dim), 1)
        self.in_chunk = nn.Conv1d(dim, dim, kernel, groups=dim)
        self.edge_scale = nn.Parameter(torch.zeros(2, dim, kernel))

    def forward(self, x: Tensor, chunks: Chunks, caches: Caches) -> Tensor:
        before = self.reach if caches.state is None else 0
        causal = _along_time(self.causal, caches.with_past("input", x), (before, 0))
        in_chunk = _along_time(self.in_chunk, x, (self.reach, self.reach), chunks.size)
        scale = 1 + chunks.edges @ self.edge_scale.transpose(1, 2).flatten(0, 1)
        return torch.addcmul(causal, in_chunk, scale)


class ConvolutionModule(nn.Module):
    def __init__(self, dim: int, kernel: int, causal: bool) -> None:
        super().__init__()
        self.dim, self.reach = dim, kernel // 2
        self.in_proj = Linear(dim, 2 * dim)
        self.depthwise = ChunkCausalConv(dim, kernel) if causal else nn.Conv1d(dim, dim, kernel, groups=dim)
        self.out_proj = scaled_linear(dim, dim, 0.05)

    def forward(
        self, x: Tensor, valid: Tensor, chunks: Chunks | None, caches: Caches, regulariser: Regulariser
    ) -> Tensor:
        values, gate = self.in_proj(x).split([self.dim] * 2, dim=-1)
        gate = regulariser.balance(gate, Balance(((0, 0.05), (8000, 0.025)), 1, 1.5, ((0, 5), (8000, 10))))
        x = values * gate.sigmoid() * valid[..., None].to(values.dtype)
        if isinstance(self.depthwise, ChunkCausalConv):
            x = self.depthwise(x, chunks, caches)
        else:
            x = _along_time(self.depthwise, x, (self.reach, self.reach))
        x = regulariser.balance(x, Balance(((0, 0.1), (8000, 0.05)), 1, ramp(0.2, 0.5), 10))
        return self.out_proj(swoosh_r(regulariser.whiten(x, ramp(7.5, 15))))
