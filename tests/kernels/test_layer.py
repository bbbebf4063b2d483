"""A whole layer, with its regularisers, gives the same with the kernels as without."""

import pytest
import torch

from asr_recipe.kernels import triton_kernels
from asr_recipe.model.streaming import Caches, Chunking
from tests.train.small import NoDropping, small_model


@pytest.mark.parametrize("chunking", [None, Chunking(4, 8)], ids=["whole", "causal"])
def test_output_and_gradients(kernel_device, chunking):
    stack = small_model(causal=chunking is not None).encoder.stacks[0].to(kernel_device)
    x = torch.randn(2, 11, stack.shape.dim, device=kernel_device, requires_grad=True)
    lengths, count = torch.tensor([11, 6], device=kernel_device), torch.ones((), device=kernel_device)

    def results(triton):
        regulariser = NoDropping(count, torch.tensor(True)).over(torch.arange(11, device=x.device) < lengths[:, None])
        with triton_kernels(triton):
            output = stack(x, lengths, chunking, Caches(), regulariser, None) * regulariser.valid[..., None]
        return output, *torch.autograd.grad(output, [x, *stack.parameters()], x.detach().cos())

    torch.testing.assert_close(results(True), results(False), atol=1e-4, rtol=1e-3)
