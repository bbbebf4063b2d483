"""ScaledAdam: Adam whose steps are proportional to each tensor's size, and which learns that size too.

Every condition is a `where` on the device, so a step is the same few kernels each time and never waits for the host.
"""

import torch
from torch import Tensor

from asr_recipe.compiling import region
from asr_recipe.train.flat import FlatParameters

BETA1, BETA2, EPSILON = 0.9, 0.98, 1e-8
SCALAR_RATE = 0.1  # relative learning rate of scalars, and of each tensor's size
SCALAR_LIMIT = 10.0
MIN_RMS, MAX_RMS = 1e-5, 3.0
SIZE_PERIOD = 4
CLIP_PERIOD, CLIP_SCALE = 100, 2.0


class ScaledAdam:
    def __init__(self, flat: FlatParameters) -> None:
        self.flat = flat
        self._is_scalar = flat.sizes == 1
        self._scalar_blocks = flat.spread(self._is_scalar).nonzero()[:, 0]
        zeros = flat.values.new_zeros
        self.steps = zeros((), dtype=torch.int64)
        self.skipped_in_a_row = zeros((), dtype=torch.int64)
        self.square_mean = torch.zeros_like(flat.values)
        self.momentum = torch.zeros_like(flat.values)
        self.rms = (flat.products()[0] / flat.sizes).sqrt()
        self.size_sums = zeros(2, len(flat.sizes))  # of the size gradient and its square, within a period
        self.size_square_mean = zeros(len(flat.sizes))
        self.recent_norms = zeros(CLIP_PERIOD) + torch.inf
        self.clip_threshold = zeros(()) + torch.inf

    def state(self) -> dict[str, Tensor]:
        """The live tensors; copy into them to restore."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name[0] != "_"}

    def step(self, lr: Tensor) -> Tensor:
        """Use up `flat.grads`. If they are not finite nothing changes, and the result is false."""
        flat = self.flat
        square_size, size_gradient, square_gradient = flat.products()
        factor, finite = self._clip_factor(square_gradient)
        growth = self._size_step(lr, finite, torch.where(finite, size_gradient * factor, 0), square_size)
        rate = lr * torch.where(self._is_scalar, SCALAR_RATE, self.rms.clamp(min=MIN_RMS))
        flat.values.addcmul_(self._update(factor, rate, growth, finite.float()), finite.float())
        flat.values[self._scalar_blocks] = flat.values[self._scalar_blocks].clamp(-SCALAR_LIMIT, SCALAR_LIMIT)
        flat.grads.zero_()
        self.steps += finite
        self.skipped_in_a_row.add_(1).mul_(~finite)
        return finite

    def rehearse(self) -> None:
        """Go through a step that changes nothing, and drop the gradient."""
        skipped = self.skipped_in_a_row.clone()
        self.flat.grads.fill_(torch.nan)
        self.step(torch.zeros_like(self.clip_threshold))
        self.skipped_in_a_row.copy_(skipped)

    def _update(self, factor: Tensor, rate: Tensor, growth: Tensor, live: Tensor) -> Tensor:
        """What to add to the values, from the clipping factor and each parameter's step size and growth."""
        flat, correction = self.flat, 1 - BETA2 ** (self.steps + 1)
        settings = factor, torch.where(correction < 0.99, correction, 1), flat.spread(-rate), flat.spread(growth), live
        _move_moments(self.square_mean, self.momentum, flat.values, flat.grads, *settings)
        return self.momentum

    def _clip_factor(self, square_gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Clip to a multiple of the median recent norm, which is estimated more loosely in the first steps."""
        weights = torch.where(self._is_scalar, SCALAR_RATE, self.rms)
        norm = (weights.square() * square_gradient).sum().sqrt()
        finite, steps = norm.isfinite(), self.steps
        counts = finite & (steps > 0)
        slot = torch.arange(CLIP_PERIOD, device=norm.device) == steps % CLIP_PERIOD
        self.recent_norms.copy_(torch.where(slot & counts, norm, self.recent_norms))
        median = self.recent_norms.sort().values.take(steps.clamp(max=CLIP_PERIOD) // 4 * 2)
        early = (steps == 10) | (steps == 20) | (steps == 40)
        due = counts & (early | (steps % CLIP_PERIOD == 0))
        self.clip_threshold.copy_(torch.where(due, CLIP_SCALE * (1 + early) * median, self.clip_threshold))
        return torch.where(finite, (self.clip_threshold / (norm + 1e-20)).clamp(max=1), 0), finite

    def _size_step(self, lr: Tensor, finite: Tensor, gradient: Tensor, square_size: Tensor) -> Tensor:
        """The relative growth of each tensor: an Adam step on its log size, taken once in a period."""
        total, square_total = self.size_sums.add_(torch.stack([gradient, gradient.square()]))
        due = finite & (self.steps % SIZE_PERIOD == SIZE_PERIOD - 1)
        self.rms.copy_(torch.where(due, (square_size / self.flat.sizes).sqrt(), self.rms))
        self.size_square_mean.lerp_(square_total / SIZE_PERIOD, (1 - BETA2**SIZE_PERIOD) * due)
        correction = (1 - BETA2 ** (self.steps + 1)).sqrt()
        growth = -lr * SCALAR_RATE * correction * total / (self.size_square_mean.sqrt() + EPSILON)
        growth = torch.where(self.rms < MIN_RMS, 0, growth).clamp(-0.1, 0.1).minimum(MAX_RMS / self.rms - 1)
        self.size_sums.mul_(~due)
        return torch.where(due & ~self._is_scalar, growth, 0)


@region
def _move_moments(square_mean: Tensor, momentum: Tensor, values: Tensor, grads: Tensor, *settings: Tensor) -> None:
    factor, correction, rate, growth, live = settings
    grads = grads.nan_to_num(0, 0, 0).mul_(factor)
    square_mean.lerp_(grads.square(), (1 - BETA2) * live)
    normalised = grads.div_((square_mean / correction).sqrt_().add_(EPSILON))
    momentum.lerp_(normalised.mul_(rate).addcmul_(values, growth), (1 - BETA1) * live)
