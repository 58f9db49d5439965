"""Finds the rows of one split that ask what a row of another asks, and keeps evaluation rows out of training."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.cache.prompt_keys import KEYS_OF_A_PROMPT
from ftcli.data.cache.store import Store
from ftcli.data.sources.files import Found
from ftcli.errors import listing
from ftcli.recipe.data import Source

Mask = NDArray[np.bool_]
_FEWEST_FOR_A_COMMON_PROMPT = 8  # rows


class Keys(NamedTuple):
    """The keys of some rows; see prompt_keys.py."""

    values: NDArray[np.uint64]
    rows: NDArray[np.int64]  # the row that each belongs to
    from_end: NDArray[np.int64]  # 0 for the key of a whole row, and then 1, 2 and so on back through its prompts

    @classmethod
    def of(cls, store: Store, rows: NDArray[np.int64], numbers: NDArray[np.int64]) -> "Keys":
        """Returns the keys of these rows of a store. `numbers` are what the rows are called in the result."""
        counts = store.rows["keys"][rows].astype(np.int64)
        from_end = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
        places = np.repeat(store.key_ends[rows], counts) - from_end - 1
        return cls(store.keys[places], np.repeat(numbers, counts), from_end)

    @property
    def is_whole_row(self) -> Mask:
        return np.equal(self.from_end, 0)

    @property
    def is_last_prompt(self) -> Mask:
        return ~self.is_whole_row & (self.from_end <= KEYS_OF_A_PROMPT)

    def rows_shared_with(self, other: "Keys") -> NDArray[np.int64]:
        """Returns the rows that have a prompt of the other rows.

        One of the two rows must end with that prompt's answer, since chats that only open alike are different chats.
        A prompt that most rows on both sides have, such as "Write a poem", tells none apart. Those go by the whole row.
        """
        is_shared = np.isin(self.values, other.values[other.is_last_prompt])
        is_shared |= self.is_last_prompt & np.isin(self.values, other.values[~other.is_whole_row])
        is_shared &= ~self.is_whole_row
        if max(self.is_whole_row.sum(), other.is_whole_row.sum()) >= _FEWEST_FOR_A_COMMON_PROMPT:
            is_shared &= ~np.isin(self.values, list(self._common_prompts() & other._common_prompts()))
        is_shared |= self.is_whole_row & np.isin(self.values, other.values[other.is_whole_row])
        return self.rows[is_shared]

    def _common_prompts(self) -> set[np.uint64]:
        common = set()
        for place in range(1, KEYS_OF_A_PROMPT + 1):
            values, counts = np.unique(self.values[self.from_end == place], return_counts=True)
            common |= set(values[counts > counts.sum() / 2])
        return common


def without_eval_files(found: dict[str, Found], sources: dict[str, Source]) -> dict[str, Found]:
    """Takes each file of data.eval out of a training folder or glob, with the rows that its `limit` leaves out.

    If the evaluation names a part of the file, as under `where`, the rest may be meant for training.
    """
    reserved = set()
    for key, source in sources.items():
        if key.startswith("data.eval") and not (source.where or source.first or source.sheet or source.field):
            reserved |= {(file.path.resolve(), file.rows) for file in found[key].files}
    changed = {}
    for key in (key for key in found if key.startswith("data.train")):
        files = found[key].files
        taken = [file for file in files if (file.path.resolve(), file.rows) in reserved]
        if 0 < len(taken) < len(files):
            warning = f"{listing([file.name for file in taken], 3)} is in data.eval, so it is not trained on"
            kept = [file for file in files if file not in taken]
            changed[key] = replace(found[key], files=kept, warnings=[*found[key].warnings, warning])
    return found | changed
