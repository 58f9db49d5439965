"""Which training rows are held out for evaluation.

The draw goes by hashes of the rows' text, so the seed, the length limit and the templates' words do not move it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.errors import InputError
from ftcli.recipe.data import HeldOut

Hashes = NDArray[np.uint64]


def held_out_rows(rows: NDArray[Any], wanted: HeldOut) -> NDArray[np.bool_]:
    """A mask over `rows`, which is the stores' table. Rows of one group, or else of one prompt, stay on one side."""
    eligible = rows["dropped"] == 0
    if wanted.draw_from == "all":
        eligible |= rows["length"] > 0  # which, of the dropped rows, only those have that were too long
    total = int(eligible.sum())
    count = wanted.hold_out if isinstance(wanted.hold_out, int) else max(1, round(wanted.hold_out * total))
    count = min(count, wanted.limit or count)
    for units in _ways_to_group(rows, wanted, count) if count < total else ():
        chosen = _about(count, units[eligible], rows["stratum"][eligible])
        held: NDArray[np.bool_] = eligible & np.isin(units, chosen)
        if count / 2 <= held.sum() <= min(2 * count, wanted.limit or total, total - 1):
            return held
    shared = f"their {wanted.group_by}" if wanted.group_by else "a prompt"
    why = "would leave nothing to train on" if count >= total else f"would split rows that share {shared}"
    fix = "Hold out another number, or give an evaluation file."
    raise InputError(f"data.eval: holding out {count:,} of {total:,} rows {why}.\n  {fix}")


def _ways_to_group(rows: NDArray[Any], wanted: HeldOut, count: int) -> list[Hashes]:
    """Each gives every row the hash of what it must stay with. The first is tried first."""
    first = rows["asked" if wanted.draw_from == "all" else "opening"]
    last = rows["prompt"]
    if wanted.group_by:
        return [np.where(rows["group"] > 0, rows["group"], first)]
    too_long = np.isin(first, first[rows["window"] >= count])  # a document to hold out whole
    return [np.where(too_long, last, first), last]  # chats that all open alike differ only in what follows


def _about(count: int, units: Hashes, strata: Hashes) -> Hashes:
    """Units whose rows add up to `count` or just under; failing that, the unit with the fewest."""
    distinct, first_row, sizes = np.unique(units, return_index=True, return_counts=True)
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
    """An order of the units of which every beginning has each stratum's share, as nearly as it can.

    Each unit is placed by how far into its own stratum its middle lies.
    """
    by_stratum = np.argsort(strata, kind="stable")
    _, starts = np.unique(strata[by_stratum], return_index=True)
    depth = np.empty(len(sizes))
    for members in np.split(by_stratum, starts[1:]):
        depth[members] = (np.cumsum(sizes[members]) - sizes[members] / 2) / sizes[members].sum()
    return np.argsort(depth, kind="stable")
