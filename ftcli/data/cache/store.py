"""Stores a source's tokens on disk, as flat arrays that are mapped into memory and a table for the reports.

The table has a row for each Example and for each dropped record, so nothing but training reads the tokens.
"""

import copy
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ftcli.data.cache.image_files import restored
from ftcli.data.example import Example, PromptRecord, TokenSequence
from ftcli.data.labels import MOST_LABELS
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import listed, manifest_of

ROW = np.dtype(
    [
        ("file", "<u4"),
        ("line", "<i8"),
        ("window", "<u4"),  # counts from 0 within a document
        ("dropped", "<u2"),  # the reason, as an index into Summary.phrases
        ("warning", "<u2"),  # likewise
        ("truncated", "?"),
        ("length", "<u4"),  # see Merged
        ("lost", "<u4"),
        ("sequences", "<u4"),
        ("tokens", "<u4"),
        ("trained", "<u4"),
        ("longest", "<u4"),
        ("opening", "<u8"),  # a hash of the prompt of the first answer, or of a document; 0 for a bad row
        ("prompt", "<u8"),  # of the prompt of the last answer, or of a window
        ("subject", "<u8"),  # of what another row could contradict: the prompt, or the answers that are judged
        ("asked", "<u8"),  # as opening, but without a column template's own words
        ("group", "<u8"),  # of the value in the column that data.eval.group_by names; 0 if it has none
        ("stratum", "<u8"),  # likewise for stratify_by
        ("digest", "<u8"),  # of the tokens, weights and rating
        ("rating", "<f8"),  # see Preference
        ("lead", "<i4"),  # how many tokens longer than the rejected answer the chosen one is
        ("note", "<u4"),  # bytes
        ("columns", "<u4"),  # bytes
        ("images", "<u4"),  # distinct ones
        ("image_tokens", "<u4"),
        ("image_note", "<u4"),  # bytes
        ("keys", "<u4"),  # how many it has; see overlap.py
    ]
)
ARRAYS: dict[str, Any] = {  # a store has a file for each
    "rows": ROW,
    "lengths": "<u4",  # of each sequence
    "ids": "<i4",
    "weights": "<f4",
    "notes": "u1",  # the JSON of each prompt's record
    "columns": "u1",  # the JSON of each row's list of its sequences' columns, if they have any
    "image_notes": "u1",  # each row's images; see image_files.py
    "image_files": "u1",  # the images of all rows, for checking that they are unchanged
    "keys": "<u8",
}
FAULTS_KEPT = 5


@dataclass
class Summary:
    """Holds what a store knows of its source as a whole: the data formats, unused columns and bad rows."""

    phrases: list[str] = field(default_factory=lambda: [""])  # reasons for drops, and warnings
    shapes: dict[str, int] = field(default_factory=dict)  # the rows in each data format
    unused: list[str] = field(default_factory=list)  # columns
    faults: list[tuple[str, str]] = field(default_factory=list)  # the first few bad rows: cause and fix
    bad: int = 0
    warnings: list[str] = field(default_factory=list)
    systems: list[str] = field(default_factory=list)  # the first two different system messages; "" stands for none
    answers: list[str] = field(default_factory=list)  # the different last answers, until there are too many for labels
    mapped: dict[str, int] = field(default_factory=dict)  # the rows that have each column of data.map

    def index(self, phrase: str) -> int:
        """Returns a phrase's number in `phrases`, and first adds it if it is new."""
        if phrase not in self.phrases:
            self.phrases.append(phrase)
        return self.phrases.index(phrase)


@dataclass
class Block:
    """The arrays and the summary of some consecutive records."""

    arrays: dict[str, NDArray[Any]]
    summary: Summary


