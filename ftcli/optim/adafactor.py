"""Adafactor (Shazeer and Stern 2018): no momentum, and a matrix's second moment kept by row and by column.

The step is the learning rate itself, not relative to the weights, as in transformers' Trainer. So AdamW's rates carry
over, and LoRA's zero matrices move. Rows and columns need the whole gradient; the state is small, and is not sharded.
"""

import math

import torch
from torch import Tensor

from ftcli.optim.two_stage import DIRECTION, Store, TwoStage


class Adafactor(TwoStage):
    """Updates every weight by Adafactor. It has two stages, because its factored moments need each gradient whole."""

    def update(self, store: Store, learning_rate: float) -> None:
        for parameter, group in self.group_of.items():
            update = _normalised(store.read(parameter, DIRECTION), self.unsharded[parameter])
            rms = torch.linalg.vector_norm(update) / math.sqrt(update.numel())
            step_size = learning_rate * group["rate"]
            store.add(parameter, update.mul_(-step_size / rms.clamp(min=1)))  # clipped to an RMS of 1


def _normalised(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Updates the second moment in `state`, and returns the gradient divided by its square root."""
    count = state.setdefault("count", torch.zeros((), dtype=torch.int64)).add_(1)
    weight = float(count) ** -0.8  # of this step in the running average

    def average(slot: str, squares: Tensor) -> Tensor:
        return state.setdefault(slot, torch.zeros_like(squares)).lerp_(squares + 1e-30, weight)

    def mean_square(axis: int) -> Tensor:
        # A norm needs no temporary of the gradient's size.
        norms: Tensor = torch.linalg.vector_norm(gradient, dim=axis, keepdim=True)
        return norms.square() / gradient.shape[axis]

    if gradient.ndim < 2:
        return gradient * average("squares", gradient.square()).rsqrt()
    rows = average("row_squares", mean_square(-1))
    columns = average("column_squares", mean_square(-2))
    return (gradient * (rows / rows.mean(-2, keepdim=True)).rsqrt()).mul_(columns.rsqrt())
