"""Moves values to and from the device, and times it, without waiting for it. So the host can queue work ahead."""

import time
from typing import Any

import torch
from torch import Tensor


def on_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values as a tensor on the device. It copies from pinned memory, so it does not wait for the GPU."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot repeat a copy from the host")
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """A copy to the host that is queued now and read later. Reading waits for no work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Waits for the copy, and returns it."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy

    def tolist(self) -> Any:
        """Waits for the copy, and returns its values."""
        return self.wait().tolist()


class Stopwatch:
    """Times some work. On a GPU it goes by marks in the queue, so the host need not wait until it asks for the time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_on_gpu = device.type == "cuda"
        self._start = self._stop = self._mark()

    def _mark(self) -> Any:
        if not self._is_on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def stop(self) -> "Stopwatch":
        self._stop = self._mark()
        return self

    def seconds(self) -> float:
        """Waits for the work before `stop` to end, and returns how long it took."""
        if not self._is_on_gpu:
            return float(self._stop - self._start)
        self._stop.synchronize()
        return float(self._start.elapsed_time(self._stop) / 1000)
