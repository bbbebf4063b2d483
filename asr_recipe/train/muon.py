"""ScaledAdam whose steps for the encoder's matrices are orthogonalised, as in Muon.

Every direction of a matrix then moves at the same speed, which about halves the steps that a small corpus needs.
"""

from collections import defaultdict

import torch
from torch import Tensor

from asr_recipe.train.flat import FlatParameters
from asr_recipe.train.scaled_adam import ScaledAdam

MIN_SIDE = 32
STEP_RMS = 0.3  # relative to the learning rate; about what Adam's momentum leaves of a noisy gradient


def orthogonalised(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[N, rows, columns] with their singular values brought near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-20)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(ScaledAdam):
    def __init__(self, flat: FlatParameters, precision: torch.dtype = torch.float32) -> None:
        super().__init__(flat)
        self._dtype = precision if precision == torch.bfloat16 else torch.float32
        views = flat.named(flat.grads)
        chosen = [name.startswith("encoder.") and x.ndim == 2 and min(x.shape) >= MIN_SIDE for name, x in views.items()]
        self._is_matrix = torch.tensor(chosen, device=flat.values.device)
        self._by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for view, is_matrix in zip(views.values(), chosen):
            if is_matrix:
                self._by_shape[view.shape].append(view)

    def _update(self, factor: Tensor, rate: Tensor, growth: Tensor, live: Tensor) -> Tensor:
        flat = self.flat
        update = flat.grads.copy_(super()._update(factor, rate, growth * ~self._is_matrix, live))
        for shape, views in self._by_shape.items():
            directions = orthogonalised(torch.stack(views), self._dtype) * (STEP_RMS * max(shape) ** 0.5)
            torch._foreach_copy_(views, directions.contiguous().unbind())
        update.mul_(flat.spread(torch.where(self._is_matrix, rate, 1)))
        return update.addcmul_(flat.values, flat.spread(growth * self._is_matrix))
