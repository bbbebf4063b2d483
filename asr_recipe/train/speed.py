"""The precision of a run, and whether it is compiled, where the user has left them open."""

import torch

from asr_recipe.model.config import ModelConfig

SMALL_MODEL = 2_000_000  # parameters; below this, uncompiled casts to bfloat16 cost a CPU more than they save
SAVED_BY_COMPILING = 0.25  # of a step's time
TRIAL_SECONDS = 30  # a run starts uncompiled, so that a quick trial or a mistake does not wait for the compiler


def choose_precision(name: str, device: torch.device, parameters: int, compiled: bool) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    gains = torch.cpu._is_avx512_bf16_supported() and (compiled or parameters > SMALL_MODEL)
    return torch.bfloat16 if gains else torch.float32


def first_compiled_step(
    model: ModelConfig, parameters: int, steps: float, step_seconds: float, device: torch.device
) -> int | None:
    """None if a plan of so many steps, each with `step_seconds` of audio for this process, would not repay it."""
    if device.type != "cpu":
        return None  # until the compiled step has passed `pytest -m gpu`
    # Rough seconds on one core.
    compiling = 135 + 50 * model.encoder.kinds_of_layer()
    step = step_seconds * (0.005 + 2.5e-9 * parameters)
    if compiling > SAVED_BY_COMPILING * steps * step:
        return None
    return int(TRIAL_SECONDS * torch.get_num_threads() ** 0.5 / step)
