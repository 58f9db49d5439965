"""This module schedules episodes of several turns on one key-value cache, which grows as they need it.

An episode's row is paused when its sample ends. It keeps its keys and values while the tools run, so that only what is
new in the next prompt is computed. An episode that has no row gets a free row as soon as it asks.

When the cache's budget is used up, episodes wait for rows in the order in which they asked. If no row is going
meanwhile, the rows that have been paused longest are taken from their episodes.
"""

import math
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from ftcli.data.packing import shared_prefix
from ftcli.forward.scorer import Scorer
from ftcli.generation.batching import CacheBudget
from ftcli.generation.decode_loop import LAG, REFILL_AT, Logits, decode, known_prefix
from ftcli.generation.decoder import Decoder, Resumed
from ftcli.generation.episodes import Episodes, SharedPrompt
from ftcli.generation.kv_cache import Capacity
from ftcli.generation.sampler import TokenSampler
from ftcli.generation.types import Ids, Prompt, SamplingParams

LINGER = 0.02  # seconds for more results once one has come and no row is going, so that they share a pass
PATIENCE = 0.2  # seconds that a paused row is kept for its tool, while other episodes have no row
_FIRST_PASS_WAIT = 1.0  # seconds at most, while episodes keep arriving, so that a group's prompt is computed once
_START_EVERY = 8  # steps, at the most
_GROWTH = 1.5  # a size that must grow is multiplied by this, if the budget allows
_EMPTY = Capacity(1, 1, 1, 1, 1)


def sample_turns(scorer: Scorer, episodes: Episodes[Any], params: SamplingParams, budget: CacheBudget) -> int:
    """Runs the episodes until those that are waited for have ended. Returns how many tokens were computed."""
    decoder = Decoder(scorer, _EMPTY, known_prefix(scorer, params))
    sampler = TokenSampler([], params, LAG.get(scorer.device.type, 0))
    decode(decoder, sampler, _Turns(episodes, decoder, sampler, budget))
    if params.chat_cache:
        params.chat_cache.prefix = decoder.known
    return decoder.computed_tokens


@dataclass
class _Turn:
    """A turn that has a row. Each turn is a sample with a new number."""

    episode: int
    ids: Ids  # its prompt; once it has ended, all the tokens that the row has computed
    ended_at: float | None = None  # when its episode was sent the sample


