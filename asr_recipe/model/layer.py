"""One Zipformer layer."""

from typing import NamedTuple

from torch import Tensor, nn

from asr_recipe.compiling import region
from asr_recipe.kernels.linear import Linear
from asr_recipe.model.attention import AttentionWeights, NonlinearAttention, SelfAttention
from asr_recipe.model.blocks import BiasNorm, Bypass, add_branch, scaled_linear, swoosh_l
from asr_recipe.model.config import StackShape
from asr_recipe.model.convolution import Chunks, ConvolutionModule
from asr_recipe.model.regulariser import DROPOUT, HIDDEN_BALANCE, Balance, Regulariser, Schedule, ramp
from asr_recipe.model.streaming import Caches

MODULE_SKIP: Schedule = ((0, 0.2), (4000, 0.05), (16000, 0))
FEED_FORWARD_SKIP: Schedule = ((0, 0.1), (4000, 0.01), (50000, 0))


class Frames(NamedTuple):
    """What all layers of a stack need to know about its frames."""

    valid: Tensor  # [B, T]
    forbidden: Tensor  # [B, 1, T or 1, keys]
    encoding: Tensor  # [T + keys, P]
    chunks: Chunks | None  # None in a non-causal model
    score_penalty: Tensor | None  # [B, T]
    channel_mask: Tensor | None  # [B, 1, dim]


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.in_proj = Linear(dim, hidden)
        self.out_proj = scaled_linear(hidden, dim, 0.1)

    def forward(self, x: Tensor, regulariser: Regulariser) -> Tensor:
        hidden = regulariser.dropout(swoosh_l(regulariser.balance(self.in_proj(x), HIDDEN_BALANCE)), DROPOUT)
        return regulariser.whiten(self.out_proj(hidden), ramp(7.5, 15))


class Layer(nn.Module):
    def __init__(self, shape: StackShape, encoding_dim: int, causal: bool) -> None:
        super().__init__()
        self.shape = shape
        self.attention_weights = AttentionWeights(shape, encoding_dim)
        self.feed_forward1 = FeedForward(shape.dim, 3 * shape.feedforward_dim // 4)
        self.nonlinear_attention = NonlinearAttention(shape.dim)
        self.attention1 = SelfAttention(shape)
        self.convolution1 = ConvolutionModule(shape.dim, shape.kernel, causal)
        self.feed_forward2 = FeedForward(shape.dim, shape.feedforward_dim)
        self.middle_bypass = Bypass(shape.dim)
        self.attention2 = SelfAttention(shape)
        self.convolution2 = ConvolutionModule(shape.dim, shape.kernel, causal)
        self.feed_forward3 = FeedForward(shape.dim, 5 * shape.feedforward_dim // 4)
        self.norm = BiasNorm(shape.dim)
        self.bypass = Bypass(shape.dim)

    def cache_shapes(self, left_context: int) -> dict[str, tuple[int, int]]:
        """The rows and channels of each cache, for a left context in the stack's own frames."""
        shape = self.shape
        return {
            "attention_weights.key": (left_context, shape.heads * shape.query_dim),
            "nonlinear_attention.value": (left_context, self.nonlinear_attention.hidden),
            "attention1.value": (left_context, shape.heads * shape.value_dim),
            "attention2.value": (left_context, shape.heads * shape.value_dim),
            "convolution1.input": (shape.kernel // 2, shape.dim),
            "convolution2.input": (shape.kernel // 2, shape.dim),
        }

    @region
    def forward(self, start: Tensor, frames: Frames, caches: Caches, reg: Regulariser, keep: Tensor | None) -> Tensor:
        """`keep` is 0 for the utterances that skip this layer."""
        weights = self.attention_weights(
            start, frames.encoding, frames.forbidden, frames.score_penalty, caches.within("attention_weights"), reg
        )
        keep_attention = reg.keep(MODULE_SKIP, start)

        def attend(x: Tensor, name: str) -> Tensor:
            return add_branch(x, getattr(self, name)(x, weights, caches.within(name), reg), keep_attention)

        def convolve(x: Tensor, name: str) -> Tensor:
            branch = getattr(self, name)(x, frames.valid, frames.chunks, caches.within(name), reg)
            return add_branch(x, branch, reg.keep(MODULE_SKIP, x))

        def feed_forward(x: Tensor, module: FeedForward, min_magnitude: float, max_magnitude: float) -> Tensor:
            site = Balance(0.3, 0.7, ((0, 0), (4000, min_magnitude)), max_magnitude, probability=0.05)
            return add_branch(x, reg.balance(module(x, reg), site), reg.keep(FEED_FORWARD_SKIP, x))

        x = start + self.feed_forward1(start, reg)
        x = attend(x, "nonlinear_attention")
        x = attend(x, "attention1")
        x = convolve(x, "convolution1")
        x = feed_forward(x, self.feed_forward2, 0.1, 2)
        x = self.middle_bypass(start, x, reg)
        x = attend(x, "attention2")
        x = convolve(x, "convolution2")
        x = feed_forward(x, self.feed_forward3, 0.2, 4)
        x = self.norm(reg.balance(x, Balance(0.45, 0.55, 0.2, 4)), reg)
        x = self.bypass(start, x, reg, keep)
        x = reg.whiten(reg.balance(x, Balance(0.45, 0.55, 0.1, 4)), ramp(4, 12))
        return x if frames.channel_mask is None else x * frames.channel_mask
