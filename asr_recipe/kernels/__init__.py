"""Triton kernels, each beside the plain PyTorch function that it must equal."""

from collections.abc import Iterator
from contextlib import contextmanager

_enabled = False


@contextmanager
def triton_kernels(enabled: bool) -> Iterator[None]:
    """Within this, the encoder uses its Triton kernels in place of their plain twins."""
    global _enabled
    before, _enabled = _enabled, enabled
    try:
        yield
    finally:
        _enabled = before


def use_triton() -> bool:
    return _enabled
