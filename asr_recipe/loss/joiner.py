"""Arc scores of the real joiner inside the pruning windows."""

import torch.nn.functional as F
from torch import Tensor

from asr_recipe.loss.pruning import in_ranges
from asr_recipe.loss.transducer import logit_scores


def joiner_scores(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, symbols: Tensor, ranges: Tensor
) -> Tensor:
    logits = F.linear((encoder[:, :, None] + in_ranges(predictor, ranges)).tanh(), weight, bias)
    return logit_scores(logits, in_ranges(symbols, ranges))
