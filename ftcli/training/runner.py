"""Runs examples through one model: it cuts them into micro-batches, and gives each rank its share."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch, Packer
from ftcli.data.shared_prefix import passes_of
from ftcli.engines.base import Sharding
from ftcli.engines.ranks import Ranks
from ftcli.errors import TooLargeError, is_out_of_memory
from ftcli.forward.head.chunks import Readout
from ftcli.forward.head.logits import Head
from ftcli.forward.scorer import Score, Scorer, sequence_totals

T = TypeVar("T")
_BySequence = Callable[[Batch, NDArray[np.float32]], list[Any]]  # splits a batch's values among its sequences


class MicroBatch(NamedTuple):
    """The input of one pass."""

    batch: Batch
    is_real: bool  # or it only keeps this rank in step with the others
    computed_tokens: int  # with a shared prefix, if this is the first pass that continues from it
    is_last: bool  # of this rank's real passes


@dataclass
class ModelRunner:
    """Runs examples through one model, to train on them or to score them. Every rank makes the same calls."""

    scorer: Scorer
    score: Score
    ranks: Ranks
    lockstep: bool  # see Engine
    packer: Packer
    warn: Callable[[str], None] = lambda text: None
    capacity: int | None = None  # the bytes of a GPU that may be used; None for all
    sharding: Sharding | None = None  # of a model in lockstep, if its weights can be gathered for a while
    measured_tokens: int = 0  # computed without gradients, on all ranks
    _upcoming: Sequence[Example] = ()

    @property
    def reports(self) -> bool:
        """Whether this rank's metrics count. Of the ranks that share their micro-batches, only the first reports."""
        return self.ranks.rank % self.scorer.ranks_per_batch == 0

    def micro_batches(self, examples: Sequence[Example], step_tokens: int = 0) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches. Finish each, with its backward pass, before asking for the next.

        Asking for the next ends the pass, which may run the backward pass of a shared activation. So read to the end.
        `step_tokens` is the size of the training step that they are part of, if any.
        """
        local, most_passes = self._assign(examples)
        self.scorer.begin_passes(local, self._local_upcoming())
        for number, (batch, computed) in enumerate(passes_of(self.packer, local), 1):
            batch = replace(batch, step_tokens=step_tokens)
            yield MicroBatch(batch, True, computed if self.reports else 0, is_last=number == len(local))
            self.scorer.end_pass()
        # FSDP and ZeRO communicate in every pass, so each rank must run as many as the busiest.
        if self.lockstep:
            for _ in range(most_passes - len(local)):
                filler = self.packer.batch(self.packer.cut([min(examples, key=attrgetter("tokens"))])[0])
                yield MicroBatch(replace(filler, step_tokens=step_tokens), False, 0, is_last=False)
                self.scorer.end_pass()

    def _assign(self, examples: Sequence[Example]) -> tuple[list[list[Example]], int]:
        """Returns this rank's micro-batches, and how many the busiest rank has. All ranks work that out alike."""
        group = self.scorer.ranks_per_batch
        by_group = self.packer.assign(examples, self.ranks.size // group)
        return by_group[self.ranks.rank // group], max(map(len, by_group))

    def prefetch(self, examples: Sequence[Example]) -> None:
        """Notes the next step's examples, so that an extension can prepare their inputs while this step runs."""
        self._upcoming = examples

    def _local_upcoming(self) -> Iterator[Example]:
        """Yields this rank's share of the next step. It is a generator, so it costs nothing unless it is read."""
        if self._upcoming:
            for micro_batch in self._assign(self._upcoming)[0]:
                yield from micro_batch

    def within_memory(
        self, work: Callable[[], T], groups: Sequence[Sequence[Example]], settle: Callable[[], None] = lambda: None
    ) -> T:
        """Calls `work`, which passes these groups of examples through the model, until no rank runs out of memory.

        After a failure all ranks give up any CUDA graphs, or else shrink the micro-batches, for the rest of the run. So
        `work` must not communicate, unless the engine is sharded; see `fits_everywhere`.
        """
        while True:
            done = self.fits_everywhere(work, settle)
            if done:
                return done[0]
            if any(self.ranks.gather(self.scorer.optimizations.give_up_graphs_for_memory())):
                self.warn("Out of memory: going on without CUDA graphs")
                continue
            self.packer = self._smaller_packer(groups)
            self.warn(f"Out of memory: going on with micro-batches of {self.packer.budget:,} tokens")

    def _smaller_packer(self, groups: Sequence[Sequence[Example]]) -> Packer:
        """Halves the budget until that gives more passes. Raises if every example has a pass to itself already."""

        def pass_count(packer: Packer) -> int:
            return sum(len(packer.cut(group)) for group in groups)

        for halvings in range(1, 40):
            smaller = replace(self.packer, budget=self.packer.budget >> halvings)
            if pass_count(smaller) > pass_count(self.packer):
                return smaller
        sizes = ((example.tokens, example.source) for group in groups for example in group)
        tokens, source = max(sizes, default=(0, "nothing"))
        raise TooLargeError(f"{source} does not fit even alone, with {tokens:,} tokens")

    def fits_everywhere(self, work: Callable[[], T], settle: Callable[[], None] = lambda: None) -> tuple[T] | None:
        """Calls `work`, and returns its result in a tuple, or None if any rank ran out of memory.

        If ranks communicate within a pass, it raises instead: the others are by then waiting in the middle of theirs.
        `settle` completes any collective that the work has begun, which under NCCL may hold another rank up.
        """
        done = None
        try:
            done = (work(),)
        except (RuntimeError, MemoryError) as error:
            if self.lockstep or self.scorer.ranks_per_batch > 1 or not is_out_of_memory(error):
                raise
        if done is None:
            self.scorer.drop_pass()
            gc.collect()  # only now, when the exception no longer holds the failed pass's tensors
        settle()
        if self.lockstep or all(self.ranks.gather(done is not None)):
            return done
        return None

    def separates(self, example: Example) -> bool:
        """Returns whether the example's sequences cannot share a forward pass."""
        return self.packer.separates(example)

    def totals(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """Returns each sequence's summed score, or a head's outputs for it, on every rank, without gradients."""

        def compute(batch: Batch) -> Tensor:
            return sequence_totals(self.score(batch), batch)

        return np.array(self._measure(examples, compute, lambda _, totals: list(totals)), np.float32)

    def log_probs(self, examples: Sequence[Example], readout: Readout) -> list[NDArray[np.float32]]:
        """Returns the scores of each sequence's targets, on every rank, without gradients."""

        def by_sequence(batch: Batch, values: NDArray[np.float32]) -> list[Any]:
            ends = np.cumsum([sequence.targets for sequence in batch.sequences])
            return np.split(values[np.argsort(batch.targets.order)], ends[:-1])

        return self._measure(examples, lambda batch: self.score(batch, readout).log_probs, by_sequence)

    def _measure(
        self, examples: Sequence[Example], compute: Callable[[Batch], Tensor], split: _BySequence
    ) -> list[Any]:
        if not examples:
            return []
        results, tokens = self.within_memory(partial(self._measure_locally, examples, compute, split), [examples])
        return self.from_all_ranks(results, tokens)

    @torch.no_grad()
    def _measure_locally(
        self, examples: Sequence[Example], compute: Callable[[Batch], Tensor], split: _BySequence
    ) -> tuple[dict[int, Any], int]:
        """Returns this rank's results by the numbers of their sequences, and how many tokens it computed."""
        self.scorer.eval()
        slots = count()
        numbered = [Example(e.source, tuple(s.having(slot=next(slots)) for s in e.sequences)) for e in examples]
        on_device = []
        tokens = 0
        for batch, is_real, computed, _ in self.micro_batches(numbered):
            values = compute(batch)
            tokens += computed
            if is_real:
                on_device.append((batch, values))
        results: dict[int, Any] = {}
        for batch, values in on_device:  # they are read only now, so that the host did not wait between passes
            numbers = (sequence.columns["slot"] for sequence in batch.sequences)
            results.update(zip(numbers, split(batch, values.cpu().numpy()), strict=True))
        return results, tokens

    def from_all_ranks(self, local: dict[int, Any], tokens: int) -> list[Any]:
        """Joins every rank's numbered results into one list, and adds their tokens to `measured_tokens`."""
        results: dict[int, Any] = {}
        for of_rank, computed in self.ranks.gather((local, tokens)):
            results |= of_rank
            self.measured_tokens += computed
        return [results[number] for number in range(len(results))]

    @torch.no_grad()
    def head(self, batch: Batch) -> Head:
        """Runs this model on another model's batch, and returns the Head that makes its logits in that model's pass."""

        def run(scorer: Scorer) -> Head:
            context = scorer.prepare_scoring(batch)
            assert context.targets is not None
            return scorer.head(context, context.targets.distinct.source, copy_weights=self.lockstep)

        head: Head = self.score(run)
        self.scorer.end_pass()
        return head
