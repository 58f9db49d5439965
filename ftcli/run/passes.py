"""Examples through a model, a micro-batch at a time, shared among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

from ftcli.data.example import Example
from ftcli.data.packing import Batch, Packer
from ftcli.engines.ranks import Ranks
from ftcli.model.scorer import Scorer, Scores, sequence_totals


@dataclass
class Passes:
    scorer: Scorer
    score: Callable[[Batch], Scores]
    ranks: Ranks
    lockstep: bool  # see Engine
    packer: Packer
    measured_tokens: int = 0  # computed by `totals`, on all ranks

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

    @torch.no_grad()
    def totals(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """Each sequence's summed score, on every rank."""
        if not examples:
            return np.empty(0, np.float32)
        self.scorer.eval()
        slots = count()
        numbered = [Example(e.source, tuple(s.having(slot=next(slots)) for s in e.sequences)) for e in examples]
        own, tokens = [], 0
        for micro, real in self.micro_batches(numbered):
            batch = self.packer.batch(micro)
            values = sequence_totals(self.score(batch), batch)
            if real:
                own.append(([int(sequence.columns["slot"]) for sequence in batch.sequences], values))
                tokens += batch.input_ids.size
        totals = np.empty(next(slots), np.float32)
        for parts, computed in self.ranks.gather(([(where, values.tolist()) for where, values in own], tokens)):
            self.measured_tokens += computed
            for where, listed in parts:
                totals[where] = listed
        return totals
