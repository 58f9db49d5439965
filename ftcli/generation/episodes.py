"""This module keeps many episodes going at once: while one waits for a sample or a tool, the others advance.

Only one episode's code runs at a time, so it needs no locks.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from ftcli.generation.types import Branch, Episode, Prompt, Sample
from ftcli.rewards.toolbox import MAX_EPISODES

T = TypeVar("T")
_ONE_AT_A_TIME = threading.RLock()  # for episodes that are run from different threads, and share a tokenizer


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

    Each is yet to start, asks for a sample, waits for a Future, or has ended. A branch has a negative number.
    """

    def __init__(
        self, groups: Sequence[Sequence[Episode[T]]] = (), rank: int = 0, ranks: int = 1, all_at_once: bool = False
    ) -> None:
        """Starts nothing yet. `all_at_once` is for plain prompts, which hold no process or connection."""
        self.asking: dict[int, Prompt] = {}  # in the order in which they asked
        self.results: dict[int, T] = {}
        self.weights_step = 0  # goes into each sample
        self._rank = rank
        self._ranks = ranks
        self._all_at_once = all_at_once
        self._episodes: dict[int, Episode[Any]] = {}  # that have not ended
        self._group_of: dict[int, int] = {}  # each episode's group, by the number of its first member
        self._added = 0
        self._branch_numbers = count(-1 - rank, -ranks)
        self._unstarted = deque[int]()
        self._running = 0  # without the branches
        self._waiting = 0
        self._ready: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()
        self._unfinished: set[int] = set()
        self.want(self.add(groups))

    def add(self, groups: Sequence[Sequence[Episode[T]]]) -> range:
        """Queues more episodes after the others, and returns their numbers, with those of the other ranks."""
        first = self._added
        numbered = []
        for group in groups:
            numbered.append([(self._added, episode) for episode in group])
            self._added += len(group)
        for place, (group_number, episode) in share_of_rank(numbered, self._rank, self._ranks).items():
            self._episodes[first + place] = episode
            self._group_of[first + place] = group_number
            self._unstarted.append(first + place)
        return range(first, self._added)

    def want(self, numbers: range) -> None:
        """Says which episodes are being waited for. The others advance too, but nobody waits for them."""
        self._unfinished = self._episodes.keys() & numbers

    def take_results(self, numbers: range) -> dict[int, T]:
        """Removes this rank's results among these numbers, and returns them by their places in the range."""
        return {place: self.results.pop(number) for place, number in enumerate(numbers) if number in self.results}

    def __bool__(self) -> bool:
        """Returns whether any episode that is waited for has no result yet."""
        return bool(self._unfinished)

    def has_ended(self, number: int) -> bool:
        return number not in self._episodes

    def answer(self, number: int, sample: Sample) -> None:
        """Sends an episode the sample that it asked for."""
        del self.asking[number]
        sample.weights_step = self.weights_step
        self._advance(number, sample)

    def answer_later(self, number: int, sample: Future[Sample]) -> None:
        """Has `poll` send an episode its sample, once the Future is done."""
        del self.asking[number]
        self._wait_for(number, sample)

    def poll(self, timeout: float | None = 0, linger: float = 0) -> bool:
        """Starts new episodes, and advances those whose Futures are done. Returns whether any Future was done.

        It waits `timeout` seconds for the first Future, and then `linger` seconds for the rest.
        """
        while self._unstarted and (self._all_at_once or self._running < MAX_EPISODES):
            self._running += 1
            self._advance(self._unstarted.popleft(), None)
            if self.asking:  # there is work now, so the caller is not kept waiting
                timeout = 0
        deadline = None
        with suppress(queue.Empty):
            while self._waiting:
                number, future = self._ready.get(timeout=timeout if self else 0)
                self._waiting -= 1
                self._advance(number, future.result())
                deadline = deadline or time.monotonic() + linger
                timeout = max(0, deadline - time.monotonic())
        return deadline is not None

    def shared_prompts(self, numbers: Iterable[int]) -> list[SharedPrompt]:
        """Returns the prompts that these episodes are asking for, with equal prompts merged into one."""
        merged: dict[Hashable, SharedPrompt] = {}
        for number in numbers:
            prompt = self.asking[number]
            # Plain prompts merge only within a group: the cache gives every prompt as many cells as the largest has.
            group = self._group_of.get(number) if self._all_at_once else None
            key = group, prompt.ids.tobytes(), prompt.max_tokens, bool(prompt.overrides)
            members, earlier = merged.get(key, ([], prompt._replace(seeds=[], overrides=[])))
            seeds = [*earlier.seeds, *prompt.seeds]
            overrides = [*earlier.overrides, *prompt.overrides]
            merged[key] = SharedPrompt([*members, number], prompt._replace(seeds=seeds, overrides=overrides))
        return list(merged.values())

    def _advance(self, number: int, value: Any) -> None:
        try:
            with _ONE_AT_A_TIME:
                request = self._episodes[number].send(value)
        except StopIteration as end:
            self._end(number, end.value)
            return
        if isinstance(request, Prompt):
            self.asking[number] = request
        elif isinstance(request, Branch):
            branch = next(self._branch_numbers)
            self._episodes[branch] = request.episode
            self._advance(branch, None)
            self._advance(number, None)
        else:
            self._wait_for(number, request)

    def _end(self, number: int, result: T) -> None:
        del self._episodes[number]
        if number >= 0:
            del self._group_of[number]
            self.results[number] = result
            self._running -= 1
            self._unfinished.discard(number)

    def _wait_for(self, number: int, future: Future[Any]) -> None:
        self._waiting += 1
        future.add_done_callback(lambda done: self._ready.put((number, done)))
