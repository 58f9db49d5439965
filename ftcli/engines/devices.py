"""Chooses the device that a run trains on, and explains why torch cannot use a GPU that the machine has."""

import os
import re
import warnings

import torch

from ftcli.errors import InputError, RunError, first_line
from ftcli.recipe.machine import Gpus, nvidia_gpus
from ftcli.recipe.schema import Device, Recipe

_OLDEST_DRIVER = {12: 525, 13: 580}  # by the major version of CUDA that torch is built for
_BUILDS = "https://download.pytorch.org/whl"


def device_type(asked: Device, alone: bool) -> str:
    """Returns "cuda", "mps" or "cpu" for the recipe's engine.device, and raises if that device is not here.

    auto prefers them in that order. MPS has no collectives, so auto takes it only for a process that is `alone`.
    """
    _configure_allocator()
    if asked == Device.CUDA and not _cuda_works():
        why = unusable_gpu() or "no NVIDIA GPU is visible here.\n  Write auto or cpu, or run where there is one."
        raise InputError(f"engine.device is cuda, and {why}")
    if asked == Device.MPS and not torch.backends.mps.is_available():
        raise InputError("engine.device is mps, and torch sees no Apple GPU here.\n  Write auto or cpu.")
    if asked != Device.AUTO:
        return str(asked)
    if _cuda_works():
        return "cuda"
    if alone and torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def process_count(recipe: Recipe) -> int:
    """Returns how many training processes ftcli starts. auto is one for each GPU before those of a sampling server."""
    if recipe.engine.processes != "auto":
        return recipe.engine.processes
    if device_type(recipe.engine.device, alone=False) != "cuda":
        return 1
    server = recipe.trainer.server_options
    count = torch.cuda.device_count()
    if server and server.gpus:
        count = min(count, *server.gpus)
    return max(1, count)


def choose_device(asked: Device, local_rank: int = 0, alone: bool = True) -> torch.device:
    """Returns this process's device. A GPU is also set up, and made the current device."""
    kind = device_type(asked, alone)
    if kind != "cuda":
        return torch.device(kind)
    # A launcher may show each process only its GPU, as Slurm's --gpus-per-task does.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:  # as when other programs hold all of its memory
        fix = "See what holds it with nvidia-smi, or name another GPU in CUDA_VISIBLE_DEVICES."
        raise RunError(f"CUDA cannot start on GPU {device.index}: {first_line(error)}.\n  {fix}") from error
    # On an H100 or B200, SDPA would choose cuDNN, which builds a graph for each new shape. Ours always differ.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def free_gpu_memory(device: torch.device) -> int:
    """Returns the bytes that this process can still allocate, including those that its allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def idle_gpu_warning(asked: Device) -> str | None:
    """Returns a warning if engine.device is auto and the machine has a GPU that cannot be used."""
    if asked != Device.AUTO:
        return None
    why = unusable_gpu()
    if why:
        return f"THE GPU IS NOT USED: {why}\n  The CPU is far slower. If it is meant, set engine.device to cpu."
    return None


def unusable_gpu() -> str | None:
    """Returns the cause and the fix if the machine has an NVIDIA GPU that torch cannot compute on, and else None."""
    if _cuda_works():
        return None
    gpus = nvidia_gpus() or Gpus(torch.cuda.device_count(), None)
    if not gpus.visible:
        return None
    install = _install_command(gpus)
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built for the CPU alone.\n  {install}"
    if torch.cuda.is_available():
        cause = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}"
        return f"{cause}.\n  {_pip('cu126')}"
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if gpus.driver_major and gpus.driver_major < needed:
        return f"torch {torch.__version__} needs NVIDIA driver {needed}, and this is {gpus.driver}.\n  {install}"
    fix = "See that nvidia-smi works, and that CUDA_VISIBLE_DEVICES names a GPU. A container needs --gpus all."
    return f"torch cannot start CUDA.\n  {fix}"


def _configure_allocator() -> None:
    """Turns on expandable segments, unless the user has configured the allocator. It must run before CUDA starts.

    With ever-changing sizes, fixed segments would end up in pieces that are too small to use.
    """
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def _cuda_works() -> bool:
    """Returns whether this build of torch can compute on the first GPU.

    torch.cuda.device_count does not tell: it asks only the driver, and so counts GPUs that have no kernels here.
    """
    with warnings.catch_warnings(action="ignore"):  # `unusable_gpu` says it, with the fix
        if not torch.cuda.is_available():
            return False
        built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        return not built_for or torch.cuda.get_device_capability(0) >= divmod(min(built_for), 10)


def _install_command(gpus: Gpus) -> str:
    if not gpus.driver_major or gpus.driver_major >= _OLDEST_DRIVER[13]:
        return _pip("cu130")
    if gpus.driver_major >= _OLDEST_DRIVER[12]:
        return _pip("cu126")
    return f"Update the driver to {_OLDEST_DRIVER[13]} or newer. {_pip('cu130')}"


def _pip(build: str) -> str:
    release = torch.__version__.partition("+")[0]
    return f"Run: pip install --force-reinstall torch=={release} --index-url {_BUILDS}/{build}"
