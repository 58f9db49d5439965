"""Validates the keys that shape rows before they are parsed: `where`, `map`, and a file of tools.

A file that one of them names is read with the recipe, and its contents take its place. So a run keeps them, and does
not need the file again.
"""

import csv
import json
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from ftcli.recipe.marks import Mark
from ftcli.recipe.values import Text, absolute

KEYED_BY_COLUMN = ("where", "map")  # the names under these keys are the user's, and not keys of a recipe
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_CONDITION = "Write a value, a list of values, or a mapping with min, max or not."


def comparable(text: str) -> str | Decimal:
    """Returns the form in which a value is compared with others: a number, or stripped text.

    1 equals 1.0 and True equals true, since files differ in that. 007 does not equal 7.
    """
    text = text.strip()
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if text.lower() in ("true", "false"):
        return text.lower()
    return text


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _values(column: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or any(isinstance(item, dict | list) for item in values):
        raise ValueError(f"{column} has no plain values to compare with. {_CONDITION}")
    return list(map(_text, values))


def _condition(column: str, value: Any) -> list[str] | dict[str, Any]:
    """Returns one column's condition under `where`: a list of values, or a mapping with min, max or not."""
    if not isinstance(value, dict):
        return _values(column, value)
    if column == "not":
        raise ValueError("has not in place of a column. Put it under the column, as in {language: {not: fr}}.")
    if not value or value.keys() - {"min", "max", "not", "optional"}:
        raise ValueError(f"{column} has {', '.join(value) or 'no condition'}. {_CONDITION}")
    if "optional" in value and not ("not" in value and _text(value["optional"]).lower() == "true"):
        raise ValueError(f"{column} has an optional that has no effect. Write {{not: VALUE, optional: true}}.")
    bounds = {name: _text(value[name]) for name in ("min", "max") if name in value}
    for name, bound in bounds.items():
        if not isinstance(comparable(bound), Decimal):
            raise ValueError(f"the {name} of {column} is {bound or 'blank'}. Write a number.")
    condition: dict[str, Any] = dict(bounds)
    if "not" in value:
        condition["not"] = _values(column, value["not"])
    if "optional" in value:
        condition["optional"] = True
    return condition


def _conditions(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        raise ValueError("names no column. Write columns with their values, as in {language: [en, de]}.")
    return {column: _condition(column, condition) for column, condition in value.items()}


def _contents(name: str) -> str:
    try:
        return Path(absolute(name)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{absolute(name)} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeError:
        raise ValueError(f"{name} is not UTF-8. Save it as that.") from None


def _json_in(name: str) -> Any:
    try:
        return json.loads(_contents(name))
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}:{error.lineno} is not valid JSON: {error.msg}. Correct the file.") from None


def _pairs_in(name: str) -> list[tuple[Any, Any]]:
    """Reads old and new values from a file of two columns, a JSON object, or a JSON list that is numbered from 0."""
    if name.endswith(".json"):
        value = _json_in(name)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list):
            return list(enumerate(value))
        return []
    lines = _contents(name).splitlines(keepends=True)
    before_first_comma = "".join(lines[:1]).partition(",")[0]
    separator = next((mark for mark in "\t;" if mark in before_first_comma), ",")
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    pairs = []
    for cells in rows:
        if not "".join(cells).strip():
            continue
        if len(cells) < 2 or any(cells[2:]):
            raise ValueError(f"{name}:{rows.line_num} does not have two cells. Write the value, and what it becomes.")
        pairs.append((cells[0], cells[1].strip()))
    return pairs


def _mapping(column: str, value: Any) -> dict[str, str]:
    pairs = []
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, str) and value:
        pairs = _pairs_in(value)
    if not pairs or any(isinstance(new, dict | list) for _, new in pairs):
        raise ValueError(
            f"{column} has no values with their new text. Write them as in {{1: billing}}, or give a file."
        )
    seen: dict[str | Decimal, str] = {}
    for old, new in pairs:
        if seen.setdefault(comparable(_text(old)), _text(new)) != _text(new):
            raise ValueError(f"{column} has two texts for {old}. Keep one.")
    return {_text(old): _text(new) for old, new in pairs}


def _mappings(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        raise ValueError("names no column. Write columns with their values, as in {label: {1: billing}}.")
    return {column: _mapping(column, mapping) for column, mapping in value.items()}


def _tools(value: Any) -> Any:
    """Replaces the name of a .json file by the tools that it lists, as JSON text. A column's name stays."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.endswith(".json"):
        return value
    tools = _json_in(value)
    if isinstance(tools, dict):
        tools = tools.get("tools")
    if not isinstance(tools, list) or not tools:
        raise ValueError(f"{value} holds no list of tools. Write a JSON list with each tool's name and parameters.")
    return json.dumps(tools, ensure_ascii=False)


def holds_tools(value: str) -> bool:
    """Returns whether the value of the `tools` key is the tools' definitions, and not the name of a column."""
    return value.startswith("[")


Conditions = Annotated[dict[str, Any], BeforeValidator(_conditions), Mark.ROWS]
Mappings = Annotated[dict[str, Any], BeforeValidator(_mappings), Mark.ROWS]
Tools = Annotated[Text, BeforeValidator(_tools)]
