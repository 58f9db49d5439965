"""This module has the terms of grpo's losses that compare the policy with its sampler, and with its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ftcli.recipe.trainers import Correction, Grpo

_LARGEST_LOG_RATIO = 50.0  # its exponential is finite in fp32, so that masking it gives 0 and not NaN


@dataclass(frozen=True)
class Importance:
    """This weights a token by a function f of p / q, its probability under the policy over that under the sampler.

    `truncate` is min(p / q, high). `mask` is p / q from low to high, and 0 outside. `none` is 1.
    """

    kind: Correction
    low: float
    high: float

    @classmethod
    def of(cls, options: Grpo) -> "Importance":
        return cls(options.chosen_correction, options.sampling.min_importance, options.sampling.max_importance)

    def weights(self, log_ratios: Tensor) -> Tensor:
        """Returns f(p / q), given log p - log q."""
        ratios = log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
        return self.weighted(torch.ones_like(ratios), ratios)

    def weighted(self, q: Tensor, p: Tensor) -> Tensor:
        """Returns q f(p / q), the probability at which a token is trained on average. q may be 0."""
        if self.kind == Correction.TRUNCATE:
            return torch.minimum(p, self.high * q)
        if self.kind == Correction.MASK:
            return p * ((p >= self.low * q) & (p <= self.high * q))
        return q

    def is_limited(self, log_ratios: Tensor) -> Tensor:
        """Returns whether each token's weight has been truncated or masked."""
        ratios = log_ratios.exp()
        return (ratios > self.high) | (ratios < (self.low if self.kind == Correction.MASK else 0))


def kl_from_reference(log_probs: Tensor, before: Tensor, reference: Tensor) -> Tensor:
    """Returns each token's estimate of the KL from the reference. `before` is from before this set's updates."""
    gap = reference - log_probs
    return (torch.expm1(gap) - gap) * (log_probs - before).exp()
