"""The processes that train together: how they agree on values, and which slice of a tensor each of them holds.

A run in one process has no process group, and every call here is then local.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ftcli.errors import RunError, SharedError

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # the others wait while the first rank loads or writes a large model


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together. All ranks must call its methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group for small values, so that agreeing never waits for the GPU
    background: Any = None  # another, for the thread that writes checkpoints

    @property
    def first(self) -> bool:
        """Returns whether this is rank 0, which alone prints and manages the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of ranks. It waits for all of them, so it is also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        """Calls `compute` on the first rank only, and returns its result on every rank."""
        box = [compute() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return cast(T, box[0])

    def together(self, work: Callable[[], T]) -> T:
        """Calls `work` on each rank, and returns the local result. A RunError on any rank raises a SharedError on all.

        `work` must not communicate, since a rank that failed would leave the others waiting.
        """
        failure = None
        try:
            result = work()
        except RunError as error:
            failure = error
        for message in self.gather(str(failure or "")):
            if message:
                raise SharedError(message) from failure
        return result

    def max(self, number: int) -> int:
        """Returns the largest of all ranks' numbers."""
        return max(self.gather(number))

    def subgroup(self, size: int) -> Any:
        """Divides the ranks into groups of `size` neighbours, and returns this rank's process group."""
        return dist.new_subgroups(size, timeout=TIMEOUT)[0]

    def broadcast(self, tensor: Tensor | None, source: int = 0) -> Tensor:
        """Returns the tensor of rank `source`, on this rank's device. What the other ranks pass is ignored."""
        # The receivers cannot allocate until they know the shape and the dtype.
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
    """Returns the elements of a flattened tensor that `rank` of `size` ranks holds under FSDP, which cuts whole rows.

    The slice may be empty.
    """
    rows = slice_of_elements(shape[:1], rank, size)
    width = math.prod(shape[1:])
    return slice(rows.start * width, rows.stop * width)


def slice_of_elements(shape: Sequence[int], rank: int, size: int) -> slice:
    """Returns the elements of a flattened tensor that `rank` of `size` ranks holds under ZeRO-3.

    Each rank gets the same number until they run out, so the last slices may be short or empty.
    """
    total = math.prod(shape)
    each = -(-total // size)  # rounded up
    return slice(min(rank * each, total), min((rank + 1) * each, total))
