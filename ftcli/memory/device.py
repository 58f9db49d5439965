"""The devices that a memory plan is for: their kind, their number and their memory."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ftcli.recipe.schema import Recipe
from ftcli.recipe.values import size_in_bytes

_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # a container's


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
