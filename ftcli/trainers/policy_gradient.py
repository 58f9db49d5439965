"""This module has the loss of group-relative policy optimisation.

Per token, with A the rollout's advantage, r the ratio of its probability now to that before this set's updates, and d
the reference's log-probability less the policy's:

    -w min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + beta r (exp(d) - d - 1)

w is 1, unless a server drew the token. Then it is the token's probability here over that in the server, held constant
and truncated at max_importance.

`dapo` divides the sum by the step's sampled tokens, `dr_grpo` by its rollouts times max_new_tokens, and `grpo` averages
each rollout first. A rollout that would add nothing counts in the divisor, and is not computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.errors import RunError
from ftcli.forward.head.readouts import AsSampled
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.recipe.trainers import Grpo, GrpoLoss, Ratio
from ftcli.training.trainer import column


@dataclass(frozen=True)
class PolicyGradient:
    """This objective is the clipped policy-gradient loss, with any KL from the reference.

    A sequence has its rollout's `advantage` and `length`. For each target it has log-probabilities: `drawn` from before
    the updates, and where they apply `reference` and `served`.
    """

    options: Grpo
    samples: int
    tokens: int  # sampled, without those that are masked
    logged: dict[str, float]
    fresh: bool = True  # the policy is still the one that drew the samples

    def count(self, examples: Sequence[Example]) -> float:
        divisors = {
            GrpoLoss.GRPO: self.samples,
            GrpoLoss.DAPO: self.tokens,
            GrpoLoss.DR_GRPO: self.samples * self.options.sampling.max_new_tokens,
        }
        return divisors[self.options.loss] or 1

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss in this module's docstring, and the counts for its metrics, summed over the tokens."""
        options = self.options
        scores = score(batch, AsSampled(self.options.sampling))
        log_probs = scores.log_probs
        owner = on_device(batch.targets.sequence, scores.weights.device)  # each target's sequence
        lengths = column(batch, "length", log_probs)
        before = log_probs.detach() if self.fresh else _per_token(batch, "drawn", log_probs)
        log_ratios = log_probs - before
        ratios = log_ratios.exp()
        if options.ratio == Ratio.SEQUENCE:
            totals = _rollout_sums(sequence_totals(scores._replace(log_probs=log_ratios), batch), batch)
            ratios = (totals / lengths).exp()[owner]
        advantage = column(batch, "advantage", log_probs)[owner]
        gain = ratios * advantage
        clipped = ratios.clamp(1 - options.clip_low, 1 + options.clip_high) * advantage
        losses = -torch.minimum(gain, clipped)
        sums = {"clip_fraction": (clipped < gain).sum()}
        if options.server_options:
            server_gap = before - _per_token(batch, "served", log_probs)
            importance = server_gap.exp()
            losses = losses * importance.clamp(max=options.sampling.max_importance)
            sums["sampler_gap"] = server_gap.abs().sum()
            sums["truncated"] = (importance > options.sampling.max_importance).sum()
            sums["weighted"] = torch.ones_like(server_gap).sum()
        if options.beta:
            gap = _per_token(batch, "reference", log_probs) - log_probs
            kl = (torch.expm1(gap) - gap) * log_ratios.exp()
            losses = losses + options.beta * kl
            sums["kl"] = kl.sum()
        if options.loss == GrpoLoss.GRPO:
            losses = losses / lengths[owner]
        return sums | {"loss": losses.sum()}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        """Returns a step's metrics. An evaluation has no loss to compute, so minus the mean reward stands for it."""
        if not training:
            return {"loss": 0.0 - self.logged["reward"], **self.logged}  # never -0.0
        per_token = ["clip_fraction"]
        if self.options.beta:
            per_token.append("kl")
        # The means are over the loss's divisor, and these are to be over the tokens.
        shares = {name: means.get(name, 0.0) * self.count(()) / max(1, self.tokens) for name in per_token}
        if means.get("weighted"):  # the tokens that were computed, which alone have a gap
            shares |= {name: means[name] / means["weighted"] for name in ("sampler_gap", "truncated")}
        return {"loss": means.get("loss", 0.0), **self.logged, **shares}


def _per_token(batch: Batch, name: str, like: Tensor) -> Tensor:
    """Returns a column that has a value for each target, in the order of the batch's scores."""
    values = np.concatenate([sequence.columns[name] for sequence in batch.sequences])
    return on_device(values[batch.targets.order], like.device, like.dtype)


def _rollout_sums(totals: Tensor, batch: Batch) -> Tensor:
    """Returns for each sequence the sum of its rollout's totals. A template that rewrites history makes several."""
    for example in batch.examples:
        if sum(sequence.targets for sequence in example.sequences) != example.sequences[0].columns["length"]:
            raise RunError("trainer.ratio: a rollout's turns cannot share a pass of this model.\n  Write token.")
    rollouts = np.repeat(np.arange(len(batch.examples)), [len(example.sequences) for example in batch.examples])
    return (on_device(rollouts[:, None] == rollouts, totals.device) * totals).sum(1)
