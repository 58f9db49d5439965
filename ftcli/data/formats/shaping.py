"""Choosing records by `where`, and replacing their values by `map`."""

import ast
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ftcli.data.formats.columns import as_text, column, has_column, parsed
from ftcli.data.records import DataError, Record, loose
from ftcli.errors import closest, listing
from ftcli.recipe.data import Source
from ftcli.recipe.shaping import comparable

_VALUES_KEPT = 1000  # of each column, for the message of a filter that matches nothing


def value_of(record: Record, name: str) -> str | None:
    """A column's text, or None if the record has no such column."""
    try:
        return as_text(column(record, name), record, name)
    except DataError as error:
        if error.column:
            return None
        raise


def selected(source: Source, records: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record, bool]]:
    """Yields each of a source's records with whether `where` keeps it."""
    chooser = RowFilter(source)
    for file, record in records:
        yield file, *chooser.judged(record)
    chooser.require_matches()
    if not source.streaming:  # of a stream, these are only the first rows
        chooser.require_exclusions()


class RowFilter:
    """Tests records against a source's `where`. A column that a record lacks counts as blank."""

    def __init__(self, source: Source) -> None:
        self.source = source
        is_exact = source.match == "exact"
        self.conditions = [_Condition(name, written, is_exact) for name, written in (source.where or {}).items()]
        self._columns: list[str] = []
        self._left_out = 0
        self._kept = 0

    def judged(self, record: Record) -> tuple[Record, bool]:
        """Returns the record, and whether it is kept. A record that cannot be judged is kept, as a bad row."""
        try:
            return record, not self.conditions or self._keeps(replace(record))  # a copy holds what is parsed
        except DataError as error:
            return replace(record, raw=error), True

    def _keeps(self, record: Record) -> bool:
        self._columns = self._columns or list(record.fields)
        values = [condition.read(record) for condition in self.conditions]
        is_kept = all(condition.holds(value, record) for condition, value in zip(self.conditions, values, strict=True))
        self._kept += is_kept
        self._left_out += not is_kept
        return is_kept

    def require_matches(self) -> None:
        """Raises, after the last record, if none had one of the columns or none was kept."""
        for condition in self.conditions:
            if self._columns and not condition.seen:
                near = closest(condition.column, self._columns)
                fix = f"Did you mean {near}?" if near else f"The columns are {listing(self._columns, 20)}."
                raise DataError(self.source.name, f"where names the column {condition.column}, which no row has", fix)
        if self._left_out and not self._kept:
            found = "; ".join(condition.values_seen() for condition in self.conditions)
            raise DataError(self.source.name, f"where keeps none of its {self._left_out:,} rows", f"In them, {found}.")

    def require_exclusions(self) -> None:
        """Raises, after the last record, if a `not` has matched no row. The rows that it was meant for would train."""
        for condition in self.conditions:
            if self._columns and condition.is_idle:
                cause = f"where's not matches no row's {condition.column}, so it leaves nothing out"
                fix = f"In the rows, {condition.values_seen()}. Correct it; or if that is as meant, add match: exact."
                raise DataError(self.source.name, cause, fix)


class _Condition:
    """What `where` asks of one column, and the values that it has seen there."""

    def __init__(self, column: str, written: list[str] | dict[str, Any], is_exact: bool) -> None:
        self.column = column
        self.seen = Counter[str]()
        self._is_exact = is_exact
        self._comparable = comparable if is_exact else _loosely_comparable
        keys: dict[str, Any] = {"in": written} if isinstance(written, list) else written
        self._wanted = set(map(self._comparable, keys.get("in", ())))
        self._unwanted = set(map(self._comparable, keys.get("not", ())))
        self._has_excluded = False
        self._bounds = None
        if keys.keys() & {"min", "max"}:
            self._bounds = Decimal(keys.get("min", "-inf")), Decimal(keys.get("max", "inf"))

    @property
    def is_idle(self) -> bool:
        """Whether it has a `not` that no row has matched. A blank is always worth excluding."""
        return bool(self._unwanted - {""}) and not self._has_excluded and not self._is_exact

    def values_seen(self) -> str:
        values = [f"{value[:40] or 'blank'} ({count:,})" for value, count in self.seen.most_common()]
        return f"{self.column} is {listing(values)}"

    def read(self, record: Record) -> tuple[str, set[str | Decimal]]:
        """Returns the column's text, and what is compared: that text, and each item if it is a list."""
        text = value_of(record, self.column)
        if text is not None and (text in self.seen or len(self.seen) < _VALUES_KEPT):
            self.seen[text] += 1
        text = text or ""
        texts = [text] if self._is_exact else [text, *_items(text, record, self.column)]
        values = set(map(self._comparable, texts))
        self._has_excluded |= not self._unwanted.isdisjoint(values)
        return text, values

    def holds(self, read: tuple[str, set[str | Decimal]], record: Record) -> bool:
        """Returns whether a value, as `read` gave it, meets the condition."""
        text, values = read
        if not self._unwanted.isdisjoint(values) or (self._wanted and self._wanted.isdisjoint(values)):
            return False
        if not self._bounds:
            return True
        if isinstance(number := comparable(text), Decimal):
            return self._bounds[0] <= number <= self._bounds[1]
        if number:
            fix = f"Correct it, or add not: [{text[:40]}] to that condition."
            raise DataError(record.source, f"{self.column} is {text[:40]}, and where compares it as a number", fix)
        return False


def _loosely_comparable(text: str) -> str | Decimal:
    return comparable(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _items(text: str, record: Record, name: str) -> list[str]:
    """Returns the items of a list, which a table holds as JSON or as Python writes it. An empty list is blank."""
    if not text.lstrip().startswith("["):
        return []
    items = parsed(text)
    if isinstance(items, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = parsed(json.dumps(ast.literal_eval(text.strip())))
    if not isinstance(items, list):
        return []
    return [as_text(item, record, name) for item in items] or [""]


class ValueMapper:
    """Replaces the values in some columns. A blank value stays blank, unless the mapping has it."""

    def __init__(self, mappings: dict[str, dict[str, str]]) -> None:
        self.mappings = {name: {comparable(old): new for old, new in one.items()} for name, one in mappings.items()}
        self._listed = {name: listing(list(mapping)) for name, mapping in mappings.items()}  # for messages

    def columns_in(self, record: Record) -> list[str]:
        """Those of the mapped columns that the record has."""
        return [name for name in self.mappings if value_of(record, name) is not None]

    def __call__(self, record: Record) -> Record:
        for name in self.columns_in(record):
            old = value_of(record, name) or ""
            new = self.mappings[name].get(comparable(old))
            if new is None and old.strip():
                fix = f"Add it to data.map, which has {self._listed[name]}."
                raise DataError(record.source, f"{name} is {old[:40]}, which is not mapped", fix)
            steps = [name] if has_column(record, name) else name.split(".")
            record = replace(record, raw=_replaced(record.fields, steps, new or ""))
        return record


def _replaced(value: Any, steps: list[str], new: str) -> Any:
    """A copy of `value` that has `new` where the steps lead."""
    if not steps:
        return new
    value = parsed(value)
    if isinstance(value, list):
        return [_replaced(item, steps[1:], new) if i == int(steps[0]) else item for i, item in enumerate(value)]
    key = steps[0] if steps[0] in value else next(key for key in value if loose(key) == loose(steps[0]))
    return value | {key: _replaced(value[key], steps[1:], new)}
