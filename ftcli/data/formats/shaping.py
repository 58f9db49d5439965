"""Choosing records by `where`, and replacing their values by `map`."""

from collections import Counter
from collections.abc import Iterable, Iterator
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
    """Each of a source's records with whether `where` keeps it."""
    chooser = RowFilter(source)
    for file, record in records:
        yield file, *chooser.judged(record)
    chooser.require_matches()


class RowFilter:
    """Tests records against a source's `where`. A column that a record lacks counts as blank."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.conditions = source.where or {}
        self._seen = {name: Counter[str]() for name in self.conditions}
        self._columns: list[str] = []
        self._left_out = 0
        self._kept = 0

    def judged(self, record: Record) -> tuple[Record, bool]:
        """The record, and whether it is kept. One that cannot be judged is kept, as a bad row."""
        try:
            return record, not self.conditions or self.keeps(replace(record))  # a copy holds what is parsed
        except DataError as error:
            return replace(record, raw=error), True

    def keeps(self, record: Record) -> bool:
        self._columns = self._columns or list(record.fields)
        values = {name: value_of(record, name) for name in self.conditions}
        for name, value in values.items():
            if value is not None and (value in self._seen[name] or len(self._seen[name]) < _VALUES_KEPT):
                self._seen[name][value] += 1
        is_kept = all(_meets(record, name, values[name] or "", one) for name, one in self.conditions.items())
        self._kept += is_kept
        self._left_out += not is_kept
        return is_kept

    def require_matches(self) -> None:
        """After the last record: raises if none had one of the columns, or none was kept."""
        for name in (name for name, values in self._seen.items() if self._columns and not values):
            near = closest(name, self._columns)
            fix = f"Did you mean {near}?" if near else f"The columns are {listing(self._columns, 20)}."
            raise DataError(self.source.name, f"where names the column {name}, which no row has", fix)
        if self._left_out and not self._kept:
            found = "; ".join(f"{name} is {_commonest(values)}" for name, values in self._seen.items())
            raise DataError(self.source.name, f"where keeps none of its {self._left_out:,} rows", f"In them, {found}.")


def _commonest(values: Counter[str]) -> str:
    return listing([f"{value[:40] or 'blank'} ({count:,})" for value, count in values.most_common()])


def _meets(record: Record, name: str, text: str, condition: list[str] | dict[str, Any]) -> bool:
    value = comparable(text)
    if isinstance(condition, list):
        return value in map(comparable, condition)
    if value in map(comparable, condition.get("not", ())):
        return False
    if not condition.keys() & {"min", "max"}:
        return True
    if not isinstance(value, Decimal):
        if value:
            fix = f"Correct it, or add not: [{text[:40]}] to that condition."
            raise DataError(record.source, f"{name} is {text[:40]}, and where compares it as a number", fix)
        return False
    return Decimal(condition.get("min", "-inf")) <= value <= Decimal(condition.get("max", "inf"))


class ValueMapper:
    """Replaces the values in some columns. A blank value stays blank, unless the mapping has it."""

    def __init__(self, mappings: dict[str, dict[str, str]]) -> None:
        self.mappings = {name: {comparable(old): new for old, new in one.items()} for name, one in mappings.items()}

    def columns_in(self, record: Record) -> list[str]:
        """Those of the mapped columns that the record has."""
        return [name for name in self.mappings if value_of(record, name) is not None]

    def __call__(self, record: Record) -> Record:
        for name in self.columns_in(record):
            old = value_of(record, name) or ""
            new = self.mappings[name].get(comparable(old))
            if new is None and old.strip():
                fix = f"Add it to data.map, which has {listing(list(map(str, self.mappings[name])))}."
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
