"""This process's place among those that train together. One process is the trivial case, with no group at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ftcli.engines.launch import RENDEZVOUS
from ftcli.errors import InputError
from ftcli.recipe.machine import launched_world

T = TypeVar("T")
_TIMEOUT = timedelta(hours=2)  # the others wait while the first rank loads or writes a large model


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group for small values, so that agreeing never waits for the GPU

    @property
    def first(self) -> bool:
        """The first rank alone prints and touches the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        """Runs on the first rank only; every rank gets the result."""
        box = [compute() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return cast(T, box[0])

    def broadcast(self, tensor: Tensor | None, source: int = 0) -> Tensor:
        """One rank's tensor, on this rank's device."""
        box = [(tensor.shape, tensor.dtype) if tensor is not None and self.rank == source else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self.control)
        if self.rank == source:
            result = cast(Tensor, tensor).detach().to(self.device).contiguous()
        else:
            shape, dtype = cast(tuple[torch.Size, torch.dtype], box[0])
            result = torch.empty(shape, dtype=dtype, device=self.device)
        if self.size > 1:
            dist.broadcast(result, src=source)
        return result


@contextmanager
def join(sharded: bool) -> Iterator[Ranks]:
    """Joins the launcher's group. A sharded engine needs a group even when it is alone."""
    size, rank = launched_world() or 1, int(os.environ.get("RANK", 0)) if launched_world() else 0
    alone = size == 1 and not sharded
    device = choose_device(int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0, alone)
    # On any engine, saving a model imports DeepSpeed if it is installed, and it warns when left to guess the device.
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if alone:
        yield Ranks(device)
        return
    meeting: dict[str, Any] = {}  # torchrun's is in the environment
    if size == 1:
        meeting["store"] = dist.HashStore()  # type: ignore[attr-defined]
    elif RENDEZVOUS in os.environ:
        meeting["init_method"] = Path(os.environ[RENDEZVOUS], "store").as_uri()
    if meeting:
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, loopback)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=_TIMEOUT, **meeting)
    yield Ranks(device, rank, size, dist.new_group(backend="gloo", timeout=_TIMEOUT))
    dist.destroy_process_group()  # not after a failure, when the other ranks may never answer


def choose_device(local_rank: int, alone: bool) -> torch.device:
    """CUDA, else MPS, which has no collectives, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("mps" if alone and torch.backends.mps.is_available() else "cpu")
    if local_rank >= (gpus := torch.cuda.device_count()):
        raise InputError(
            f"engine.processes: there are more processes than the {gpus} GPUs here.\n  Start at most {gpus}."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
