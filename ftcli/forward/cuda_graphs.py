"""Records work as a CUDA graph, which is then replayed with one launch in place of a thousand, and no Python.

A graph repeats the same kernels on the same memory. So the work must read and write only tensors that stay where they
are, and must never wait for the GPU.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def record(work: Callable[[], T], pool: Any, stream: Any = None) -> tuple[Any, T]:
    """Returns the graph of the work, and the result that each replay fills in. Recording computes nothing.

    The work must have run before, since no kernel may be loaded or tuned meanwhile. Graphs with the same `pool` share
    their memory, so they must not be replayed in the middle of one another.
    """
    graph = torch.cuda.CUDAGraph()
    before = torch.cuda.current_stream()
    recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")  # NCCL has threads too
    recording.__enter__()
    try:
        return graph, work()
    finally:
        try:
            recording.__exit__(None, None, None)
        except RuntimeError:  # CUDA has rejected something that the work did
            _leave_rejected_recording(before, pool)
            raise


def _leave_rejected_recording(stream: Any, pool: Any) -> None:
    """Does what torch leaves undone: it would stay on the recording's stream, keep its memory, and draw no numbers."""
    torch.cuda.set_stream(stream)
    index = torch.cuda.current_device()
    with suppress(RuntimeError):  # some versions have done it
        torch._C._cuda_endAllocateToPool(index, pool)
    if torch.__version__ < "2.14" and not torch.version.hip:
        torch._C._cuda_releasePool(index, pool)
    generator = torch.cuda.default_generators[index]
    generator.graphsafe_set_state(generator.clone_state())


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Raises if the enclosed work waits for the GPU. That is safer to find out before a recording than within it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class StepGraphs:
    """A graph for each size of a step of decoding."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[Any, Any]] = {}
        self._warmed_up: set[Hashable] = set()
        self._pool: Any = None

    def run(self, size: Hashable, step: Callable[[], T], is_verified: bool) -> T:
        """Takes the step once, from its graph if one of this size is recorded. The next run overwrites the result.

        Until the model is verified, the second step of a size is watched for waits, and only then recorded.
        """
        result: T
        if size in self._recorded:
            graph, result = self._recorded[size]
            graph.replay()
            return result
        if is_verified:
            result = step()
        elif size in self._warmed_up:
            with refusing_waits():
                result = step()
        else:
            self._warmed_up.add(size)
            return step()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._recorded[size] = record(step, self._pool)
        return result
