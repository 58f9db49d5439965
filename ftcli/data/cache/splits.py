"""Builds the training and evaluation splits from the sources, with every row accounted for."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.data.cache.blocks import BAD_ROW, DUPLICATE, EVALUATED, ON_PURPOSE, SortedBy
from ftcli.data.cache.hold_out import held_out_rows
from ftcli.data.cache.overlap import Keys, Mask, without_eval_files
from ftcli.data.cache.tokenising import Tokenised, Tokeniser
from ftcli.data.encode.head_merging import LACKING, NO_NEGATIVE
from ftcli.data.encode.merging import TOO_LONG
from ftcli.data.encode.preference_pairs import IDENTICAL
from ftcli.data.example import Example, Examples
from ftcli.data.sources.reading import find, tell_apart
from ftcli.errors import InputError, listing
from ftcli.recipe.data import Data, HeldOut, Overflow, Source

CAP = "preprocessing.global_max_sequence_length"


@dataclass(frozen=True)
class Share:
    """The rows of one source's store that are in a split."""

    origin: Tokenised
    rows: NDArray[np.int64]


class Split(Examples):
    """A sequence of the Examples that are used for training, or for evaluation.

    It also has a table, with a row for each Example and for each dropped record, so that read = used + dropped. An
    `index` counts only the used Examples. A `row` and a mask are of the whole table.
    """

    def __init__(self, name: str, shares: list[Share]) -> None:
        self.name = name
        self.shares = shares
        self._starts = np.cumsum([0, *(len(share.rows) for share in shares)])
        self.used: Mask = self.column("dropped") == 0
        self._used_rows = np.flatnonzero(self.used)

    def column(self, name: str) -> NDArray[Any]:
        """Returns a column of the table; see ROW in store.py."""
        return np.concatenate([share.origin.store.rows[name][share.rows] for share in self.shares])

    def used_column(self, name: str) -> NDArray[Any]:
        """Returns a column's value for each Example, without those of the dropped records."""
        return self.column(name)[self._used_rows]

    @property
    def origins(self) -> list[Tokenised]:
        return [share.origin for share in self.shares]

    @property
    def data_formats(self) -> list[str]:
        """The names of the data formats in its sources."""
        return list(dict.fromkeys(name for origin in self.origins for name in origin.store.summary.shapes))

    @property
    def systems(self) -> list[str]:
        """Up to two different system messages of each of its sources."""
        return list(dict.fromkeys(text for origin in self.origins for text in origin.store.summary.systems))

    def phrases(self, name: str) -> dict[str, Mask]:
        """Returns the mask of the rows with each reason for a drop, if `name` is "dropped", or with each "warning"."""
        # Each store numbers the phrases in its own way.
        every = list(dict.fromkeys(phrase for share in self.shares for phrase in share.origin.store.summary.phrases))
        by_share = []
        for share in self.shares:
            store = share.origin.store
            renumbered = np.array([every.index(phrase) for phrase in store.summary.phrases])
            by_share.append(renumbered[store.rows[name][share.rows]])
        numbers = np.concatenate(by_share)
        return {every[number]: numbers == number for number in np.unique(numbers) if every[number]}

    @cached_property
    def begins(self) -> Mask:
        """Returns the mask of the rows that begin a record. The others are a document's later windows."""
        lines = self.column("line")
        files = self.column("file")
        begins: Mask = self.column("window") == 0
        # A split may lack a document's first window.
        begins[1:] |= (lines[1:] != lines[:-1]) | (files[1:] != files[:-1])
        begins[self._starts[self._starts < len(begins)]] = True
        return begins

    def records(self, rows: Any) -> int:
        """Counts the records in a mask of rows. A document counts once, however many windows it has."""
        return int(np.count_nonzero(rows & self.begins))

    @property
    def read(self) -> int:
        """Returns the number of records that were read, whether they are used or dropped."""
        return self.records(True)

    @property
    def is_sample(self) -> bool:
        """Returns whether these are only the first rows of a stream."""
        return any(share.origin.source.streaming for share in self.shares)

    @property
    def has_images(self) -> bool:
        return bool(self.column("images").any())

    def place(self, row: int) -> str:
        """Returns a row's file and line, such as `tickets.csv:2`."""
        share, index = self._locate(row)
        return share.origin.store.place(index)

    def places(self, rows: Mask, limit: int = 3) -> str:
        """Lists the files and lines of the first few records in a mask of rows, for a message."""
        found = np.flatnonzero(rows & self.begins)
        rest = f" and {len(found) - limit:,} more" if len(found) > limit else ""
        return listing([self.place(row) for row in found[:limit]]) + rest

    def example(self, row: int) -> Example:
        """Returns the Example in a row of the table."""
        share, index = self._locate(row)
        return share.origin.store.example(index)

    def sequence_columns(self) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """Yields each used row of the table with its sequences' columns, and reads no tokens."""
        for share, start in zip(self.shares, self._starts, strict=False):
            for index in np.flatnonzero(self.used[start : start + len(share.rows)]).tolist():
                yield int(start) + index, share.origin.store.columns(share.rows[index])

    def _locate(self, row: int) -> tuple[Share, int]:
        number = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self.shares[number], int(self.shares[number].rows[row - self._starts[number]])

    def __len__(self) -> int:
        return len(self._used_rows)

    def at(self, index: int) -> Example:
        return self.example(self._used_rows[index])

    def by_source(self) -> list["Split"]:
        """Returns a split for each source, with that source's rows."""
        if len(self.shares) == 1:
            return [self]
        return [Split(self.name, [share]) for share in self.shares]

    def only(self, name: str, rows: Mask) -> "Split":
        """Returns a new split called `name`, which has only the rows in a mask."""
        masks = zip(self.shares, np.split(rows, self._starts[1:-1]), strict=True)
        return Split(name, [Share(share.origin, share.rows[mask]) for share, mask in masks])

    def repeats(self, name: str, among: Mask) -> Mask:
        """Returns the rows of `among` whose value in a column is that of an earlier row of `among`."""
        rows = np.flatnonzero(among)
        _, first = np.unique(self.column(name)[rows], return_index=True)
        again = among.copy()
        again[rows[first]] = False
        return again

    def without(self, rows: Mask, reason: str) -> "Split":
        """Returns a copy in which these rows count as dropped."""
        if not rows.any():
            return self
        shares = []
        for share, dropped in zip(self.shares, self.only(self.name, rows).shares, strict=True):
            store = share.origin.store.without(dropped.rows, reason)
            shares.append(Share(replace(share.origin, store=store), share.rows))
        return Split(self.name, shares)

    def overlap(self, other: "Split") -> Mask:
        """Returns the used rows that share a prompt with a used row of the other split."""
        rows = np.zeros_like(self.used)
        rows[self.keys.rows_shared_with(other.keys)] = True
        return rows

    @cached_property
    def keys(self) -> Keys:
        """Returns the keys by which its used rows are compared with others."""
        parts = []
        for share, start in zip(self.shares, self._starts, strict=False):
            used = np.flatnonzero(self.used[start : start + len(share.rows)])
            parts.append(Keys.of(share.origin.store, share.rows[used], start + used))
        return Keys(*map(np.concatenate, zip(*parts, strict=True)))

    def digest(self) -> bytes:
        """Returns a digest of the used Examples' contents, in their order."""
        return hashlib.sha256(self.used_column("digest").tobytes()).digest()


