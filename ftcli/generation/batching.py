"""This module splits prompts into generation batches, each of which is sampled at once.

Each rank gets as few as its memory allows, and all of about one size. Batches whose prompts are of about one
length are then chained, so that the later ones' prompts take the rows that the earlier ones free.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ftcli.generation.kv_cache import Capacity
from ftcli.generation.types import Prompt

CACHE_BUDGETS = 16  # micro-batches' worth of tokens in the cache, since a token that is not trained takes far less
CACHE_SHARE = 0.5  # of a GPU's free memory; the rest is for reading the prompts, and for the logits
_MAX_ROWS = 512  # bounds a pass's logits
_SPARE_PLACES = 2  # for prompts, as a multiple of those whose groups fill the rows
_FULL_ENOUGH = 0.75  # of the prompts that a batch has by itself: the fewest at once, if others are chained to it


class CacheBudget(NamedTuple):
    """This limits how many tokens a generation batch may have."""

    cached: int
    prompts: int  # which are computed in one pass
    state: int = 0  # how many cached tokens a sample's recurrent state is as large as

    def halved(self, times: int) -> "CacheBudget":
        return CacheBudget(self.cached >> times, self.prompts >> times, self.state)

    def holds(self, capacity: Capacity) -> bool:
        """Returns whether a cache of this capacity is within the budget."""
        cached = capacity.prompts * capacity.prompt_tokens + capacity.rows * capacity.row_tokens
        return cached <= self.cached and capacity.rows <= _MAX_ROWS


class GenerationBatch(NamedTuple):
    """A generation batch holds prompts whose samples are drawn together."""

    prompts: list[Prompt]
    slots: list[int]  # its samples' places among all of them
    at_once: int | None = None  # how many of the prompts there are rows for; None is all. The others wait

    @property
    def capacity(self) -> Capacity:
        """Returns the size of the key-value cache that the batch needs."""
        group_sizes = sorted((len(prompt.seeds) for prompt in self.prompts), reverse=True)
        at_once = self.at_once or len(group_sizes)
        places = at_once
        if group_sizes[0] > 1:  # a prompt is held until its last sample ends, so groups that wait need spare places
            places *= _SPARE_PLACES
        longest_prompt = max(len(prompt.ids) for prompt in self.prompts)
        longest_sample = max(prompt.max_tokens for prompt in self.prompts)
        rows = sum(group_sizes[:at_once])
        return Capacity(min(len(group_sizes), places), group_sizes[0], rows, longest_prompt, longest_sample)


def generation_batches(
    prompts: Sequence[Prompt], ranks: int, budget: CacheBudget, together: bool, refills: bool = False
) -> list[list[GenerationBatch]]:
    """Returns each rank's batches. A prompt's samples stay in one batch, unless they are too many by themselves.

    Without `together`, a batch has one prompt. With `refills`, batches are chained.
    """
    first_slots = np.cumsum([0, *(len(prompt.seeds) for prompt in prompts)]).tolist()
    shortest_first = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    by_rank = []
    for rank in range(ranks):
        batches = []
        for index in shortest_first[rank::ranks]:
            batches += _split(prompts[index], first_slots[index], budget, together)
        if together:
            batches = _join_evenly(batches, budget)
        if together and refills:
            batches = _chain(batches, budget)
        by_rank.append(batches)
    return by_rank


def _split(prompt: Prompt, first_slot: int, budget: CacheBudget, together: bool) -> list[GenerationBatch]:
    """Returns the fewest batches that hold one prompt's samples."""
    shared_tokens = len(prompt.ids) if together else 0  # only our cache holds a prompt once for all its rows
    row_tokens = budget.state + prompt.max_tokens + len(prompt.ids) - shared_tokens
    max_rows = max(1, min(_MAX_ROWS, (budget.cached - shared_tokens) // row_tokens))
    return [
        GenerationBatch([prompt.for_seeds(rows[0], rows[-1] + 1)], (first_slot + rows).tolist())
        for rows in np.array_split(np.arange(len(prompt.seeds)), math.ceil(len(prompt.seeds) / max_rows))
    ]


def _join_evenly(singles: list[GenerationBatch], budget: CacheBudget) -> list[GenerationBatch]:
    """Joins batches into as few as fit, with their rows spread evenly.

    A batch of a few rows takes as long as a full one, and the largest sets the memory.
    """
    fewest = len(_join(singles, budget, _MAX_ROWS))
    max_rows = bisect_left(range(_MAX_ROWS), True, key=lambda rows: len(_join(singles, budget, rows)) <= fewest)
    return _join(singles, budget, max_rows)


def _join(singles: list[GenerationBatch], budget: CacheBudget, max_rows: int) -> list[GenerationBatch]:
    """Joins neighbouring batches while they fit. `singles` have one prompt each, and come shortest first."""
    batches: list[GenerationBatch] = []
    longest_sample = 0
    for (prompt,), slots, _ in singles:
        longest_sample = max(longest_sample, prompt.max_tokens)
        last = batches[-1] if batches else GenerationBatch([], [])
        rows = len(last.slots) + len(slots)
        prompt_tokens = (len(last.prompts) + 1) * len(prompt.ids)  # the cache pads the prompts to the longest
        cached = prompt_tokens + rows * (budget.state + longest_sample)
        if not batches or rows > max_rows or prompt_tokens > budget.prompts or cached > budget.cached:
            batches.append(GenerationBatch([], []))
            longest_sample = prompt.max_tokens
        batches[-1].prompts.append(prompt)
        batches[-1].slots.extend(slots)
    return batches


def _chain(batches: list[GenerationBatch], budget: CacheBudget) -> list[GenerationBatch]:
    """Appends each batch to the one before it, as prompts that wait for a row, where the cache stays full enough.

    A chain's cache is as wide as its longest prompt, so it holds fewer prompts at once than its first batch did.
    """
    chains: list[GenerationBatch] = []
    first_size = 0  # the prompts in the last chain's first batch
    for batch in batches:
        if first_size > 1:
            chain = _extended_chain(chains[-1], batch, first_size, budget)
            if chain:
                chains[-1] = chain
                continue
        chains.append(batch)
        first_size = len(batch.prompts)
    return chains


def _extended_chain(
    chain: GenerationBatch, batch: GenerationBatch, first_size: int, budget: CacheBudget
) -> GenerationBatch | None:
    """Returns the chain with the batch appended, and with as many prompts at once as fit. None if too few do."""
    for at_once in range(first_size, math.ceil(_FULL_ENOUGH * first_size) - 1, -1):
        longer = GenerationBatch(chain.prompts + batch.prompts, chain.slots + batch.slots, at_once)
        capacity = longer.capacity
        if budget.holds(capacity) and capacity.prompts * capacity.prompt_tokens <= budget.prompts:
            return longer
    return None
