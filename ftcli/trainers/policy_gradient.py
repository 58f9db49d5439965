"""This module has the loss of group-relative policy optimisation.

Per token, with A the rollout's advantage, r the ratio of its probability now to that before this set's updates, and d
the reference's log-probability less the policy's:

    -w min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + beta r (exp(d) - d - 1)

w corrects for the sampler; see off_policy.py. `cispo` has -w min(r, 1 + clip_high) A log p in place of the first term,
with all but log p held constant. `score_centering` has a module to itself.

`dr_grpo` divides the sum by the step's rollouts times max_new_tokens, `grpo` averages each rollout first, and the
others divide by the step's sampled tokens. A rollout that would add nothing is counted, and is not computed.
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
from ftcli.forward.head.top_k import TopK
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.generation.turns import LIKELIEST, SAMPLED
from ftcli.recipe.trainers import Correction, Grpo, GrpoLoss, Ratio
from ftcli.trainers.off_policy import Importance, kl_from_reference
from ftcli.trainers.score_centering import CENTERED_TOKENS, CenteredLoss
from ftcli.training.trainer import column

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class PolicyGradient:
    """This objective is the clipped policy-gradient loss, with any KL from the reference.

    A sequence has its rollout's `advantage` and `length`, and the sampler's columns; see generation/turns.py.
    It may have two more log-probabilities for each target: `reference`, and the policy's from `before` the updates.
    """

    options: Grpo
    samples: int
    tokens: int  # sampled, without those that are masked
    logged: dict[str, float]
    fresh: bool = True  # this is the first update on these samples
    device: torch.device = _CPU

    def count(self, examples: Sequence[Example]) -> float:
        divisors = {
            GrpoLoss.GRPO: self.samples,
            GrpoLoss.DR_GRPO: self.samples * self.options.sampling.max_new_tokens,
        }
        return divisors.get(self.options.loss, self.tokens) or 1

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss in this module's docstring, and the counts for its metrics, summed over the tokens."""
        if self.options.loss == GrpoLoss.SCORE_CENTERING:
            return self._centered_sums(score, batch)
        options = self.options
        scores = score(batch, AsSampled(options.sampling))
        log_probs = scores.log_probs
        owner = on_device(batch.targets.sequence, log_probs.device)  # each target's sequence
        lengths = column(batch, "length", log_probs)
        before = self._before(batch, log_probs)
        log_ratios = log_probs - before
        if options.ratio == Ratio.SEQUENCE:
            totals = _rollout_sums(sequence_totals(scores._replace(log_probs=log_ratios), batch), batch)
            log_ratios = (totals / lengths)[owner]
        losses, is_clipped = self._clipped(log_probs, log_ratios.exp(), column(batch, "advantage", log_probs)[owner])

        sampler_gap = before - _per_token(batch, SAMPLED, log_probs)
        losses = losses * Importance.of(options).weights(sampler_gap)
        sums = {"clip_fraction": is_clipped.sum()}
        if self.fresh or "before" in batch.sequences[0].columns:
            sums |= self._gap_sums(sampler_gap)
        if options.beta:
            kl = kl_from_reference(log_probs, before, _per_token(batch, "reference", log_probs))
            losses = losses + options.beta * kl
            sums["kl"] = kl.sum()
        if options.loss == GrpoLoss.GRPO:
            losses = losses / lengths[owner]
        return sums | {"loss": losses.sum()}

    def _clipped(self, log_probs: Tensor, ratios: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's policy-gradient loss, and whether a clip has changed it."""
        highest = 1 + self.options.clip_high
        if self.options.loss == GrpoLoss.CISPO:
            return -ratios.detach().clamp(max=highest) * advantage * log_probs, (ratios > highest) & (advantage != 0)
        gain = ratios * advantage
        clipped = ratios.clamp(1 - self.options.clip_low, highest) * advantage
        return -torch.minimum(gain, clipped), clipped < gain

    def _centered_sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        order = batch.targets.order
        like = torch.empty(0, device=self.device)
        top = TopK.of([place for sequence in batch.sequences for place in sequence.columns[LIKELIEST]], CENTERED_TOKENS)
        sampled = _per_token(batch, SAMPLED, like)
        columns = [
            column(batch, "advantage", like)[on_device(batch.targets.sequence, self.device)],
            sampled,
            on_device(top.ids[order], self.device, torch.int64),
            on_device(top.log_probs[order], self.device),
        ]
        if self.options.beta:
            columns += [_per_token(batch, "reference", like), self._before(batch, sampled)]
        # Equal tokens after equal prefixes may still differ in their advantages, and in their samplers' weights.
        losses, log_probs, _ = score(batch.with_targets_apart(), CenteredLoss(self.options, self.fresh, columns))
        sums = {"loss": losses.sum()} | self._gap_sums(log_probs - sampled)
        if self.options.beta:
            sums["kl"] = kl_from_reference(log_probs, self._before(batch, log_probs), columns[4]).sum()
        return sums

    def _before(self, batch: Batch, log_probs: Tensor) -> Tensor:
        """Returns the targets' log-probabilities from before this set's updates. The sampler's stand in for them."""
        if self.fresh:
            return log_probs.detach()
        return _per_token(batch, "before" if "before" in batch.sequences[0].columns else SAMPLED, log_probs)

    def _gap_sums(self, gap: Tensor) -> dict[str, Tensor]:
        """Returns the sums for the metrics of the gap, which is each target's log-probability less the sampler's."""
        sums = {"sampler_gap": gap.abs().sum(), "compared": torch.ones_like(gap).sum()}
        importance = Importance.of(self.options)
        if importance.kind != Correction.NONE:
            sums["masked" if importance.kind == Correction.MASK else "truncated"] = importance.is_limited(gap).sum()
        return sums

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        """Returns a step's metrics. An evaluation has no loss to compute, so minus the mean reward stands for it."""
        if not training:
            return {"loss": 0.0 - self.logged["reward"], **self.logged}  # never -0.0
        per_token = ["clip_fraction"]
        if self.options.beta:
            per_token.append("kl")
        # The means are over the loss's divisor, and these are to be over the tokens.
        shares = {name: means.get(name, 0.0) * self.count(()) / max(1, self.tokens) for name in per_token}
        for name in ("sampler_gap", "truncated", "masked"):
            if name in means:  # these are over the tokens that were computed, which alone have a gap
                shares[name] = means[name] / means["compared"]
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
