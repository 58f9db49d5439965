"""This module has direct preference optimisation and its relatives. docs/how-to/preferences.md has each loss's formula.

c and r are the chosen and the rejected answer's log-probability less the reference's; for ipo, simpo and orpo they
are per token, and the last two have no reference. The step's loss is the mean over pairs, plus `sft_weight` times the
cross-entropy per chosen token.
"""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score
from ftcli.recipe.trainers import Dpo, DpoLoss
from ftcli.trainers.pairs import PairObjective, Pairs

_PER_TOKEN = (DpoLoss.IPO, DpoLoss.SIMPO, DpoLoss.ORPO)


def pair_loss(options: Dpo, c: Tensor, r: Tensor) -> Tensor:
    """Returns each pair's loss, from the chosen answer's log-ratio `c` and the rejected one's `r`."""
    beta = options.beta
    noise = options.label_smoothing
    lead = beta * (c - r) - (options.target_margin or 0)
    match options.loss:
        case DpoLoss.SIGMOID | DpoLoss.SIMPO:
            return -(1 - noise) * logsigmoid(lead) - noise * logsigmoid(-lead)
        case DpoLoss.ROBUST:
            return (-(1 - noise) * logsigmoid(lead) + noise * logsigmoid(-lead)) / (1 - 2 * noise)
        case DpoLoss.HINGE:
            return torch.relu(1 - lead)
        case DpoLoss.IPO:
            return (c - r - 1 / (2 * beta)) ** 2
        case DpoLoss.APO_ZERO:
            return torch.sigmoid(-beta * c) + torch.sigmoid(beta * r)
        case DpoLoss.APO_DOWN:
            return torch.sigmoid(beta * c) + torch.sigmoid(-lead)
        case DpoLoss.ORPO:
            return -beta * logsigmoid(_log_odds(c) - _log_odds(r))
        case _:
            assert_never(options.loss)


def _log_odds(log_p: Tensor) -> Tensor:
    return log_p - torch.log(-torch.expm1(log_p.clamp(max=-1e-7)))  # a certain answer would have infinite odds


class DpoObjective(PairObjective):
    """This objective is the mean of `pair_loss` over a step's pairs, plus any cross-entropy on the chosen answers."""

    def __init__(self, options: Dpo, pairs: Sequence[Example]) -> None:
        self.options = options.resolved()
        # Sums are divided by the pairs, and the cross-entropy is to be divided by the chosen tokens.
        chosen_tokens = sum(pair.sequences[0].targets for pair in pairs)
        self.sft_scale = (self.options.sft_weight or 0) * len(pairs) / chosen_tokens

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss, rewards and log-probabilities, summed over the batch's pairs."""
        options = self.options
        pairs = Pairs(score(batch), batch)
        log_probs = pairs.totals
        tokens = pairs.sides("tokens")
        if options.needs_reference:
            ratios = log_probs - pairs.sides("reference")
            rewards = options.beta * ratios
        else:
            ratios = log_probs
            rewards = options.beta * (ratios / tokens)
        if options.loss in _PER_TOKEN:
            ratios = ratios / tokens
        chosen, rejected = ratios
        losses = pair_loss(options, chosen, rejected) - self.sft_scale * log_probs[0]
        return pairs.sums(losses, rewards, chosen_log_prob=log_probs[0], rejected_log_prob=log_probs[1])
