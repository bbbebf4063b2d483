import torch

from asr_recipe.kernels import triton_kernels


def output_and_gradients(function, inputs, triton, leaves):
    """The gradients are those of the first `leaves` inputs, under a fixed pattern that is exact in any dtype."""
    with triton_kernels(triton):
        output = function(*inputs)
    grad = torch.arange(output.numel(), device=output.device).view(output.shape) ** 2 % 1009 % 17 / 4 - 2
    return output, *torch.autograd.grad(output, inputs[:leaves], grad.to(output.dtype))
