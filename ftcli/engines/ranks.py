"""This process's place among those that train together. One process is the trivial case, with no group at all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ftcli.errors import RunError, SharedError
from ftcli.forward.team import Team

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # the others wait while the first rank loads or writes a large model


@dataclass(frozen=True)
class Ranks:
    """The processes that train together, as one of them sees it, with ways to agree on small values."""

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group for small values, so that agreeing never waits for the GPU
    background: Any = None  # another, for the thread that writes checkpoints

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

    def together(self, work: Callable[[], T]) -> T:
        """Runs this rank's own work, which must not communicate. If that fails on any rank, it raises on all."""
        failure = None
        try:
            result = work()
        except RunError as error:
            failure = error
        if message := next(filter(None, self.gather(failure and str(failure))), None):
            raise SharedError(message) from failure
        return result

    def team(self, size: int) -> Team:
        """This rank and its neighbours, `size` in all."""
        return Team(dist.new_subgroups(size, timeout=TIMEOUT)[0], self.rank % size, size)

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


def slice_of_rows(shape: Sequence[int], rank: int, size: int) -> slice:
    """Whole rows, as FSDP cuts a tensor."""
    rows = slice_of_elements(shape[:1], rank, size)
    width = math.prod(shape[1:])
    return slice(rows.start * width, rows.stop * width)


def slice_of_elements(shape: Sequence[int], rank: int, size: int) -> slice:
    """An equal number for each rank but the last ones, as ZeRO-3 cuts a tensor."""
    total = math.prod(shape)
    each = -(-total // size)
    return slice(min(rank * each, total), min((rank + 1) * each, total))
