"""Reading icefall's checkpoint files without running anything in them, and averaging them as icefall does."""

import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_recipe.errors import UserError, require

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]


class Checkpoint(NamedTuple):
    weights: Weights  # float32, under icefall's names
    options: dict[str, Any]  # a training checkpoint's other entries
    origin: str


class _Ignored:
    """Stands in for an object among the training options that we have no use for."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


_HARMLESS: list[Any] = [
    (dict, "icefall.utils.AttributeDict"),
    (str, "torch.torch_version.TorchVersion"),
    *((_Ignored, name) for name in ("argparse.Namespace", "numpy.dtype")),
    *((_Ignored, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_Ignored, f"pathlib{module}.{system}Path") for module in ("", "._local") for system in ("Posix", "Windows")),
]


def read_checkpoint(path: Path) -> Checkpoint:
    contents = _load(path)
    if "optimizer" in contents or "model_avg" in contents:
        log.warning(
            f"{path} is a lone training checkpoint, which is a worse model than the average that icefall decodes with. "
            "For that, give its folder with --epoch and --avg"
        )
    return Checkpoint(_weights(path, contents, "model"), contents, f"icefall checkpoint {path.name}")


def average_epochs(folder: Path, epoch: int, avg: int) -> Checkpoint:
    """The mean of the snapshots taken in the `avg` epochs up to `epoch`, from the running means at either end."""
    require(0 < avg < epoch, f"--avg {avg} must be above 0 and below --epoch {epoch}, as in icefall")
    paths = folder / f"epoch-{epoch - avg}.pt", folder / f"epoch-{epoch}.pt"
    for path in paths:
        require(path.is_file(), f"{path}: missing; --epoch {epoch} --avg {avg} needs it")
    means, batches = [], []
    for path in paths:
        contents = _load(path)
        means.append(_weights(path, contents, "model_avg"))
        count, period = contents.get("batch_idx_train"), contents.get("average_period")
        require(count and period, f"{path}: has no batch_idx_train and average_period, so it cannot be averaged")
        batches.append(contents["batch_idx_train"] // period * period)
    (first, last), (start, end) = means, batches
    shapes = [{name: value.shape for name, value in mean.items()} for mean in means]
    require(shapes[0] == shapes[1], f"{paths[0]} and {paths[1]} hold different architectures")
    require(start < end, f"{folder}: icefall took no snapshot between these epochs; use a larger --avg")
    weights = {
        name: ((end * last[name].double() - start * first[name].double()) / (end - start)).float() for name in last
    }
    return Checkpoint(weights, contents, f"icefall experiment {folder.resolve().name}, epoch {epoch}, avg {avg}")


def _load(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive:
            require(
                not any(name.endswith("/constants.pkl") for name in archive.namelist()),
                f"{path}: a TorchScript archive, which holds code; import pretrained.pt or epoch-N.pt instead",
            )
            require(archive.testzip() is None, f"{path}: damaged (a checksum is wrong); fetch it again")
        with torch.serialization.safe_globals(_HARMLESS):
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            require(not unsafe, f"{path}: refused, since loading it would run code ({', '.join(sorted(unsafe))})")
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(f"{path}: refused, since it holds more than weights and settings and may run code") from error
    except Exception as error:  # a broken file can fail anywhere in the unpickler
        raise UserError(
            f"{path}: not a PyTorch checkpoint, or a damaged one, such as a download cut short or a Git LFS pointer "
            f"({error!s:.100})"
        ) from error
    require(isinstance(contents, dict), f"{path}: not an icefall checkpoint, which is a dictionary")
    return contents


def _weights(path: Path, contents: dict[str, Any], key: str) -> Weights:
    stored: Any = contents.get(key)
    require(
        isinstance(stored, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()),
        f"{path}: has no weights under '{key}', so it is not an icefall checkpoint of the kind needed",
    )
    weights = {name.removeprefix("module."): value.detach().float() for name, value in stored.items()}
    for name, value in weights.items():
        require(value.isfinite().all(), f"{path}: damaged, or from a run that diverged: {name} is not finite")
    return weights
