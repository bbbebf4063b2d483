"""All trainable parameters in one buffer, so that work on all of them takes a handful of kernels."""

import torch
from torch import Tensor, nn

from asr_recipe.compiling import region

BLOCK = 128


class FlatParameters:
    """`values` and `grads` are [blocks, BLOCK]. Each parameter is a view of whole blocks, with zeros after its end."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self.parameters = parameters
        device = next(iter(parameters.values())).device
        self.sizes = torch.tensor([parameter.numel() for parameter in parameters.values()], device=device)
        self.block_counts = (self.sizes + BLOCK - 1) // BLOCK
        self._owners = torch.repeat_interleave(self.block_counts)
        self.values = torch.zeros(len(self._owners), BLOCK, device=device)
        self.grads = torch.zeros_like(self.values)
        self._grad_views = list(self.named(self.grads).values())
        for parameter, view in zip(parameters.values(), self.named(self.values).values()):
            parameter.data = view.copy_(parameter.detach())

    def named(self, buffer: Tensor) -> dict[str, Tensor]:
        """Views of a buffer with this layout, shaped like the parameters."""
        views, start = {}, 0
        for name, parameter in self.parameters.items():
            views[name] = buffer.view(-1)[start : start + parameter.numel()].view(parameter.shape)
            start += -(-parameter.numel() // BLOCK) * BLOCK
        return views

    def add_gradient(self, loss: Tensor) -> None:
        with torch.autograd.set_multithreading_enabled(False):  # the compiler's settings belong to this thread
            grads = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        torch._foreach_add_(self._grad_views, [grad.contiguous() for grad in grads])  # or it takes a kernel each

    def products(self) -> tuple[Tensor, ...]:
        """For each parameter, values.values, values.grads and grads.grads. This rounds alike on every rank."""
        by_block = _products_by_block(self.values, self.grads)
        return tuple(torch.segment_reduce(each, "sum", lengths=self.block_counts, unsafe=True) for each in by_block)

    def spread(self, per_parameter: Tensor) -> Tensor:
        """One value for each parameter, shaped to broadcast against a buffer."""
        return per_parameter[self._owners, None]


@region
def _products_by_block(values: Tensor, grads: Tensor) -> tuple[Tensor, ...]:
    pairs = (values, values), (values, grads), (grads, grads)
    return tuple((first.view(-1, BLOCK) * second).sum(1) for first, second in pairs)
