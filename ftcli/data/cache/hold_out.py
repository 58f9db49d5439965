"""Chooses which training rows are held out for evaluation.

The draw goes by hashes of the rows' text, so the seed, the length limit and the templates' words do not move it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.errors import InputError
from ftcli.recipe.data import HeldOut

Hashes = NDArray[np.uint64]


def held_out_rows(rows: NDArray[Any], wanted: HeldOut) -> NDArray[np.bool_]:
    """Returns a mask of the rows of the stores' table to hold out. Raises if no fitting set of them can be found.

    The rows of one group, or else of one prompt, stay on one side.
    """
    eligible = rows["dropped"] == 0
    if wanted.draw_from == "all":
        eligible |= rows["length"] > 0  # of the dropped rows, only those that were too long have a length
    total = int(eligible.sum())
    count = wanted.hold_out if isinstance(wanted.hold_out, int) else max(1, round(wanted.hold_out * total))
    count = min(count, wanted.limit or count)
    if count >= total:
        why = "would leave nothing to train on"
    else:
        for groups in _ways_to_group(rows, wanted, count):
            chosen = _choose_groups(count, groups[eligible], rows["stratum"][eligible])
            held: NDArray[np.bool_] = eligible & np.isin(groups, chosen)
            if count / 2 <= held.sum() <= min(2 * count, wanted.limit or total, total - 1):
                return held
        shared = f"their {wanted.group_by}" if wanted.group_by else "a prompt"
        why = f"would split rows that share {shared}"
    fix = "Hold out another number, or give an evaluation file."
    raise InputError(f"data.eval: holding out {count:,} of {total:,} rows {why}.\n  {fix}")


def _ways_to_group(rows: NDArray[Any], wanted: HeldOut, count: int) -> list[Hashes]:
    """Returns the groupings to try, in order. Each gives every row the hash of the group that it is in."""
    first = rows["asked" if wanted.draw_from == "all" else "opening"]
    last = rows["prompt"]
    if wanted.group_by:
        return [np.where(rows["group"] > 0, rows["group"], first)]
    too_long = np.isin(first, first[rows["window"] >= count])  # documents with too many windows to hold out whole
    return [np.where(too_long, last, first), last]  # chats that all open alike differ only in what follows


def _choose_groups(count: int, groups: Hashes, strata: Hashes) -> Hashes:
    """Returns groups whose rows add up to `count` or just under; failing that, the smallest group."""
    distinct, first_row, sizes = np.unique(groups, return_index=True, return_counts=True)
    held = []
    for index in _in_proportion(strata[first_row], sizes).tolist():
        if sizes[index] <= count:
            held.append(index)
            count -= sizes[index]
        if not count:
            break
    chosen: Hashes = distinct[held or [int(sizes.argmin())]]
    return chosen


def _in_proportion(strata: Hashes, sizes: NDArray[np.intp]) -> NDArray[np.intp]:
    """Orders the groups so that every beginning of the order has each stratum's share, as nearly as it can.

    Each group is placed by how far into its stratum its middle lies.
    """
    by_stratum = np.argsort(strata, kind="stable")
    _, starts = np.unique(strata[by_stratum], return_index=True)
    depth = np.empty(len(sizes))
    for members in np.split(by_stratum, starts[1:]):
        depth[members] = (np.cumsum(sizes[members]) - sizes[members] / 2) / sizes[members].sum()
    return np.argsort(depth, kind="stable")
