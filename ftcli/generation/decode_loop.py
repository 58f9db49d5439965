"""This module has the one loop that samples with our key-value cache, and uses it for a generation batch.

Each pass either starts rows or takes a step in the rows that are going. Then it draws a token for each row that the
pass gave logits for. A Scheduler decides when rows start. turn_scheduler.py has the Scheduler for several turns.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Protocol

import numpy as np
from torch import Tensor

from ftcli.data.packing import shared_prefix
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.scorer import Scorer
from ftcli.generation.batching import GenerationBatch
from ftcli.generation.decoder import Decoder
from ftcli.generation.sampler import AnyRank, TokenSampler
from ftcli.generation.types import Prompt, Sample, SamplingParams

LAG = {"cuda": 1}  # by device: how many tokens are queued before the one before them is read
REFILL_AT = 1 / 4  # of the rows can start: a pass over new prompts holds up the rows that are going

Logits = tuple[list[int], Tensor]  # the samples that a pass gave logits for, and those logits


class Scheduler(Protocol):
    """A scheduler gives a decoder's rows their prompts."""

    keeps_rows: bool  # a row whose sample has ended is paused, and not freed

    def __bool__(self) -> bool:
        """Returns whether there is work left, besides the rows that are going."""

    def start_rows(self) -> Logits | None:
        """Runs a pass that starts some rows, if one is due."""


def decode(decoder: Decoder, sampler: TokenSampler, scheduler: Scheduler, any_rank: AnyRank = bool) -> None:
    """Draws tokens until no row is going and the scheduler has no work. Call it within the Scorer's forward pass."""
    while any_rank(bool(decoder or scheduler)):
        if not (decoder or scheduler):
            decoder.idle()
            continue
        computed = scheduler.start_rows()
        if not computed and decoder:
            computed = decoder.step()
        if computed:
            rows, logits = computed
            decoder.feed(sampler.draw(logits, rows), sampler.is_going, pauses=scheduler.keeps_rows)
    sampler.read()


def known_prefix(scorer: Scorer, params: SamplingParams) -> PrefixCache | None:
    """Returns the keys and values that are left from a conversation's last turn, if there are any to use."""
    if params.chat_cache and "prefix_cache" in scorer.optimizations:
        return params.chat_cache.prefix
    return None


def sample_with_cache(
    scorer: Scorer, batch: GenerationBatch, params: SamplingParams, any_rank: AnyRank = bool
) -> tuple[list[Sample], int]:
    """Returns the batch's samples, prompt after prompt, and how many tokens were computed."""
    prompts = batch.prompts
    decoder = Decoder(scorer, batch.capacity, known_prefix(scorer, params))
    sampler = TokenSampler(prompts, params, LAG.get(scorer.device.type, 0))
    decode(decoder, sampler, _WaitingPrompts(prompts, decoder), any_rank)

    samples = sampler.samples
    prompt_lengths = [len(prompt.ids) for prompt in prompts for _ in prompt.seeds]
    for number, sample in enumerate(samples):
        sample.routes = decoder.routes.take(number, prompt_lengths[number] + len(sample.ids))
    if params.chat_cache and len(samples) == 1 and "prefix_cache" in scorer.optimizations:
        ids = np.array([*prompts[0].ids, *samples[0].ids[:-1]], np.int32)  # the last token was never computed
        params.chat_cache.prefix = decoder.cache.as_prefix(ids, place=0, prompt_tokens=prompt_lengths[0])
    return samples, decoder.computed_tokens


class _WaitingPrompts:
    """This queues the prompts of a generation batch that have no rows yet."""

    keeps_rows = False

    def __init__(self, prompts: Sequence[Prompt], decoder: Decoder) -> None:
        bounds = pairwise(accumulate((len(prompt.seeds) for prompt in prompts), initial=0))
        self._groups = deque((prompt.ids, range(*bound)) for prompt, bound in zip(prompts, bounds, strict=True))
        self._decoder = decoder

    def __bool__(self) -> bool:
        return bool(self._groups)

    def start_rows(self) -> Logits | None:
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
        are_many = bool(totals) and totals[-1] >= REFILL_AT * decoder.cache.capacity.rows
        are_all = len(totals) == len(self._groups)
        if decoder and not (are_many or are_all):  # the rows that are going would be held up for little
            return 0
        return len(totals)
