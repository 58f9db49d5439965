"""Tensors that live in files. The system pages them in and out, so together they may be larger than memory."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

SMALL = 1 << 20  # bytes of a tensor that is not worth a file
_AT_ONCE = 1 << 22  # elements


@dataclass(frozen=True)
class Scratch:
    """A folder for such tensors. Their files have no names, so each one's space is free as soon as it is dropped."""

    folder: Path

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None, in_memory_below: int = SMALL) -> Tensor:
        """A contiguous copy that shares nothing with `tensor`."""
        dtype = dtype or tensor.dtype
        tensor = tensor.detach()
        if tensor.numel() * dtype.itemsize < in_memory_below:
            return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            for part in in_parts(tensor):  # written before it is mapped, so a full disk is an error and not a crash
                file.write(part.to(dtype).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=dtype).view(tensor.shape)


def in_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Its elements, a few million at a time."""
    return torch.split(tensor.reshape(-1), _AT_ONCE)


def is_in_a_file(tensor: Tensor) -> bool:
    """As one of a Scratch is, or one that safetensors has opened. Only memory that torch allocated can be resized."""
    return not tensor.untyped_storage().resizable()
