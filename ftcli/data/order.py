"""Which rows each step trains on. That follows from the seed and the step alone, so there is no cursor to save."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int | None  # None keeps the file's order

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def steps(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 9)))

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last batch may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self.batch_size
        return [int(row) for row in _permutation(self.rows, self.seed, epoch)[start : start + self.batch_size]]


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    # numpy promises that RandomState's streams never change, and makes no such promise for Generator.
    return np.arange(rows) if seed is None else np.random.RandomState([seed, epoch]).permutation(rows)
