"""Rollouts of several turns, each written as a generator, and what keeps many of them going at once.

An episode yields a Prompt with one seed, and is sent the Sample. Or it yields a Future, such as a tool's call, and is
sent the result. Meanwhile the others go on. All their own code runs in one thread, so it needs no locks.
"""

import queue
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from ftcli.generation.sampler import Prompt, Sample

T = TypeVar("T")
Episode: TypeAlias = Generator[Prompt | Future[Any], Any, T]
AT_ONCE = 512  # episodes on a rank, since each may hold a process and a connection


def dealt(groups: Sequence[Sequence[T]], rank: int, ranks: int) -> dict[int, T]:
    """A rank's share, by their numbers among all. A group stays whole, since its members share a prompt."""
    owned = [(member, turn % ranks) for turn, group in enumerate(groups) for member in group]
    return {number: member for number, (member, owner) in enumerate(owned) if owner == rank}


class Episodes(Generic[T]):
    """Episodes by their numbers. Each is yet to start, asks for a sample, waits for a Future, or has its result."""

    def __init__(self, episodes: dict[int, Episode[T]]) -> None:
        self.asking: dict[int, Prompt] = {}
        self.results: dict[int, T] = {}
        self._episodes = episodes
        self._unstarted = deque(episodes)
        self._waiting = 0
        self._ready: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()

    def __bool__(self) -> bool:
        """Whether any has no result yet."""
        return len(self.results) < len(self._episodes)

    def answer(self, samples: dict[int, Sample]) -> None:
        """Sends these episodes the samples that they asked for."""
        for number, sample in samples.items():
            del self.asking[number]
            self._advance(number, sample)

    def answer_later(self, number: int, sample: Future[Sample]) -> None:
        del self.asking[number]
        self._wait_for(number, sample)

    def poll(self, seconds: float | None = 0, linger: float = 0) -> bool:
        """Advances those whose Futures are done, and says whether there were any.

        It waits `seconds` for the first, and then `linger` for the rest.
        """
        while self._unstarted and len(self.asking) + self._waiting < AT_ONCE:
            self._advance(self._unstarted.popleft(), None)
            seconds = 0 if self.asking else seconds
        deadline = None
        with suppress(queue.Empty):
            while self._waiting:
                number, future = self._ready.get(timeout=seconds)
                self._waiting -= 1
                self._advance(number, future.result())
                deadline = deadline or time.monotonic() + linger
                seconds = max(0, deadline - time.monotonic())
        return deadline is not None

    def _advance(self, number: int, value: Any) -> None:
        try:
            wanted = self._episodes[number].send(value)
        except StopIteration as end:
            self.results[number] = end.value
            return
        if isinstance(wanted, Prompt):
            self.asking[number] = wanted
        else:
            self._wait_for(number, wanted)

    def _wait_for(self, number: int, future: Future[Any]) -> None:
        self._waiting += 1
        future.add_done_callback(lambda done: self._ready.put((number, done)))

    def grouped(self) -> tuple[list[Prompt], list[int]]:
        """What is asked for, with equal prompts as one; and the episode that each of their samples is for."""
        alike: dict[tuple[bytes, int], list[int]] = {}
        for number, prompt in sorted(self.asking.items()):
            alike.setdefault((prompt.ids.tobytes(), prompt.max_tokens), []).append(number)
        seeds = ([self.asking[number].seeds[0] for number in group] for group in alike.values())
        prompts = [self.asking[group[0]]._replace(seeds=own) for group, own in zip(alike.values(), seeds, strict=True)]
        return prompts, [number for group in alike.values() for number in group]
