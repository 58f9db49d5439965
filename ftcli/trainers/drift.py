"""Measures how far a model has moved from its base, and holds that under a limit.

    drift = mean over the tokens of the base's own answers of KL(base || model)

The base answers some general prompts before step 1. Its likeliest tokens at each place are kept with the answers, so
the base itself is not needed again. All other tokens count as one, which can only make the divergence smaller.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.packing import Batch
from ftcli.forward.head.readouts import Distillation
from ftcli.forward.scorer import Score
from ftcli.trainers.sft import CrossEntropy
from ftcli.trainers.teachers import ListedTokens
from ftcli.training.trainer import Term, Trainer

_FIRST_WEIGHT = 1.0
_FORWARD_KL = Distillation(beta=0, temperature=1, sft_weight=0)
_AIM = 0.75  # of the limit, which leaves room for what happens between two measurements
_CHANGES = 0.5, 4.0  # the least and the most that one measurement multiplies the weight by
_WEIGHTS = 0.01, 100.0


@dataclass(frozen=True)
class DriftLoss(CrossEntropy):
    """This objective is the KL divergence from the base, for each token of its answers."""

    base: ListedTokens
    logged: dict[str, float] = field(default_factory=dict)

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        return {"loss": score(*self.base.readout(batch, _FORWARD_KL), summed=True)[0]}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return {"drift_loss": means["loss"]} | self.logged


@dataclass
class DriftLimit:
    """This adds a term to any trainer's steps: the drift on other general prompts, with a weight that adapts."""

    trainer: Trainer
    limit: float
    answers: Dataset  # the base's, to the prompts that train
    base: ListedTokens
    measure: Callable[[], float]  # on the prompts that never train
    interval: int  # steps between two measurements
    weight: float = _FIRST_WEIGHT

    def go_on_after(self, lines: Sequence[dict[str, Any]]) -> None:
        """Takes the weight of the last step among these lines of metrics, as a run does that resumes there."""
        weights = [line["drift_weight"] for line in lines if "drift_weight" in line]
        self.weight = weights[-1] if weights else _FIRST_WEIGHT

    def plan(self, step: int) -> list[Term]:
        terms = self.trainer.plan(step)
        logged = {}
        if step > 1 and (step - 1) % self.interval == 0:
            logged["drift"] = self.measure()
            self.weight = adapted_weight(self.weight, logged["drift"], self.limit)
        logged["drift_weight"] = self.weight
        return [*terms, Term(DriftLoss(self.base, logged), self.answers.examples(step), self.weight)]

    def evaluation(self, step: int) -> Term | None:
        return self.trainer.evaluation(step)


def adapted_weight(weight: float, drift: float, limit: float) -> float:
    """Returns the weight that would bring the drift to its aim, if drift were inversely proportional to weight."""
    change = _clamped(drift / (_AIM * limit), *_CHANGES)
    return _clamped(weight * change, *_WEIGHTS)


def _clamped(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))
