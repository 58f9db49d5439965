"""Defines a record, which is a row as a file holds it, and parses the JSON in it.

Values stay as they are written: `NA` is not missing and `007` is not seven.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from ftcli.data.images.file import ImageFile
from ftcli.errors import InputError

MAX_RECORD = 64 << 20  # characters
MAX_DEPTH = 100


class DataError(InputError):
    """A fault in the data, at a place that is a file or a line of it.

    If the fault is that a column is missing, `column` names it.
    """

    def __init__(self, place: str, cause: str, fix: str, column: str = "") -> None:
        super().__init__(place, cause, fix, column)  # all of them, so that it can pass between processes
        self.cause = f"{place}: {cause}"
        self.fix = fix
        self.column = column

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.fix}"


def too_large(place: str) -> DataError:
    """Returns the error for a row that is over the limit on size."""
    fix = "Split it, or look there for a quote or bracket that is never closed."
    return DataError(place, f"is over the limit of {MAX_RECORD >> 20} million characters for a row", fix)


class Number(float):
    """A JSON number with its spelling, so that 2.50 is trained as 2.50."""

    def __init__(self, text: str) -> None:
        self.text = text


class Struct(dict[str, Any]):
    """An object from Arrow, which has the keys of every object in its column. Those that it lacked are null."""


def without_filler(value: Any) -> Any:
    """Returns a value without the null keys that Arrow has added to the objects in it.

    With them, each tool call would have every other tool's arguments.
    """
    if isinstance(value, Struct):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_filler(item) for item in value]
    return value


@dataclass(frozen=True)
class Unusable:
    """A value that cannot be text, such as bytes or #N/A. It is a fault only if the recipe uses its column."""

    cause: str
    fix: str


@dataclass(frozen=True)
class Binary(Unusable):
    """Bytes that are not text. They may be an image."""

    contents: bytes = field(repr=False)


@dataclass
class Record:
    """One row of a file, with its place there."""

    file: str
    line: int  # where it starts; its number, in a file that has no lines
    raw: dict[str, Any] | str | DataError  # JSON text is parsed when it is needed, by the process that needs it
    continues: bool = False  # the next record is more of the same text
    lacks: tuple[str, ...] = ()  # wanted columns of a table that the line ends before
    path: Path | None = field(default=None, compare=False)  # of its file, where its images' paths start from
    images: list[ImageFile] = field(default_factory=list, compare=False)  # those that it was found to name

    @property
    def source(self) -> str:
        """Returns the record's place as messages give it, such as `tickets.csv:2`."""
        return f"{self.file}:{self.line}"

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Returns the record's values by column. Raises a DataError if the row could not be read or parsed."""
        if isinstance(self.raw, DataError):
            raise self.raw
        if isinstance(self.raw, dict):
            return self.raw
        fix = "Each row must be one whole JSON object."
        try:
            fields = parse_json(self.raw)
        except json.JSONDecodeError as error:
            raise DataError(self.source, f"{json_fault(error)} at character {error.pos + 1}", fix) from error
        except ValueError as error:
            raise DataError(self.source, str(error), "Correct the row.") from error
        if not isinstance(fields, dict):
            raise DataError(self.source, "is not a JSON object", fix)
        return fields


@lru_cache(maxsize=1 << 16)
def loose(name: str) -> str:
    """Returns a column's name in lower case, with `_` for spaces and punctuation, so that a template can name it."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def json_fault(error: json.JSONDecodeError) -> str:
    """Describes a JSON syntax error, in words that follow a row's place in a message."""
    return f"is not valid JSON: {error.msg.removesuffix(' at')}"


def parse_json(text: str) -> Any:
    """Parses JSON, keeping the spelling of each float and reading NaN as null.

    Raises a ValueError for bad syntax, a repeated key or too deep a nesting.
    """
    try:
        value = _DECODER.decode(text)
        # Counting brackets is much faster than walking the value, and settles it for most rows.
        if text.count("[") + text.count("{") <= MAX_DEPTH or not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"is nested over {MAX_DEPTH} deep")


def dump_json(value: Any, **options: Any) -> str:
    """Returns a value as one line of JSON, with each Number spelt as it was read. `options` are json.dumps's."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, list):
        return "[" + ", ".join(dump_json(item, **options) for item in value) + "]"
    if isinstance(value, Mapping):
        members = (f"{dump_json(key, **options)}: {dump_json(item, **options)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    return json.dumps(value, **options)


def is_too_deep(value: Any) -> bool:
    """Returns whether lists and objects are nested over MAX_DEPTH deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        lists = [item for item in level if type(item) is list]
        objects = [item.values() for item in level if type(item) is dict]
        if not lists and not objects:
            return False
        level = list(chain(*lists, *objects))
    return True


def _constant(text: str) -> Number | None:
    return None if text == "NaN" else Number(text)  # NaN is how Python writes pandas' blank cell


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = sorted(name for name, _ in pairs)
        repeated = next(name for name, following in pairwise(names) if name == following)
        raise ValueError(f"has the field {repeated} twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=_constant, object_pairs_hook=_object, strict=False)
