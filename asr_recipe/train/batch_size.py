"""Split a step's audio into batches that fit, and find out at the start rather than hours in."""

import math
from collections.abc import Callable

import torch

from asr_recipe.data.feeding.plan import BatchPlan, Shape
from asr_recipe.errors import UserError
from asr_recipe.train.objective import Inputs
from asr_recipe.train.step import TrainStep

CPU_BATCH_SECONDS = 80  # larger batches are no faster there, and running out of memory cannot be caught
USABLE_MEMORY = 0.85  # the rest is for fragmentation, augmentation and NCCL


def fit_batches(plan_for: Callable[[int], BatchPlan], fits: Callable[[int, int, int], bool], accumulate: int) -> int:
    """The batches a process takes in a step: `accumulate`, or more if `fits` rejects one of the plan's worst shapes."""
    while True:
        too_large = next((shape for shape in plan_for(accumulate).worst_shapes() if not fits(*shape)), None)
        if too_large is None:
            return accumulate
        if too_large[0] == 1:
            raise UserError(
                f"a single utterance of {too_large[1] / 100:.0f} s does not fit in the GPU's memory; "
                "lower data.max_seconds or choose a smaller model"
            )
        accumulate = math.ceil(accumulate * 1.25)


def fits_in_memory(step: TrainStep, utterances: int, frames: int, tokens: int) -> bool:
    """Run such a batch forward and backward, uncompiled, which needs the most. No weight changes."""
    device = step.world.device
    if device.type == "cpu":
        return True

    def run(shape: Shape) -> None:
        step.accumulate(Inputs.random(shape, step.loss, device), chunking=None, constrain=True)

    run(Shape(2, 100, 2))  # CUDA's libraries take their own memory on first use, and fail in their own ways without it
    free, total = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    # This limit stays, or PyTorch's cache would grow until cuFFT and NCCL found no memory of their own.
    torch.cuda.set_per_process_memory_fraction(0.95 * available / total, device.index)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run(Shape(utterances, frames, tokens))
        return torch.cuda.max_memory_allocated(device) <= USABLE_MEMORY * available
    except RuntimeError as error:
        # A convolution says so when there is no room for its workspace.
        if isinstance(error, torch.OutOfMemoryError) or "unable to find an engine" in str(error):
            return False
        raise
    finally:
        step.flat.grads.zero_()
        torch.cuda.empty_cache()
