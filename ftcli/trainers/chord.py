"""CHORD's loss is (1 - mu) times the policy's loss, plus mu times cross-entropy per token on expert answers.

mu rises linearly to its peak, then falls by a cosine to its valley. With phi, each expert token's loss is weighted by
p (1 - p), held constant, which spares the tokens that the policy already knows or finds quite alien.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score
from ftcli.recipe.trainers import Chord
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.trainer import Term


def mu_at(options: Chord, step: int) -> float:
    """Returns the expert's share of a step's loss. Steps count from 1, and the schedule counts those taken."""
    if step - 1 < options.warmup:
        return options.peak * (step - 1) / options.warmup
    progress = min(1, (step - 1 - options.warmup) / options.decay)
    return options.valley + (options.peak - options.valley) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Imitation(CrossEntropy):
    """This objective is cross-entropy on the expert's tokens. With `phi`, each is weighted by p (1 - p)."""

    phi: bool
    mu: float

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the expert's cross-entropy, summed over the batch's tokens."""
        if not self.phi:
            return {"loss": super().sums(score, batch)["loss"]}
        log_probs, _, weights = score(batch)
        p = log_probs.detach().exp()
        return {"loss": -(weights * p * (1 - p) * log_probs).sum()}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        if not means:  # mu is 0, so no expert rows were scored
            return {"mu": self.mu}
        return {"mu": self.mu, "expert_loss": means["loss"]}


@dataclass(frozen=True)
class Expert:
    """This holds the expert's rows, and adds a batch of them to each step of grpo."""

    options: Chord
    dataset: Dataset

    def mixed(self, policy: Term, step: int) -> list[Term]:
        """Returns the policy's term at weight 1 - mu, and the expert's at mu. A term of weight 0 gets no rows."""
        mu = mu_at(self.options, step)
        rows = self.dataset.examples(step) if mu else []
        policy_term = Term(policy.objective, policy.examples if mu < 1 else [], 1 - mu)
        return [policy_term, Term(Imitation(self.options.phi, mu), rows, mu)]
