"""This module keeps many episodes going at once: while one waits for a sample or a tool, the others advance.

All the episodes' code runs in one thread, so it needs no locks.
"""

import queue
import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from ftcli.generation.types import Episode, Prompt, Sample
from ftcli.rewards.toolbox import MAX_EPISODES

T = TypeVar("T")


def share_of_rank(groups: Sequence[Sequence[T]], rank: int, ranks: int) -> dict[int, T]:
    """Returns the members of the groups that are assigned to a rank, keyed by their position among all members.

    Ranks take turns to get a group. A group stays whole, since its members share a prompt.
    """
    assigned = [(member, index % ranks) for index, group in enumerate(groups) for member in group]
    return {number: member for number, (member, owner) in enumerate(assigned) if owner == rank}


def one_turn_episodes(prompts: Iterable[Prompt]) -> list[list[Episode[Sample]]]:
    """Returns a group for each prompt, with an episode for each seed, whose result is its sample."""

    def episode(prompt: Prompt) -> Episode[Sample]:
        sample: Sample = yield prompt
        return sample

    return [[episode(prompt._replace(seeds=[seed])) for seed in prompt.seeds] for prompt in prompts]


class SharedPrompt(NamedTuple):
    """Several episodes ask for this prompt. It has a seed for each of them."""

    episodes: list[int]
    prompt: Prompt


class Episodes(Generic[T]):
    """This runs one rank's share of some episodes, which it knows by their numbers among all.

    Each is yet to start, asks for a sample, waits for a Future, or has its result.
    """

    def __init__(
        self, groups: Sequence[Sequence[Episode[T]]], rank: int = 0, ranks: int = 1, all_at_once: bool = False
    ) -> None:
        """Starts nothing yet. `all_at_once` is for plain prompts, which hold no process or connection."""
        self.asking: dict[int, Prompt] = {}
        self.results: dict[int, T] = {}
        self._episodes = share_of_rank(groups, rank, ranks)
        self._group_of = [index for index, group in enumerate(groups) for _ in group]
        self._all_at_once = all_at_once
        self._unstarted = deque(self._episodes)
        self._waiting = 0
        self._ready: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()

    def __bool__(self) -> bool:
        """Returns whether any episode has no result yet."""
        return len(self.results) < len(self._episodes)

    def answer(self, number: int, sample: Sample) -> None:
        """Sends an episode the sample that it asked for."""
        del self.asking[number]
        self._advance(number, sample)

    def answer_later(self, number: int, sample: Future[Sample]) -> None:
        """Has `poll` send an episode its sample, once the Future is done."""
        del self.asking[number]
        self._wait_for(number, sample)

    def poll(self, timeout: float | None = 0, linger: float = 0) -> bool:
        """Starts new episodes, and advances those whose Futures are done. Returns whether any Future was done.

        It waits `timeout` seconds for the first Future, and then `linger` seconds for the rest.
        """
        while self._unstarted and (self._all_at_once or len(self.asking) + self._waiting < MAX_EPISODES):
            self._advance(self._unstarted.popleft(), None)
            if self.asking:  # there is work now, so the caller is not kept waiting
                timeout = 0
        deadline = None
        with suppress(queue.Empty):
            while self._waiting:
                number, future = self._ready.get(timeout=timeout)
                self._waiting -= 1
                self._advance(number, future.result())
                deadline = deadline or time.monotonic() + linger
                timeout = max(0, deadline - time.monotonic())
        return deadline is not None

    def shared_prompts(self) -> list[SharedPrompt]:
        """Returns the prompts that episodes are asking for, with equal prompts merged into one."""
        merged: dict[Hashable, SharedPrompt] = {}
        for number, prompt in sorted(self.asking.items()):
            # Plain prompts merge only within a group: the cache gives every prompt as many cells as the largest has.
            group = self._group_of[number] if self._all_at_once else None
            key = group, prompt.ids.tobytes(), prompt.max_tokens
            numbers, earlier = merged.get(key, ([], prompt._replace(seeds=[])))
            merged[key] = SharedPrompt([*numbers, number], prompt._replace(seeds=[*earlier.seeds, *prompt.seeds]))
        return list(merged.values())

    def _advance(self, number: int, value: Any) -> None:
        try:
            request = self._episodes[number].send(value)
        except StopIteration as end:
            self.results[number] = end.value
            return
        if isinstance(request, Prompt):
            self.asking[number] = request
        else:
            self._wait_for(number, request)

    def _wait_for(self, number: int, future: Future[Any]) -> None:
        self._waiting += 1
        future.add_done_callback(lambda done: self._ready.put((number, done)))
