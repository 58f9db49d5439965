"""This module trains a reward model, by Bradley and Terry. With c and r a pair's chosen and rejected rewards:

loss = -log sigmoid(c - r - margin) + centring * (c + r)^2
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score
from ftcli.trainers.pairs import PairObjective, Pairs


@dataclass(frozen=True)
class BradleyTerry(PairObjective):
    """This objective is a reward model's loss, as a mean over pairs."""

    centring: float

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss and rewards, summed over the batch's pairs."""
        pairs = Pairs(score(batch), batch)
        chosen, rejected = pairs.totals
        margin = pairs.sides("rating")[0]
        losses = -logsigmoid(chosen - rejected - margin) + self.centring * (chosen + rejected) ** 2
        return pairs.sums(losses, pairs.totals)
