"""A prefix tree through masked attention, a subtree at a time. It serves every kind of layer, on every device.

A run of consecutive queries can see only itself and its first token's ancestors, so attention is computed block by
block over just those keys. No mask spans the micro-batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.packing import Indices
from ftcli.forward.attention.window import Window
from ftcli.forward.transfer import on_device

MERGE_UP_TO = 128  # short branches share a block, to save kernel launches
SPLIT_ABOVE = 1024  # queries in a masked block, to bound the mask


@dataclass(frozen=True)
class Plan:
    """The blocks of a tree, on the device."""

    queries: Tensor  # every block's query tokens, end to end
    keys: Tensor
    query_sizes: list[int]
    key_sizes: list[int]
    kept: list[int]  # how many of a block's queries, from the end, give its results
    masks: list[Tensor | None]  # additive, [queries, keys]; None for plain causal attention

    def split(self, query: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
        """Returns the queries, and each other tensor, as a tuple with a tensor for each block.

        Each takes one gather and one split. Slicing block by block would cost a full-size gradient for each block.
        """
        by_key = [x.index_select(2, self.keys).split(self.key_sizes, dim=2) for x in others]
        return [query.index_select(2, self.queries).split(self.query_sizes, dim=2), *by_key]


@dataclass(eq=False)
class Subtrees:
    """Cuts a tree into blocks, once for all the layers that have the same window."""

    positions: Indices
    ends: Indices
    reach: Indices | None = None  # the last token that each sees, if that is not always itself
    _plans: dict[tuple[Window | None, bool, torch.dtype], Plan] = field(default_factory=dict)

    def plan(self, window: Window | None, masked: bool, like: Tensor) -> Plan:
        """Returns the blocks on the device and in the type of `like`. With `masked`, every block has a mask."""
        key = (window, masked, like.dtype)
        if key not in self._plans:
            queries, keys, kept, masks = zip(*self.blocks(window, masked), strict=True)
            zero = like.new_zeros(())
            self._plans[key] = Plan(
                on_device(np.concatenate(queries), like.device),
                on_device(np.concatenate(keys), like.device),
                [len(block) for block in queries],
                [len(block) for block in keys],
                list(kept),
                [m if m is None else torch.where(on_device(m, like.device), zero, -torch.inf) for m in masks],
            )
        return self._plans[key]

    def blocks(self, window: Window | None, masked: bool) -> Iterator[tuple[Indices, Indices, int, Any]]:
        """Yields each block's queries, keys, number of results, and boolean mask, which is None if it is causal."""
        reach = np.arange(len(self.ends)) if self.reach is None else self.reach
        for start, stop in self._runs():
            keys = self._visible_from(start, stop)
            is_one_path = self.ends[keys].min() >= stop
            sees_all = not window or len(keys) <= window.size
            is_causal = np.array_equal(reach[start:stop], np.arange(start, stop))
            if is_one_path and is_causal and not masked and sees_all and len(keys) <= 2 * (stop - start):
                # Repeating a short prefix's queries costs less than a mask, and lets the causal kernel run.
                yield keys, keys, stop - start, None
                continue
            for first in range(start, stop, SPLIT_ABOVE):
                queries = np.arange(first, min(first + SPLIT_ABOVE, stop))
                keys = self._visible_from(first, reach[queries].max() + 1)
                if window:
                    keys = keys[self.positions[keys] >= window.start(self.positions[queries].min())]
                sees = (keys <= reach[queries, None]) & (queries[:, None] < self.ends[keys])
                if window:
                    sees &= self.positions[keys] >= window.start(self.positions[queries, None])
                yield queries, keys, len(queries), sees

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Yields the start and stop of each branch. Neighbouring short branches are merged."""
        size = len(self.positions)
        forks = [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), size]
        start = 0
        for fork, next_fork in pairwise(forks):
            if fork > start and next_fork - start > MERGE_UP_TO:
                yield start, fork
                start = fork
        yield start, size

    def _visible_from(self, start: int, stop: int) -> Indices:
        """Returns the ancestors of the token at `start`, and then the tokens from there to `stop`."""
        return np.concatenate([np.flatnonzero(self.ends[:start] > start), np.arange(start, stop)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """Attends block by block. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""
    if cap or query.device.type != "cpu":  # only the CPU's fused kernel takes grouped keys together with a mask
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    attend_block = _attend if sinks is None else partial(_attend_with_sinks, sinks)
    outputs = [
        attend_block(q, k, v, mask, scale, dropout, cap)[:, :, -kept:].transpose(1, 2)
        for q, k, v, mask, kept in zip(*plan.split(query, key, value), plan.masks, plan.kept, strict=True)
    ]
    return torch.cat(outputs, dim=1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    if not softcap:
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
    assert mask is not None  # a soft-capped plan masks every block
    logits = q @ k.transpose(2, 3) * scale
    shares = (softcap * torch.tanh(logits / softcap) + mask).softmax(-1, dtype=torch.float32)
    return F.dropout(shares.to(v.dtype), dropout) @ v


def _attend_with_sinks(
    sinks: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    _: float | None,
) -> Tensor:
    """Attends with a sink as one more key, whose value is zero, so that the fused kernels can take it.

    Each query gets a channel that holds its head's sink logit, and the sink is the only key that reads that channel.
    """
    width = max(q.shape[-1], v.shape[-1]) + 8  # the kernels want one width, and a multiple of 8
    logits = (sinks / scale).to(q.dtype)[None, :, None, None].expand(*q.shape[:-1], 1)
    first_query = int(mask is None)  # a causal block is square
    wide_q = F.pad(torch.cat([logits, q], -1), (0, width - 1 - q.shape[-1], first_query, 0))
    wide_k = F.pad(k, (1, width - 1 - k.shape[-1], 1, 0))
    wide_k[:, :, 0, 0] = 1
    wide_v = F.pad(v, (0, width - v.shape[-1], 1, 0))
    result = _attend(wide_q, wide_k, wide_v, None if mask is None else F.pad(mask, (1, 0)), scale, dropout, None)
    return result[..., : v.shape[-1]]
