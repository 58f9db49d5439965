"""Moves values to and from the device without waiting for it, so that the host can queue work ahead of it."""

from typing import Any

import torch
from torch import Tensor


def on_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values as a tensor on the device. It copies from pinned memory, so it does not wait for the GPU."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """A copy to the host that is queued now and read later. Reading waits for no work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def tolist(self) -> Any:
        """Waits for the copy, and returns its values."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()
