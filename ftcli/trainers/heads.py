"""What classify, rerank and embed share: their trainer, and gradient caching.

Gradient caching serves a loss that needs the outputs of more sequences than one pass holds:

1. All the outputs are computed without gradients, and every rank gets them all.
2. The loss is differentiated by those outputs. That gives each sequence a slope.
3. Each sequence goes through the model again, and its slope is sent back from its output.

So the gradient is that of the whole loss, however the step is cut into micro-batches and shared among ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.training.trainer import Term, column


class PlainLoss:
    """The base of objectives that log only their loss."""

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means


@dataclass(frozen=True)
class _CachedGradient(PlainLoss):
    """An objective whose value and whose slope at each sequence's output are known already."""

    rows: int

    def count(self, examples: Sequence[Example]) -> float:
        return self.rows

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        outputs = sequence_totals(score(batch), batch)
        along_slopes = (outputs * column(batch, "slope", outputs)).sum()
        return {"loss": column(batch, "loss_share", outputs).sum() + (along_slopes - along_slopes.detach())}


def cached_term(texts: Sequence[Example], slopes: Tensor, loss: float, rows: int) -> Term:
    """Returns the term of a loss that is summed over `rows`. Each text is one sequence, and has a row of `slopes`."""
    examples = [
        Example(text.source, (text.sequences[0].having(slope=slope, loss_share=loss / len(texts)),))
        for text, slope in zip(texts, slopes.cpu().numpy(), strict=True)
    ]
    return Term(_CachedGradient(rows), examples)


@dataclass(frozen=True)
class _Measured(_CachedGradient):
    """An objective with no examples, which reports metrics that are known already."""

    metrics: dict[str, float]

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return self.metrics


@dataclass(frozen=True)
class HeadTrainer:
    """The trainer of a head. Metrics such as F1 and nDCG need all the outputs at once, so it measures them itself."""

    train: Dataset
    held_out: Dataset
    term: Callable[[list[Example]], Term]  # for a step's rows
    metrics: Callable[[list[Example]], dict[str, float]]  # of the evaluation rows

    def plan(self, step: int) -> list[Term]:
        return [self.term(self.train.examples(step))]

    def evaluation(self, step: int) -> Term | None:
        rows = self.held_out.examples(step)
        return Term(_Measured(len(rows), self.metrics(rows)), ()) if rows else None
