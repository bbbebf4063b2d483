"""Settings of the process that matter for speed on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h


def share_cores_politely() -> None:
    """Call before PyTorch is imported. By default its idle threads spin so long that one other busy process on the
    same cores slows a small model down tenfold or more."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1500")


def tune_for_training() -> None:
    # oneDNN generates code for each shape of each product, and by default remembers only a few batches' worth.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "10240")
    # glibc hands large tensors back to the kernel, and faulting them in again takes a third of a training step.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