def build_splits(data: Data, tokeniser: Tokeniser) -> tuple[Split, Split | None]:
    """Tokenises every source, and returns the training split and any evaluation split."""
    splits = _tokenise_sources(data, data.sources(), tokeniser)
    train, evaluation = splits["train"], splits.get("eval")
    held_out = data.eval if isinstance(data.eval, HeldOut) else None
    if held_out:
        _require_columns(train, held_out)
        held = held_out_rows(np.concatenate([share.origin.store.rows for share in train.shares]), held_out)
        train, evaluation = train.only("train", ~held), train.only("eval", held)
        _require_rows(train, tokeniser)
        _require_rows(evaluation, tokeniser)
    if evaluation is not None and data.on_overlap == "drop":
        train = _without_evaluated(train, evaluation, tokeniser)
    if data.deduplicate:
        train = train.without(train.repeats("digest", train.used), DUPLICATE)
    return train, evaluation


def build_eval_split(data: Data, tokeniser: Tokeniser) -> Split:
    """Returns the rows of data.eval. It reads the training data only if they are held out of it."""
    if not isinstance(data.eval, HeldOut):
        return _tokenise_sources(data, data.sources("eval"), tokeniser)["eval"]
    _, rows = build_splits(data, tokeniser)
    assert rows is not None
    return rows


