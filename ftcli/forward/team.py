"""Sequence parallelism (Ulysses): a team of ranks shares one micro-batch, and each computes a run of its tokens.

Only attention looks from one token to another. Around it the ranks exchange queries, keys and values, so that there
each has all the tokens for some of the heads. The tree's layout is then whole, and attention works as it does alone.

Each rank scores the targets that its own tokens predict. All get every score and compute the same loss, but a rank's
gradient goes back only through its own scores. So the sum over ranks is the gradient of one process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.packing import Batch, Targets

Attend = Callable[[Tensor, Tensor, Tensor, slice], Tensor]  # queries, keys, values, and which heads those are


@dataclass(frozen=True)
class Team:
    """The ranks that share a micro-batch, as one of them sees it."""

    group: Any
    rank: int
    size: int

    def _tokens(self, count: int) -> slice:
        """As many for each rank. The last may reach beyond the batch, into padding."""
        each = -(-count // self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def own_tokens(self, row: Tensor, padding: int = 0) -> Tensor:
        """Of a tensor of [1, tokens]."""
        return F.pad(row, (0, self.size), value=padding)[:, self._tokens(row.shape[1])]

    def _targets(self, batch: Batch) -> slice:
        tokens = self._tokens(batch.input_ids.size)
        return slice(*np.searchsorted(batch.targets.source, [tokens.start, tokens.stop]).tolist())

    def own_targets(self, batch: Batch) -> Targets:
        """A rank that has none gets one of weight zero, since its backward pass must run with the others'."""
        every = batch.targets
        own = self._targets(batch)
        if own.start == own.stop:
            zero = np.zeros(1, np.int64)
            return Targets(zero, zero, zero, np.zeros(1, np.float32), zero)
        source = every.source[own] - self._tokens(batch.input_ids.size).start
        return Targets(source, every.ids[own], every.sequence[own], every.weights[own], every.order[own])

    def joined(self, values: Tensor, batch: Batch) -> Tensor:
        """From a value for each of `own_targets`, one for each of the batch's."""
        own = self._targets(batch)
        placed = F.pad(values[: own.stop - own.start].float(), (own.start, len(batch.targets.ids) - own.stop))
        return self.summed(placed).to(values.dtype)

    def summed(self, own: Tensor) -> Tensor:
        """The team's sum, whose gradient goes to this rank's term."""
        total = own.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (own - own.detach())

    def attention(self, query: Tensor, key: Tensor, value: Tensor, tokens: int, attend: Attend) -> Tensor:
        """The inputs are [1, heads, own tokens, dim], and the result is [1, own tokens, heads, dim]."""
        per_key = query.shape[1] // key.shape[1]
        copies = _copies_of_keys(key.shape[1], per_key, self.size)
        if copies > 1:
            key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
        key_heads = [len(part) for part in np.array_split(range(key.shape[1]), self.size)]
        heads = [count * per_key // copies for count in key_heads]

        given = (query, heads), (key, key_heads), (value, key_heads)
        whole_query, whole_key, whole_value = (self._by_heads(x, counts)[:, :, :tokens] for x, counts in given)
        first = sum(heads[: self.rank])
        result = attend(whole_query, whole_key, whole_value, slice(first, first + heads[self.rank]))
        return self._by_tokens(F.pad(result, (0, 0, 0, 0, 0, self.size * query.shape[2] - tokens)), heads)

    def _by_heads(self, x: Tensor, heads: list[int]) -> Tensor:
        """[1, heads, own tokens, dim] to [1, own heads, tokens, dim]."""
        from_each = self._exchange(x[0], heads, [heads[self.rank]] * self.size).unflatten(0, (self.size, -1))
        result: Tensor = from_each.transpose(0, 1).flatten(1, 2)[None]
        return result

    def _by_tokens(self, x: Tensor, heads: list[int]) -> Tensor:
        """[1, tokens, own heads, dim] to [1, own tokens, heads, dim]."""
        for_each = x[0].unflatten(0, (self.size, -1)).transpose(1, 2).flatten(0, 1)
        result: Tensor = self._exchange(for_each, [heads[self.rank]] * self.size, heads).transpose(0, 1)[None]
        return result.contiguous()

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Any:
        return _Exchange.apply(rows, sent, received, self.group)  # type: ignore[no-untyped-call]


def _copies_of_keys(key_heads: int, per_key: int, ranks: int) -> int:
    """How often each key head is repeated: so that the ranks get equal numbers, or else so that each gets one."""
    possible = [copies for copies in range(1, per_key + 1) if per_key % copies == 0 and key_heads * copies >= ranks]
    return next((copies for copies in possible if key_heads * copies % ranks == 0), possible[0])


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows: so many to each rank, and so many from each. Gradients go the other way."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        context.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *context.way_back), None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result
