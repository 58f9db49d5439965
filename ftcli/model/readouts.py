"""Two more things to read from logits: the distribution that samples are drawn from, and a teacher's distance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ftcli.model.head import Head, Readout
from ftcli.recipe.sampling import Sampling

_LIKELIEST = 512  # top_p is nearly always reached within these, which spares sorting the vocabulary


def allowed(logits: Tensor, settings: Sampling) -> Tensor | None:
    """Which tokens top_k and then top_p leave, [rows, vocabulary]; None for all. The temperature is already applied."""
    size = min(settings.top_k or logits.shape[1], logits.shape[1])
    if settings.top_p == 1:
        return logits >= logits.topk(size).values[:, -1:] if size < logits.shape[1] else None
    best = logits.topk(size if settings.top_k else min(size, _LIKELIEST)).values
    total = (best if settings.top_k else logits).logsumexp(-1, keepdim=True)
    if best.shape[1] < size and (best - total).exp().sum(-1).min() < settings.top_p:
        best = logits.sort(descending=True).values
    last = ((best - total).exp().cumsum(-1) < settings.top_p).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1)
    return logits >= best.gather(1, last)


@dataclass(frozen=True)
class AsSampled(Readout):
    """Log-probabilities under the sampling settings. A target that they no longer allow is let back in."""

    settings: Sampling

    def read(self, logits: Tensor, rows: Tensor, ids: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits / self.settings.temperature
        own, kept = logits[rows, ids], allowed(logits.detach(), self.settings)
        total = (logits if kept is None else logits.masked_fill(~kept, -torch.inf)).logsumexp(-1)[rows]
        if kept is not None:
            total = torch.where(kept[rows, ids], total, torch.logaddexp(total, own))
        return own - total, torch.zeros_like(ids, dtype=torch.bool)


def divergence(teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    """beta KL(T || M) + (1 - beta) KL(S || M), with M = beta T + (1 - beta) S; at 0 KL(T || S), and at 1 KL(S || T)."""

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p.exp() * (p - q)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


class FromTeacher(Readout):
    """The divergence at each target. Rows that only the larger head has are padding, and are left out."""

    def __init__(self, teacher: Head, beta: float, temperature: float) -> None:
        self.teacher, self.inputs, self.beta, self.temperature = teacher, teacher.inputs, beta, temperature

    def read(self, logits: Tensor, rows: Tensor, ids: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        size = min(logits.shape[1], self.teacher.vocabulary)
        both = [(each[:, :size] / self.temperature).log_softmax(-1) for each in (self.teacher.logits(*chunk), logits)]
        return logits[rows, ids] - logits.logsumexp(-1)[rows], divergence(both[0], both[1], self.beta)[rows]