@dataclass
class Writer:
    """Appends blocks of tokenised rows to a store's files."""

    files: dict[str, IO[bytes]]
    summary: Summary = field(default_factory=Summary)

    def add(self, block: Block) -> None:
        """Appends a block's arrays to the files, and merges its summary into that of the whole."""
        whole = self.summary
        part = block.summary
        rows = block.arrays["rows"]
        renumbered = np.array([whole.index(phrase) for phrase in part.phrases])
        rows["dropped"] = renumbered[rows["dropped"]]
        rows["warning"] = renumbered[rows["warning"]]
        whole.shapes = dict(Counter(whole.shapes) + Counter(part.shapes))
        whole.unused = list(dict.fromkeys(whole.unused + part.unused))[:50]
        whole.warnings = list(dict.fromkeys(whole.warnings + part.warnings))
        whole.faults = (whole.faults + part.faults)[:FAULTS_KEPT]
        whole.bad += part.bad
        whole.systems = list(dict.fromkeys(whole.systems + part.systems))[:2]
        whole.answers = list(dict.fromkeys(whole.answers + part.answers))[: MOST_LABELS + 1]
        whole.mapped = dict(Counter(whole.mapped) + Counter(part.mapped))
        for name, array in block.arrays.items():
            self.files[name].write(array.data)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Writes a store in `folder`. Its summary and checksums come last."""
    with ExitStack() as stack:
        writer = Writer({name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS})
        yield writer
        for file in writer.files.values():
            file.flush()
            os.fsync(file.fileno())
    (folder / "summary.json").write_text(json.dumps(asdict(writer.summary)), encoding="utf-8")
    listed(folder, Kind.TOKENS)


def open_store(folder: Path, names: list[str]) -> "Store":
    """Maps a store into memory. Raises unless it is as it was written."""
    manifest = manifest_of(folder, Kind.TOKENS)
    if manifest.files.keys() != {*ARRAYS, "summary.json"} or manifest.fault():
        raise ValueError(f"{folder} is damaged")
    summary = Summary(**json.loads((folder / "summary.json").read_bytes()))
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in ARRAYS.items()}
    return Store(Block(arrays, summary), names)


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


class Store:
    """Holds tokenised rows: all of a source's, or one buffer of a stream."""

    def __init__(self, block: Block, names: list[str]) -> None:
        """Wraps a block. `names` are those of the source's files."""
        self.names = names
        self.summary = block.summary
        self.rows = block.arrays["rows"]
        self.keys = block.arrays["keys"]
        self.image_files = block.arrays["image_files"].tobytes()
        self._lengths = block.arrays["lengths"]
        self._ids = block.arrays["ids"]
        self._weights = block.arrays["weights"]
        self._notes = block.arrays["notes"]
        self._columns = block.arrays["columns"]
        self._image_notes = block.arrays["image_notes"]
        # Each of these columns counts a row's items in a flat array. This is where those items start.
        self.starts = {
            name: np.cumsum(self.rows[name], dtype=np.int64) - self.rows[name]
            for name in ("sequences", "tokens", "note", "columns", "image_note", "keys")
        }

    def without(self, rows: NDArray[np.int64], reason: str) -> "Store":
        """Returns a copy in which these rows count as dropped for `reason`. The files are not changed."""
        store = copy.copy(self)
        store.summary = replace(self.summary, phrases=list(self.summary.phrases))
        store.rows = self.rows.copy()
        store.rows["dropped"][rows] = store.summary.index(reason)
        for name in ("warning", "truncated", "length", "lost", "sequences", "tokens", "trained", "longest"):
            store.rows[name][rows] = 0
        store.rows["images"][rows] = store.rows["image_tokens"][rows] = 0
        return store

    @cached_property
    def record_numbers(self) -> NDArray[np.int64]:
        """Returns, for each row, the number of the source's record that it is from, counting from 0."""
        return np.cumsum(self.rows["window"] == 0, dtype=np.int64) - 1

    def place(self, row: int) -> str:
        """Returns a row's file and line, such as `tickets.csv:2`."""
        return f"{self.names[self.rows['file'][row]]}:{self.rows['line'][row]}"

    def _items(self, array: NDArray[Any], counted_in: str, row: int) -> NDArray[Any]:
        """Returns a row's part of a flat array. `counted_in` is the table's column that has its length."""
        start = self.starts[counted_in][row]
        return array[start : start + self.rows[counted_in][row]]

    def columns(self, row: int) -> list[dict[str, Any]]:
        """Returns the columns that a Merger gave to each of a row's sequences."""
        if not self.rows["columns"][row]:
            return [{}] * int(self.rows["sequences"][row])
        return list(json.loads(self._items(self._columns, "columns", row).tobytes()))

    def example(self, row: int) -> Example:
        """Returns a row's Example. Unless it has images, its tokens are views of the store's arrays."""
        start = int(self.starts["tokens"][row])
        sequences = []
        rating = {"rating": float(self.rows["rating"][row])}
        for length, columns in zip(
            self._items(self._lengths, "sequences", row).tolist(), self.columns(row), strict=True
        ):
            tokens = slice(start, start + length)
            sequences.append(TokenSequence(self._ids[tokens], self._weights[tokens], rating | columns))
            start += length
        if self.rows["images"][row]:
            sequences = restored(sequences, self._items(self._image_notes, "image_note", row).tobytes())
        note = self._items(self._notes, "note", row).tobytes()
        return Example(self.place(row), tuple(sequences), PromptRecord.from_json(note) if note else None)
