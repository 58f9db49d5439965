"""Sets what glibc does with freed memory, for training on a CPU. Settings in the environment are left alone."""

import ctypes
import os
import platform

# The numbers of mallopt's options.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_LARGEST_FAST_CHUNK = 1

_USUAL_MMAP_MAX = 65536


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    Otherwise it gives a micro-batch's memory back to the kernel, and the next one faults every page in again.
    """
    _set({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _LARGEST_FAST_CHUNK: 0})


def return_freed_memory() -> None:
    """Makes glibc give large freed blocks back to the kernel at once, for runs with checkpointing or sharding.

    In a heap, the little that each layer keeps would fragment all that it frees.
    """
    _set({_MMAP_THRESHOLD: 1 << 18, _MMAP_MAX: _USUAL_MMAP_MAX})


def _set(options: dict[int, int]) -> None:
    is_set = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
