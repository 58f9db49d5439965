"""Checks, without importing torch, whether this machine can run a recipe."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.sampling import TrainingSampling
from ftcli.recipe.schema import Device, Recipe
from ftcli.recipe.trainers import Grpo

_LEAST_FREE = 1 << 20  # bytes; the real need is known once the model is loaded


def launched_world() -> int | None:
    """Returns the number of ranks if torchrun or ftcli started this process as one of them, and otherwise None."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, or else the closest folder above it that does."""
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


class Gpus(NamedTuple):
    """Describes the machine's NVIDIA GPUs, whether or not torch can use them."""

    visible: int
    driver: str | None  # its version

    @property
    def driver_major(self) -> int | None:
        return int(self.driver.partition(".")[0]) if self.driver else None


def nvidia_gpus() -> Gpus | None:
    """Returns the number of visible NVIDIA GPUs and their driver's version, or None if none is visible."""
    drivers: list[str] = []  # one for each GPU
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
        drivers = re.findall(r"\b\d{3}\.[\d.]+", answer)
    count = len(drivers) or len(glob.glob("/dev/nvidia[0-9]*"))
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count and names is not None:
        count = len([name for name in names.split(",") if name.strip() not in ("", "-1")])
    if not count:
        return None
    return Gpus(count, next(iter(drivers), None))


def needs_bitsandbytes(recipe: Recipe) -> list[str]:
    """Returns the recipe's keys whose values need the bitsandbytes package."""
    keys = [f"{key}.quantization" for key, spec in recipe.model_specs().items() if spec.quantization]
    if recipe.has_8bit_moments:
        keys.append("optimizer.type" if recipe.optimizer.type == "adamw_8bit" else "optimizer.compact")
    return keys


def check_machine(recipe: Recipe) -> Iterator[Conflict]:
    """Yields a conflict for each thing that the recipe needs and this machine lacks: a package, GPUs or disk space."""
    if recipe.engine.type == "deepspeed":
        yield from _missing_extra("engine.type", "deepspeed", ", or use the fsdp engine")
    for key in needs_bitsandbytes(recipe):
        yield from _missing_extra(key, "bitsandbytes")
    for name in recipe.trackers:
        if find_spec(name) is None:
            fix = f"Run pip install {name}, or remove it."
            yield Conflict("trackers", f"needs {name}, which is not installed", fix)
    if isinstance(recipe.trainer, Grpo):
        yield from _programs(recipe.trainer)
    processes = 1
    if recipe.engine.processes != "auto":
        processes = recipe.engine.processes
        yield from _process_count(processes, recipe.engine.device)
    server = recipe.trainer.server_options
    if server and server.gpus:
        yield from _server_gpus(server, processes)
    disk = nearest_existing(recipe.output_dir or Path.cwd())
    if os.environ.get("RANK", "0") == "0" and shutil.disk_usage(disk).free < _LEAST_FREE:
        fix = "Free some space, or choose another folder."
        yield Conflict("output_dir", f"the disk that holds {disk} is full", fix)


def _programs(trainer: Grpo) -> Iterator[Conflict]:
    """Checks that the agent's and the MCP servers' commands can be run, and that the MCP SDK is installed."""
    servers = {f"trainer.tools.{i}": tool for i, tool in enumerate(trainer.tools) if not isinstance(tool, str)}
    if servers:
        yield from _missing_extra("trainer.tools", "mcp")
    for key, section in {"trainer.agent": trainer.agent, **servers}.items():
        if not (section and section.command and section.folder):
            continue
        name = section.command[0]
        if not section.folder.is_dir():
            yield Conflict(f"{key}.folder", f"{section.folder} is not a folder", "Correct the path.")
        elif not shutil.which(section.folder / name if os.sep in name else name):
            fix = f"Give a program that is on PATH, or its path from {section.folder}."
            yield Conflict(f"{key}.command", f"{name} cannot be run", fix)


def _process_count(processes: int, device: Device) -> Iterator[Conflict]:
    world = launched_world()
    if world not in (None, processes):
        yield Conflict("engine.processes", f"is {processes}, and the launcher started {world}", "Write auto.")
    if world is None and processes > 1 and device != Device.CPU:
        gpus = nvidia_gpus()
        if gpus and gpus.visible < processes:
            fix = f"Write auto, or at most {gpus.visible}."
            yield Conflict("engine.processes", f"is {processes}, and there are {gpus.visible} GPUs", fix)


def _missing_extra(key: str, name: str, alternative: str = "") -> Iterator[Conflict]:
    if find_spec(name) is None:
        fix = f"Install ftcli with its {name} extra, as in pip install '.[{name}]'{alternative}."
        yield Conflict(key, f"needs {name}, which is not installed", fix)


def _server_gpus(options: TrainingSampling, processes: int) -> Iterator[Conflict]:
    """Checks that ftcli can start vLLM on the named GPUs. Training takes the first GPUs, one for each process."""
    key = "trainer.sampling.gpus"
    if not shutil.which("vllm"):
        fix = "Install vLLM in an environment of its own, and add its bin folder to the end of PATH."
        yield Conflict(key, "needs the vllm command, which is not on PATH", fix)
    gpus = nvidia_gpus()
    if not gpus:
        return
    if max(options.gpus) >= gpus.visible:
        yield Conflict(key, f"names GPU {max(options.gpus)}, and {gpus.visible} are visible", "Count from 0.")
    is_share_set = "gpu-memory-utilization" in " ".join(options.server_arguments).replace("_", "-")
    if min(options.gpus) < int(os.environ.get("LOCAL_WORLD_SIZE", processes)) and not is_share_set:
        fix = "Name GPUs after the training GPUs. To share a GPU, put --gpu-memory-utilization=0.3 in server_arguments."
        yield Conflict(key, f"names GPU {min(options.gpus)}, which training uses", fix)
