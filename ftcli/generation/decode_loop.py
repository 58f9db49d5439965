"""This module has the one loop that samples a generation batch with our key-value cache.

Each pass does one of three things: it admits waiting prompts to free rows, extends paused rows with their next prompts,
or takes a step in the rows that are going. Then it draws a token for each row that the pass gave logits for.

Only multi-turn episodes pause. Such a row keeps its keys and values while its tools run, so that only what is new in
its next prompt is computed. An episode that loses its row still asks for its turn, and gets it in a later batch.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ftcli.data.packing import shared_prefix
from ftcli.forward.scorer import Scorer
from ftcli.generation.batching import GenerationBatch
from ftcli.generation.decoder import Decoder, Resumed
from ftcli.generation.episodes import Episodes
from ftcli.generation.sampler import AnyRank, TokenSampler
from ftcli.generation.types import Prompt, Sample, SamplingParams

LAG = {"cuda": 1}  # by device: how many tokens are queued before the one before them is read
PATIENCE = 1.0  # seconds that slow tools are waited for, while there is other work
LINGER = 0.05  # seconds for more results once one has come and no row is going, so that they share a pass
_REFILL_AT = 1 / 4  # of the rows are free: a pass over new prompts holds up the rows that are going
_REWRITTEN = 32  # tokens of a prompt's end that a template may rewrite, with the row still having space
_EXTEND_EVERY = 8  # steps, at the most

_Logits = tuple[list[int], Tensor]  # the samples that a pass gave logits for, and those logits


def sample_with_cache(
    scorer: Scorer,
    batch: GenerationBatch,
    params: SamplingParams,
    any_rank: AnyRank = bool,
    episodes: Episodes[Any] | None = None,
    max_pass_tokens: int = 0,
) -> tuple[list[Sample], int]:
    """Returns the batch's samples, prompt after prompt, and how many tokens were computed.

    With `episodes`, whose numbers are the batch's slots, it also sends them their samples and draws their later turns.
    A pass then adds at most `max_pass_tokens` to the paused rows. Call it only within the Scorer's forward pass.
    """
    prompts = batch.prompts
    capacity = batch.capacity
    if episodes:
        spare = min(_REWRITTEN, *(len(prompt.ids) - 1 for prompt in prompts))
        capacity = capacity._replace(row_tokens=capacity.row_tokens + spare)
    chat_cache = params.chat_cache if "prefix_cache" in scorer.optimizations else None
    decoder = Decoder(scorer, capacity, chat_cache.prefix if chat_cache else None)
    sampler = TokenSampler(prompts, params, LAG.get(scorer.device.type, 0))
    waiting = _WaitingPrompts(prompts, decoder)
    turns = _LaterTurns(episodes, batch, decoder, sampler, max_pass_tokens) if episodes else None

    def has_rows() -> bool:
        return bool(waiting or decoder or decoder.paused)

    while any_rank(has_rows()):
        if not has_rows():
            decoder.idle()
            continue
        if turns:
            turns.hand_over()
        computed = waiting.admit() or (turns and turns.extend())
        if not computed and decoder:
            computed = decoder.step()
        if computed:
            rows, logits = computed
            decoder.feed(sampler.draw(logits, rows), sampler.is_going, pauses=bool(turns))
        if turns:
            turns.end_pass(has_drawn=bool(computed))
    sampler.read()

    if chat_cache and len(prompts) == len(prompts[0].seeds) == 1:
        ids = prompts[0].ids
        if not turns:  # later turns may have overwritten the row. The last token was drawn, and never computed
            ids = np.array([*ids, *sampler.samples[0].ids[:-1]], np.int32)
        chat_cache.prefix = decoder.cache.as_prefix(ids, place=0, prompt_tokens=len(prompts[0].ids))
    return sampler.samples, decoder.computed_tokens


class _WaitingPrompts:
    """This queues the prompts of a generation batch that have no rows yet."""

    def __init__(self, prompts: Sequence[Prompt], decoder: Decoder) -> None:
        bounds = pairwise(accumulate((len(prompt.seeds) for prompt in prompts), initial=0))
        self._groups = deque((prompt.ids, range(*bound)) for prompt, bound in zip(prompts, bounds, strict=True))
        self._decoder = decoder

    def __bool__(self) -> bool:
        return bool(self._groups)

    def admit(self) -> _Logits | None:
        """Computes the prompts that there are free rows for, if a pass over them is worth it."""
        decoder = self._decoder
        entering = [self._groups.popleft() for _ in range(self._count_to_admit())]
        if not entering:
            return None
        is_first_pass = not decoder.computed_tokens
        logits = decoder.admit([ids for ids, _ in entering], [group for _, group in entering])
        # What the waiting prompts share with this one is not computed again.
        if is_first_pass and self and "prefix_cache" in decoder.scorer.optimizations:
            first = entering[0][0]
            length = max(shared_prefix(first, ids) for ids, _ in self._groups)
            decoder.known = decoder.cache.as_prefix(first[:length], place=0, prompt_tokens=length)
        return [row for _, group in entering for row in group], logits

    def _count_to_admit(self) -> int:
        if not self:
            return 0
        decoder = self._decoder
        candidates = islice(self._groups, len(decoder.free_places()))
        totals = [rows for rows in accumulate(len(group) for _, group in candidates) if rows <= decoder.free_rows]
        are_many = bool(totals) and totals[-1] >= _REFILL_AT * decoder.cache.capacity.rows
        are_all = len(totals) == len(self._groups)
        if decoder and not (are_many or are_all):  # the rows that are going would be held up for little
            return 0
        return len(totals)


class _LaterTurns:
    """This takes paused rows into their episodes' next turns. Each turn is a sample with a new number."""

    def __init__(
        self,
        episodes: Episodes[Any],
        batch: GenerationBatch,
        decoder: Decoder,
        sampler: TokenSampler,
        max_pass_tokens: int,
    ) -> None:
        self._episodes = episodes
        self._decoder = decoder
        self._sampler = sampler
        self._max_pass_tokens = max_pass_tokens
        self._episode_of = list(batch.slots)  # by sample
        self._prompt_of = [prompt.ids for prompt in batch.prompts for _ in prompt.seeds]
        self._handed_over: set[int] = set()  # the samples that their episodes have been sent
        self._ready: list[int] = []  # the paused samples whose episodes ask for another turn
        self._passes = 0  # since rows were last extended

    def hand_over(self) -> None:
        """Sends the episodes their finished samples, and frees the rows of the episodes that have ended."""
        decoder = self._decoder
        if not decoder:  # no later token will push the lagging ones out
            self._sampler.read()
        for sample in decoder.paused:
            if sample not in self._handed_over and self._sampler.is_complete(sample):
                self._handed_over.add(sample)
                self._episodes.answer(self._episode_of[sample], self._sampler.samples[sample])
        self._episodes.poll(timeout=0, linger=0 if decoder else LINGER)
        self._ready = []
        for sample in decoder.paused:
            if sample not in self._handed_over:
                continue
            if self._episode_of[sample] in self._episodes.results:
                decoder.release(sample)
            elif self._episode_of[sample] in self._episodes.asking:
                self._ready.append(sample)

    def extend(self) -> _Logits | None:
        """Computes the next prompts of the ready rows. That holds up the others, so it waits until it is worth it."""
        decoder = self._decoder
        are_many = len(self._ready) >= _REFILL_AT * decoder.cache.capacity.rows
        if not self._ready or (decoder and self._passes < _EXTEND_EVERY and not are_many):
            return None
        self._passes = 0
        turns = []
        for sample in self._ready:
            prompt = self._episodes.asking[self._episode_of[sample]]
            drawn = np.array(self._sampler.samples[sample].ids[:-1], np.int32)
            cached = np.concatenate([self._prompt_of[sample], drawn])
            turn = Resumed(sample, sample, prompt.ids, shared_prefix(cached, prompt.ids[:-1]))
            if decoder.has_space(turn, prompt.max_tokens):
                turns.append(turn)
            else:
                decoder.release(sample)
        if not turns:
            return None
        totals = accumulate(len(turn.ids) - turn.kept for turn in turns)
        fitting = sum(total <= self._max_pass_tokens for total in totals)
        turns = [self._start_sample(turn) for turn in turns[: max(1, fitting)]]
        return [turn.sample for turn in turns], decoder.extend(turns)

    def end_pass(self, has_drawn: bool) -> None:
        """Waits for tools if every row is paused. If they are slow and other episodes ask for rows, frees the rows."""
        if has_drawn:
            self._passes += 1
        elif self._decoder.paused and not self._episodes.poll(PATIENCE, LINGER) and self._episodes.asking:
            for sample in self._decoder.paused:
                self._decoder.release(sample)

    def _start_sample(self, turn: Resumed) -> Resumed:
        """Returns the turn with the number of a new sample."""
        episode = self._episode_of[turn.paused]
        self._sampler.add(self._episodes.asking[episode])
        self._episode_of.append(episode)
        self._prompt_of.append(turn.ids)
        return turn._replace(sample=len(self._episode_of) - 1)
