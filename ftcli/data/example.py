"""The one data type that trainers see. Nothing is padded, so no token id ever means padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenSequence:
    ids: NDArray[np.int32]
    weights: NDArray[np.float32]  # weights[i] is the loss weight of predicting ids[i]; weights[0] is 0

    @classmethod
    def of(cls, ids: Sequence[int], weights: list[float]) -> "TokenSequence":
        return cls(np.array(ids, np.int32), np.array(weights, np.float32))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.weights))


@dataclass(frozen=True)
class Example:
    """One record's sequences: usually one, or one per turn where a turn does not continue the one before."""

    source: str
    sequences: tuple[TokenSequence, ...]
