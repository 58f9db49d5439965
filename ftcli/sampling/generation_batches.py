"""Prompts to the waves that each rank samples: as few as its memory allows, and all of about one size."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ftcli.sampling.sampler import Prompt

CACHE_BUDGETS = 16  # a token that is not trained takes far less memory, so a wave holds this many micro-batches of them
CACHE_SHARE = 0.5  # of a GPU's free memory; the rest is for reading the prompts, and for the logits
_MOST_ROWS = 512  # bounds a pass's logits


class Room(NamedTuple):
    """How many tokens a wave may have."""

    cached: int
    prompts: int  # which are computed in one pass


class Wave(NamedTuple):
    prompts: list[Prompt]
    slots: list[int]  # its samples' places among all of them


IDLE = Wave([Prompt(np.zeros(1, np.int32), [(0,)], 1)], [])


def deal_waves(prompts: Sequence[Prompt], ranks: int, room: Room, together: bool) -> list[list[Wave]]:
    """A group stays whole unless it is too large by itself. Without `together`, a wave has one prompt."""
    starts = np.cumsum([0, *(len(prompt.seeds) for prompt in prompts)]).tolist()
    hands: list[list[Wave]] = [[] for _ in range(ranks)]
    for turn, index in enumerate(sorted(range(len(prompts)), key=lambda i: len(prompts[i].ids))):
        hands[turn % ranks] += _alone(prompts[index], starts[index], room, together)
    return [_joined_evenly(hand, room) for hand in hands] if together else hands


def _alone(prompt: Prompt, first_slot: int, room: Room, together: bool) -> list[Wave]:
    """One prompt's samples, in waves of their own."""
    shared = len(prompt.ids) if together else 0
    each = prompt.most + len(prompt.ids) - shared
    rows = max(1, min(_MOST_ROWS, (room.cached - shared) // each))
    parts = np.array_split(np.arange(len(prompt.seeds)), -(-len(prompt.seeds) // rows))
    return [
        Wave([prompt._replace(seeds=[prompt.seeds[row] for row in part])], (first_slot + part).tolist())
        for part in parts
    ]


def _joined_evenly(parts: list[Wave], room: Room) -> list[Wave]:
    """A wave of a few rows takes as long as a full one, and the largest sets the memory. So rows are spread evenly."""
    fewest = len(_joined(parts, room, _MOST_ROWS))
    rows = bisect_left(range(_MOST_ROWS), True, key=lambda rows: len(_joined(parts, room, rows)) <= fewest)
    return _joined(parts, room, rows)


def _joined(parts: list[Wave], room: Room, most_rows: int) -> list[Wave]:
    """`parts` have one prompt each, and come shortest first. The cache pads a wave's prompts to the longest."""
    waves: list[Wave] = []
    longest_sample = 0
    for (prompt,), slots in parts:
        longest_sample = max(longest_sample, prompt.most)
        last = waves[-1] if waves else Wave([], [])
        rows = len(last.slots) + len(slots)
        prompt_tokens = (len(last.prompts) + 1) * len(prompt.ids)
        cached = prompt_tokens + rows * longest_sample
        if not waves or rows > most_rows or prompt_tokens > room.prompts or cached > room.cached:
            waves.append(Wave([], []))
            longest_sample = prompt.most
        waves[-1].prompts.append(prompt)
        waves[-1].slots.extend(slots)
    return waves
