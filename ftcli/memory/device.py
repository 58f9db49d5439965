"""Finds the devices that a memory plan is for: their kind, their number and their memory."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ftcli.engines.devices import free_gpu_memory
from ftcli.recipe.schema import Recipe
from ftcli.recipe.values import size_in_bytes

_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # a container's


@dataclass(frozen=True)
class Devices:
    """Describes the devices that a run will train on."""

    kind: str
    count: int
    capacity: int  # the bytes on each that the run may use
    occupied: int = 0  # the bytes of a GPU that are in use already, and so are not in `capacity`
    on_a_machine: int = 1  # how many of them share a machine's CPU memory
    host_capacity: int | None = None  # the bytes of that memory, if they are known


def devices(recipe: Recipe, device: torch.device, count: int, holds_the_model: bool = False) -> Devices:
    """Returns the devices with the memory that a run would find on them now, unless the recipe states it.

    With `holds_the_model`, this process has the run's weights loaded already, so what it holds counts as free.
    """
    on_a_machine = int(os.environ.get("LOCAL_WORLD_SIZE", count))
    if device.type == "cuda":
        on_a_machine = min(on_a_machine, torch.cuda.device_count())
    found = Devices(device.type, count, 0, on_a_machine=on_a_machine)
    if recipe.engine.device_memory != "auto":
        return replace(found, capacity=size_in_bytes(recipe.engine.device_memory))
    sharing = on_a_machine if device.type == "cpu" else 1  # processes that use the same memory
    capacity = device_capacity(device)
    if holds_the_model and device.type == "cuda":
        capacity += torch.cuda.memory_allocated(device)
    occupied = total_memory(device) - capacity
    return replace(found, capacity=capacity // sharing, occupied=occupied, host_capacity=_host_memory())


def device_capacity(device: torch.device) -> int:
    """Returns the bytes that a run may plan with: a GPU's free memory, or all the memory of another device.

    The host's other programs can be paged out. A display or another job on a GPU cannot.
    """
    if device.type != "cuda":
        return total_memory(device)
    gc.collect()  # an earlier run in this process may have left its model in a reference cycle
    return free_gpu_memory(device)


def total_memory(device: torch.device) -> int:
    """Returns all of a device's memory, in bytes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return _host_memory()


def _host_memory() -> int:
    """Returns the bytes of the machine's memory, or the container's limit if that is less."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(path.read_text(encoding="ascii")))
    return min(sizes)