def _tokenise_sources(data: Data, listed: Iterable[tuple[str, Source]], tokeniser: Tokeniser) -> dict[str, Split]:
    """Returns the rows of these sources by the name of their split. It raises if a source has none left."""
    sources = {key: data.completed(source) for key, source in listed}
    found = {key: find(source, key.startswith("data.eval")) for key, source in sources.items()}
    tell_apart(file for location in found.values() for file in location.files)
    if data.on_overlap == "drop":
        found = without_eval_files(found, sources)
    shares: dict[str, list[Share]] = {}
    sorted_by: SortedBy = (None, None)
    if isinstance(data.eval, HeldOut):
        sorted_by = (data.eval.group_by, data.eval.stratify_by)
    for key, source in sources.items():
        origin = tokeniser.tokenise(key, source, found[key], sorted_by)
        shares.setdefault(key.split(".")[1], []).append(Share(origin, np.arange(len(origin.store.rows))))
    splits = {name: Split(name, shares[name]) for name in shares}
    for split in splits.values():
        _require_rows_of_each_source(split, tokeniser)
    return splits


def _without_evaluated(train: Split, evaluation: Split, tokeniser: Tokeniser) -> Split:
    """Drops the training rows that have an evaluation row's prompt. It raises if that would take most of them."""
    if train.is_sample:
        train = Split(train.name, [_sample_beyond(share, evaluation, tokeniser) for share in train.shares])
    rows = train.overlap(evaluation)
    count = int(rows.sum())
    kept = train.without(rows, EVALUATED)
    if train.is_sample:
        is_too_many = not all(map(len, kept.by_source()))
    else:
        is_too_many = not kept or count > max(len(train) / 2, 2 * len(evaluation))
    if is_too_many:
        cause = f"{count:,} of {len(train):,} {train.name} rows have the prompt of an eval row ({train.places(rows)})."
        fix = "Evaluate on rows with other prompts. To train on these all the same, set data.on_overlap to keep."
        raise InputError(f"data.eval: {cause}\n  {fix}")
    return kept


def _sample_beyond(share: Share, evaluation: Split, tokeniser: Tokeniser) -> Share:
    """Returns a stream's sample; or a larger one if most of it is evaluated, as when data.eval is the stream's head."""
    for times in (4, 16, 64):
        sample = Split("train", [share])
        if sample.overlap(evaluation).sum() <= len(sample) / 2:
            break
        origin = tokeniser.enlarged(share.origin, times)
        share = Share(origin, np.arange(len(origin.store.rows)))
    return share


def _require_columns(split: Split, held_out: HeldOut) -> None:
    for key, hashes in (("group_by", "group"), ("stratify_by", "stratum")):
        name = getattr(held_out, key)
        if name and not split.column(hashes).any():
            raise InputError(f"data.eval.{key}: no row has a value in a column {name}.\n  Correct the name.")


def _require_rows_of_each_source(split: Split, tokeniser: Tokeniser) -> None:
    for of_source in split.by_source():
        of = f" of {of_source.origins[0].name}" if len(split.shares) > 1 else ""
        _require_rows(of_source, tokeniser, of)


def _require_rows(split: Split, tokeniser: Tokeniser, of: str = "") -> None:
    """Raises if a split has no used rows, or has a row that is too long where the recipe makes that an error."""
    dropped = split.phrases("dropped")
    merger = tokeniser.merger
    if merger.options.overflow == Overflow.ERROR and TOO_LONG in dropped:
        rows = np.flatnonzero(dropped[TOO_LONG])
        lengths = split.column("length")
        causes = listing([f"{split.place(row)} has {lengths[row]:,} tokens" for row in rows[:5]])
        fix = f"Raise {CAP}, or set preprocessing.overflow to truncate, truncate_prompt or drop."
        raise InputError(f"{causes}; the limit is {merger.cap:,}, and {len(rows):,} rows are over it.\n  {fix}")
    if len(split):
        return
    reasons = "; ".join(f"{split.records(rows):,} {reason}" for reason, rows in dropped.items())
    fix = "Check the columns that the recipe names."
    faults = [fault for share in split.shares for fault in share.origin.store.summary.faults]
    if faults:
        fix = ". ".join(faults[0])
    elif NO_NEGATIVE in dropped:
        fix = "Give each row a list of passages, or set trainer.loss to pointwise."
    elif dropped.keys() - {"no answer", "no prompt", "no text", IDENTICAL, BAD_ROW, *ON_PURPOSE, *LACKING}:
        fix = f"Raise {CAP} (now {merger.cap}), or change preprocessing.overflow."
    raise InputError(f"No {split.name} rows{of} are left: all {split.read:,} were dropped ({reasons}).\n  {fix}")
