"""Chooses records by a source's `where`, and replaces their values by its `map`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from ftcli.data.formats.columns import as_text, column_text, parsed, steps_to
from ftcli.data.records import DataError, Record, loose
from ftcli.data.sources.files import Found, Reading
from ftcli.data.sources.reading import read_all
from ftcli.errors import did_you_mean, listing
from ftcli.recipe.data import Source
from ftcli.recipe.shaping import comparable

_VALUES_KEPT = 1000  # of each column, for the message of a filter that matches nothing
_LONGEST_CHECKED_WHOLE = 10  # values of a condition. A longer list need not all be in the data
_SEPARATOR = re.compile(r"[;|]|(?<!\d),|,(?!\d{3}(?!\d))")  # between tags in one text, and not within 1,000
_PRINTED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


class _Value(NamedTuple):
    """A record's value in the column of a condition."""

    text: str
    items: set[str | Decimal]  # what is compared: that text, and each item if it is a list
    is_unwanted: bool


def value_of(record: Record, name: str) -> str | None:
    """Returns a column's value as text, or None if the record has no such column."""
    try:
        return column_text(record, name)
    except DataError as error:
        if error.column:
            return None
        raise


def selected(source: Source, records: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record, bool]]:
    """Yields each record after its file's number, and then whether `where` keeps it.

    At the end it raises if a condition had nothing to act on, or if no record was kept.
    """
    row_filter = RowFilter(source)
    for file, record in records:
        yield file, *row_filter.judged(record)
    row_filter.require_matches()


def kept_records(source: Source, found: Found, wanted: frozenset[str], among: int | None = None) -> Iterator[Record]:
    """Reads a source's files, and yields the records that `where` keeps: of all, or only `among` the first so many."""
    judged = selected(source, read_all(found, Reading(source, wanted)))
    return (record for _, record, is_kept in islice(judged, among) if is_kept)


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
        if is_kept:
            self._kept += 1
        else:
            self._left_out += 1
        return is_kept

    @property
    def has_matched(self) -> bool:
        """Returns whether the rows so far have had every column and value that the conditions name."""
        return not any(condition.lacks_column or condition.idle_values() for condition in self.conditions)

    def require_matches(self) -> None:
        """Raises, after the last record, if a condition has had nothing to act on, or if no row was kept."""
        if self._columns:
            self._require_columns()
        self.require_kept()
        if self._columns:
            self._require_values()

    def _require_columns(self) -> None:
        for condition in self.conditions:
            if condition.lacks_column:
                fix = did_you_mean(condition.column, self._columns) or f"The columns are {listing(self._columns, 20)}."
                raise DataError(self.source.name, f"where names the column {condition.column}, which no row has", fix)

    def _require_values(self) -> None:
        for condition in self.conditions:
            idle = condition.idle_values()
            if not idle:
                continue
            if condition.is_positive:
                effect = "that value in where selects no row"
                other_fix = "remove it"
            else:
                effect = "that value under not excludes no row"
                other_fix = "add optional: true beside not"
            cause = f"no row's {condition.column} is {listing(idle, 3)}, so {effect}"
            fix = f"In the rows, {condition.values_seen()}. Correct it, or {other_fix}."
            raise DataError(self.source.name, cause, fix)

    def require_kept(self) -> None:
        """Raises if every row so far was left out."""
        if self._left_out and not self._kept:
            found = "; ".join(condition.values_seen() for condition in self.conditions)
            raise DataError(self.source.name, f"where keeps none of its {self._left_out:,} rows", f"In them, {found}.")


