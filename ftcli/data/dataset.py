"""Which rows each step trains on. That follows from the seed and the step alone, so there is no cursor to save."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Mix = tuple[tuple[int, float], ...]  # each source's rows and weight


@dataclass(frozen=True)
class Order:
    """The rows of each step: every source is visited as often as its weight says, and each epoch is shuffled anew."""

    mix: Mix
    batch_size: int
    seed: int | None  # None keeps the files' order
    groups: bytes = b""  # an int64 for each row, if rows with the same are to follow one another

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(visits(*source) for source in self.mix) / self.batch_size)

    def steps(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 9)))

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last batch may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self.batch_size
        return [int(row) for row in self.rows_in(epoch)[start : start + self.batch_size]]

    def rows_in(self, epoch: int) -> NDArray[np.int64]:
        return _epoch(self.mix, self.seed, epoch, self.groups)


class InTurn(Order):
    """For a stream, whose rows come in the order that they are trained in."""

    def rows_of(self, step: int) -> list[int]:
        return list(range((step - 1) * self.batch_size, step * self.batch_size))


def visits(rows: int, weight: float) -> int:
    """How many of an epoch's places a source takes."""
    return max(1, round(rows * weight)) if rows else 0


@lru_cache(maxsize=2)
def _epoch(mix: Mix, seed: int | None, epoch: int, groups: bytes) -> NDArray[np.int64]:
    """A weight's fraction is a part of the source, and each epoch takes up where the last left off."""
    # numpy promises that RandomState's streams never change, and makes no such promise for Generator.
    chosen = []
    start = 0
    for rows, weight in (source for source in mix if source[0]):
        passes, extra = divmod(visits(rows, weight), rows)
        rota = np.random.RandomState(0).permutation(rows) if extra else np.arange(0)
        part = np.sort(rota[(epoch * extra + np.arange(extra)) % rows])
        chosen += [start + np.tile(np.arange(rows), passes), start + part]
        start += rows
    order = np.concatenate(chosen)
    if seed is None:
        return order
    rng = np.random.RandomState([seed, epoch])
    order = order[rng.permutation(len(order))]
    if not groups:
        return order
    distinct, group_of = np.unique(np.frombuffer(groups, np.int64)[order], return_inverse=True)
    return order[np.argsort(rng.permutation(len(distinct))[group_of], kind="stable")]
