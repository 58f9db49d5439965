"""Keys and values while sampling: a prompt's are held once for its whole group, and each row holds only its own.

Our attention function fills and reads it, so it needs nothing of a model beyond what the prefix tree does. It is
allocated once, and a step finds all that varies in tensors, so that the step can be compiled and replayed.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ftcli.data.packing import Indices
from ftcli.forward.attention.window import Window
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.transfer import on_device

_SPARE = 8  # tokens. A step that read to the very end would be contiguous, and be compiled for separately


class Capacity(NamedTuple):
    """The most that a cache holds at once."""

    prompts: int
    group: int  # rows for one prompt
    rows: int
    prompt_tokens: int
    own_tokens: int


class StepSize(NamedTuple):
    """How much of the cache a step reads."""

    rows: int
    prompt_tokens: int
    own_tokens: int


class _Layer(NamedTuple):
    module: nn.Module
    prompts: tuple[Tensor, ...]  # keys and values, [prompts, key heads, prompt tokens, dim]
    own: tuple[Tensor, ...]  # [rows, key heads, own tokens, dim]


class KeyValueCache:
    """Each layer's keys and values. A row's cell is its place in a grid of [prompts, group]."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.layers: list[_Layer] = []

    def expect_prompts(self, places: Sequence[int], paths: Sequence[Indices]) -> None:
        """Before a pass over new prompts. `paths` say where each one's tokens are in their tree."""
        longest = max(map(len, paths))
        self._gather = on_device(np.stack([np.resize(path, longest) for path in paths]), self.device)
        self._places = on_device(places, self.device)
        self._next_layer = 0

    def add_prompts(self, module: nn.Module, key: Tensor, value: Tensor) -> None:
        """Called in each layer of that pass, with the tree's keys and values."""
        if self._next_layer == len(self.layers):
            size = self.capacity
            lengths = size.prompt_tokens + _SPARE, size.own_tokens + _SPARE
            prompts = tuple(x.new_zeros(size.prompts, x.shape[1], lengths[0], x.shape[3]) for x in (key, value))
            own = tuple(x.new_zeros(size.rows, x.shape[1], lengths[1], x.shape[3]) for x in (key, value))
            self.layers.append(_Layer(module, prompts, own))
        for held, new in zip(self.layers[self._next_layer].prompts, (key, value), strict=True):
            held[:, :, : self._gather.shape[1]].index_copy_(0, self._places, new[0][:, self._gather].transpose(0, 1))
        self._next_layer += 1

    def move_rows(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        """The first `tokens` of their own."""
        for filled in (own[:, :, :tokens] for layer in self.layers for own in layer.own):
            filled.index_copy_(0, targets, filled.index_select(0, sources))

    def as_prefix(self, ids: NDArray[np.int32], place: int, prompt_tokens: int, row: int = 0) -> PrefixCache:
        """A copy of the first tokens of the prompt at this place, and of the row's own for the rest of the ids."""
        prefix = PrefixCache(ids)
        for layer in self.layers:
            parts = zip(layer.prompts, layer.own, strict=True)
            own_tokens = len(ids) - prompt_tokens
            key, value = (
                torch.cat([held[place, :, :prompt_tokens], own[row, :, :own_tokens]], 1) for held, own in parts
            )
            prefix.keep(layer.module, key[None], value[None])
        return prefix


class Rows(NamedTuple):
    """Where each row is in the cache, on the device."""

    cells: Tensor  # [rows]
    prompt_lengths: Tensor  # [rows]
    own_lengths: Tensor  # [rows], before the new token
    row_of_cell: Tensor  # [prompts * group]


class CacheStep:
    """The cache, for one more token in each row."""

    def __init__(self, layers: list[_Layer], rows: Rows, size: StepSize, compiles: bool) -> None:
        self.compiles = compiles  # whether the layers that it goes through are to be compiled
        self._layers = layers
        self._size = size
        used = slice(size.rows)
        self._rows = Rows(rows.cells[used], rows.prompt_lengths[used], rows.own_lengths[used], rows.row_of_cell)
        self.positions = self._rows.prompt_lengths + self._rows.own_lengths
        self._numbers = torch.arange(size.rows, device=self.positions.device)
        self._next_layer = 0
        self._hidden: dict[Window | None, Tensor] = {}

    def of(self, block: nn.Module) -> "CacheStep":
        """This step for one block alone. It looks alike for each, so they can share what is compiled."""
        inside = set(block.modules())
        own = copy.copy(self)
        own._layers = [layer for layer in self._layers if layer.module in inside]
        own._next_layer = 0
        own._hidden = {}
        return own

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
        size = self._size
        self._next_layer += 1
        for own, new in zip(layer.own, (key, value), strict=True):
            own[self._numbers, :, self._rows.own_lengths] = new[0].transpose(0, 1)
        keys, values = [own[: size.rows, :, : size.own_tokens] for own in layer.own]
        prompt_keys, prompt_values = [held[:, :, : size.prompt_tokens] for held in layer.prompts]

        query = (query[0].transpose(0, 1) * scale).unflatten(1, (keys.shape[1], -1))  # [rows, key heads, repeats, dim]
        logits = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ keys.mT], -1)
        shares = attention_shares(logits, self._unseen(window), cap, sinks)
        on_prompt, on_own = shares.to(values.dtype).split([size.prompt_tokens, size.own_tokens], -1)
        mixed: Tensor = self._by_prompt(on_prompt, prompt_values) + on_own @ values
        return mixed.flatten(1, 2)[None]

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Each row of `left` times its prompt's `right`, as one product for each group."""
        grid = left.index_select(0, self._rows.row_of_cell).unflatten(0, (len(right), -1))  # [prompts, group, ...]
        group = grid.shape[1]
        by_cell: Tensor = (grid.transpose(1, 2).flatten(2, 3) @ right).unflatten(2, (group, -1))
        return by_cell[self._rows.cells // group, :, self._rows.cells % group]

    def _unseen(self, window: Window | None) -> Tensor:
        if window not in self._hidden:
            sizes = self._size.prompt_tokens, self._size.own_tokens
            self._hidden[window] = unseen_keys(self.positions, self._rows.prompt_lengths, *sizes, window)
        return self._hidden[window]


def unseen_keys(
    positions: Tensor, prompt_lengths: Tensor, prompt_tokens: int, own_tokens: int, window: Window | None
) -> Tensor:
    """Which keys of its prompt's, and then of its row's own, each query does not see: [queries, 1, 1, keys]."""
    lengths = prompt_lengths[:, None]
    at = torch.arange(prompt_tokens + own_tokens, device=lengths.device)
    key_positions = torch.where(at < prompt_tokens, at, at - prompt_tokens + lengths)
    unseen = torch.where(at < prompt_tokens, at >= lengths, key_positions > positions[:, None])
    if window:
        unseen = unseen | (key_positions < window.start(positions[:, None]))
    return unseen[:, None, None]


def attention_shares(logits: Tensor, unseen: Tensor, cap: float | None, sinks: Tensor | None) -> Tensor:
    """The softmax, in fp32, of logits that are [..., key heads, repeats, keys]."""
    logits = logits.float()
    logits = cap * torch.tanh(logits / cap) if cap else logits
    shares = logits.masked_fill_(unseen, -torch.inf).softmax(-1)
    if sinks is not None:
        shares = shares * torch.sigmoid(logits.logsumexp(-1) - sinks.view(logits.shape[-3:-1]))[..., None]
    return shares
