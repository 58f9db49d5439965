"""The losses of classify, which are those of transformers' sequence-classification models:

single_label    cross-entropy, as a mean over rows in which each row counts by its label's weight
multi_label     binary cross-entropy, as a mean over rows and labels. A weight counts where its label applies
regression      the squared error, as a mean over rows
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.labels import number_in
from ftcli.data.packing import Batch
from ftcli.data.records import DataError
from ftcli.errors import listing
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.recipe.trainers import Problem
from ftcli.trainers.heads import PlainLoss
from ftcli.training.trainer import SEQUENCE_LOSSES, Term


@dataclass(frozen=True)
class ClassLoss(PlainLoss):
    """The objective of classify. Each row is one sequence, whose column `labels` has its labels' names."""

    problem: Problem
    labels: Sequence[str]  # of the head's outputs
    class_weights: Mapping[str, float]
    smoothing: float

    @cached_property
    def _index(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @cached_property
    def _weights(self) -> NDArray[np.float32]:
        return np.array([self.class_weights.get(label, 1) for label in self.labels], np.float32)

    def term(self, rows: list[Example]) -> Term:
        """Returns the term of a step's rows. It raises for a label that the head lacks, which a stream may bring."""
        for row in rows:
            self.require_trainable(row.source, row.sequences[0].columns)
        return Term(self, rows)

    def require_readable(self, source: str, columns: Mapping[str, Any]) -> None:
        """Raises unless a row has the kind of target that the problem needs."""
        labels = columns["labels"]
        if self.problem != Problem.MULTI_LABEL and len(labels) != 1:
            cause = f"has {len(labels)} labels, and trainer.problem is {self.problem}"
            raise DataError(source, cause, "Give each row one, or set trainer.problem to multi_label.")
        if self.problem == Problem.REGRESSION and number_in(labels[0]) is None:
            raise DataError(source, f"has the label {labels[0]}, and regression needs a number", "Correct the row.")

    def require_trainable(self, source: str, columns: Mapping[str, Any]) -> None:
        """Raises unless a row's target is readable, and the head has an output for each of its labels."""
        self.require_readable(source, columns)
        unknown = self.unknown(columns["labels"])
        if unknown:
            cause = f"has the label {unknown[0]}, which is not among the head's ({listing(list(self.labels))})"
            raise DataError(source, cause, "List every label in trainer.labels, and train again with --overwrite.")

    def unknown(self, labels: Sequence[str]) -> list[str]:
        """Returns those of the labels that the head has no output for."""
        if self.problem == Problem.REGRESSION:
            return []
        return [label for label in labels if label not in self._index]

    def targets(self, rows: Sequence[Example]) -> NDArray[Any]:
        """Returns each row's number, its label's index, or a 0 or 1 for every label."""
        by_row = [row.sequences[0].columns["labels"] for row in rows]
        if self.problem == Problem.REGRESSION:
            return np.array([float(labels[0]) for labels in by_row], np.float32)
        if self.problem == Problem.SINGLE_LABEL:
            return np.array([self._index[labels[0]] for labels in by_row], np.int64)
        table = np.zeros((len(rows), len(self.labels)), np.float32)
        for applies, labels in zip(table, by_row, strict=True):
            applies[[self._index[label] for label in labels if label in self._index]] = 1
        return table

    def row_counts(self, rows: Sequence[Example]) -> NDArray[np.float32]:
        """Returns what each row adds to the divisor of the loss."""
        if self.problem == Problem.SINGLE_LABEL:
            return np.asarray(self._weights[self.targets(rows)])
        return np.ones(len(rows), np.float32)

    def row_losses(self, logits: Tensor, rows: Sequence[Example]) -> Tensor:
        """Returns each row's loss, [rows]."""
        targets = on_device(self.targets(rows), logits.device)
        if self.problem == Problem.REGRESSION:
            return (logits - targets) ** 2
        weights = on_device(self._weights, logits.device)
        if self.problem == Problem.SINGLE_LABEL:
            return F.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=self.smoothing)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weights, reduction="none").mean(1)

    def count(self, examples: Sequence[Example]) -> float:
        return float(self.row_counts(examples).sum())

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        losses = self.row_losses(sequence_totals(score(batch), batch), batch.examples)
        class_weights = on_device(self.row_counts(batch.examples), losses.device)
        return {"loss": losses.sum(), SEQUENCE_LOSSES: losses / class_weights}
