"""This module samples in the training processes: it assigns prompts to the ranks, and keeps the cache within memory.

A sharded model is gathered once for a whole set of samples, if it fits. The ranks then sample without communicating.
Otherwise they go in lockstep, and the model's layers are gathered for every token.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from ftcli.engines.devices import free_gpu_memory
from ftcli.errors import TooLargeError, is_out_of_memory
from ftcli.forward.fused import lora as fused_lora
from ftcli.generation.batching import CACHE_BUDGETS, CACHE_SHARE, CacheBudget, GenerationBatch, generation_batches
from ftcli.generation.decode_loop import sample_with_cache
from ftcli.generation.decoder import measure_cache
from ftcli.generation.episodes import Episodes, SharedPrompt
from ftcli.generation.sampler import Method, sample_with_generate, sample_without_cache
from ftcli.generation.turn_scheduler import LINGER, sample_turns
from ftcli.generation.types import Episode, Prompt, Sample, SamplingParams
from ftcli.training.runner import ModelRunner

T = TypeVar("T")
GATHERED_SHARE = 0.5  # of the free memory, at the most
_IDLE = GenerationBatch([Prompt(np.zeros(1, np.int32), [(0,)], 1)], [])  # keeps a rank in lockstep with busier ones


class LocalGenerator:
    """This is the TextGenerator for a model that is in memory. Keep one for each model, since it learns what fits."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.scorer = runner.scorer
        self.ranks = runner.ranks
        self._is_gathered = False
        self._halvings = 0  # of the cache budget, after running out of memory; the same on every rank
        self._local_halvings = 0  # likewise where rows are kept between turns, and this rank works alone
        self._weights_step = 0
        self._latest: tuple[SamplingParams, Episodes[Any]] | None = None

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        """Queues the episodes. They run while they, or any others with the same settings, are waited for."""
        if self._latest is None or self._latest[0] != params:
            self._latest = params, Episodes((), self.ranks.rank, self.ranks.size, all_at_once=not params.multi_turn)
        episodes = self._latest[1]
        return cache(partial(self._results, episodes, episodes.add(groups), params))

    def _results(self, episodes: Episodes[T], numbers: range, params: SamplingParams) -> list[T]:
        """Runs the episodes until those with these numbers have ended, and returns their results."""
        episodes.want(numbers)
        episodes.weights_step = self._weights_step
        computed = 0
        try:
            if any(self.ranks.gather(bool(episodes))):
                computed = self._run(episodes, params)
        except BaseException:  # what is left of them must not run with the next episodes, as after Ctrl-C in a chat
            self._latest = None
            raise
        return self.runner.from_all_ranks(episodes.take_results(numbers), computed)

    def _run(self, episodes: Episodes[Any], params: SamplingParams) -> int:
        """Returns the tokens that this rank has computed, unless they are counted already."""
        with self._sampling_mode():
            if params.multi_turn and not self._is_in_lockstep and "kv_reuse" in self.scorer.optimizations:
                return self.ranks.together(partial(self._run_keeping_rows, episodes, params, self.cache_budget()))
            self._run_in_rounds(episodes, params)
        return 0

    def sync_weights(self, step: int) -> None:
        """Only notes the step, because it samples from the very model that trains."""
        self._weights_step = step

    def metrics(self) -> dict[str, float]:
        return {}

    @cached_property
    def method(self) -> Method:
        """Returns the fastest way to sample that gives this model's own distribution."""
        if self._has_cache:
            return sample_with_cache
        if "stock_generate" in self.scorer.optimizations:
            return sample_with_generate
        self.runner.warn("Sampling is slow: this model suits neither ftcli's cache nor transformers' generate")
        return sample_without_cache

    @property
    def _has_cache(self) -> bool:
        return "kv_cache" in self.scorer.optimizations

    @cached_property
    def _cache_sizes(self) -> tuple[int, int]:
        return self._with_weights(measure_cache)  # type: ignore[no-any-return]

    def cache_budget(self) -> CacheBudget:
        """Returns how many tokens a generation batch may have. On a GPU, that depends on the memory that is free."""
        tokens = CACHE_BUDGETS * self.runner.packer.budget
        if not self._has_cache:
            return CacheBudget(tokens, tokens)
        token_bytes, state_bytes = self._cache_sizes
        state = state_bytes // token_bytes
        if self.scorer.device.type != "cuda":
            return CacheBudget(tokens, tokens, state)
        return CacheBudget(max(0, int(CACHE_SHARE * self._free_bytes() / token_bytes)), tokens, state)

    def _run_in_rounds(self, episodes: Episodes[Any], params: SamplingParams) -> None:
        """Runs the episodes a turn at a time, with no cache kept in between. Plain prompts take one round.

        In each round the ranks pool what is asked for, and share it out by length. A slow tool misses the round.
        """

        def answer(numbers: list[int], samples: list[Sample]) -> None:
            for number, sample in zip(numbers, samples, strict=True):
                if number in episodes.asking:  # the others are on other ranks
                    episodes.answer(number, sample)

        while any(self.ranks.gather(bool(episodes))):
            self.ranks.together(partial(episodes.poll, LINGER, LINGER))
            pooled = episodes.shared_prompts(sorted(episodes.asking))
            if self.ranks.size > 1:  # overrides hold functions, which cannot be sent to another rank
                local = [SharedPrompt(numbers, prompt._replace(overrides=())) for numbers, prompt in pooled]
                pooled = [shared for of_rank in self.ranks.gather(local) for shared in of_rank]
            if not pooled:
                continue
            pooled.sort(key=lambda shared: shared.episodes)
            samples = self._sample([shared.prompt for shared in pooled], params)
            self.ranks.together(partial(answer, [number for shared in pooled for number in shared.episodes], samples))

    def _sample(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Sample]:
        """Returns the prompts' samples in order, on every rank. If any rank runs out of memory, all begin again."""
        method = self.method
        budget = self.cache_budget()

        def sample_local_batches() -> tuple[dict[int, Sample], int]:
            by_rank = self._batches(prompts, budget.halved(self._halvings))
            batches = by_rank[self.ranks.rank]
            if self._is_in_lockstep:
                batches = batches + [_IDLE] * (max(map(len, by_rank)) - len(batches))
            by_slot: dict[int, Sample] = {}
            tokens = 0
            for batch in batches:
                samples, computed = self._with_weights(method, batch, params, self._any_rank)
                if batch is not _IDLE:
                    by_slot.update(zip(batch.slots, samples, strict=True))
                    tokens += computed
            return by_slot, tokens

        while True:
            done = self.runner.fits_everywhere(sample_local_batches)
            if done:
                return self.runner.from_all_ranks(*done[0])
            self._halvings = self._more_halvings(prompts, budget)

    def _run_keeping_rows(self, episodes: Episodes[Any], params: SamplingParams, budget: CacheBudget) -> int:
        """Runs this rank's episodes, which keep their rows of the cache between turns. Returns the tokens computed."""
        while True:
            halved = budget.halved(self._local_halvings)
            try:
                computed: int = self._with_weights(sample_turns, episodes, params, halved)
                return computed
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.scorer.drop_pass()
            gc.collect()  # only now, when the exception no longer holds the cache
            sizes = [len(prompt.ids) + prompt.max_tokens for prompt in episodes.asking.values()] or [1]
            if halved.cached < min(sizes):  # it had a single row
                raise TooLargeError(f"a sample does not fit even alone, with {max(sizes):,} tokens")
            while budget.halved(self._local_halvings).cached >= min(halved.cached, sum(sizes)):
                self._local_halvings += 1
            smaller = budget.halved(self._local_halvings)
            self.runner.warn(f"Out of memory: going on with a sampling cache of {smaller.cached:,} tokens")

    def _batches(self, prompts: Sequence[Prompt], budget: CacheBudget) -> list[list[GenerationBatch]]:
        # Without a reusable prefix, each refill would compute what the prompts share again.
        refills = "prefix_cache" in self.scorer.optimizations
        return generation_batches(prompts, self.ranks.size, budget, self._has_cache, refills)

    def _more_halvings(self, prompts: Sequence[Prompt], budget: CacheBudget) -> int:
        """Returns the fewest halvings of the budget that give more batches than now. Raises if none do."""
        before = sum(map(len, self._batches(prompts, budget.halved(self._halvings))))
        for more in range(self._halvings + 1, 40):
            batches = [batch for of_rank in self._batches(prompts, budget.halved(more)) for batch in of_rank]
            if len(batches) > before:
                rows = max(batch.capacity.rows for batch in batches)
                self.runner.warn(f"Out of memory: going on with at most {rows:,} samples at a time")
                return more
        tokens = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
        raise TooLargeError(f"a sample does not fit even alone, with {tokens:,} tokens")

    @contextmanager
    def _sampling_mode(self) -> Iterator[None]:
        """Turns off dropout and gradients. Gathers sharded weights, and merges an adapter, where each is possible."""
        scorer = self.scorer
        sharding = self.runner.sharding
        scorer.eval()
        with torch.no_grad(), ExitStack() as stack:
            self._is_gathered = False
            if sharding and sharding.whole_bytes <= GATHERED_SHARE * self._free_bytes():
                stack.enter_context(sharding.gathered())
                self._is_gathered = True
            if scorer.compute_dtype == torch.float32 and not self.runner.lockstep:
                stack.enter_context(fused_lora.merged(scorer.model))
            stack.enter_context(scorer.fixed_weights(self._is_gathered))
            yield

    def _with_weights(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(scorer, *arguments)` within a forward pass, where a sharded engine provides the weights."""
        score = self.scorer if self._is_gathered else self.runner.score
        return score(lambda scorer: function(scorer, *arguments))

    @property
    def _is_in_lockstep(self) -> bool:
        return self.runner.lockstep and not self._is_gathered

    def _any_rank(self, has_rows_left: bool) -> bool:
        """Returns whether this rank must run another pass. In lockstep it must while any rank has rows left."""
        if self._is_in_lockstep:
            return any(self.ranks.gather(has_rows_left))
        return has_rows_left

    def _free_bytes(self) -> int:
        """Returns the free memory of the rank that has least."""
        device = self.scorer.device
        if device.type != "cuda":
            return min(self.ranks.gather(psutil.virtual_memory().available // self.ranks.size))
        free = free_gpu_memory(device)
        if self.runner.capacity:
            free = min(free, self.runner.capacity - torch.cuda.memory_allocated(device))
        return min(self.ranks.gather(free))
