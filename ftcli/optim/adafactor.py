"""Adafactor (Shazeer and Stern 2018): no momentum, and a matrix's second moment kept by row and by column.

The step is the learning rate itself, not relative to the weights, as in transformers' Trainer. So AdamW's rates carry
over, and LoRA's zero matrices move. Rows and columns need the whole gradient; the state is small, and is not sharded.
"""

import math

import torch
from torch import Tensor

from ftcli.optim.two_stage import DIRECTION, Store, TwoStage


class Adafactor(TwoStage):
    """The optimizer. Its factored moments need each gradient whole."""

    def update(self, store: Store, learning_rate: float) -> None:
        for parameter, rate in self.rates.items():
            update = _normalised(store.read(parameter, DIRECTION), self.unsharded[parameter])
            size = torch.linalg.vector_norm(update) / math.sqrt(update.numel())
            store.add(parameter, update.mul_(-learning_rate * rate / size.clamp(min=1)))


def _normalised(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    weight = float(state.setdefault("count", torch.zeros((), dtype=torch.int64)).add_(1)) ** -0.8

    def average(slot: str, squares: Tensor) -> Tensor:
        return state.setdefault(slot, torch.zeros_like(squares)).lerp_(squares + 1e-30, weight)

    if gradient.ndim < 2:
        return gradient * average("squares", gradient.square()).rsqrt()
    rows, columns = (
        average(slot, torch.linalg.vector_norm(gradient, dim=axis, keepdim=True).square() / gradient.shape[axis])
        for slot, axis in (("row_squares", -1), ("column_squares", -2))
    )
    return (gradient * (rows / rows.mean(-2, keepdim=True)).rsqrt()).mul_(columns.rsqrt())
