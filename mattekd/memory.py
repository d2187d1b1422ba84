"""A process's memory: its peak, and how fast it gets more."""

import ctypes
import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def peak_memory(device: "torch.device") -> float:
    """Return the peak in MiB: of tensors on a GPU, of the whole process on a CPU."""
    if device.type == "cuda":
        from torch import cuda

        return cuda.max_memory_allocated(device) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def reuse_freed_memory() -> None:
    """Have glibc keep what is freed, as torch does on a GPU.

    By default each large tensor is mapped anew, and its page faults cost more than its arithmetic.
    """
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Hand back what glibc has kept, or the gaps in its heap would add up over a long stream."""
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


def keep_compiled_kernels() -> None:
    """Have oneDNN keep a CPU's kernels for many crop shapes. It asks at the first convolution."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")


@contextmanager
def uncollected() -> Iterator[None]:
    """Keep the garbage collector away from a command's imports. It would add half to their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