class _Condition:
    """Holds what `where` asks of one column, and the values that it has seen there."""

    def __init__(self, column: str, written: list[str] | dict[str, Any], is_exact: bool) -> None:
        self.column = column
        self.seen = Counter[str]()
        self._is_exact = is_exact
        self._comparable = comparable if is_exact else _loosely_comparable
        keys: dict[str, Any] = {"in": written} if isinstance(written, list) else written
        self.is_positive = "in" in keys
        self._wanted = {self._comparable(text): text for text in keys.get("in", ())}
        self._unwanted = {self._comparable(text): text for text in keys.get("not", ())}
        self._met: set[str | Decimal] = set()  # the named values that a row has had
        self._is_optional = "optional" in keys
        self._bounds = None
        if keys.keys() & {"min", "max"}:
            self._bounds = Decimal(keys.get("min", "-inf")), Decimal(keys.get("max", "inf"))

    @property
    def lacks_column(self) -> bool:
        return not self.seen and not self._is_optional

    def idle_values(self) -> list[str]:
        """Returns the named values that no row has had. A misspelling would train other rows than were meant."""
        named = self._wanted or self._unwanted
        if self._is_exact or self._is_optional or (len(named) > _LONGEST_CHECKED_WHOLE and self._met):
            return []
        idle = (text for value, text in named.items() if value != "" and value not in self._met)
        return list(islice(idle, _LONGEST_CHECKED_WHOLE))

    def values_seen(self) -> str:
        """Describes the column's commonest values, for a message."""
        values = [f"{value[:40] or 'blank'} ({count:,})" for value, count in self.seen.most_common()]
        return f"{self.column} is {listing(values)}"

    def read(self, record: Record) -> _Value:
        """Returns the record's value, and notes it."""
        text = value_of(record, self.column)
        if text is not None and (text in self.seen or len(self.seen) < _VALUES_KEPT):
            self.seen[text] += 1
        text = text or ""
        items = {self._comparable(text)}
        tags = set()
        if not self._is_exact:
            items |= set(map(self._comparable, _items(text, record, self.column)))
            if self._unwanted and _SEPARATOR.search(text):  # `not` also looks among the tags in a text such as "a; b"
                tags = set(map(self._comparable, _SEPARATOR.split(text))) - {""}
        unwanted = {item for item in items | tags if item in self._unwanted}
        self._met |= unwanted | {item for item in items if item in self._wanted}
        return _Value(text, items, bool(unwanted))

    def holds(self, value: _Value, record: Record) -> bool:
        """Returns whether a record's value meets the condition."""
        text = value.text
        if value.is_unwanted or (self._wanted and self._wanted.keys().isdisjoint(value.items)):
            return False
        if not self._bounds:
            return True
        number = comparable(text)
        if isinstance(number, Decimal):
            return self._bounds[0] <= number <= self._bounds[1]
        if number:
            fix = f"Correct it, or add not: [{text[:40]}] to that condition."
            raise DataError(record.source, f"{self.column} is {text[:40]}, and where compares it as a number", fix)
        return False


def _loosely_comparable(text: str) -> str | Decimal:
    return comparable(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _items(text: str, record: Record, name: str) -> list[str]:
    """Returns the items of a list, in JSON or as Python or numpy prints it. An empty list is blank."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return []
    items = parsed(text)
    if isinstance(items, list):
        return [as_text(item, record, name) for item in items] or [""]
    return ["".join(groups) for groups in _PRINTED_ITEM.findall(text[1:-1])]


class ValueMapper:
    """Replaces the values in some columns, or a list's items. A blank value stays blank, unless the mapping has it."""

    def __init__(self, mappings: dict[str, dict[str, str]]) -> None:
        self.mappings = {
            name: {comparable(old): new for old, new in mapping.items()} for name, mapping in mappings.items()
        }
        self._listed = {name: listing(list(mapping)) for name, mapping in mappings.items()}  # for messages

    def columns_in(self, record: Record) -> list[str]:
        """Returns the mapped columns that the record has."""
        return [name for name in self.mappings if value_of(record, name) is not None]

    def __call__(self, record: Record) -> Record:
        for name in self.columns_in(record):
            old = value_of(record, name) or ""
            items = parsed(old)
            new: str | list[str]
            if isinstance(items, list) and comparable(old) not in self.mappings[name]:
                new = [self._mapped(record, name, as_text(item, record, name)) for item in items]
            else:
                new = self._mapped(record, name, old)
            record = replace(record, raw=_replaced(record.fields, steps_to(record, name), new))
        return record

    def _mapped(self, record: Record, name: str, old: str) -> str:
        new = self.mappings[name].get(comparable(old))
        if new is None and old.strip():
            fix = f"Add it to data.map, which has {self._listed[name]}."
            raise DataError(record.source, f"{name} is {old[:40]}, which is not mapped", fix)
        return new or ""


def _replaced(value: Any, steps: list[str], new: str | list[str]) -> Any:
    """Returns a copy of `value` that has `new` where the steps lead."""
    if not steps:
        return new
    value = parsed(value)
    if isinstance(value, list):
        index = int(steps[0])
        return [*value[:index], _replaced(value[index], steps[1:], new), *value[index + 1 :]]
    key = steps[0]
    if key not in value:
        key = next(name for name in value if loose(name) == loose(key))
    return value | {key: _replaced(value[key], steps[1:], new)}
