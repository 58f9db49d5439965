"""The prefix tree through FlexAttention: one block-sparse kernel for a whole micro-batch, on CUDA.

Which blocks are empty, partial or full follows from each block's least and greatest end and position, so no mask of
tokens x tokens is made. Lengths are padded to a power of two, which bounds the compilations; a padding token sees
only itself.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ftcli.data.packing import Indices
from ftcli.model.transfer import on_device

BLOCK = 128
_SHORTEST = 256  # below 128 queries torch takes another kernel, which the self-check would not have seen


def suits(device: torch.device) -> bool:
    """Elsewhere it has no backward pass."""
    return device.type == "cuda"


def block_mask(positions: Indices, ends: Indices, window: int | None, device: torch.device) -> BlockMask:
    size = max(_SHORTEST, 1 << (len(ends) - 1).bit_length())
    positions = np.pad(positions, (0, size - len(ends)))
    ends = np.concatenate([ends, np.arange(len(ends), size) + 1])
    end, at = ends.reshape(-1, BLOCK), positions.reshape(-1, BLOCK)
    first = np.arange(0, size, BLOCK)[:, None]  # these tables are [query blocks, key blocks]
    some = (first >= first.T) & (end.max(1) > first)
    every = (first > first.T) & (end.min(1) >= first + BLOCK)
    if window:
        some &= at.min(1)[:, None] - at.max(1) < window
        every &= at.max(1)[:, None] - at.min(1) < window
    end_of, position_of = (on_device(values, device, torch.int32) for values in (ends, positions))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (key <= query) & (query < end_of[key])
        return seen & (position_of[query] - position_of[key] < window) if window else seen

    def listed(table: Any) -> list[Tensor]:
        counts, blocks = table.sum(1), np.argsort(~table, axis=1, kind="stable")
        return [on_device(values[None, None], device, torch.int32) for values in (counts, blocks)]

    partial, full = listed(some & ~every), listed(every)
    return BlockMask.from_kv_blocks(partial[0], partial[1], full[0], full[1], BLOCK, sees)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None, cap: float | None
) -> Tensor:
    """The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap if cap else score

    tokens = query.shape[2]
    padded = [F.pad(x, (0, 0, 0, mask.shape[-1] - tokens)).contiguous() for x in (query, key, value)]
    with torch._dynamo.config.patch(recompile_limit=256):  # lengths x kinds of layer x models, with gradients and not
        result: Tensor = kernel()(*padded, capped if cap else None, mask, scale, enable_gqa=True)
    return result[:, :, :tokens].transpose(1, 2).contiguous()


@cache
def kernel() -> Any:
    """With `fullgraph`, a failure to compile raises. Otherwise torch would go on with the dense matrix."""
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)
