"""This module defines what the loop needs from a training method.

A step is a list of terms. An objective returns sums, and its divisor is counted over the whole step before any
forward pass. So how the step is cut into micro-batches cannot change the loss or the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score
from ftcli.forward.transfer import on_device

SEQUENCE_LOSSES = "sequence_losses"  # among an objective's sums, and not a sum: each sequence's own loss


class Objective(Protocol):
    """An objective states a loss as a sum over each micro-batch and a divisor for the whole step."""

    def count(self, examples: Sequence[Example]) -> float:
        """Returns what the sums over these examples are divided by."""

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns `loss` and any metrics, each summed over the batch. It may add SEQUENCE_LOSSES."""

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        """Returns a step's or an evaluation's metrics, from the means of those sums."""


@dataclass(frozen=True)
class Term:
    """A term is one part of a step's loss: coefficient * the objective's mean over these examples."""

    objective: Objective
    examples: Sequence[Example]
    coefficient: float = 1.0


class Measure(Protocol):
    """This scores examples with the model as it is now, for a trainer that needs scores to plan a step."""

    def totals(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """Returns each sequence's summed score or outputs, without gradients. Every rank must ask, and gets all."""

    def separates(self, example: Example) -> bool:
        """Returns whether the example's sequences cannot share a forward pass."""


def wins(lead: Tensor) -> Tensor:
    """Returns 1 where the lead is positive, 0 where it is negative, and 0.5 where it is as small as rounding."""
    return (lead.sign() * (lead.abs() > 1e-5) + 1) / 2


def column(batch: Batch, name: str, like: Tensor) -> Tensor:
    """Returns each sequence's value in the named column, as a tensor with the device and type of `like`."""
    return on_device(np.array([sequence.columns[name] for sequence in batch.sequences]), like.device, like.dtype)


class Trainer(Protocol):
    """A trainer says what each step and each evaluation scores. It has no loop of its own."""

    def plan(self, step: int) -> list[Term]:
        """Returns the terms of a step's loss. Steps count from 1."""

    def evaluation(self, step: int) -> Term | None:
        """Returns the term to evaluate after this step, or None if there are no rows for one."""
