"""A linear layer that picks the faster of PyTorch's two CPU libraries."""

import torch
from torch import Tensor, nn

# These are AMD's processors with AVX-512, on which MKL's float32 product has half the speed of oneDNN's.
PREFERS_ONEDNN = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
LARGE_PRODUCT = 20_000_000  # multiplications; a smaller one does not repay the code that oneDNN generates for its shape


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if (
            PREFERS_ONEDNN
            and not torch.compiler.is_compiling()
            and torch.is_inference_mode_enabled()  # the operator has no gradient and no ONNX form
            and x.numel() * self.out_features >= LARGE_PRODUCT
            and (x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"))
        ):
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return super().forward(x)
