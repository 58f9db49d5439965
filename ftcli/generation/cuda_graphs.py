"""Records a step of decoding as a CUDA graph, and replays it: one launch in place of a thousand, and no Python."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class CudaGraphs:
    """A graph for each size of step. A step must read and write only tensors that stay where they are."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[Any, Tensor]] = {}
        self._pool: Any = None  # only one graph runs at a time, so they share their memory

    def run(self, size: Hashable, step: Callable[[], Tensor], is_verified: bool) -> Tensor:
        """Returns the step's result, from its graph if one of this size is recorded. The next run overwrites it.

        Running a step twice must do no harm.
        """
        if size in self._recorded:
            graph, result = self._recorded[size]
            graph.replay()
            return result
        result = step()  # recording computes nothing, and no kernel may be loaded or tuned during it
        if not is_verified:
            _require_no_waits(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):  # NCCL has threads too
            self._recorded[size] = graph, step()
        self._pool = graph.pool()
        return result


def _require_no_waits(step: Callable[[], Tensor]) -> None:
    """Raises if the step waits for the GPU. It could not be recorded, and a failed recording may leave damage."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
