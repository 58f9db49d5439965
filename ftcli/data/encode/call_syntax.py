"""Three ways in which models write a tool call, each with a parser.

    JSON            {"name": "weather", "arguments": {"city": "Oslo"}}
    name and JSON   weather[ARGS]{"city": "Oslo"}
    delimited       <function=weather><parameter=city>Oslo</parameter></function>, or weather(city="Oslo")

The delimiters are not listed here. call_format.py reads them from the chat template.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

Calls = list[tuple[str, Any]]  # each one's name and arguments
NAME = r"(?<![\w-])(?P<name>[\w-]+)"
_KEY = re.compile(r"[\w.-]+")
_BARE_KEY = re.compile(r"([\w.-]+):")
_DECODER = json.JSONDecoder()


def json_calls(text: str) -> Calls:
    """Every JSON object in the text that has a name, and arguments or parameters."""
    calls = []
    end = 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        try:
            value, after = _DECODER.raw_decode(text, start) if start >= end else ({}, end)
        except (ValueError, RecursionError):
            continue
        name = value.get("name", value.get("tool_name"))
        if isinstance(name, str) and (keys := value.keys() & {"arguments", "parameters", "args"}):
            calls.append((name, _decoded(value[min(keys)])))
            end = after
    return calls


def _decoded(arguments: Any) -> Any:
    """Arguments may be given as JSON text."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return None


@dataclass(frozen=True)
class NameAndJson:
    """A name, some delimiter, and the arguments as a JSON object."""

    start: re.Pattern[str]  # up to the object

    def __call__(self, text: str) -> Calls:
        calls: Calls = []
        end = 0
        while match := self.start.search(text, end):
            try:
                arguments, end = _DECODER.raw_decode(text, match.end())
            except (ValueError, RecursionError):
                return [*calls, (match["name"], None)]
            calls.append((match["name"], arguments))
        return calls


class Around(NamedTuple):
    """The delimiters around one kind of value."""

    before: re.Pattern[str]  # from the key to the value
    after: re.Pattern[str]  # up to the next key, or as the group `last` to the end of the call


class Untyped(str):
    """A value that was written alike for a text and for a number. Only the tool's schema says which it is."""


@dataclass(frozen=True)
class Delimited:
    """A name, and then each key and value between delimiters."""

    start: re.Pattern[str]  # up to the first key, or as the group `last` to the end of a call that has none
    text: Around | None  # None if text is quoted and escaped, and so is read as the others are
    other: Around  # a number, a list and so on
    quote: str = ""  # the marker that stands for a quotation mark within a list or an object, if there is one

    def __call__(self, text: str) -> Calls:
        calls: Calls = []
        end = 0
        while match := self.start.search(text, end):
            name = match["name"]
            arguments = {}
            while match["last"] is None:
                if not (key := _KEY.match(text, match.end())) or not (found := self._value(text, key.end())):
                    return [*calls, (name, None)]
                arguments[key[0]], match = found
            calls.append((name, arguments))
            end = match.end()
        return calls

    def _value(self, text: str, start: int) -> tuple[Any, re.Match[str]] | None:
        """With the delimiter that ends it. A list may hold that delimiter too, so it ends where it is whole."""
        before = self.text.before.match(text, start) if self.text else None
        if self.text and before and (after := self.text.after.search(text, before.end())):
            value = text[before.end() : after.start()]
            return Untyped(value) if self.text == self.other else value, after
        if before := self.other.before.match(text, start):
            for after in self.other.after.finditer(text, before.end()):
                with suppress(ValueError):
                    return literal(self._requoted(text[before.end() : after.start()])), after
        return None

    def _requoted(self, value: str) -> str:
        """As JSON. A syntax with such a marker writes an object's keys bare."""
        if not self.quote:
            return value
        pieces = enumerate(value.split(self.quote))
        return "".join(json.dumps(piece) if index % 2 else _BARE_KEY.sub(r'"\1":', piece) for index, piece in pieces)


def literal(text: str) -> Any:
    """A value that is written in JSON, or as in Python. It raises ValueError for any other text."""
    try:
        with suppress(ValueError):
            return json.loads(text)
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error
