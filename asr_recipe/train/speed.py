"""The precision of a run, and whether it is compiled, where the user has left them open."""

import torch

from asr_recipe.model.config import ModelConfig

SMALL_MODEL = 2_000_000  # parameters; below this, uncompiled casts to bfloat16 cost a CPU more than they save


def choose_precision(name: str, device: torch.device, parameters: int, compiled: bool) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    gains = torch.cpu._is_avx512_bf16_supported() and (compiled or parameters > SMALL_MODEL)
    return torch.bfloat16 if gains else torch.float32


def compiling_pays(model: ModelConfig, parameters: int, audio_seconds: float, device: torch.device) -> bool:
    """For one process's share of a whole plan. The constants are seconds of one core: see docs/performance.md."""
    if device.type != "cpu":
        return False  # until the compiled step has passed `pytest -m gpu`
    kinds_of_layer = {shape._replace(factor=0, layers=0, unmasked_dim=0) for shape in model.encoder.stacks()}
    compiling = 80 + 100 * len(kinds_of_layer)
    training = audio_seconds * (0.005 + 2.5e-9 * parameters) / torch.get_num_threads() ** 0.5
    return compiling < 0.4 * training
