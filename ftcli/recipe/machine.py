"""What can be known without torch about whether this machine can run the recipe."""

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

_LEAST_FREE = 1 << 20  # bytes; the real need is known once the model is loaded


def launched_world() -> int | None:
    """The number of ranks, if this process is one that torchrun or ftcli started."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def nearest_existing(path: Path) -> Path:
    """The path, or else the closest folder above it that exists."""
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


class Gpus(NamedTuple):
    """NVIDIA's GPUs, whether or not torch can use them."""

    visible: int
    driver: str | None  # its version

    @property
    def driver_major(self) -> int | None:
        return int(self.driver.partition(".")[0]) if self.driver else None


def nvidia_gpus() -> Gpus | None:
    """None where there are none, or CUDA_VISIBLE_DEVICES hides them all."""
    drivers: list[str] = []  # one for each GPU
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
        drivers = re.findall(r"\b\d{3}\.[\d.]+", answer)
    count = len(drivers) or len(glob.glob("/dev/nvidia[0-9]*"))
    if count and (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = sum(name.strip() not in ("", "-1") for name in names.split(","))
    return Gpus(count, next(iter(drivers), None)) if count else None


def needs_bitsandbytes(recipe: Recipe) -> list[str]:
    """The keys that ask for it."""
    quantised = [f"{key}.quantization" for key, spec in recipe.model_specs().items() if spec.quantization]
    return quantised + ["optimizer.type"] * (recipe.optimizer.type == "adamw_8bit")


def check_machine(recipe: Recipe) -> Iterator[Conflict]:
    """What the recipe needs and this machine lacks, such as an extra."""
    if recipe.engine.type == "deepspeed":
        yield from _missing_extra("engine.type", "deepspeed", ", or use the fsdp engine")
    for key in needs_bitsandbytes(recipe):
        yield from _missing_extra(key, "bitsandbytes")
    for name in (name for name in recipe.trackers if find_spec(name) is None):
        yield Conflict("trackers", f"needs {name}, which is not installed", f"Run pip install {name}, or remove it.")
    asked = recipe.engine.processes
    world = launched_world()
    if asked != "auto" and world not in (None, asked):
        yield Conflict("engine.processes", f"is {asked}, and the launcher started {world}", "Write auto.")
    wants_gpus = asked not in ("auto", 1) and world is None and recipe.engine.device != Device.CPU
    if wants_gpus and (gpus := nvidia_gpus()) and gpus.visible < int(asked):
        fix = f"Write auto, or at most {gpus.visible}."
        yield Conflict("engine.processes", f"is {asked}, and there are {gpus.visible} GPUs", fix)
    if (server := recipe.trainer.server_options) and server.gpus:
        yield from _own_server(server, 1 if asked == "auto" else asked)
    disk = nearest_existing(recipe.output_dir or Path.cwd())
    if os.environ.get("RANK", "0") == "0" and shutil.disk_usage(disk).free < _LEAST_FREE:
        yield Conflict(
            "output_dir", f"the disk that holds {disk} is full", "Free some space, or choose another folder."
        )


def _missing_extra(key: str, name: str, alternative: str = "") -> Iterator[Conflict]:
    if find_spec(name) is None:
        fix = f"Install ftcli with its {name} extra, as in pip install '.[{name}]'{alternative}."
        yield Conflict(key, f"needs {name}, which is not installed", fix)


def _own_server(options: TrainingSampling, processes: int) -> Iterator[Conflict]:
    """Training takes the first GPUs, one for each process."""
    key = "trainer.sampling.gpus"
    if not shutil.which("vllm"):
        fix = "Install vLLM in an environment of its own, and add its bin folder to the end of PATH."
        yield Conflict(key, "needs the vllm command, which is not on PATH", fix)
    if not (gpus := nvidia_gpus()):
        return
    if max(options.gpus) >= gpus.visible:
        yield Conflict(key, f"names GPU {max(options.gpus)}, and {gpus.visible} are visible", "Count from 0.")
    is_share_set = "gpu-memory-utilization" in " ".join(options.server_arguments).replace("_", "-")
    if min(options.gpus) < int(os.environ.get("LOCAL_WORLD_SIZE", processes)) and not is_share_set:
        fix = "Name the last GPUs; or to share one, put --gpu-memory-utilization=0.3 in server_arguments."
        yield Conflict(key, f"names GPU {min(options.gpus)}, which trains", fix)
