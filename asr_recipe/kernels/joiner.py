"""What the joiner does between its matrix products, on n frames with windows of R label positions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def hidden_layer(encoder: Tensor, predictor: Tensor, rows: Tensor) -> Tensor:
    """[n, R, J]: the tanh of `encoder` [n, J] plus the `rows` [n, R] of `predictor` [M, J]."""
    return F.embedding(rows, predictor).add_(encoder[:, None]).tanh_()


def logit_scores(logits: Tensor, symbols: Tensor) -> Tensor:
    """Log-probabilities [..., K] of `symbols` [..., K] under `logits` [..., V], in float32 at least."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(-1, symbols)


def logit_gradient(grad: Tensor, logits: Tensor, symbols: Tensor) -> Tensor:
    """The backward pass of `logit_scores`. It may overwrite `logits`."""
    spread = logits.softmax(2, dtype=grad.dtype).mul_(-grad.sum(2, keepdim=True))
    return spread.scatter_add_(2, symbols, grad).to(logits.dtype)


def hidden_gradients(grad: Tensor, hidden: Tensor, rows: Tensor, grad_encoder: Tensor, grad_predictor: Tensor) -> None:
    """The backward pass of `hidden_layer`. It fills `grad_encoder` and adds to `grad_predictor`."""
    grad = torch.ops.aten.tanh_backward(grad, hidden)
    grad_encoder.copy_(grad.sum(1))
    grad_predictor.index_add_(0, rows.flatten(), grad.flatten(0, 1).to(grad_predictor.dtype))
