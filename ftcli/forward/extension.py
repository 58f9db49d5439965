"""Attention for a pass that adds several tokens to some rows of the sampling cache, such as a tool's result.

The pass has the rows' new tokens one after another. For attention they are cut into segments of one width, and each
segment sees its own row: the prompt, what the row has had since, and the new tokens up to itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcli.forward.attention.window import Window
from ftcli.forward.kv_cache import KeyValueCache, attention_shares, unseen_keys
from ftcli.forward.transfer import on_device

_WIDEST = 64  # tokens in a segment
_PAIRS_AT_ONCE = 1 << 21  # of a query and a key, for each head


class Added(NamedTuple):
    """One row's new tokens."""

    row: int
    place: int  # of its prompt
    prompt_length: int
    own_length: int  # before them
    tokens: int


class CacheExtension:
    """The cache, for that pass."""

    def __init__(self, cache: KeyValueCache, added: Sequence[Added]) -> None:
        self._layers = iter(cache.layers)
        rows, places, prompt_lengths, own_lengths, counts = np.array(added).T
        starts = np.cumsum(counts) - counts
        owner = np.repeat(np.arange(len(added)), counts)  # of each token
        offsets = np.arange(len(owner)) - starts[owner]
        slots = own_lengths[owner] + offsets
        self._lengths = int(prompt_lengths.max()), int(slots.max()) + 1

        width = min(_WIDEST, int(counts.max()))
        firsts = np.flatnonzero(offsets % width == 0)  # of each segment
        lasts = (starts + counts - 1)[owner[firsts]]
        tokens = np.minimum(firsts[:, None] + np.arange(width), lasts[:, None])  # a short one repeats its last
        self._at_once = max(1, _PAIRS_AT_ONCE // (width * sum(self._lengths)))

        def upload(values: np.ndarray) -> Tensor:
            return on_device(values, cache.device)

        self.positions = upload(prompt_lengths[owner] + slots)
        self._written = upload(rows[owner]), upload(slots)
        self._segments = [upload(x) for x in (tokens, *(one[owner[firsts]] for one in (rows, places, prompt_lengths)))]
        self._real = upload((np.cumsum(offsets % width == 0) - 1) * width + offsets % width)  # in the segments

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
        """The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""
        layer = next(self._layers)
        for own, new in zip(layer.own, (key, value), strict=True):
            own[self._written[0], :, self._written[1]] = new[0].transpose(0, 1)
        query = (query[0].transpose(0, 1) * scale).unflatten(1, (key.shape[1], -1))  # [tokens, key heads, repeats, dim]
        longest_prompt, longest_own = self._lengths
        results = []
        for tokens, rows, places, prompt_lengths in zip(*(x.split(self._at_once) for x in self._segments), strict=True):
            keys, values = (  # [segments, key heads, keys, dim]
                torch.cat([held[places, :, :longest_prompt], own[rows, :, :longest_own]], 2)
                for held, own in zip(layer.prompts, layer.own, strict=True)
            )
            logits = torch.einsum("swhrd,shkd->swhrk", query[tokens], keys)
            shares = attention_shares(logits, self._unseen(tokens, prompt_lengths, window), cap, sinks)
            results.append(torch.einsum("swhrk,shkd->swhrd", shares.to(values.dtype), values))
        return torch.cat(results).flatten(0, 1)[self._real].flatten(1, 2)[None]

    def _unseen(self, tokens: Tensor, prompt_lengths: Tensor, window: Window | None) -> Tensor:
        """[segments, width, 1, 1, keys]"""
        queries = self.positions[tokens].flatten()
        lengths = prompt_lengths.repeat_interleave(tokens.shape[1])
        return unseen_keys(queries, lengths, *self._lengths, window).view(*tokens.shape, 1, 1, -1)
