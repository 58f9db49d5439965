"""Splits prompts into generation batches, each of which is sampled at once.

Each rank gets as few as its memory allows, and all of about one size. Batches whose prompts are of about one
length are then chained, so that the later ones' prompts take the rows that the earlier ones free.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ftcli.generation.sampler import GenerationBatch, Prompt

CACHE_BUDGETS = 16  # micro-batches' worth of tokens in the cache, since a token that is not trained takes far less
CACHE_SHARE = 0.5  # of a GPU's free memory; the rest is for reading the prompts, and for the logits
_MOST_ROWS = 512  # bounds a pass's logits
_FULL_ENOUGH = 0.75  # of the prompts that a batch has by itself: the fewest at once, if others are chained to it


class CacheBudget(NamedTuple):
    """How many tokens a batch may have."""

    cached: int
    prompts: int  # which are computed in one pass
    state: int = 0  # how many cached tokens a sample's recurrent state is as large as


IDLE = GenerationBatch([Prompt(np.zeros(1, np.int32), [(0,)], 1)], [])


def generation_batches(
    prompts: Sequence[Prompt], ranks: int, room: CacheBudget, together: bool, refills: bool = False
) -> list[list[GenerationBatch]]:
    """A group stays whole unless it is too large by itself. Without `together`, a batch has one prompt."""
    starts = np.cumsum([0, *(len(prompt.seeds) for prompt in prompts)]).tolist()
    by_rank: list[list[GenerationBatch]] = [[] for _ in range(ranks)]
    for turn, index in enumerate(sorted(range(len(prompts)), key=lambda i: len(prompts[i].ids))):
        by_rank[turn % ranks] += _alone(prompts[index], starts[index], room, together)
    by_rank = [_joined_evenly(own, room) for own in by_rank] if together else by_rank
    return [_chained(own, room) for own in by_rank] if together and refills else by_rank


def _alone(prompt: Prompt, first_slot: int, room: CacheBudget, together: bool) -> list[GenerationBatch]:
    """One prompt's samples, in batches of their own."""
    shared = len(prompt.ids) if together else 0
    each = room.state + prompt.max_tokens + len(prompt.ids) - shared
    rows = max(1, min(_MOST_ROWS, (room.cached - shared) // each))
    parts = np.array_split(np.arange(len(prompt.seeds)), -(-len(prompt.seeds) // rows))
    return [
        GenerationBatch([prompt._replace(seeds=[prompt.seeds[row] for row in part])], (first_slot + part).tolist())
        for part in parts
    ]


def _joined_evenly(parts: list[GenerationBatch], room: CacheBudget) -> list[GenerationBatch]:
    """A batch of a few rows takes as long as a full one, and the largest sets the memory. So rows are spread evenly."""
    fewest = len(_joined(parts, room, _MOST_ROWS))
    rows = bisect_left(range(_MOST_ROWS), True, key=lambda rows: len(_joined(parts, room, rows)) <= fewest)
    return _joined(parts, room, rows)


def _joined(parts: list[GenerationBatch], room: CacheBudget, most_rows: int) -> list[GenerationBatch]:
    """`parts` have one prompt each, and come shortest first. The cache pads a batch's prompts to the longest."""
    batches: list[GenerationBatch] = []
    longest_sample = 0
    for (prompt,), slots, _ in parts:
        longest_sample = max(longest_sample, prompt.max_tokens)
        last = batches[-1] if batches else GenerationBatch([], [])
        rows = len(last.slots) + len(slots)
        prompt_tokens = (len(last.prompts) + 1) * len(prompt.ids)
        cached = prompt_tokens + rows * (room.state + longest_sample)
        if not batches or rows > most_rows or prompt_tokens > room.prompts or cached > room.cached:
            batches.append(GenerationBatch([], []))
            longest_sample = prompt.max_tokens
        batches[-1].prompts.append(prompt)
        batches[-1].slots.extend(slots)
    return batches


def _chained(batches: list[GenerationBatch], room: CacheBudget) -> list[GenerationBatch]:
    """A chain's cache is as wide as its longest prompt, so it has room for fewer at once than its first batch had."""
    chains: list[GenerationBatch] = []
    alone = 0  # the prompts in the last chain's first batch
    for batch in batches:
        last = chains[-1] if chains else batch
        longer = GenerationBatch(last.prompts + batch.prompts, last.slots + batch.slots)
        sizes = range(alone, math.ceil(_FULL_ENOUGH * alone) - 1, -1) if alone > 1 else ()
        if at_once := next((size for size in sizes if _fits(longer._replace(at_once=size), room)), None):
            chains[-1] = longer._replace(at_once=at_once)
        else:
            chains.append(batch)
            alone = len(batch.prompts)
    return chains


def _fits(batch: GenerationBatch, room: CacheBudget) -> bool:
    most = batch.capacity
    prompt_tokens = most.prompts * most.prompt_tokens
    is_cached = prompt_tokens + most.rows * most.own_tokens <= room.cached
    return is_cached and prompt_tokens <= room.prompts and most.rows <= _MOST_ROWS
