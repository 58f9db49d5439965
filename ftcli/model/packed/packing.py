"""Describes how a matrix is held as bytes, and turns those bytes back into values.

    value = (code - zero) * scale

The columns of a row form groups, each with one scale. A row's bytes are its codes, then its scales, then any zeros.
So any rows can be unpacked, joined or sharded without the others.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NF4 = "nf4"  # bitsandbytes' codes
FP4 = "fp4"  # those of MXFP4
INT4 = "int4"  # those of compressed-tensors
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Packing(NamedTuple):
    """Says what the bytes of a row hold."""

    code: str  # one of the three above, or the name of a torch dtype
    columns: int
    group: int  # the columns that share a scale. The last group is padded
    scale_type: torch.dtype
    has_zeros: bool = False

    @property
    def groups(self) -> int:
        return math.ceil(self.columns / self.group)

    @property
    def code_bytes(self) -> int:
        padded = self.groups * self.group
        if self.code in (NF4, FP4, INT4):
            return padded // 2
        dtype: torch.dtype = getattr(torch, self.code)
        return padded * dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + self.groups * (self.scale_type.itemsize + self.has_zeros)

    def join(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        """Returns the rows' bytes, [..., rows, bytes]. Scales and int8 zeros are [..., rows, groups]."""
        parts = [_as_type(part, torch.uint8) for part in (codes, scales, zeros) if part is not None]
        if parts[0].shape[-1] != self.code_bytes:
            parts[0] = F.pad(parts[0], (0, self.code_bytes - parts[0].shape[-1]))
        return torch.cat(parts, -1)

    def unpack(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the values of some rows' bytes, [..., rows, columns]. Each is rounded once, from fp32."""
        rows = data.reshape(-1, data.shape[-1])
        sizes = [self.code_bytes, self.groups * self.scale_type.itemsize, self.groups * self.has_zeros]
        codes, scales, zeros = rows.split(sizes, -1)
        scales = _as_type(scales, self.scale_type).float()
        if self.code == NF4:
            values = _nf4_values(codes, scales, self.group, dtype)
        else:
            values = self._code_values(codes, dtype).view(len(rows), self.groups, self.group)
            if self.has_zeros:
                values.sub_(zeros.view(torch.int8)[..., None])
            values.mul_(scales[..., None])
        return values.view(*data.shape[:-1], self.groups * self.group)[..., : self.columns].contiguous()

    def _code_values(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the number that each code stands for. Half precision holds all of them exactly."""
        if self.code == FP4:
            return F.embedding(codes.int(), _fp4_pairs(codes.device, dtype))
        if self.code == INT4:
            from compressed_tensors.compressors import unpack_from_int32

            shape = torch.Size([len(codes), self.groups * self.group])
            integers: Tensor = unpack_from_int32(_as_type(codes, torch.int32), 4, shape)
            return integers.to(dtype)
        return _as_type(codes, getattr(torch, self.code)).to(dtype)


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy of the tensor's bytes as another type, which may change the length of a row."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(dtype).view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize // dtype.itemsize)


@cache
def _fp4_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the two values that each byte stands for, [256, 2]. The low half of a byte comes first."""
    pairs = [(_FP4_VALUES[byte & 15], _FP4_VALUES[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=dtype, device=device)


def _nf4_values(codes: Tensor, scales: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = torch.Size([len(codes), 2 * codes.shape[1]])
    state = QuantState(scales.flatten(), shape, blocksize=group, quant_type=NF4, dtype=dtype)
    values: Tensor = dequantize_4bit(codes.contiguous().view(-1, 1), state)
    return values
