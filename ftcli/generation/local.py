"""Sampling in the training processes: deals the prompts to the ranks, and keeps the cache within their memory.

A sharded model is gathered once for a whole set of samples, if it fits. The ranks then sample without a word to one
another. Otherwise they go in lockstep, and its layers are gathered for every token.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import torch

from ftcli.engines.devices import free_gpu_memory
from ftcli.errors import TooLargeError, is_out_of_memory
from ftcli.forward.fused import lora as fused_lora
from ftcli.generation.batching import CACHE_BUDGETS, CACHE_SHARE, IDLE, CacheBudget, generation_batches
from ftcli.generation.decode_loop import LINGER, PATIENCE, Converse, KeepsTurns
from ftcli.generation.episodes import Episode, Episodes, dealt
from ftcli.generation.sampler import (
    Generate,
    GenerateAgrees,
    GenerationBatch,
    Method,
    Prompt,
    Sample,
    SamplingParams,
    can_use_cache,
    sample_with_cache,
    sample_with_generate,
    sample_without_cache,
)

if TYPE_CHECKING:
    from ftcli.training.runner import ModelRunner

T = TypeVar("T")
GATHERED_SHARE = 0.5  # of the free memory, at the most


class LocalSampler:
    """The Sampler for a model that is in memory."""

    def __init__(self, runner: "ModelRunner") -> None:
        self.runner = runner
        self.scorer = runner.scorer
        self.ranks = runner.ranks
        self._is_gathered = False
        self._halvings = 0  # how often sampling has run out of memory
        self._own_halvings = 0  # likewise in episodes, on this rank alone

    def __call__(self, prompts: Sequence[Prompt], settings: SamplingParams) -> list[list[Sample]]:
        """Each prompt's samples, on every rank."""
        with self._ready():
            samples = iter(self._sample(prompts, settings))
        return [list(islice(samples, len(prompt.seeds))) for prompt in prompts]

    def play(self, groups: Sequence[Sequence[Episode[T]]], settings: SamplingParams) -> list[T]:
        """Each episode's result, on every rank. A rank plays only its share of them."""
        episodes = Episodes(dealt(groups, self.ranks.rank, self.ranks.size))
        computed = 0
        with self._ready():
            if not self._is_in_lockstep and self._keeps_turns:
                computed = self.ranks.together(partial(self._converse, episodes, settings, self.room()))
            else:
                self._in_rounds(episodes, settings)
        return self.runner.from_all_ranks(episodes.results, computed)

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """Gathers the weights, and adds an adapter into them, where each is possible."""
        runner = self.runner
        self.scorer.eval()
        sharding = runner.sharding if runner.sharding and self._fits(runner.sharding.whole_bytes) else None
        may_merge = self.scorer.compute_dtype == torch.float32 and not runner.lockstep
        with (
            torch.no_grad(),
            sharding.gathered() if sharding else nullcontext(),
            fused_lora.merged(self.scorer.model) if may_merge else nullcontext(),
            self.scorer.images.tower.sampling(alone=sharding is not None) if self.scorer.images else nullcontext(),
        ):
            self._is_gathered = sharding is not None
            yield

    def _fits(self, size: int) -> bool:
        return size <= GATHERED_SHARE * self._free_bytes()

    @property
    def _is_in_lockstep(self) -> bool:
        return self.runner.lockstep and not self._is_gathered

    def _run(self, job: Any) -> Any:
        return (self.scorer if self._is_gathered else self.runner.score)(job)

    @cached_property
    def method(self) -> Method:
        """The fastest that gives this model's own distribution."""
        if can_use_cache(self.scorer):
            return sample_with_cache
        if self.scorer.images:
            self.runner.warn("This model cannot use our cache, so sampling about images has none, and is slow")
            return sample_without_cache
        if all(self.ranks.gather(self._run(GenerateAgrees()))):
            return sample_with_generate
        self.runner.warn(
            "transformers' generate disagrees with this model's forward pass, so sampling has no cache, and is slow"
        )
        return sample_without_cache

    @cached_property
    def _keeps_turns(self) -> bool:
        """A token mixer's state cannot be paused."""
        if not can_use_cache(self.scorer) or self.scorer.mixers.modules:
            return False
        if not (agrees := all(self.ranks.gather(self._run(KeepsTurns())))):
            self.runner.warn("This model's cache cannot be kept between turns, so each turn's prompt is computed again")
        return agrees

    def room(self) -> CacheBudget:
        """On a GPU the cache gets a share of the memory that is free now."""
        tokens = CACHE_BUDGETS * self.runner.packer.budget
        if not can_use_cache(self.scorer):
            return CacheBudget(tokens, tokens)
        token_bytes = self.scorer.cached_token_bytes()
        state = self.scorer.state_bytes // token_bytes
        if self.scorer.device.type != "cuda":
            return CacheBudget(tokens, tokens, state)
        return CacheBudget(max(0, int(CACHE_SHARE * self._free_bytes() / token_bytes)), tokens, state)

    def _free_bytes(self) -> int:
        """On the rank that has least."""
        device = self.scorer.device
        if device.type != "cuda":
            return min(self.ranks.gather(psutil.virtual_memory().available // self.ranks.size))
        free = free_gpu_memory(device)
        if self.runner.capacity:
            free = min(free, self.runner.capacity - torch.cuda.memory_allocated(device))
        return min(self.ranks.gather(free))

    def _batches(
        self, prompts: Sequence[Prompt], room: CacheBudget, ranks: int, halvings: int
    ) -> list[list[GenerationBatch]]:
        smaller = CacheBudget(room.cached >> halvings, room.prompts >> halvings, room.state)
        refills = self.scorer.path.carries_prefixes  # or each refill would compute what the prompts share again
        return generation_batches(prompts, ranks, smaller, can_use_cache(self.scorer), refills)

    def _more_halvings(self, prompts: Sequence[Prompt], room: CacheBudget, ranks: int, halvings: int) -> int:
        """After running out of memory: the fewest that give more generation batches."""
        before = sum(map(len, self._batches(prompts, room, ranks, halvings)))
        for more in range(halvings + 1, 40):
            if len(batches := [one for own in self._batches(prompts, room, ranks, more) for one in own]) > before:
                rows = max(batch.capacity.rows for batch in batches)
                self.runner.warn(f"Out of memory: going on with at most {rows:,} samples at a time")
                return more
        tokens = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
        raise TooLargeError(f"a sample does not fit even alone, with {tokens:,} tokens")

    def _sample(self, prompts: Sequence[Prompt], settings: SamplingParams) -> list[Sample]:
        """Prompt after prompt."""
        method = self.method
        sizes = prompts, self.room(), self.ranks.size

        def attempt() -> tuple[dict[int, Any], int]:
            return self._own_samples(method, self._batches(*sizes, self._halvings), settings)

        while not (done := self.runner.fits_everywhere(attempt)):
            self._halvings = self._more_halvings(*sizes, self._halvings)
        return self.runner.from_all_ranks(*done[0])

    def _own_samples(
        self, method: Method, by_rank: list[list[GenerationBatch]], settings: SamplingParams
    ) -> tuple[dict[int, Any], int]:
        own = dict[int, Any]()
        tokens = 0
        batches = by_rank[self.ranks.rank]
        for batch in batches + [IDLE] * (max(map(len, by_rank)) - len(batches)) * self._is_in_lockstep:
            samples, computed = self._run(Generate(method, batch, settings, self._any_rank))
            own.update(zip(batch.slots, samples, strict=False))
            tokens += computed * bool(batch.slots)
        return own, tokens

    def _any_rank(self, has_rows_left: bool) -> bool:
        return any(self.ranks.gather(has_rows_left)) if self._is_in_lockstep else has_rows_left

    def _converse(self, episodes: Episodes[Any], settings: SamplingParams, room: CacheBudget) -> int:
        """This rank's episodes, a generation batch at a time. Returns the tokens that were computed."""
        computed = 0
        while episodes:
            episodes.poll(0 if episodes.asking else None, PATIENCE if not computed else LINGER)
            prompts, numbers = episodes.grouped()
            if not prompts:
                continue
            batch = self._batches(prompts, room, 1, self._own_halvings)[0][0]
            batch = batch._replace(slots=[numbers[slot] for slot in batch.slots])
            try:
                computed += self._run(Converse(episodes, batch, settings, room.prompts >> self._own_halvings))
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # only now, when the exception no longer holds the cache
            self._own_halvings = self._more_halvings(prompts, room, 1, self._own_halvings)
        return computed

    def _in_rounds(self, episodes: Episodes[Any], settings: SamplingParams) -> None:
        """Without a kept cache. Each round, all ranks sample all that is asked for. A slow tool misses the round."""
        while any(self.ranks.gather(bool(episodes))):
            self.ranks.together(partial(episodes.poll, PATIENCE, PATIENCE))
            prompts, numbers = episodes.grouped()
            asked = self.ranks.gather(prompts)
            if not any(asked):
                continue
            samples = self._sample([prompt for own in asked for prompt in own], settings)
            first = sum(len(prompt.seeds) for own in asked[: self.ranks.rank] for prompt in own)
            self.ranks.together(partial(episodes.answer, dict(zip(numbers, samples[first:], strict=False))))
