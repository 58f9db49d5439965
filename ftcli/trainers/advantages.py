"""Rewards to advantages within each group. NaN stands for a reward that is missing."""

import numpy as np
from numpy.typing import NDArray

from ftcli.recipe.trainers import Scaling

Table = NDArray[np.float64]  # [groups, samples]


def _means(values: Table) -> Table:
    """Of what each group has; 0 if it has nothing."""
    means: Table = np.nansum(values, 1, keepdims=True) / np.maximum(1, (~np.isnan(values)).sum(1, keepdims=True))
    return means


def combined(weighted: list[Table]) -> Table:
    """The sum. A missing reward counts as its group's mean, which favours nobody; with none at all, so is the sum."""
    total = np.sum([np.where(np.isnan(values), _means(values), values) for values in weighted], 0)
    return np.where(np.isnan(weighted).all(0), np.nan, total)


def advantages(rewards: Table, scaling: Scaling) -> Table:
    """Exactly 0 throughout a group whose rewards are equal to rounding, and for a sample that has none."""
    centred = np.nan_to_num(rewards - _means(rewards))
    counts = (~np.isnan(rewards)).sum(1, keepdims=True)
    centred[np.abs(centred) <= 1e-12 * np.nan_to_num(np.abs(rewards)).max(1, keepdims=True)] = 0
    if scaling == Scaling.NONE or counts.sum() < 2:
        return centred
    within = np.sqrt((centred**2).sum(1, keepdims=True) / np.maximum(1, counts - 1))
    scaled: Table = centred / ((within if scaling == Scaling.GROUP else np.nanstd(rewards, ddof=1)) + 1e-4)
    return scaled