class _Turns:
    """This is the Scheduler for episodes."""

    keeps_rows = True

    def __init__(self, episodes: Episodes[Any], decoder: Decoder, sampler: TokenSampler, budget: CacheBudget) -> None:
        self._episodes = episodes
        self._decoder = decoder
        self._sampler = sampler
        self._budget = budget
        self._turns: dict[int, _Turn] = {}  # by sample
        self._steps = 0  # since rows were last started

    def __bool__(self) -> bool:
        return bool(self._episodes) or any(turn.ended_at is None for turn in self._turns.values())

    def start_rows(self) -> Logits | None:
        """Hands over the samples that have ended, and computes the prompts that are asked for, when that is due.

        If no row is going and none can start, it waits for a tool.
        """
        decoder = self._decoder
        self._hand_over()
        self._poll()
        if not self._episodes:  # the samples that are under way are finished, and the later turns wait
            return None
        ready = [sample for sample, turn in self._ended().items() if turn.episode in self._episodes.asking]
        self._steps += 1
        if decoder and self._steps < _START_EVERY and len(ready) < REFILL_AT * decoder.cache.capacity.rows:
            return None
        computed = self._extend(ready) or self._admit()
        if not computed:
            self._steps = 0
        if not computed and not decoder:
            self._episodes.poll(PATIENCE / 4 if self._episodes.asking else None, LINGER)
        return computed

    def _ended(self) -> dict[int, _Turn]:
        return {sample: turn for sample, turn in self._turns.items() if turn.ended_at is not None}

    def _hand_over(self) -> None:
        """Sends the episodes their finished samples."""
        if not self._decoder:  # no later token will push the lagging ones out
            self._sampler.read()
        for number in self._decoder.paused:
            turn = self._turns[number]
            if turn.ended_at is None and self._sampler.is_complete(number):
                sample = self._sampler.take(number)
                sample.routes = self._decoder.routes.take(number, len(turn.ids) + len(sample.ids))
                turn.ids = np.concatenate([turn.ids, np.array(sample.ids[:-1], np.int32)])
                turn.ended_at = time.monotonic()
                self._episodes.answer(turn.episode, sample)

    def _poll(self) -> None:
        """Advances the episodes whose tools have answered, and frees the rows of the episodes that have ended."""
        self._episodes.poll(0, 0 if self._decoder else LINGER)
        deadline = time.monotonic() + _FIRST_PASS_WAIT
        while not self._decoder.computed_tokens and time.monotonic() < deadline and self._episodes.poll(PATIENCE / 2):
            pass
        for sample, turn in self._ended().items():
            if self._episodes.has_ended(turn.episode):
                self._release(sample)

    def _release(self, sample: int) -> None:
        self._decoder.release(sample)
        del self._turns[sample]

    def _extend(self, ready: list[int]) -> Logits | None:
        """Computes the next prompts of paused rows. A row that cannot hold its prompt is freed."""
        decoder = self._decoder
        resumed = []
        for sample in ready:
            prompt = self._episodes.asking[self._turns[sample].episode]
            turn = Resumed(sample, sample, prompt.ids, shared_prefix(self._turns[sample].ids, prompt.ids[:-1]))
            needed = self._at_least(_EMPTY._replace(row_tokens=decoder.row_tokens_for(turn, prompt.max_tokens)))
            if needed == decoder.cache.capacity or self._budget.holds(needed):
                self._grow(needed)
                resumed.append(turn)
            else:
                self._release(sample)
        if not resumed:
            return None
        totals = accumulate(len(turn.ids) - turn.kept for turn in resumed)
        fitting = max(1, sum(total <= self._budget.prompts for total in totals))
        resumed = [
            turn._replace(sample=self._begin(self._turns.pop(turn.paused).episode)) for turn in resumed[:fitting]
        ]
        return [turn.sample for turn in resumed], decoder.extend(resumed)

    def _admit(self) -> Logits | None:
        """Computes the prompts of the episodes that have no row, as many as there is room for."""
        decoder = self._decoder
        seated = {turn.episode for turn in self._turns.values()}
        requests = self._episodes.shared_prompts(number for number in self._episodes.asking if number not in seated)
        if not requests:
            return None
        entering = self._make_room(requests)
        if not entering:
            return None
        place = decoder.free_places()[0]
        samples = [[self._begin(episode) for episode in request.episodes] for request in entering]
        logits = decoder.admit([request.prompt.ids for request in entering], samples)
        if "prefix_cache" in decoder.scorer.optimizations:  # later prompts probably begin as this one does
            first = entering[0].prompt.ids
            decoder.known = decoder.cache.as_prefix(first, place, prompt_tokens=len(first))
        return [sample for group in samples for sample in group], logits

    def _make_room(self, requests: list[SharedPrompt]) -> list[SharedPrompt]:
        """Sizes the cache for the first of the requests, and returns those that it has room for."""
        capacity = self._decoder.cache.capacity
        group = capacity.group
        if not self._turns:
            group = max(self._most_rows(request) for request in requests)
        entering: list[SharedPrompt] = []
        tokens = 0
        for request in _in_groups_of(group, requests):
            tokens += len(request.prompt.ids)
            if entering and tokens > self._budget.prompts:
                break
            if not self._fits([*entering, request], group):
                break
            entering.append(request)
        if not entering and not self._turns:  # a single sample is always tried
            entering = _in_groups_of(1, requests[:1])[:1]
        if entering and self._turns:
            self._grow(self._needed(entering, group))
        elif entering:
            self._decoder.resize(self._needed(entering, max(len(request.episodes) for request in entering)))
        return entering

    def _most_rows(self, request: SharedPrompt) -> int:
        """Returns how many of a prompt's samples the budget has room for."""
        prompt = request.prompt
        return max(1, min(len(request.episodes), (self._budget.cached - len(prompt.ids)) // prompt.max_tokens))

    def _fits(self, entering: list[SharedPrompt], group: int) -> bool:
        """Returns whether the requests fit beside the rows in use. If no row is going, it frees rows to that end."""
        while True:
            needed = self._needed(entering, group)
            if needed == self._decoder.cache.capacity or self._budget.holds(needed):
                return True
            now = time.monotonic()
            overdue = [sample for sample, turn in self._ended().items() if now - (turn.ended_at or now) >= PATIENCE]
            if self._decoder or not overdue:
                return False
            self._release(min(overdue, key=lambda sample: self._turns[sample].ended_at or now))

    def _needed(self, entering: list[SharedPrompt], group: int) -> Capacity:
        """Returns the capacity for these requests and the rows in use. An empty cache may shrink."""
        prompts: list[Prompt] = [request.prompt for request in entering]
        needed = Capacity(
            prompts=self._decoder.cache.capacity.prompts - len(self._decoder.free_places()) + len(prompts),
            group=group,
            rows=len(self._turns) + sum(len(prompt.seeds) for prompt in prompts),
            prompt_tokens=max(len(prompt.ids) for prompt in prompts),
            row_tokens=max(prompt.max_tokens for prompt in prompts),
        )
        return self._at_least(needed) if self._turns else needed

    def _at_least(self, needed: Capacity) -> Capacity:
        return Capacity(*map(max, needed, self._decoder.cache.capacity))

    def _grow(self, needed: Capacity) -> None:
        """Enlarges the cache to `needed`, and further if the budget allows, so that it is seldom copied."""
        capacity = self._decoder.cache.capacity
        if needed == capacity:
            return
        sizes = zip(needed, capacity, strict=True)
        roomy = Capacity(*(max(new, math.ceil(_GROWTH * old)) if new > old else old for new, old in sizes))
        self._decoder.resize(roomy if self._budget.holds(roomy) else needed)

    def _begin(self, episode: int) -> int:
        """Starts the sample that an episode asks for, and returns its number."""
        prompt = self._episodes.asking[episode]
        sample = len(self._sampler.samples)
        self._sampler.add(prompt)
        self._turns[sample] = _Turn(episode, prompt.ids)
        return sample


def _in_groups_of(size: int, requests: list[SharedPrompt]) -> list[SharedPrompt]:
    """Splits each request into requests for at most `size` samples, which is what a prompt in the cache can serve."""
    return [
        SharedPrompt(episodes[start : start + size], prompt.for_seeds(start, start + size))
        for episodes, prompt in requests
        for start in range(0, len(episodes), size)
    ]
