"""Keys and values while sampling. A prompt's are held once for its whole group, and each row holds only what it adds.

Our attention function fills and reads the cache, so it needs nothing of a model beyond what the prefix tree does. It is
seldom resized, and a step finds all that varies in tensors, so that the step can be compiled and replayed.
"""

import copy
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ftcli.data.packing import Indices
from ftcli.forward.attention.plan import Attend, AttentionCall, AttentionPlan, AttentionWrapper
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
    row_tokens: int  # that a row adds to its prompt


class StepSize(NamedTuple):
    """How much of the cache a step reads."""

    rows: int
    prompt_tokens: int
    row_tokens: int


class _Layer(NamedTuple):
    module: nn.Module
    prompts: tuple[Tensor, ...]  # keys and values, [prompts, key heads, prompt tokens, dim]
    rows: tuple[Tensor, ...]  # keys and values, [rows, key heads, row tokens, dim]


class KeyValueCache:
    """Each layer's keys and values. A row's cell is its place in a grid of [prompts, group]."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.layers: list[_Layer] = []

    def keeper(self, places: Sequence[int], paths: Sequence[Indices]) -> AttentionWrapper:
        """Returns the wrapper of attention that stores new prompts' keys and values at these places, for one pass.

        `paths` say where each prompt's tokens are in that pass's tree.
        """
        longest = max(map(len, paths))
        tokens = on_device(np.stack([np.resize(path, longest) for path in paths]), self.device)
        destinations = on_device(places, self.device)
        layer_numbers = count()

        def keep_keys(attend: Attend, call: AttentionCall, plan: AttentionPlan) -> Tensor:
            number = next(layer_numbers)
            if number == len(self.layers):
                self.layers.append(self._allocate(call))
            for held, new in zip(self.layers[number].prompts, (call.key, call.value), strict=True):
                held[:, :, :longest].index_copy_(0, destinations, new[0][:, tokens].transpose(0, 1))
            return attend(call, plan)

        return keep_keys

    def _allocate(self, call: AttentionCall) -> _Layer:
        def zeros(rows: int, tokens: int) -> tuple[Tensor, ...]:
            return tuple(x.new_zeros(rows, x.shape[1], tokens + _SPARE, x.shape[3]) for x in (call.key, call.value))

        size = self.capacity
        return _Layer(call.layer, zeros(size.prompts, size.prompt_tokens), zeros(size.rows, size.row_tokens))

    def resize(self, capacity: Capacity) -> None:
        """Changes the capacity, a layer at a time. What is held stays in its place, as far as the place remains."""

        def resized(held: Tensor, rows: int, tokens: int) -> Tensor:
            missing = (0, 0, 0, tokens + _SPARE - held.shape[2], 0, 0, 0, rows - len(held))
            return F.pad(held, missing) if any(missing) else held

        self.capacity = capacity
        for number, (module, prompts, rows) in enumerate(self.layers):
            prompts = tuple(resized(held, capacity.prompts, capacity.prompt_tokens) for held in prompts)
            rows = tuple(resized(held, capacity.rows, capacity.row_tokens) for held in rows)
            self.layers[number] = _Layer(module, prompts, rows)

    def move_rows(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        """Copies the first `tokens` keys and values of each source row to its target row, in every layer."""
        for layer in self.layers:
            for held in layer.rows:
                filled = held[:, :, :tokens]
                filled.index_copy_(0, targets, filled.index_select(0, sources))

    def as_prefix(self, ids: NDArray[np.int32], place: int, prompt_tokens: int) -> PrefixCache:
        """Returns a copy of the keys and values for `ids`: the start of the prompt at `place`, and then of row 0."""
        prefix = PrefixCache(ids)
        row_tokens = len(ids) - prompt_tokens
        for layer in self.layers:
            key, value = (
                torch.cat([of_prompts[place, :, :prompt_tokens], of_rows[0, :, :row_tokens]], 1)
                for of_prompts, of_rows in zip(layer.prompts, layer.rows, strict=True)
            )
            prefix.layers.setdefault(layer.module, (key[None], value[None]))
        return prefix


class Rows(NamedTuple):
    """Where each row is in the cache, on the device."""

    cells: Tensor  # [rows]
    prompt_lengths: Tensor  # [rows]
    row_lengths: Tensor  # [rows], before the new token
    row_of_cell: Tensor  # [prompts * group]


class CacheStep:
    """Attention over the cache for a step of decoding, which adds one token to each row."""

    def __init__(self, layers: list[_Layer], rows: Rows, size: StepSize) -> None:
        self._layers = layers
        self._size = size
        used = slice(size.rows)
        self._rows = Rows(rows.cells[used], rows.prompt_lengths[used], rows.row_lengths[used], rows.row_of_cell)
        self.positions = self._rows.prompt_lengths + self._rows.row_lengths
        self._numbers = torch.arange(size.rows, device=self.positions.device)
        self._next_layer = 0
        self._masks: dict[Window | None, Tensor] = {}

    def for_block(self, block: nn.Module) -> "CacheStep":
        """Returns this step for one decoder layer alone. It looks alike for each, so they share their compiled code."""
        inside = set(block.modules())
        step = copy.copy(self)
        step._layers = [layer for layer in self._layers if layer.module in inside]
        step._next_layer = 0
        step._masks = {}
        return step

    def attend(self, call: AttentionCall) -> Tensor:
        """Stores the new keys and values, and attends. The rows take the place of tokens: [1, heads, rows, dim]."""
        layer = self._layers[self._next_layer]
        size = self._size
        self._next_layer += 1
        for held, new in zip(layer.rows, (call.key, call.value), strict=True):
            held[self._numbers, :, self._rows.row_lengths] = new[0].transpose(0, 1)
        keys, values = [held[: size.rows, :, : size.row_tokens] for held in layer.rows]
        prompt_keys, prompt_values = [held[:, :, : size.prompt_tokens] for held in layer.prompts]

        query = grouped_queries(call)
        logits = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ keys.mT], -1)
        shares = attention_shares(logits, self._unseen(call.window), call).to(values.dtype)
        on_prompt, on_row = shares.split([size.prompt_tokens, size.row_tokens], -1)
        mixed: Tensor = self._by_prompt(on_prompt, prompt_values) + on_row @ values
        return mixed.flatten(1, 2)[None]

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies each row of `left` by its prompt's `right`, in one product for each group."""
        grid = left.index_select(0, self._rows.row_of_cell).unflatten(0, (len(right), -1))  # [prompts, group, ...]
        group = grid.shape[1]
        by_cell: Tensor = (grid.transpose(1, 2).flatten(2, 3) @ right).unflatten(2, (group, -1))
        return by_cell[self._rows.cells // group, :, self._rows.cells % group]

    def _unseen(self, window: Window | None) -> Tensor:
        if window not in self._masks:
            size = self._size
            lengths = self._rows.prompt_lengths
            self._masks[window] = unseen_keys(self.positions, lengths, size.prompt_tokens, size.row_tokens, window)
        return self._masks[window]


def grouped_queries(call: AttentionCall) -> Tensor:
    """Returns the scaled queries by the key head that they share, [tokens, key heads, repeats, dim]."""
    grouped: Tensor = (call.query[0].transpose(0, 1) * call.scale).unflatten(1, (call.key.shape[1], -1))
    return grouped


def unseen_keys(
    positions: Tensor, prompt_lengths: Tensor, prompt_tokens: int, row_tokens: int, window: Window | None
) -> Tensor:
    """Returns a mask of the keys that each query does not see, [queries, 1, 1, keys]. Its prompt's keys come first."""
    lengths = prompt_lengths[:, None]
    slots = torch.arange(prompt_tokens + row_tokens, device=lengths.device)
    is_of_prompt = slots < prompt_tokens
    key_positions = torch.where(is_of_prompt, slots, slots - prompt_tokens + lengths)
    unseen = torch.where(is_of_prompt, slots >= lengths, key_positions > positions[:, None])
    if window:
        unseen = unseen | (key_positions < window.start(positions[:, None]))
    return unseen[:, None, None]


def attention_shares(logits: Tensor, unseen: Tensor, call: AttentionCall) -> Tensor:
    """Returns the softmax, in fp32, of logits of [..., key heads, repeats, keys], with any soft-cap and sinks."""
    logits = logits.float()
    if call.cap:
        logits = call.cap * torch.tanh(logits / call.cap)
    shares = logits.masked_fill_(unseen, -torch.inf).softmax(-1)
    if call.sinks is not None:
        shares = shares * torch.sigmoid(logits.logsumexp(-1) - call.sinks.view(logits.shape[-3:-1]))[..., None]
    return shares
