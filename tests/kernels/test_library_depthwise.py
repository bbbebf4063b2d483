import pytest
import torch
import torch.nn.functional as F

from asr_recipe.kernels.depthwise import depthwise_conv


@pytest.mark.parametrize(
    ("bands", "kernel", "padding", "chunk"),
    [(5, (7, 7), (3, 3), None), (4, (3, 5), (0, 0), None), (1, (4, 1), (3, 0), None), (1, (5, 1), (2, 2), 4)],
)
def test_its_own_gradients_equal_autograds(bands, kernel, padding, chunk):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 11, bands, 6), (6, 1, *kernel), (6,))]
    x, weight, bias = inputs
    parts = (F.pad(part, (kernel[1] // 2,) * 2 + padding) for part in x.permute(0, 3, 1, 2).split(chunk or 99, 2))
    expected = torch.cat([F.conv2d(part, weight, bias, groups=6) for part in parts], 2).permute(0, 2, 3, 1)
    actual, grad = depthwise_conv(x, weight, bias, padding, chunk), torch.randn(expected.shape)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)), atol=1e-4, rtol=0)
