"""What the loop needs from an engine."""

from typing import Protocol

from torch import Tensor

from ftcli.data.packing import Batch
from ftcli.model.scorer import Scorer, Scores


class Engine(Protocol):
    scorer: Scorer

    def score(self, batch: Batch) -> Scores: ...

    def backward(self, loss: Tensor) -> None:
        """Adds to the step's gradient."""

    def gradient_norm(self) -> float:
        """Called once, after the step's last backward pass."""

    def update(self, learning_rate: float, factor: float) -> None:
        """Applies the gradient times `factor`, and clears it."""

    def discard(self) -> None:
        """Clears the gradient without applying it."""

    def weights(self, trained_only: bool) -> dict[str, Tensor]:
        """The model's whole tensors, by their names in its state dict."""
