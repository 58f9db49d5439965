"""Keeping freed memory in the process, for training on a CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _LARGEST_FAST_CHUNK = -1, -4, 1  # the numbers of mallopt's options


def keep_freed_memory() -> None:
    """glibc gives a micro-batch's memory back to the kernel, and the next one then faults every page in again.

    Settings in the environment are left as they are.
    """
    is_set = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_LARGEST_FAST_CHUNK, 0)):
            ctypes.CDLL(None).mallopt(option, value)
