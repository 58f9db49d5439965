"""Each attention head's largest logit, over the pairs of tokens that see each other. It is measured only on request."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 23  # held at once


class Heads(NamedTuple):
    """An attention layer's numbers of query and key heads, and their width."""

    queries: int
    keys: int
    width: int


class MaxLogits:
    """Collects the largest attention logits of a step, for QK-Clip."""

    def __init__(self) -> None:
        self.active = False
        self.largest: dict[nn.Module, Tensor] = {}  # by attention module: [heads], signed, before any soft-cap
        self.heads: dict[nn.Module, Heads] = {}

    @contextmanager
    def measuring(self, wanted: bool = True) -> Iterator[None]:
        self.active = wanted
        try:
            yield
        finally:
            self.active = False

    @torch.no_grad()
    def note(
        self, module: nn.Module, blocks: Iterable[tuple[Tensor, Tensor, Tensor | None, int]], scale: float, keys: int
    ) -> None:
        """A block is queries and keys, [1, heads, tokens, dim], their mask, and how many of the last queries count."""
        for query, key, mask, kept in blocks:
            _, heads, tokens, width = query.shape
            self.heads[module] = Heads(heads, keys, width)
            size = max(1, CHUNK_LOGITS // (heads * key.shape[2]))
            for first in range(tokens - kept, tokens, size):
                rows = slice(first, min(first + size, tokens))
                seen = key[0, :, : rows.stop if mask is None else None]
                grouped = (query[0, :, rows] * scale).reshape(len(seen), -1, width)  # by the key head that they share
                logits = (grouped @ seen.mT).view(heads, -1, seen.shape[1])
                logits += torch.full_like(logits[0], -torch.inf).triu_(first + 1) if mask is None else mask[rows]
                peak = logits.amax((1, 2)).float()
                self.largest[module] = torch.maximum(self.largest.get(module, peak), peak)
