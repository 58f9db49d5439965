"""Checks the machine itself: its device, and the free space on its disks."""

import os
import platform
import shutil
import tempfile
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from ftcli.commands.doctor.checks import require
from ftcli.commands.doctor.sandbox import USERS_CACHE, Sandbox
from ftcli.engines.devices import unusable_gpu
from ftcli.memory.device import total_memory
from ftcli.recipe.machine import nearest_existing
from ftcli.recipe.schema import Device

_LEAST_FREE = 1e9  # bytes


def device(sandbox: Sandbox) -> str:
    """Checks that torch computes on the device that a run would choose, and passes over no GPU. Describes it."""
    if sandbox.requested_device == Device.AUTO:
        reason = unusable_gpu()
        require(not reason, f"The GPU cannot be used: {reason}")
    chosen = sandbox.device
    require(torch.arange(4.0, device=chosen).sum().item() == 6, "0 + 1 + 2 + 3 is not 6 on it.")
    memory = total_memory(chosen)
    count = 1
    capability = None
    name = f"{platform.machine()} with {torch.get_num_threads()} threads"
    if chosen.type == "cuda":
        count = torch.cuda.device_count()
        name = torch.cuda.get_device_name(chosen)
        capability = "{}.{}".format(*torch.cuda.get_device_capability(chosen))
    facts = {"type": chosen.type, "name": name, "count": count, "memory_bytes": memory}
    sandbox.figures["device"] = facts | {"capability": capability, "cuda": torch.version.cuda}
    cuda = ""
    if capability:
        cuda = f", capability {capability}, CUDA {torch.version.cuda}"
    return f"{count} x {chosen.type}: {name}, {memory / 1e9:.0f} GB{cuda}"


def disk(sandbox: Sandbox) -> str:
    """Checks that the folders which every run writes to are writable and have space. Reports each folder's space.

    The folders are named by what they are for, since a path may hold the user's name.
    """
    folders = {
        "token cache": USERS_CACHE,
        "model cache": Path(HF_HUB_CACHE),
        "temporary files": Path(tempfile.gettempdir()),
        "runs": (sandbox.recipe and sandbox.recipe.output_dir) or Path.cwd(),
    }
    existing = {purpose: nearest_existing(folder) for purpose, folder in folders.items()}
    free = {purpose: shutil.disk_usage(folder).free for purpose, folder in existing.items()}
    sandbox.figures["free_bytes"] = free
    for purpose in ("token cache", "temporary files"):  # the others may be read-only, or somewhere else in a run
        require(os.access(existing[purpose], os.W_OK), f"The folder for the {purpose} cannot be written.")
        require(free[purpose] >= _LEAST_FREE, f"Only {free[purpose] / 1e9:.2f} GB are free for the {purpose}.")
    return "GB free: " + ", ".join(f"{purpose} {size / 1e9:,.0f}" for purpose, size in free.items())
