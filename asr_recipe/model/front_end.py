"""The convolutional front end: 100 Hz features to 50 Hz frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.features import NUM_BINS, length_mask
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
        self.expand = nn.Linear(width, 3 * width)
        self.contract = scaled_linear(3 * width, width, 0.01)
        self.out = nn.Linear(BANDS * width, dim)
        self.norm = BiasNorm(dim)

    def forward(
        self, features: Tensor, lengths: Tensor, state: State | None, regulariser: Regulariser
    ) -> tuple[Tensor, Tensor]:
        x = features[..., None]
        for conv, max_magnitude in (self.conv1, 1), (self.conv2, 4), (self.conv3, 4):
            x = conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
            lengths = (lengths - 3 + conv.stride[0]).clamp(min=0) // conv.stride[0]
            valid = length_mask(lengths, x.shape[1])
            regulariser = regulariser.over(valid)
            if conv is self.conv1:
                x = regulariser.scale_gradient(x, 0.2)
            x = swoosh_r(regulariser.balance(x, Balance(0.05, 0.95, 0.2, max_magnitude)))

        if state is None:
            # Past its end an utterance must show zeros, whether or not it is padded.
            context, padding = x * valid[:, :, None, None], (REACH, REACH)
        else:
            # The last frames are only look-ahead: the next window computes them again.
            context, padding = torch.cat([state["front_end"].to(x.dtype), x], dim=1), (0, REACH)
            state["front_end"] = context[:, -2 * REACH : -REACH].to(state["front_end"].dtype)
            x, lengths = x[:, :-REACH], lengths - REACH
        conv = self.depthwise
        branch = F.conv2d(context.permute(0, 3, 1, 2), conv.weight, conv.bias, padding=padding, groups=conv.groups)
        branch = self.contract(swoosh_l(regulariser.balance(self.expand(branch.permute(0, 2, 3, 1)), HIDDEN_BALANCE)))
        x = add_branch(x, branch, regulariser.keep(ramp(0.2, 0.015), x))
        x = regulariser.whiten(regulariser.balance(x, Balance(0.4, 0.6, 1, 6)), 5)

        x = regulariser.whiten(self.out(x.flatten(2)), ramp(4, 8), 0.02)
        return regulariser.dropout(self.norm(x, regulariser), DROPOUT), lengths
