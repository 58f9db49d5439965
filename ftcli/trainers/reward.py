"""A reward model, by Bradley and Terry: loss = -log sigmoid(c - r - margin) + centring * (c + r)^2, per pair."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score
from ftcli.trainers.pairs import PairObjective, Pairs


@dataclass(frozen=True)
class BradleyTerry(PairObjective):
    """The loss of a reward model."""

    centring: float

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        pairs = Pairs(score(batch), batch)
        (c, r), margin = pairs.totals, pairs.sides("rating")[0]
        return pairs.sums(-logsigmoid(c - r - margin) + self.centring * (c + r) ** 2, pairs.totals)
