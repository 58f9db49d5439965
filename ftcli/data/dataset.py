"""Defines the Dataset, from which a trainer gets each step's examples, and the kinds of it that need no stream.

Which cached rows a step has follows from the seed and the step alone, so a checkpoint needs nothing of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ftcli.data.example import Example, numbered

Mix = tuple[tuple[int, float], ...]  # each source's rows and weight


class Dataset(Protocol):
    """The examples of each step. Every rank must ask for the same steps, and gets the same examples."""

    def examples(self, step: int) -> list[Example]:
        """Returns a step's examples. Steps count from 1. A caller may ask one step ahead, or as far as it samples."""

    def state_dict(self, step: int) -> dict[str, Any]:
        """Returns what a checkpoint needs to resume after `step`, as JSON. It is empty for cached data."""
        return {}

    def load_state_dict(self, step: int, state: dict[str, Any]) -> None:
        """Prepares to give the steps after `step`. A new run calls it with step 0, and a race of rates goes back."""
        return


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
        """Returns the number of batches in so many epochs, rounded up."""
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 9)))

    def rows_of(self, batch: int) -> list[int]:
        """Returns the row numbers of a batch. Batches count from 1, and an epoch's last may be short."""
        epoch, index = divmod(batch - 1, self.steps_per_epoch)
        start = index * self.batch_size
        return [int(row) for row in self.rows_in(epoch)[start : start + self.batch_size]]

    def rows_in(self, epoch: int) -> NDArray[np.int64]:
        """Returns the row numbers of a whole epoch, in order. Epochs count from 0."""
        return _epoch(self.mix, self.seed, epoch, self.groups)


@dataclass(frozen=True)
class CachedDataset(Dataset):
    """Gives each step the rows that an Order chooses."""

    rows: Sequence[Example]
    order: Order
    steps_per_batch: int = 1

    def examples(self, step: int) -> list[Example]:
        return numbered(self.rows, self.order.rows_of(math.ceil(step / self.steps_per_batch)))


@dataclass(frozen=True)
class FixedDataset(Dataset):
    """Gives every step all of its rows, as an evaluation needs."""

    rows: Sequence[Example] = ()

    def examples(self, step: int) -> list[Example]:
        return numbered(self.rows, range(len(self.rows)))


@dataclass(frozen=True)
class WithSpares(Dataset):
    """Adds spare batches to each batch of a dataset. grpo takes prompts from them to replace groups with no signal."""

    dataset: Dataset
    spares: Dataset  # each of its steps is one spare batch
    spares_per_batch: int
    steps_per_batch: int

    def examples(self, step: int) -> list[Example]:
        return self.dataset.examples(step)

    def spare_batches(self, step: int) -> list[list[Example]]:
        """Returns all of a step's spare batches. Reading them all keeps a stream's position a function of the step."""
        last = self._last_spare(step)
        return [self.spares.examples(number + 1) for number in range(last - self.spares_per_batch, last)]

    def state_dict(self, step: int) -> dict[str, Any]:
        state = self.dataset.state_dict(step)
        spare_state = self.spares.state_dict(self._last_spare(step))
        if spare_state:
            state["spares"] = spare_state
        return state

    def load_state_dict(self, step: int, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(step, state)
        self.spares.load_state_dict(self._last_spare(step), state.get("spares", {}))

    def _last_spare(self, step: int) -> int:
        return math.ceil(step / self.steps_per_batch) * self.spares_per_batch


def visits(rows: int, weight: float) -> int:
    """Returns how many rows a source of this size and weight gives to each epoch."""
    if not rows:
        return 0
    return max(1, round(rows * weight))


@lru_cache(maxsize=4)  # the prompts, the spares and the expert rows, and a next epoch
def _epoch(mix: Mix, seed: int | None, epoch: int, groups: bytes) -> NDArray[np.int64]:
    """Returns an epoch's row numbers, in the order that they are trained.

    A weight of 2.5 gives every row twice and half of the rows once more. The next epoch takes the other half.
    """
    # numpy promises that RandomState's streams never change, and makes no such promise for Generator.
    chosen = []
    start = 0
    for rows, weight in mix:
        if not rows:
            continue
        passes, extra = divmod(visits(rows, weight), rows)
        rotation = np.random.RandomState(0).permutation(rows) if extra else np.arange(0)
        extra_rows = np.sort(rotation[(epoch * extra + np.arange(extra)) % rows])
        chosen += [start + np.tile(np.arange(rows), passes), start + extra_rows]
        start += rows
    order = np.concatenate(chosen)
    if seed is None:
        return order
    rng = np.random.RandomState([seed, epoch])
    order = order[rng.permutation(len(order))]
    if not groups:
        return order
    # Shuffle the groups, and keep the shuffled order within each.
    distinct, group_of = np.unique(np.frombuffer(groups, np.int64)[order], return_inverse=True)
    return order[np.argsort(rng.permutation(len(distinct))[group_of], kind="stable")]
