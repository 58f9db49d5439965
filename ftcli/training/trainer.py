"""What the loop needs from a training method.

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


class Objective(Protocol):
    """A loss, as a sum over each micro-batch and a divisor for the whole step."""

    def count(self, examples: Sequence[Example]) -> float:
        """What the sums over these examples are divided by."""

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and any metrics, each summed over the batch."""

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        """A step's or an evaluation's metrics, from the means of those sums."""


@dataclass(frozen=True)
class Term:
    """One part of a step's loss: coefficient * the objective's mean over these examples."""

    objective: Objective
    examples: Sequence[Example]
    coefficient: float = 1.0


class Measure(Protocol):
    """The model as it is now, for a trainer that must know some scores before it can state a step."""

    def totals(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """Each sequence's summed score, without gradients. Every rank must ask for the same, and gets it all."""

    def separates(self, example: Example) -> bool:
        """Whether the example's sequences cannot share a forward pass."""


def wins(lead: Tensor) -> Tensor:
    """1 for a lead, 0 for a loss, and a half for a tie, which is what a lead as small as rounding is."""
    return (lead.sign() * (lead.abs() > 1e-5) + 1) / 2


def column(batch: Batch, name: str, like: Tensor) -> Tensor:
    """A number that each of the batch's sequences carries, as a tensor [sequences] of the same kind as `like`."""
    return on_device([sequence.columns[name] for sequence in batch.sequences], like.device, like.dtype)


class Trainer(Protocol):
    """Says what each step and each evaluation scores. It has no loop of its own."""

    def plan(self, step: int) -> list[Term]:
        """The work of a step, counting from 1."""

    def evaluation(self, step: int) -> Term | None:
        """The work of an evaluation after this step; None if there are no rows for one."""
