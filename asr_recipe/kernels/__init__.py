"""Triton kernels, each beside the plain PyTorch function that it must equal."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()  # one thread may serve a GPU while another serves a CPU


@contextmanager
def triton_kernels(enabled: bool) -> Iterator[None]:
    """Within this, the encoder uses its Triton kernels in place of their plain twins."""
    before, _thread.enabled = use_triton(), enabled
    try:
        yield
    finally:
        _thread.enabled = before


def use_triton() -> bool:
    return getattr(_thread, "enabled", False)
