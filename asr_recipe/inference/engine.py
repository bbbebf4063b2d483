"""What the calls of a recognizer share, and whether they take the fast path."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from asr_recipe.compiling import compiled_regions
from asr_recipe.errors import require
from asr_recipe.kernels import triton_kernels

KEPT = 12  # parts, with their graphs, that the fast path holds on to while nothing uses them
Part = TypeVar("Part")


class Engine:
    """With `fast`, the parts replay CUDA graphs. They read the weights in place, which must then stay as they are."""

    def __init__(self, fast: bool = False, dtype: torch.dtype = torch.float32, compiles: bool = False) -> None:
        self.fast, self.dtype = fast, dtype
        self.encoding = partial(_encoding, dtype, compiles)  # the context to run the encoder in, given its device
        self.lock = threading.RLock()  # hold it to use a part
        self._parts: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent: deque[Any] = deque(maxlen=KEPT * fast)

    def shared(self, key: Hashable, make: Callable[[], Part]) -> Part:
        """The part that is in use under this key, or else a new one."""
        with self.lock:
            if (part := self._parts.get(key)) is None:
                part = self._parts[key] = make()
            if part in self._recent:
                self._recent.remove(part)
            self._recent.append(part)
            return part


def fast_engine(device: torch.device) -> Engine:
    require(
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8,
        f"the fast path needs an NVIDIA GPU of compute capability 8 or more, such as an A100, and {device} is not one",
    )
    return Engine(True, torch.bfloat16, compiles=True)


@contextmanager
def _encoding(dtype: torch.dtype, compiles: bool, device: torch.device, learn: bool = True) -> Iterator[None]:
    """In float32, a caller's own autocast stands."""
    precision = nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)
    with precision, triton_kernels(compiles), compiled_regions(learn) if compiles else nullcontext():
        yield
