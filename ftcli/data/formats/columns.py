"""Looking up a record's columns, and filling templates with them."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ftcli.data.formats.conversation import Part
from ftcli.data.records import DataError, Number, Record, Unusable, loose, parse_json, without_filler
from ftcli.errors import closest, listing
from ftcli.recipe import template

BYTES_FROM_PYTHON = "data:application/x-ftcli-bytes;base64,"  # how rows that were in memory hold them
AS_PYTHON = re.compile(
    r"\s*(\{'messages': )?\[?\{(?='(role|content|from)': ).*?'(role|from)': '(system|user|human|assistant|gpt)'", re.S
)


def parsed(value: Any) -> Any:
    """A list or an object may be held as JSON text, as it must be in a CSV cell; or messages as pandas writes them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse_json(json.dumps(ast.literal_eval(value)) if AS_PYTHON.match(value) else value)
    return value


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as the only item of a list."""
    return value if isinstance(value, list) else [value]


def _matches(fields: Any, name: str) -> list[Any]:
    if isinstance(fields, list):
        return fields[int(name) : int(name) + 1] if name.isdecimal() else []
    if not isinstance(fields, dict):
        return []
    return [fields[name]] if name in fields else [value for key, value in fields.items() if loose(key) == loose(name)]


def has_column(record: Record, name: str) -> bool:
    """Whether the record has it, ignoring case, spacing and punctuation."""
    return bool(_matches(record.fields, name))


def column(record: Record, name: str, required: bool = True) -> Any:
    """The value at `name` or `a.b`. Only keys and list indices are followed, never attributes."""
    value: Any = record.fields
    for step in [name] if has_column(record, name) else name.split("."):
        found = _matches(value := parsed(value), step)
        if len(found) > 1:
            raise DataError(record.source, f"has several columns that could be {name}", "Write its exact name.")
        if not found and not required:
            return None
        if not found:
            present = [key for key in value if key] if isinstance(value, dict) else []
            near = closest(step, present)
            fix = f"Correct the row or the recipe. For the text {{{name}}}, write {{{template.LITERAL}{name}}}."
            fix = f"Did you mean {near}?" if near else fix
            raise DataError(record.source, f"has no column {name} (found: {listing(present) or 'none'})", fix, name)
        value = found[0]
    return value


def column_text(record: Record, name: str) -> str:
    """Returns a column's value as text. Raises a DataError if the record lacks the column."""
    return as_text(column(record, name), record, name)


def column_json(record: Record, name: str) -> Any:
    """Returns a column's value, with any JSON text parsed, or None if the record lacks the column."""
    return without_filler(parsed(column(record, name, required=False)))


def as_text(value: Any, record: Record, name: str) -> str:
    """A value as it was written in the file; null is empty."""
    text = "" if value is None else value if isinstance(value, str) else _json(value, record, name)
    if text.startswith(BYTES_FROM_PYTHON):
        raise DataError(record.source, f"{name} holds bytes or an image", "Use text. Images go in data.images.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{name} holds half of a character ({text[error.start]!a})"
        raise DataError(record.source, cause, "Remove it, or restore the other half.") from error
    return text


def _json(value: Any, record: Record, name: str) -> str:
    if isinstance(value, Unusable):
        raise DataError(record.source, f"{name} {value.cause}", value.fix)
    if isinstance(value, Number):
        return value.text
    if isinstance(value, list):
        return "[" + ", ".join(_json(item, record, name) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(": ".join(_json(x, record, name) for x in pair) for pair in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def fill(text: str, record: Record) -> tuple[Part, ...]:
    """A column template with the record's values in it, as its fixed and its filled parts."""
    if name := _left_as_written(text, tuple(record.fields)):
        raise DataError(record.source, f"{{{name}}} would stay as it is written", f"Write {{{loose(name)}}}.")
    return tuple(
        _filled(piece, record) if index % 2 else Part(piece, fixed=True)
        for index, piece in enumerate(template.split(text))
        if piece
    )


def _filled(name: str, record: Record) -> Part:
    if name.startswith(template.LITERAL) and column(record, name, required=False) is None:
        return Part(f"{{{name.removeprefix(template.LITERAL)}}}", fixed=True)
    return Part(column_text(record, name))


@lru_cache(maxsize=256)
def _left_as_written(text: str, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name and f"{{{name}}}" in text and name not in template.columns(text)), None)
