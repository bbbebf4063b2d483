import pytest
import torch

from asr_recipe.kernels import linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_serves_inference_alone_and_gives_the_same(monkeypatch, bias):
    monkeypatch.setattr(linear, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(linear, "LARGE_PRODUCT", 0)
    torch.manual_seed(0)
    layer, x = linear.Linear(13, 7, bias), torch.randn(3, 5, 4, 20)[:, 1:, :, :13]
    plain = layer(x)
    assert torch.autograd.grad(plain.sum(), layer.weight)[0].any()
    with torch.inference_mode():
        with torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
        monkeypatch.delattr(torch.nn.functional, "linear")
        torch.testing.assert_close(layer(x), plain)
