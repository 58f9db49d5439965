"""Examples through a model, a micro-batch at a time, shared among the ranks."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch, Packer
from ftcli.engines.ranks import Ranks
from ftcli.errors import is_out_of_memory
from ftcli.model.head import Head, Readout
from ftcli.model.sampler import Agree, Prompt, Sample, Settings, can_drive, sample_with_cache, sample_with_generate
from ftcli.model.scorer import Score, Scorer, sequence_totals
from ftcli.run.waves import CACHE_BUDGETS, IDLE, Wave, deal_waves

T = TypeVar("T")
_Apart = Callable[[Batch, NDArray[np.float32]], list[Any]]  # from a batch's values, each sequence's


class TooLargeError(MemoryError):
    """A pass did not fit, and could not be made smaller. The weights are unharmed."""


@dataclass
class Passes:
    scorer: Scorer
    score: Score
    ranks: Ranks
    lockstep: bool  # see Engine
    packer: Packer
    measured_tokens: int = 0  # computed without gradients, on all ranks
    warn: Callable[[str], None] = lambda text: None

    def fitting(self, work: Callable[[], T], groups: Sequence[Sequence[Example]]) -> T:
        """Does work that passes these groups of examples through the model, and can be begun again."""
        examples = (example for group in groups for example in group)
        return self._halving(
            work,
            lambda packer: sum(len(packer.cut(group)) for group in groups),
            lambda: max(((sum(map(len, e.sequences)), e.source) for e in examples), default=(0, "nothing")),
        )

    def _halving(
        self, work: Callable[[], T], passes: Callable[[Packer], int], longest: Callable[[], tuple[int, str]]
    ) -> T:
        """On running out of memory, halves the budget until that changes the cut. It stays so for the rest of the run.

        Not among several ranks, which would have to agree, nor on a sharded engine, which a failed pass leaves broken.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.lockstep or self.ranks.size > 1:
                    raise
                halves = (replace(self.packer, budget=self.packer.budget >> times) for times in range(1, 40))
                if not (smaller := next((one for one in halves if passes(one) > passes(self.packer)), None)):
                    raise TooLargeError("{1} does not fit even alone, with {0:,} tokens".format(*longest())) from error
            self.packer = smaller
            gc.collect()  # only now, when the exception no longer holds the failed pass's tensors
            self.warn(f"Out of memory: going on with micro-batches of {smaller.budget:,} tokens")

    def micro_batches(self, examples: Sequence[Example]) -> list[tuple[list[Example], bool]]:
        """This rank's micro-batches, and whether each counts.

        Every rank deals the whole step alike, so each knows without asking how many passes the busiest will run. On
        an engine that communicates in every pass, the others make up the number with a short example at weight zero.
        """
        hands = self.packer.deal(examples, self.ranks.size)
        own = hands[self.ranks.rank]
        short = max(map(len, hands)) - len(own) if self.lockstep else 0
        filler = self.packer.cut([min(examples, key=lambda e: sum(map(len, e.sequences)))])[0] if short else []
        return [(micro, True) for micro in own] + [(filler, False)] * short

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
        return self.fitting(partial(self._read, examples, compute, apart), [examples])

    @torch.no_grad()
    def _read(self, examples: Sequence[Example], compute: Callable[[Batch], Tensor], apart: _Apart) -> list[Any]:
        self.scorer.eval()
        slots, own, results = count(), dict[int, Any](), []
        numbered = [Example(e.source, tuple(s.having(slot=next(slots)) for s in e.sequences)) for e in examples]
        for micro, real in self.micro_batches(numbered) if numbered else ():
            values = compute(batch := self.packer.batch(micro))
            results += [(batch, values)] * real
        for batch, values in results:  # read only now, so that the device is not kept waiting above
            numbers = (sequence.columns["slot"] for sequence in batch.sequences)
            own.update(zip(numbers, apart(batch, values.cpu().numpy()), strict=True))
        return self._gathered(own, sum(batch.input_ids.size for batch, _ in results)) if numbered else []

    def _gathered(self, own: dict[int, Any], tokens: int) -> list[Any]:
        """Every rank's results, in the order of their numbers."""
        for results, computed in self.ranks.gather((own, tokens)):
            own, self.measured_tokens = own | results, self.measured_tokens + computed
        return [own[slot] for slot in range(len(own))]

    @torch.no_grad()
    def head(self, batch: Batch) -> Head:
        """This model's logits for a batch, to be made during another model's pass."""
        scorer, made = self.scorer, []
        self.score(lambda: made.append(scorer.head(scorer.inputs(batch), batch.targets.distinct.source, self.lockstep)))
        return made[0]

    def sample(self, prompts: Sequence[Prompt], settings: Settings) -> list[list[Sample]]:
        """Each prompt's samples, on every rank."""
        return self._halving(
            partial(self._sample, prompts, settings),
            lambda packer: len(self._waves(prompts, packer)[0]),
            lambda: (max(len(prompt.ids) + prompt.most for prompt in prompts), "a sample"),
        )

    def _waves(self, prompts: Sequence[Prompt], packer: Packer) -> list[list[Wave]]:
        return deal_waves(prompts, self.ranks.size, CACHE_BUDGETS * packer.budget, together=can_drive(self.scorer))

    @torch.no_grad()
    def _sample(self, prompts: Sequence[Prompt], settings: Settings) -> list[list[Sample]]:
        self.scorer.eval()
        fast, own, tokens = can_drive(self.scorer), dict[int, Any](), 0
        hands = self._waves(prompts, self.packer)
        waves = hands[self.ranks.rank]
        waves += [IDLE] * (max(map(len, hands)) - len(waves)) * self.lockstep

        def run(wave: Wave) -> None:
            nonlocal tokens
            agree: Agree = (lambda going: any(self.ranks.gather(going))) if self.lockstep else bool
            samples, computed = (sample_with_cache if fast else sample_with_generate)(
                self.scorer, wave.prompts, settings, agree
            )
            own.update(zip(wave.slots, samples, strict=False))
            tokens += computed * bool(wave.slots)

        for wave in waves:
            self.score(partial(run, wave))
        samples = iter(self._gathered(own, tokens))
        return [list(islice(samples, len(prompt.seeds))) for prompt in prompts]
