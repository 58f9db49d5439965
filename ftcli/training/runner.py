"""Runs a step's examples through the model.

The examples are cut into micro-batches of at most `micro_batch_tokens` and dealt to the ranks. Sharded engines need
every rank to make the same number of forward passes, so a rank that is short runs batches of weight zero.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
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
from ftcli.forward.scorer import LogitsOf, Score, Scorer, sequence_totals

T = TypeVar("T")
_Apart = Callable[[Batch, NDArray[np.float32]], list[Any]]  # from a batch's values, each sequence's
_Own = tuple[dict[int, Any], int]  # one rank's results by their numbers, and the tokens that it computed


class MicroBatch(NamedTuple):
    """The input of one pass."""

    batch: Batch
    is_real: bool  # or it only keeps this rank in step with the others
    computed_tokens: int  # with a shared prefix, if this is the first to go on from it
    is_last: bool = False  # nothing adds to the gradient after its backward pass, which may then overlap the reduction


@dataclass
class ModelRunner:
    """Runs examples through one model: to train on them, or to score them."""

    scorer: Scorer
    score: Score
    ranks: Ranks
    lockstep: bool  # see Engine
    packer: Packer
    measured_tokens: int = 0  # computed without gradients, on all ranks
    warn: Callable[[str], None] = lambda text: None
    capacity: int | None = None  # the bytes of a GPU that may be used; None for all
    sharding: Sharding | None = None  # of a model in lockstep, if its weights can be gathered for a while

    def within_memory(
        self, work: Callable[[], T], groups: Sequence[Sequence[Example]], settle: Callable[[], None] = lambda: None
    ) -> T:
        """Does this rank's part of passing these groups of examples through the model.

        If any rank runs out of memory, all halve the budget until that changes the cut, and begin again. It stays so
        for the rest of the run. So `work` must not communicate, unless the engine is sharded; see `fits_everywhere`.
        """

        def pass_count(packer: Packer) -> int:
            return sum(len(packer.cut(group)) for group in groups)

        while not (done := self.fits_everywhere(work, settle)):
            halves = (replace(self.packer, budget=self.packer.budget >> times) for times in range(1, 40))
            if not (smaller := next((one for one in halves if pass_count(one) > pass_count(self.packer)), None)):
                sizes = ((sum(map(len, one.sequences)), one.source) for group in groups for one in group)
                tokens, source = max(sizes, default=(0, "nothing"))
                raise TooLargeError(f"{source} does not fit even alone, with {tokens:,} tokens")
            self.packer = smaller
            self.warn(f"Out of memory: going on with micro-batches of {smaller.budget:,} tokens")
        return done[0]

    def fits_everywhere(self, work: Callable[[], T], settle: Callable[[], None] = lambda: None) -> tuple[T] | None:
        """The result, or None if any rank ran out of memory.

        A sharded engine or a team raises instead: the other ranks are by then waiting in the middle of a pass.
        `settle` completes any collective that the work has begun, which under NCCL may hold another rank up.
        """
        done = None
        try:
            done = (work(),)
        except (RuntimeError, MemoryError) as error:
            if self.lockstep or self.scorer.team or not is_out_of_memory(error):
                raise
        if done is None:
            gc.collect()  # only now, when the exception no longer holds the failed pass's tensors
        settle()
        if self.lockstep or all(self.ranks.gather(done is not None)):
            return done
        return None

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[MicroBatch]:
        """This rank's micro-batches. Each is to be done with, backward pass and all, before the next is asked for.

        Every rank deals the whole step alike, so each knows without asking how many passes the busiest will run. On
        an engine that communicates in every pass, the others make up the number with a short example at weight zero.
        """
        team_size = self.scorer.team.size if self.scorer.team else 1  # a team's ranks all get the same
        by_rank = self.packer.deal(examples, self.ranks.size // team_size)
        own = by_rank[self.ranks.rank // team_size]
        tower = self.scorer.images.tower if self.scorer.images else None
        if tower:
            tower.begin([_image_ids(micro) for micro in own])
        for number, (batch, computed, ends_prefix) in enumerate(passes_of(self.packer, own), 1):
            is_last = number == len(own) and not (batch.after or tower or self.scorer.team)
            yield MicroBatch(batch, is_real=True, computed_tokens=computed * self.reports, is_last=is_last)
            if batch.after and ends_prefix:
                self.scorer.finish_prefix(batch.after)
            if tower:
                tower.end_pass()
        for _ in range(max(map(len, by_rank)) - len(own) if self.lockstep else 0):
            filler = self.packer.cut([min(examples, key=lambda e: sum(map(len, e.sequences)))])[0]
            yield MicroBatch(self.packer.batch(filler), is_real=False, computed_tokens=0)

    @property
    def reports(self) -> bool:
        """Whether this rank's metrics count. A team's ranks all have the same, so only its first one's do."""
        return not (self.scorer.team and self.scorer.team.rank)

    def prefetch(self, examples: Sequence[Example]) -> None:
        """Is told the next step's rows, so that the pixels of this rank's first images are ready in time."""
        if self.scorer.images:
            own = self.packer.deal(examples, self.ranks.size)[self.ranks.rank]
            self.scorer.images.tower.upcoming = _image_ids([example for micro in own for example in micro])

    def separates(self, example: Example) -> bool:
        return self.packer.separates(example)

    def totals(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """Each sequence's summed score, on every rank."""
        sums = self._measure(
            examples, lambda batch: sequence_totals(self.score(batch), batch), lambda _, own: list(own)
        )
        return np.array(sums, np.float32)

    def log_probs(self, examples: Sequence[Example], readout: Readout) -> list[NDArray[np.float32]]:
        """Each sequence's targets' scores, on every rank."""

        def apart(batch: Batch, values: NDArray[np.float32]) -> list[Any]:
            ends = np.cumsum([sequence.targets for sequence in batch.sequences])
            return np.split(values[np.argsort(batch.targets.order)], ends[:-1])

        return self._measure(examples, lambda batch: self.score(batch, readout).log_probs, apart)

    def _measure(self, examples: Sequence[Example], compute: Callable[[Batch], Tensor], apart: _Apart) -> list[Any]:
        if not examples:
            return []
        return self.from_all_ranks(*self.within_memory(partial(self._read, examples, compute, apart), [examples]))

    @torch.no_grad()
    def _read(self, examples: Sequence[Example], compute: Callable[[Batch], Tensor], apart: _Apart) -> _Own:
        self.scorer.eval()
        slots = count()
        own = dict[int, Any]()
        results = []
        numbered = [Example(e.source, tuple(s.having(slot=next(slots)) for s in e.sequences)) for e in examples]
        tokens = 0
        for batch, is_real, computed, _ in self.micro_batches(numbered):
            results += [(batch, compute(batch))] * is_real
            tokens += computed
        for batch, values in results:  # read only now, so that the device is not kept waiting above
            numbers = (sequence.columns["slot"] for sequence in batch.sequences)
            own.update(zip(numbers, apart(batch, values.cpu().numpy()), strict=True))
        return own, tokens

    def from_all_ranks(self, own: dict[int, Any], tokens: int) -> list[Any]:
        """Every rank's results, in the order of their numbers."""
        for results, computed in self.ranks.gather((own, tokens)):
            own = own | results
            self.measured_tokens = self.measured_tokens + computed
        return [own[slot] for slot in range(len(own))]

    @torch.no_grad()
    def head(self, batch: Batch) -> Head:
        """This model's logits for a batch, to be made during another model's pass."""
        head: Head = self.score(LogitsOf(batch, keep=self.lockstep))
        return head


def _image_ids(examples: Sequence[Example]) -> list[int]:
    return list(dict.fromkeys(image for example in examples for image in example.image_ids))
