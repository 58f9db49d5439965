"""Defines what stands for the values of a Python script that is read and not run, and how text is made of them.

Literals stand for themselves. An operation that cannot be worked out returns NotImplemented.
"""

import ast
import operator
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from ftcli.commands.init.convert.ledger import Conversion, Unresolved
from ftcli.errors import InputError

MARK = "\0"  # on both sides of a column's name, in text that is made from a row
START_OF_TEXT = f"{MARK}<bos>{MARK}"  # for tokenizer.bos_token
END_OF_TEXT = f"{MARK}{MARK}"  # for tokenizer.eos_token
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
}

Scope = dict[str, Any]


@dataclass(eq=False, repr=False)
class Call:
    """A call stands for what it returns. `name` is its last part, such as map in dataset.map(...)."""

    name: str
    receiver: Any  # what is before the dot, if anything
    arguments: list[Any]
    keywords: dict[str, Any]  # "**" holds keywords that are not resolved
    place: str
    is_certain: bool = True  # that it is made, and not under a condition or in a loop
    is_change: bool = False  # it is a statement that may change its receiver, and `name` is what that says


@dataclass(frozen=True)
class Imported:
    """This stands for what a script imports, by its dotted name."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A function of the script's has the variables as they were when it was last named."""

    name: str
    parameters: ast.arguments
    body: list[ast.stmt]
    scope: Scope
    place: str  # the words before a line's number, such as "cell 3, line"


@dataclass(frozen=True)
class Row:
    """A row of placeholders has the columns that earlier functions made. In a batch, each is a list of one."""

    made: dict[str, Any]  # with "**" if it was changed in a way that is not resolved
    is_batch: bool = False

    def column(self, name: str) -> Any:
        """Returns what the script gets for a column."""
        value = self.made.get("**") or self.made.get(name, f"{MARK}{name}{MARK}")
        return [value] if self.is_batch else value


def column_name(value: Any) -> str | None:
    """Returns the column's name, if a value is one column of a row and nothing else."""
    found = re.fullmatch(f"{MARK}([^{MARK}]+){MARK}", value) if isinstance(value, str) else None
    return found[1] if found else None


def settings_of(c: Conversion, call: Call, *positional: str) -> dict[str, Any]:
    """Returns a call's arguments by name, as a config's values. `positional` names its first parameters."""
    if "**" in call.keywords or len(call.arguments) > len(positional):
        cause = f"{c.path}, {call.place}: the names of some arguments of {call.name} cannot be read."
        raise InputError(f"{cause}\n  Write each as name=value in the call.")
    given = dict(zip(positional, call.arguments, strict=False)) | call.keywords
    return {name: _setting(value, call.place) for name, value in given.items()}


def _setting(value: Any, place: str) -> Any:
    """Returns a literal as it is, a name such as torch.bfloat16 as text, and anything else as Unresolved."""
    if isinstance(value, list):
        return [_setting(item, place) for item in value]
    if isinstance(value, dict):
        return {name: _setting(item, place) for name, item in value.items()}
    if isinstance(value, Imported) and re.fullmatch(r"torch\.b?float\d+|.*\bTaskType\.\w+", value.name):
        return value.name
    return value if is_literal(value) else Unresolved(place)


def is_literal(value: Any) -> bool:
    """Returns whether a value is the same in every run, and for every row."""
    if isinstance(value, list):
        return all(map(is_literal, value))
    if isinstance(value, dict):
        return all(map(is_literal, value.values()))
    if isinstance(value, str):
        return MARK not in value
    return value is None or isinstance(value, int | float)


def joined(parts: list[Any]) -> Any:
    """Returns the parts as one text, or NotImplemented if any is not text."""
    return "".join(parts) if all(isinstance(part, str) for part in parts) else NotImplemented


def item_of(owner: Any, key: Any, place: str) -> Any:
    """Returns owner[key]. An item of a column is a column too, and one of a call's result is a call named []."""
    if not isinstance(key, str) or MARK in key:
        return NotImplemented
    if isinstance(owner, Row):
        return owner.column(key)
    if isinstance(owner, dict):
        return owner.get(key, NotImplemented)
    if isinstance(owner, Call):
        return Call("[]", owner, [key], {}, place)
    return f"{MARK}{column_name(owner)}.{key}{MARK}" if column_name(owner) else NotImplemented


def formatted(text: str, arguments: list[Any], keywords: Scope) -> Any:
    """Returns what str.format gives, if each field is plain text with no layout."""
    values = {str(index): value for index, value in enumerate(arguments)} | keywords
    numbers = count()
    parts: list[str | None] = []
    for before, name, layout, conversion in string.Formatter().parse(text):
        parts.append(before)
        if name is not None:
            parts.append(None if layout or conversion else values.get(name or str(next(numbers))))
    return joined(parts)


def calculated(left: Any, operation: ast.operator, right: Any) -> Any:
    """Returns the result of arithmetic on two numbers, or of adding two texts."""
    if all(isinstance(side, int | float) and abs(side) < 1e18 for side in (left, right)):
        if type(operation) in _OPERATORS and (right or not isinstance(operation, ast.Div | ast.FloorDiv)):
            return _OPERATORS[type(operation)](left, right)
    elif isinstance(operation, ast.Add):
        return joined([left, right])
    return NotImplemented


def spoil(value: list[Any] | dict[str, Any] | Row, unresolved: Unresolved) -> None:
    """Makes all that a container holds Unresolved, under every name that the script has for it."""
    if isinstance(value, list):
        value[:] = [unresolved]
        return
    entries = value.made if isinstance(value, Row) else value
    entries |= dict.fromkeys([*entries, "**"], unresolved)
