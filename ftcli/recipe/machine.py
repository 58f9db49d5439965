"""What can be known without torch about whether this machine can run the recipe."""

import glob
import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.schema import Recipe

_LEAST_FREE = 1 << 20  # bytes; the real need is known once the model is loaded


def launched_world() -> int | None:
    """The number of ranks, if this process is one that torchrun or ftcli started."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def _gpus_at_most() -> int:
    """0 where there are none or it cannot be told. Training asks torch as well."""
    cards, visible = len(glob.glob("/dev/nvidia[0-9]*")), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not cards or visible is None:
        return cards
    return sum(name.strip() not in ("", "-1") for name in visible.split(","))


def needs_bitsandbytes(recipe: Recipe) -> list[str]:
    """The keys that ask for it."""
    specs = {"base_model": recipe.base_model} | recipe.consulted()
    quantised = [f"{key}.quantization" for key, spec in specs.items() if spec.quantization]
    return quantised + ["optimizer.type"] * (recipe.optimizer.type == "adamw_8bit")


def check_machine(recipe: Recipe) -> Iterator[Conflict]:
    if recipe.engine.type == "deepspeed" and find_spec("deepspeed") is None:
        fix = "Install ftcli with its deepspeed extra, as in pip install '.[deepspeed]', or use the fsdp engine."
        yield Conflict("engine.type", "needs deepspeed, which is not installed", fix)
    for key in needs_bitsandbytes(recipe) if find_spec("bitsandbytes") is None else ():
        fix = "Install ftcli with its bitsandbytes extra, as in pip install '.[bitsandbytes]'."
        yield Conflict(key, "needs bitsandbytes, which is not installed", fix)
    for name in (name for name in recipe.trackers if find_spec(name) is None):
        yield Conflict("trackers", f"needs {name}, which is not installed", f"Run pip install {name}, or remove it.")
    asked, world, gpus = recipe.engine.processes, launched_world(), _gpus_at_most()
    if asked != "auto" and world not in (None, asked):
        yield Conflict("engine.processes", f"is {asked}, and the launcher started {world}", "Write auto.")
    elif asked != "auto" and world is None and 0 < gpus < asked:
        yield Conflict("engine.processes", f"is {asked}, and there are {gpus} GPUs", f"Write auto, or at most {gpus}.")
    disk = nearest_existing(recipe.output_dir or Path.cwd())
    if os.environ.get("RANK", "0") == "0" and shutil.disk_usage(disk).free < _LEAST_FREE:
        yield Conflict(
            "output_dir", f"the disk that holds {disk} is full", "Free some space, or choose another folder."
        )
