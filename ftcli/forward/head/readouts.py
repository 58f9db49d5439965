"""Reads two more things from logits: the distribution that samples are drawn from, and a teacher's distance."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.forward.head.chunks import Readout
from ftcli.forward.head.logits import Head
from ftcli.recipe.sampling import Sampling

_LIKELIEST = 512  # top_p is nearly always reached within these, which spares a CPU sorting the vocabulary


def allowed(logits: Tensor, settings: Sampling) -> Tensor | None:
    """Returns a mask of the tokens that top_k and then top_p leave, [rows, vocabulary], or None if they leave all.

    The logits must be divided by the temperature already.
    """
    size = min(settings.top_k or logits.shape[1], logits.shape[1])
    if settings.top_p == 1:
        return logits >= logits.topk(size).values[:, -1:] if size < logits.shape[1] else None
    may_look_again = logits.is_cpu and not settings.top_k  # on a GPU, deciding to would make the host wait
    best = logits.topk(min(size, _LIKELIEST) if may_look_again else size).values
    total = (best if settings.top_k else logits).logsumexp(-1, keepdim=True)
    if best.shape[1] < size and (best - total).exp().sum(-1).min() < settings.top_p:
        best = logits.sort(descending=True).values
    # The token at which the cumulative probability reaches top_p is the last to stay.
    last = ((best - total).exp().cumsum(-1) < settings.top_p).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1)
    return logits >= best.gather(1, last)


@dataclass(frozen=True)
class AsSampled(Readout):
    """Reads log-probabilities under the sampling settings. A target that they no longer allow is let back in."""

    settings: Sampling

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = -F.cross_entropy(self.logits(logits, ids), ids, reduction="none")
        return log_probs, torch.zeros_like(ids, dtype=torch.bool)

    def logits(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Returns the logits of the distribution that the sampling settings make of the model's."""
        logits = logits / self.settings.temperature
        kept = allowed(logits.detach(), self.settings)
        if kept is None:
            return logits
        return logits.masked_fill(~kept.scatter_(1, ids[:, None], True), -torch.inf)


def divergence(teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    """Returns each row's generalised Jensen-Shannon divergence between a teacher's and a student's logits.

    That is beta KL(T || M) + (1 - beta) KL(S || M), with M = beta T + (1 - beta) S. At 0 it is KL(T || S), and at 1
    KL(S || T). Holding log S - log M constant leaves the gradient as it is, since S and M each sum to 1.
    """
    log_t = teacher.log_softmax(-1)
    if not beta:
        return (teacher.softmax(-1) * (log_t - student.log_softmax(-1))).sum(-1)
    s = student.softmax(-1)
    log_s = student.detach().log_softmax(-1)
    if beta == 1:
        return (s * log_s.sub_(log_t)).sum(-1)
    t = teacher.softmax(-1)
    log_m = torch.lerp(s.detach(), t, beta).clamp_(min=1e-37).log_()  # where it underflows, so do both weights
    return beta * t.mul_(log_t.sub_(log_m)).sum(-1) + (1 - beta) * (s * log_s.sub_(log_m)).sum(-1)


@dataclass(frozen=True)
class Distillation:
    """Holds the settings of a target's loss under a teacher."""

    beta: float
    temperature: float
    sft_weight: float

    def of(self, teacher: Tensor, student: Tensor, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's loss, and the divergence within it. Only `logits` are not divided by the temperature."""
        loss = distance = divergence(teacher, student, self.beta)
        if self.sft_weight:
            loss = loss + self.sft_weight * F.cross_entropy(logits, ids, reduction="none")
        return loss, distance.detach()


class FromTeacher(Readout):
    """Reads a target's loss, and the divergence within it. Tokens that only one head has are padding, and left out."""

    def __init__(self, teacher: Head, loss: Distillation) -> None:
        self.beside = [teacher]
        self.loss = loss

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        size = min(logits.shape[1], beside[0].shape[1])
        teacher, student = (each[:, :size] / self.loss.temperature for each in (beside[0], logits))
        return self.loss.of(teacher, student, logits, ids)
