"""The convolutional front end: 100 Hz features to 50 Hz frames."""

import torch
from torch import Tensor, nn

from asr_recipe.compiling import region
from asr_recipe.features import NUM_BINS, length_mask
from asr_recipe.kernels.depthwise import depthwise_conv
from asr_recipe.kernels.linear import Linear
from asr_recipe.model.blocks import BiasNorm, add_branch, scaled_linear, swoosh_l, swoosh_r
from asr_recipe.model.regulariser import DROPOUT, HIDDEN_BALANCE, Balance, Regulariser, ramp
from asr_recipe.model.streaming import State

MIN_FEATURE_FRAMES = 9
BANDS = ((NUM_BINS - 1) // 2 - 1) // 2
REACH = 3  # frames that the ConvNeXt block sees on either side


class FrontEnd(nn.Module):
    """Images are [batch, frames, bands, channels]: channels last is the fast layout for these convolutions."""

    def __init__(self, channels: list[int], dim: int) -> None:
        super().__init__()
        first, second, width = channels
        self.conv1 = nn.Conv2d(1, first, 3, padding=(0, 1))
        self.conv2 = nn.Conv2d(first, second, 3, stride=2)
        self.conv3 = nn.Conv2d(second, width, 3, stride=(1, 2))
        self.depthwise = nn.Conv2d(width, width, 2 * REACH + 1, groups=width)
        self.expand = Linear(width, 3 * width)
        self.contract = scaled_linear(3 * width, width, 0.01)
        self.out = Linear(BANDS * width, dim)
        self.norm = BiasNorm(dim)

    def forward(
        self, features: Tensor, lengths: Tensor, state: State | None, regulariser: Regulariser
    ) -> tuple[Tensor, Tensor]:
        x = features[..., None]
        # These convolutions stay outside the compiled regions, which fail on sizes such as (T - 3) // 2.
        for conv, max_magnitude, gradient_scale in (
            (self.conv1, 1.0, 0.2),
            (self.conv2, 4.0, 1.0),
            (self.conv3, 4.0, 1.0),
        ):
            x = conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
            lengths = (lengths - 3 + conv.stride[0]).clamp(min=0) // conv.stride[0]
            valid = length_mask(lengths, x.shape[1])
            x = _activate(x, max_magnitude, gradient_scale, regulariser.over(valid))
        return self._refine(x, valid, state, regulariser.over(valid)), lengths - (0 if state is None else REACH)

    @region
    def _refine(self, x: Tensor, valid: Tensor, state: State | None, regulariser: Regulariser) -> Tensor:
        if state is None:
            # Past its end an utterance must show zeros, whether or not it is padded.
            context, padding = x * valid[:, :, None, None], (REACH, REACH)
        else:
            # The last frames are only look-ahead: the next window computes them again.
            context, padding = torch.cat([state["front_end"].to(x.dtype), x], dim=1), (0, 0)
            state["front_end"] = context[:, -2 * REACH : -REACH].to(state["front_end"].dtype)
            x = x[:, :-REACH]
        assert self.depthwise.bias is not None
        branch = depthwise_conv(context, self.depthwise.weight, self.depthwise.bias, padding)
        branch = self.contract(swoosh_l(regulariser.balance(self.expand(branch), HIDDEN_BALANCE)))
        x = add_branch(x, branch, regulariser.keep(ramp(0.2, 0.015), x))
        x = regulariser.whiten(regulariser.balance(x, Balance(0.4, 0.6, 1, 6)), 5)

        x = regulariser.whiten(self.out(x.flatten(2)), ramp(4, 8), 0.02)
        return regulariser.dropout(self.norm(x, regulariser), DROPOUT)


@region
def _activate(x: Tensor, max_magnitude: float, gradient_scale: float, regulariser: Regulariser) -> Tensor:
    x = x.view(*x.shape[:2], *map(int, x.shape[2:]))  # tells the compiler that these sizes never change
    x = regulariser.balance(x, Balance(0.05, 0.95, 0.2, max_magnitude))
    return swoosh_r(regulariser.scale_gradient(x, gradient_scale))
