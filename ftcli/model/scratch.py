"""Keeps tensors in files. The system pages them in and out, so together they may be larger than memory."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

SMALL = 1 << 20  # bytes of a tensor that is not worth a file
_AT_ONCE = 1 << 22  # elements


@dataclass(frozen=True)
class Scratch:
    """Makes file-backed tensors in a folder. The files have no names, so each is freed when its tensor is."""

    folder: Path

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None, in_memory_below: int = SMALL) -> Tensor:
        """Returns a contiguous copy of `tensor` in a file, or in memory if it is under `in_memory_below` bytes."""
        dtype = dtype or tensor.dtype
        tensor = tensor.detach()
        if tensor.numel() * dtype.itemsize < in_memory_below:
            return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            # The file is written before it is mapped, so that a full disk is an error and not a crash.
            for chunk in in_chunks(tensor):
                file.write(chunk.to(dtype).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=dtype).view(tensor.shape)


def in_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Splits the flattened tensor into chunks of a few million elements. They are views, if it is contiguous."""
    return torch.split(tensor.reshape(-1), _AT_ONCE)


def is_in_a_file(tensor: Tensor) -> bool:
    """Returns whether a tensor is mapped from a file, as a Scratch's are, and those that safetensors opens."""
    return not tensor.untyped_storage().resizable()  # only memory that torch allocated can be resized
