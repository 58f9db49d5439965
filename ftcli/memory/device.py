"""The devices that a memory plan is for, with their memory, and the setting that keeps a CPU's freed memory in use."""

import ctypes
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ftcli.recipe.schema import Recipe
from ftcli.recipe.values import size_in_bytes

_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # a container's
_TRIM_THRESHOLD, _MMAP_MAX, _LARGEST_FAST_CHUNK = -1, -4, 1  # the numbers of mallopt's options


@dataclass(frozen=True)
class Devices:
    """The devices that a run will train on."""

    kind: str
    count: int
    capacity: int  # bytes on each


def devices(recipe: Recipe, device: torch.device, count: int) -> Devices:
    """All of the memory, not what is free now, so that the same command always makes the same plan."""
    if recipe.engine.device_memory != "auto":
        return Devices(device.type, count, size_in_bytes(recipe.engine.device_memory))
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", count)) if device.type == "cpu" else 1
    return Devices(device.type, count, device_capacity(device) // sharing)


def device_capacity(device: torch.device) -> int:
    """In bytes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return torch.mps.recommended_max_memory() if device.type == "mps" else _host_memory()


def _host_memory() -> int:
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(path.read_text(encoding="ascii")))
    return min(sizes)


def keep_freed_memory() -> None:
    """glibc gives a micro-batch's memory back to the kernel, and the next one then faults every page in again.

    Settings in the environment are left as they are.
    """
    is_set = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_LARGEST_FAST_CHUNK, 0)):
            ctypes.CDLL(None).mallopt(option, value)
