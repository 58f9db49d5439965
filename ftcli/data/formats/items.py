"""Wraps a message, a part of its content or a call, and keeps account of which of its keys have been read."""

from typing import Any

from ftcli.data.formats.columns import as_list, as_text, parsed
from ftcli.data.records import DataError, Record, without_filler

_EMPTY: tuple[Any, ...] = (None, "", [], {})


class Item:
    """An object in a record. It names itself in its faults, and knows which of its keys nothing has read."""

    def __init__(self, record: Record, name: str, value: Any) -> None:
        self.record = record
        self.name = name
        if not isinstance(value, dict):
            raise self.fault("is not an object", 'Write one, as in {"role": "user", "content": "..."}.')
        self.value: dict[str, Any] = value
        self._read: set[str] = set()
        self._children: list[tuple[str, Item]] = []

    def fault(self, cause: str, fix: str) -> DataError:
        """Returns a DataError that names this item and its record."""
        return DataError(self.record.source, f"{self.name} {cause}", fix)

    def take(self, *spellings: str) -> Any:
        """Returns the value under any of these keys, or None if all are empty. Two different values are an error."""
        self._read.update(spellings)
        given = [key for key in spellings if self.value.get(key) not in _EMPTY]
        for key in given[1:]:
            if self.value[key] != self.value[given[0]]:
                raise self.fault(f"has both {given[0]} and {key}, and they differ", "Remove one of them.")
        return self.value[given[0]] if given else None

    def take_if(self, key: str, *values: Any) -> None:
        """Counts the key as read if it has one of these values, which change nothing."""
        if self.value.get(key) in values:
            self._read.add(key)

    def text(self, *spellings: str) -> str:
        """Returns the value under any of these keys, as text."""
        return as_text(self.take(*spellings), self.record, f"{self.name}.{spellings[0]}")

    def children(self, key: str, value: Any) -> list["Item"]:
        """Returns the objects in `value`, which this item has under `key`, as items that count in `unread`."""
        value = parsed(value)
        if _is_empty(value):
            return []
        values = as_list(value)
        items = [Item(self.record, f"{self.name}.{key}[{i}]", parsed(child)) for i, child in enumerate(values)]
        self._children += [(key, item) for item in items]
        return items

    def unread(self) -> dict[str, Any]:
        """Returns the keys that have a value and were not read. A child's are named as in `tool_calls.key`."""
        keys = (key for key in self.value if key not in self._read and not _is_empty(self.value[key]))
        found = {key: without_filler(self.value[key]) for key in keys}
        for parent_key, child in self._children:
            found |= {f"{parent_key}.{key}": value for key, value in child.unread().items()}
        return found


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value in _EMPTY
