"""Keys and values while sampling: a prompt's are held once for its whole group, and each row holds only its own.

Our attention function fills and reads it, so it needs nothing of a model beyond what the prefix tree does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcli.data.packing import Indices
from ftcli.forward.transfer import on_device
from ftcli.forward.window import Window


class _Layer(NamedTuple):
    prompts: tuple[Tensor, ...]  # keys and values, [prompts, key heads, longest prompt, dim]
    own: tuple[Tensor, ...]  # [rows, key heads, most tokens, dim]


class KeyValueCache:
    """Each layer's keys and values for one generation batch."""

    def __init__(self, paths: Sequence[Indices], counts: Sequence[int], most: int, device: torch.device) -> None:
        """`paths` say where each prompt's tokens are in their tree, and `counts` how many rows go on from each."""
        longest = max(map(len, paths))
        self.most = most
        self.group = max(counts)
        self._gather = on_device(np.stack([np.resize(path, longest) for path in paths]), device)
        slots = [prompt * self.group + i for prompt, count in enumerate(counts) for i in range(count)]
        self._slots = on_device(slots, device)  # each row's place in [prompts, group]
        self._lengths = on_device(list(map(len, paths)), device)[self._slots // self.group]
        self._layers: list[_Layer] = []
        self._tokens = self._next_layer = 0

    def add_prompts(self, key: Tensor, value: Tensor) -> None:
        prompts = tuple(x[0][:, self._gather].transpose(0, 1).contiguous() for x in (key, value))
        own = tuple(x.new_empty(len(self._slots), x.shape[1], self.most, x.shape[3]) for x in (key, value))
        self._layers.append(_Layer(prompts, own))

    def advance(self) -> Tensor:
        """Makes room for one more token in each row, and returns their positions."""
        self._tokens = self._tokens + 1
        self._next_layer = 0
        self._hidden: dict[Window | None, Tensor] = {}
        self.positions = self._lengths + self._tokens - 1
        return self.positions

    def keep(self, going: list[bool]) -> list[int]:
        """Drops the other rows, by moving the last into their places. Returns the old number of each row."""
        count = sum(going)
        order = np.arange(count)
        if count < len(going):
            holes = np.flatnonzero(np.logical_not(going[:count]))
            order[holes] = count + np.flatnonzero(going[count:])
            self._reorder(order, holes)
        return list(order.tolist())

    def _reorder(self, order: Indices, holes: Indices) -> None:
        kept, targets = (on_device(rows, self._slots.device) for rows in (order, holes))
        sources = kept[targets]
        for own in (own for layer in self._layers for own in layer.own if len(holes)):
            filled = own[:, :, : self._tokens]
            filled.index_copy_(0, targets, filled.index_select(0, sources))
        self._slots, self._lengths = self._slots[kept], self._lengths[kept]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        cap: float | None,
        window: Window | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """The inputs are [1, heads, rows, dim], and the result is [1, rows, heads, dim]."""
        layer = self._layers[self._next_layer]
        rows = len(self._slots)
        self._next_layer += 1
        keys, values = (own[:rows, :, : self._tokens] for own in layer.own)
        keys[:, :, -1], values[:, :, -1] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        query = (query[0].transpose(0, 1) * scale).unflatten(1, (keys.shape[1], -1))  # [rows, key heads, repeats, dim]
        logits = torch.cat([self._by_prompt(query, layer.prompts[0].mT), query @ keys.mT], -1).float()
        logits = cap * torch.tanh(logits / cap) if cap else logits
        shares = logits.masked_fill_(self._unseen(window), -torch.inf).softmax(-1)
        if sinks is not None:
            shares = shares * torch.sigmoid(logits.logsumexp(-1) - sinks.view(logits.shape[1:3]))[..., None]
        shares = shares.to(values.dtype)
        on_prompt, on_own = shares.split([self._gather.shape[1], self._tokens], -1)
        mixed: Tensor = self._by_prompt(on_prompt, layer.prompts[1]) + on_own @ values
        return mixed.flatten(1, 2)[None]

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Each row of `left` times its prompt's `right`, as one product for each group."""
        grouped = left.new_zeros(len(right) * self.group, *left.shape[1:]).index_copy_(0, self._slots, left)
        product = grouped.unflatten(0, (-1, self.group)).transpose(1, 2).flatten(2, 3) @ right
        by_slot: Tensor = product.unflatten(2, (self.group, -1))
        return by_slot[self._slots // self.group, :, self._slots % self.group]

    def _unseen(self, window: Window | None) -> Tensor:
        if window not in self._hidden:
            lengths = self._lengths[:, None]
            longest = self._gather.shape[1]
            at = torch.arange(longest + self._tokens, device=lengths.device)
            positions = torch.where(at < longest, at, at - longest + lengths)
            unseen = (at < longest) & (at >= lengths)
            if window:
                unseen |= positions < window.start(self.positions[:, None])
            self._hidden[window] = unseen[:, None, None]
        return self._hidden[window]
