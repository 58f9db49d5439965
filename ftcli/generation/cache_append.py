"""Attention for a pass that appends several tokens to some rows of the sampling cache, such as a tool's result.

The pass has the rows' new tokens one after another. For attention they are cut into segments of one width. Each segment
sees its row's prompt, what the row has had since, and the new tokens up to itself.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcli.forward.attention.plan import AttentionCall
from ftcli.forward.transfer import on_device
from ftcli.generation.kv_cache import KeyValueCache, attention_shares, grouped_queries, unseen_keys

_MAX_SEGMENT = 64  # tokens
_PAIRS_AT_ONCE = 1 << 21  # of a query and a key, for each head


class Appended(NamedTuple):
    """One row's new tokens."""

    row: int
    place: int  # of its prompt
    prompt_length: int
    row_length: int  # before the new tokens
    tokens: int


class CacheAppend:
    """Attention over the cache for one such pass."""

    def __init__(self, cache: KeyValueCache, appended: Sequence[Appended]) -> None:
        self._layers = iter(cache.layers)
        rows, places, prompt_lengths, row_lengths, counts = np.array(appended).T
        starts = np.cumsum(counts) - counts
        owner = np.repeat(np.arange(len(appended)), counts)  # for each token, its entry of `appended`
        offsets = np.arange(len(owner)) - starts[owner]
        slots = row_lengths[owner] + offsets
        self._longest_prompt = int(prompt_lengths.max())
        self._longest_row = int(slots.max()) + 1

        width = min(_MAX_SEGMENT, int(counts.max()))
        begins_segment = offsets % width == 0
        firsts = np.flatnonzero(begins_segment)
        segment_owner = owner[firsts]
        lasts = (starts + counts - 1)[segment_owner]
        tokens = np.minimum(firsts[:, None] + np.arange(width), lasts[:, None])  # a short segment repeats its last
        self._segments_at_once = max(1, _PAIRS_AT_ONCE // (width * (self._longest_prompt + self._longest_row)))

        upload = partial(on_device, device=cache.device)
        self.positions = upload(prompt_lengths[owner] + slots)
        self._written = upload(rows[owner]), upload(slots)
        self._segments = [upload(tokens), *(upload(values[segment_owner]) for values in (rows, places, prompt_lengths))]
        self._token_places = upload((np.cumsum(begins_segment) - 1) * width + offsets % width)  # in the segments

    def attend(self, call: AttentionCall) -> Tensor:
        """Stores the new keys and values, and returns attention's result, [1, tokens, heads, dim]."""
        layer = next(self._layers)
        for held, new in zip(layer.rows, (call.key, call.value), strict=True):
            held[self._written[0], :, self._written[1]] = new[0].transpose(0, 1)
        query = grouped_queries(call)
        results = []
        chunks = zip(*(x.split(self._segments_at_once) for x in self._segments), strict=True)
        for tokens, rows, places, prompt_lengths in chunks:
            keys, values = (  # [segments, key heads, keys, dim]
                torch.cat([of_prompts[places, :, : self._longest_prompt], of_rows[rows, :, : self._longest_row]], 2)
                for of_prompts, of_rows in zip(layer.prompts, layer.rows, strict=True)
            )
            positions = self.positions[tokens].flatten()
            lengths = prompt_lengths.repeat_interleave(tokens.shape[1])
            unseen = unseen_keys(positions, lengths, self._longest_prompt, self._longest_row, call.window)
            logits = torch.einsum("swhrd,shkd->swhrk", query[tokens], keys)
            shares = attention_shares(logits, unseen.view(*tokens.shape, 1, 1, -1), call)
            results.append(torch.einsum("swhrk,shkd->swhrd", shares.to(values.dtype), values))
        return torch.cat(results).flatten(0, 1)[self._token_places].flatten(1, 2)[None]
