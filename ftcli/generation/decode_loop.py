"""Sampling episodes turn after turn, with each one's keys and values kept in between.

A row whose turn has ended is paused while its tools run, and the other rows go on. Then only what is new in its next
prompt is computed. An episode that loses its row still asks for its turn, and gets it in a later generation batch.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from ftcli.data.packing import shared_prefix
from ftcli.forward.decoder import Decoder, Resumed
from ftcli.forward.scorer import Scorer
from ftcli.generation.episodes import Episode, Episodes
from ftcli.generation.sampler import (
    LAG,
    REFILL_AT,
    GenerationBatch,
    Prompt,
    Sample,
    SamplingParams,
    TokenSampler,
    Waiting,
    draws_alike,
    sample_with_cache,
)
from ftcli.recipe.sampling import Sampling

PATIENCE = 1.0  # seconds that slow tools are waited for, while there is other work
LINGER = 0.05  # seconds for more results once one has come and no row is going, so that they share a pass
REWRITTEN = 32  # tokens of a prompt's end that a template may rewrite, with the row still having room
_EXTEND_EVERY = 8  # steps, at the most


@dataclass(frozen=True)
class Converse:
    """The Scorer's job of taking a generation batch's episodes as far as it can. It gives the tokens computed."""

    episodes: Episodes[Any]
    batch: GenerationBatch  # whose slots are the episodes' numbers
    settings: SamplingParams
    pass_tokens: int  # the most that are computed at once

    def run(self, scorer: Scorer) -> int:
        return _Conversations(self, scorer).run()


class _Conversations:
    """Each turn is a sample with a number of its own."""

    def __init__(self, job: Converse, scorer: Scorer) -> None:
        prompts = job.batch.prompts
        spare = min(REWRITTEN, *(len(prompt.ids) - 1 for prompt in prompts))
        capacity = job.batch.capacity._replace(own_tokens=job.batch.capacity.own_tokens + spare)
        self.job = job
        self.episodes = job.episodes
        self.chat_cache = job.settings.chat_cache if scorer.path.carries_prefixes else None
        self.decoder = Decoder(scorer, capacity, self.chat_cache.cache if self.chat_cache else None)
        self.waiting = Waiting(prompts, self.decoder)
        self.draws = TokenSampler(prompts, job.settings, LAG.get(scorer.device.type, 0))
        self.episode_of = list(job.batch.slots)  # by sample
        self.prompt_of = [prompt.ids for prompt in prompts for _ in prompt.seeds]
        self.handed_over: set[int] = set()  # the samples that their episodes have been sent
        self.steps = 0  # since rows were last extended

    def run(self) -> int:
        decoder = self.decoder
        while self.waiting or decoder or decoder.paused:
            ready = self._ready()
            if drawing := self.waiting.admit() or self._extend(ready) or (decoder.step() if decoder else None):
                rows, logits = drawing
                decoder.feed(self.draws.draw(logits, rows), self.draws.is_going, pauses=True)
                self.steps += 1
            elif decoder.paused:
                self._wait()
        if self.chat_cache and len(self.job.batch.slots) == 1:
            self.chat_cache.cache = decoder.cache.as_prefix(self.prompt_of[0], 0, len(self.prompt_of[0]))
        return decoder.computed_tokens

    def _ready(self) -> list[int]:
        """Hands over the turns that have ended. Returns the paused samples whose episodes ask for another."""
        if not self.decoder:
            self.draws.read()
        for sample in self.decoder.paused:
            if sample not in self.handed_over and self.draws.is_whole(sample):
                self.handed_over.add(sample)
                self.episodes.answer({self.episode_of[sample]: self.draws.samples[sample]})
        self.episodes.poll(0, 0 if self.decoder else LINGER)
        ready = []
        for sample in filter(self.handed_over.__contains__, self.decoder.paused):
            if self.episode_of[sample] in self.episodes.results:
                self.decoder.release(sample)
            elif self.episode_of[sample] in self.episodes.asking:
                ready.append(sample)
        return ready

    def _extend(self, ready: list[int]) -> tuple[list[int], Tensor] | None:
        """A pass over their next prompts holds up the rows that are going, so it waits until it is worth that."""
        decoder = self.decoder
        are_many = len(ready) >= REFILL_AT * decoder.cache.capacity.rows
        if not ready or (decoder and self.steps < _EXTEND_EVERY and not are_many):
            return None
        turns = []
        for turn in map(self._next_turn, ready):
            if decoder.has_room(turn, self.episodes.asking[self.episode_of[turn.paused]].max_tokens):
                turns.append(turn)
            else:
                decoder.release(turn.paused)
        fitting = sum(total <= self.job.pass_tokens for total in accumulate(len(t.ids) - t.kept for t in turns))
        turns = [self._numbered(turn) for turn in turns[: max(1, fitting)]]
        self.steps = 0
        return ([turn.sample for turn in turns], decoder.extend(turns)) if turns else None

    def _next_turn(self, sample: int) -> Resumed:
        ids = self.episodes.asking[self.episode_of[sample]].ids
        computed = np.concatenate([self.prompt_of[sample], np.array(self.draws.samples[sample].ids[:-1], np.int32)])
        return Resumed(sample, sample, ids, shared_prefix(computed, ids[:-1]))

    def _numbered(self, turn: Resumed) -> Resumed:
        episode = self.episode_of[turn.paused]
        self.draws.add(self.episodes.asking[episode])
        self.episode_of.append(episode)
        self.prompt_of.append(turn.ids)
        return turn._replace(sample=len(self.episode_of) - 1)

    def _wait(self) -> None:
        """Every row is paused. If their tools are slow and other episodes ask for rows, they give theirs up."""
        if not self.episodes.poll(PATIENCE, LINGER) and self.episodes.asking:
            for sample in self.decoder.paused:
                self.decoder.release(sample)


@dataclass(frozen=True)
class KeepsTurns:
    """The Scorer's job of seeing whether a second turn from the kept cache is as it would be from a new one."""

    def run(self, scorer: Scorer) -> bool:
        forced = [[30, 31, 32]] * 2
        settings = SamplingParams(Sampling(max_new_tokens=3), stop_ids=(), forced=forced)
        first = Prompt(np.arange(10, 22, dtype=np.int32), [(0,)], 3)
        second = first._replace(ids=np.array([*first.ids, *forced[0], 40, 41, 42, 43], np.int32))

        def two_turns() -> Episode[Sample]:
            yield first
            sample: Sample = yield second
            return sample

        def with_kept_cache() -> list[Sample]:
            episodes = Episodes({0: two_turns()})
            episodes.poll()
            Converse(episodes, GenerationBatch([first], [0]), settings, len(second.ids)).run(scorer)
            return [episodes.results[0]]

        expected, _ = sample_with_cache(scorer, GenerationBatch([second], []), settings, bool)
        return draws_alike(scorer, expected, with_kept_cache)
