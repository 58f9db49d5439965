"""Looks up a record's columns, and fills templates with their values."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from ftcli.data.formats.conversation import Part
from ftcli.data.records import DataError, Record, Unusable, dump_json, loose, parse_json, without_filler
from ftcli.errors import did_you_mean, listing
from ftcli.recipe import template

BYTES_FROM_PYTHON = "data:application/x-ftcli-bytes;base64,"  # starts a value that was bytes in a Python program
# Messages as Python prints them, with single quotes. pandas writes a list to a CSV cell in that way.
AS_PYTHON = re.compile(
    r"\s*(\{'messages': )?\[?\{(?='(role|content|from)': ).*?'(role|from)': '(system|user|human|assistant|gpt)'", re.S
)


def parsed(value: Any) -> Any:
    """Returns the list or object that a text holds, as JSON or as messages that Python has printed.

    A CSV cell can hold them in no other way. Any other value is returned as it is.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if AS_PYTHON.match(value):
                return parse_json(json.dumps(ast.literal_eval(value)))
            return parse_json(value)
    return value


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as the only item of a list."""
    return value if isinstance(value, list) else [value]


def _matches(fields: Any, name: str) -> list[Any]:
    """Returns the values that a name could mean: a list's item, or an object's exact key, or else its loose keys."""
    if isinstance(fields, list) and name.isdecimal():
        return fields[int(name) : int(name) + 1]
    if not isinstance(fields, dict):
        return []
    if name in fields:
        return [fields[name]]
    return [value for key, value in fields.items() if loose(key) == loose(name)]


def has_column(record: Record, name: str) -> bool:
    """Returns whether the record has a column of this name, ignoring case, spacing and punctuation."""
    return bool(_matches(record.fields, name))


def column(record: Record, name: str, required: bool = True) -> Any:
    """Returns the value in a record's column, or within it for a dotted name such as `a.b`.

    A missing column raises a DataError, or gives None if it is not `required`. Only keys and list indices are
    followed, never attributes.
    """
    value: Any = record.fields
    for step in steps_to(record, name):
        value = parsed(value)
        found = _matches(value, step)
        if len(found) > 1:
            raise DataError(record.source, f"has several columns that could be {name}", "Write its exact name.")
        if not found and not required:
            return None
        if not found:
            raise _no_column(record, name, step, value)
        value = found[0]
    return value


def steps_to(record: Record, name: str) -> list[str]:
    """Returns the keys that lead to a column's value. Dots separate them, unless a column has the whole name."""
    if has_column(record, name):
        return [name]
    return name.split(".")


def _no_column(record: Record, name: str, step: str, parent: Any) -> DataError:
    """Returns the error for a column whose name fails at `step`, which `parent` does not have."""
    present = []
    if isinstance(parent, dict):
        present = [key for key in parent if key]
    fix = did_you_mean(step, present)
    if not fix:
        fix = f"Correct the row or the recipe. For the text {{{name}}}, write {{{template.LITERAL}{name}}}."
    return DataError(record.source, f"has no column {name} (found: {listing(present) or 'none'})", fix, name)


def column_text(record: Record, name: str) -> str:
    """Returns a column's value as text. Raises a DataError if the record lacks the column."""
    return as_text(column(record, name), record, name)


def column_json(record: Record, name: str) -> Any:
    """Returns a column's value, with any JSON text parsed, or None if the record lacks the column."""
    return without_filler(parsed(column(record, name, required=False)))


def as_text(value: Any, record: Record, name: str) -> str:
    """Returns a value as the text that its file has for it. Null is empty.

    Raises a DataError, which names the record and `name`, if the value cannot be text.
    """
    if value is None:
        return ""
    text = value if isinstance(value, str) else _json(value, record, name)
    if text.startswith(BYTES_FROM_PYTHON):
        raise DataError(record.source, f"{name} holds bytes or an image", "Use text. Images go in data.images.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{name} holds half of a character ({text[error.start]!a})"
        raise DataError(record.source, cause, "Remove it, or restore the other half.") from error
    return text


def _json(value: Any, record: Record, name: str) -> str:
    """Returns a value as JSON. Raises a DataError if anything in it is Unusable."""

    def refuse(unusable: Unusable) -> NoReturn:
        raise DataError(record.source, f"{name} {unusable.cause}", unusable.fix)

    return dump_json(value, ensure_ascii=False, default=refuse)


def fill(text: str, record: Record) -> tuple[Part, ...]:
    """Fills a column template with a record's values. Returns its fixed words and those values as separate parts."""
    name = _left_as_written(text, tuple(record.fields))
    if name:
        raise DataError(record.source, f"{{{name}}} would stay as it is written", f"Write {{{loose(name)}}}.")
    parts = []
    for index, piece in enumerate(template.split(text)):
        if index % 2:  # the columns' names are at the odd indices
            parts.append(_filled(piece, record))
        elif piece:
            parts.append(Part(piece, fixed=True))
    return tuple(parts)


@lru_cache(maxsize=256)
def only_column(text: str) -> str | None:
    """Returns the column's name if a template is that column and nothing else."""
    pieces = template.split(text)
    if len(pieces) == 3 and not pieces[0] + pieces[2]:
        return pieces[1]
    return None


def _filled(name: str, record: Record) -> Part:
    if name.startswith(template.LITERAL) and column(record, name, required=False) is None:
        return Part(f"{{{name.removeprefix(template.LITERAL)}}}", fixed=True)
    return Part(column_text(record, name))


@lru_cache(maxsize=256)
def _left_as_written(text: str, names: tuple[str, ...]) -> str | None:
    """Returns a column that stands in braces in the template, but has a name that templates do not take."""
    return next((name for name in names if name and f"{{{name}}}" in text and name not in template.columns(text)), None)
