"""A row as a file holds it. Values stay as written: `NA` is not missing and `007` is not seven."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from ftcli.data.images.file import ImageFile
from ftcli.errors import InputError

MAX_RECORD = 64 << 20  # characters
MAX_DEPTH = 100


class DataError(InputError):
    """A fault in the data. `place` is the file, with the line if there is one; `column`, one that is missing."""

    def __init__(self, place: str, cause: str, fix: str, column: str = "") -> None:
        super().__init__(place, cause, fix, column)  # all of them, so that it can pass between processes
        self.cause = f"{place}: {cause}"
        self.fix = fix
        self.column = column

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.fix}"


def too_large(place: str) -> DataError:
    """The error for a row that is too long to be real."""
    fix = "Split it, or look there for a quote or bracket that is never closed."
    return DataError(place, f"is over the limit of {MAX_RECORD >> 20} million characters for a row", fix)


class Number(float):
    """A JSON number with its spelling, so that 2.50 is trained as 2.50."""

    def __init__(self, text: str) -> None:
        self.text = text


class Struct(dict[str, Any]):
    """An object from Arrow, which has the keys of every object in its column. Those that it lacked are null."""


def without_filler(value: Any) -> Any:
    """Or each tool call would have every other tool's arguments."""
    if isinstance(value, Struct):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    return list(map(without_filler, value)) if isinstance(value, list) else value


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
        return f"{self.file}:{self.line}"

    @cached_property
    def fields(self) -> dict[str, Any]:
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
    """A column name without its case, spacing and punctuation, so that a template can name any column."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def json_fault(error: json.JSONDecodeError) -> str:
    """What is wrong with a row's JSON, in words that follow its place."""
    return f"is not valid JSON: {error.msg.removesuffix(' at')}"


def parse_json(text: str) -> Any:
    """Raises ValueError, with words that follow the place."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"is nested over {MAX_DEPTH} deep")


def is_too_deep(value: Any) -> bool:
    """Returns whether lists and objects are nested over MAX_DEPTH deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def _constant(text: str) -> Number | None:
    return None if text == "NaN" else Number(text)  # NaN is how Python writes pandas' blank cell


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"has the field {next(a for a, b in pairwise(names) if a == b)} twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=_constant, object_pairs_hook=_object, strict=False)
