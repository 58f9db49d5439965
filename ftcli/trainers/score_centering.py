"""This module has score centering, from Marek and Ryabinin (arXiv 2609.20807).

Under a sampler q that differs from the policy p, the weighted score f(p/q) grad log p no longer averages to zero. So
even a constant advantage moves the policy, and that drift adds up from step to step. The loss subtracts the average:

    -A (f(p_y / q_y) log p_y - sum over v of c_v log p_v)        c_v = q_v f(p_v / q_v) - alpha p_v

y is the sampled token, and v are the sampler's likeliest tokens. For the other tokens, q is taken to be p scaled to
the mass that q leaves them. alpha p is then the probability at which they are trained. f and c are held constant.
"""

import torch
from torch import Tensor

from ftcli.forward.head.chunks import Readout
from ftcli.forward.head.readouts import AsSampled
from ftcli.forward.head.top_k import NO_TOKEN
from ftcli.recipe.trainers import Grpo
from ftcli.trainers.off_policy import Importance, kl_from_reference

CENTERED_TOKENS = 20  # the most that vLLM gives, unless it is started otherwise
_LEAST_TAIL = 1e-6  # a smaller remainder is lost in the rounding of the listed probabilities


class CenteredLoss(Readout):
    """Reads a target's whole loss, and its log-probability as the extra value.

    Its columns are the advantage, the sampler's log-probability, and the ids and log-probabilities of the sampler's
    likeliest tokens. With a KL term, the reference's log-probability and that from before the updates follow.
    """

    def __init__(self, options: Grpo, fresh: bool, columns: list[Tensor]) -> None:
        self.columns = columns
        self._as_sampled = AsSampled(options.sampling)
        self._importance = Importance.of(options)
        self._beta = options.beta
        self._is_fresh = fresh

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        advantage, sampled, listed_ids, listed_by_sampler, *for_kl = beside
        everywhere = self._as_sampled.logits(logits, ids).log_softmax(-1)
        log_probs = everywhere.gather(1, ids[:, None])[:, 0]
        listed = everywhere.gather(1, listed_ids.clamp(min=0))
        is_listed = listed_ids != NO_TOKEN
        with torch.no_grad():
            weights = self._importance.weights(log_probs - sampled)
            p = listed.exp() * is_listed
            q = listed_by_sampler.exp() * is_listed
            p_tail, q_tail = ((1 - x.sum(1, keepdim=True)).clamp(min=_LEAST_TAIL) for x in (p, q))
            alpha = self._importance.weighted(q_tail, p_tail) / p_tail
            coefficients = self._importance.weighted(q, p) - alpha * p
        # top_k or top_p may now rule a listed token out. It then has no score.
        average = (coefficients * listed.masked_fill(listed.isinf(), 0)).sum(1)
        loss = -advantage * (weights * log_probs - average)
        if self._beta:
            reference, before = for_kl
            before = log_probs.detach() if self._is_fresh else before
            loss = loss + self._beta * kl_from_reference(log_probs, before, reference)
        return loss, log_probs.detach()
