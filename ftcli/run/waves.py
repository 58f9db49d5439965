"""Prompts to the waves that each rank samples, so that a wave's cache stays within a bound."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ftcli.model.sampler import Prompt

CACHE_BUDGETS = 16  # a cached token takes far less memory than one that is trained, so a wave holds this many budgets
_MOST_ROWS = 512  # bounds a pass's logits


class Wave(NamedTuple):
    prompts: list[Prompt]
    slots: list[int]  # its samples' places among all of them


IDLE = Wave([Prompt(np.zeros(1, np.int32), [(0,)], 1)], [])


def deal_waves(prompts: Sequence[Prompt], ranks: int, tokens: int, together: bool) -> list[list[Wave]]:
    """A group stays whole unless it is over the bound by itself. Without `together`, a wave has one prompt."""
    starts = np.cumsum([0, *(len(prompt.seeds) for prompt in prompts)]).tolist()
    hands: list[list[Wave]] = [[] for _ in range(ranks)]
    for turn, index in enumerate(sorted(range(len(prompts)), key=lambda i: len(prompts[i].ids))):
        prompt, waves = prompts[index], hands[turn % ranks]
        each = prompt.most + len(prompt.ids) * (not together)
        size = max(1, min(_MOST_ROWS, (tokens - len(prompt.ids) * together) // each))
        for first in range(0, len(prompt.seeds), size):
            part = prompt._replace(seeds=prompt.seeds[first : first + size])
            if not (together and waves and _fits([*waves[-1].prompts, part], tokens)):
                waves.append(Wave([], []))
            waves[-1].prompts.append(part)
            waves[-1].slots.extend(starts[index] + first + number for number in range(len(part.seeds)))
    return hands


def _fits(prompts: list[Prompt], tokens: int) -> bool:
    rows = sum(len(prompt.seeds) for prompt in prompts)
    held = len(prompts) * max(len(prompt.ids) for prompt in prompts) + rows * max(prompt.most for prompt in prompts)
    return rows <= _MOST_ROWS and held <= tokens
