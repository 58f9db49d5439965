"""The losses of rerank. With s a passage's score and r its relevance:

pointwise    -r log sigmoid(s) - (1 - r) log sigmoid(-s), as a mean over passages
listwise     -sum(r log softmax(s)) / sum(r) over a row's passages, as a mean over rows
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.example import Example, one_by_one
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.recipe.trainers import RerankLoss
from ftcli.trainers.heads import PlainLoss, cached_term
from ftcli.training.trainer import Measure, Term


def _relevance(rows: Sequence[Example], like: Tensor) -> Tensor:
    grades = [sequence.columns["relevance"] for row in rows for sequence in row.sequences]
    return on_device(grades, like.device, like.dtype)


def pointwise_losses(scores: Tensor, rows: Sequence[Example]) -> Tensor:
    """Returns the loss of each of the rows' passages. `scores` has one for each, in order."""
    return F.binary_cross_entropy_with_logits(scores, _relevance(rows, scores), reduction="none")


def listwise_losses(scores: Tensor, rows: Sequence[Example]) -> Tensor:
    """Returns each row's loss. `scores` has one for each of the rows' passages, in order."""
    sizes = np.array([len(row.sequences) for row in rows])
    is_passage = np.arange(sizes.max()) < sizes[:, None]
    places = on_device(np.flatnonzero(is_passage), scores.device)

    def as_table(values: Tensor, filler: float) -> Tensor:
        return values.new_full((is_passage.size,), filler).index_copy(0, places, values).view(is_passage.shape)

    relevance = as_table(_relevance(rows, scores), 0)
    log_probs = as_table(scores, torch.finfo(scores.dtype).min / 2).log_softmax(1)
    return -(relevance * log_probs).sum(1) / relevance.sum(1)


class _InPass(PlainLoss):
    """A loss whose every term is within one Example, so that a single pass computes it."""

    def __init__(self, loss: RerankLoss) -> None:
        self.losses = pointwise_losses if loss == RerankLoss.POINTWISE else listwise_losses

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.losses(sequence_totals(score(batch), batch), batch.examples).sum()}


def rerank_term(loss: RerankLoss, model: Measure, rows: list[Example]) -> Term:
    """Returns the term of a step's rows. If a row's passages cannot share a pass, their gradient is cached."""
    passages = one_by_one(rows)
    if loss == RerankLoss.POINTWISE:
        return Term(_InPass(loss), passages)
    if not any(map(model.separates, rows)):
        return Term(_InPass(loss), rows)
    scores = torch.from_numpy(model.totals(passages)).requires_grad_()
    total = listwise_losses(scores, rows).sum()
    (slopes,) = torch.autograd.grad(total, scores)
    return cached_term(passages, slopes, total.item(), len(rows))
