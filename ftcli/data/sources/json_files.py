"""Reads JSON and JSON Lines a row at a time. A file's contents decide which it is, whatever its extension."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ftcli.data.records import MAX_DEPTH, MAX_RECORD, DataError, Record, json_fault, loose, too_large
from ftcli.data.sources.files import DataFile, Reading
from ftcli.data.sources.text import blocks, has_undecoded, lines, undecodable
from ftcli.errors import listing
from ftcli.recipe.data import Format

_SPACE = re.compile(r"[\s\ufeff]*")
_PLAIN = json.JSONDecoder(strict=False)
_Value = tuple[int, str, Any]  # its line, its text, and what that parses to


def read_json(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields the rows of a JSON or JSON Lines file, each as text that is not parsed yet."""
    rows: Iterator[tuple[int, str]]
    if _is_lines(file, reading):
        if reading.source.field:
            raise DataError(file.name, "has a row on each line, so field has no effect", "Remove it.")
        rows = ((number, line.strip("\ufeff, \t\n")) for number, line in enumerate(lines(file, reading), 1))
    else:
        rows = (value[:2] for value in _values(file, reading))
    row_line = 0
    for line, text in rows:
        if not text:
            continue
        row_line = max(line, row_line + 1)  # rows that share a line are told apart by counting them
        if has_undecoded(text):
            yield Record(file.name, row_line, undecodable(f"{file.name}:{row_line}"))
        else:
            yield Record(file.name, row_line, text)


def _is_lines(file: DataFile, reading: Reading) -> bool:
    """Returns whether each line is a row. Then a broken row does not hide those after it."""
    start = next(blocks(file, reading), "").lstrip()
    if re.match(r"\[\s*[{\]]|\{\s*\n", start):
        return False
    return file.format == Format.JSONL or bool(re.match(r"\{.*\}\s*\n\s*\{", start))


def _values(file: DataFile, reading: Reading) -> Iterator[_Value]:
    """Yields the items of a list, those of the list in an enclosing object, or objects one after another."""
    key = _key_of_rows(file, reading)
    scanner = _Scanner(file, reading)
    if key is not None:
        for name in scanner.members():
            yield from (item for item in scanner.items() if name == key)
        return
    while scanner.peek():
        yield from scanner.items()


def _key_of_rows(file: DataFile, reading: Reading) -> str | None:
    """Returns the key that has the rows, if the file is one object with a list of them. Otherwise it returns None."""
    scanner = _Scanner(file, reading)
    lists = []  # the keys that have a list of objects
    shapes = {}  # each key's opening character and number of items
    if scanner.peek() == "{":
        for name in scanner.members():
            opening = scanner.peek()
            items = scanner.items()
            first = [value for _, _, value in islice(items, 1)]
            shapes[name] = (opening, len(first) + sum(1 for _ in items))
            if opening == "[" and first and isinstance(first[0], dict):
                lists.append(name)
    is_one_object = bool(shapes) and not scanner.peek()

    field = reading.source.field
    if field:
        if not is_one_object or field not in lists:
            fix = f"Write one of {listing(lists)}." if is_one_object and lists else "Remove field."
            raise DataError(file.name, f"has no list of rows under {field}", fix)
        return field
    if not is_one_object:
        return None
    wanted_shapes = [shape for name, shape in shapes.items() if loose(name) in reading.wanted]
    if lists and wanted_shapes:  # the object is itself a row, such as a conversation
        return None
    if len(lists) > 1:
        fix = f"Choose one, as in {{path: ..., field: {lists[0]}}}."
        raise DataError(file.name, f"has rows under several keys: {listing(lists)}", fix)
    if lists:
        return lists[0]
    (opening, _), *other_shapes = set(wanted_shapes or shapes.values())
    if not other_shapes and opening in "[{":
        fix = 'Save a list of rows, as pandas does with to_json(orient="records").'
        raise DataError(file.name, "is one object of columns or of numbered rows", fix)
    return None


class _Scanner:
    """Walks the outer levels of a JSON text, holding little more than one value at a time."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self.name = file.name
        self.blocks = blocks(file, reading)
        self.text = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Skips white space, and returns the next character without taking it. It is empty at the end."""
        while True:
            space = _SPACE.match(self.text, self.position)
            assert space is not None
            self._advance(space.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def members(self) -> Iterator[str]:
        """Yields the keys of the next object. The caller must take each key's value, with `items`."""
        for _ in self._between("}"):
            key = self._value()[2]
            self._expect(":")
            yield str(key)

    def items(self) -> Iterator[_Value]:
        """Yields each item of the next value, or that value itself if it is not a list."""
        if self.peek() != "[":
            yield self._value()
            return
        for _ in self._between("]"):
            yield self._value()

    def _between(self, closing: str) -> Iterator[None]:
        """Takes the brackets and commas of a list or an object, and yields before each of its members."""
        self.peek()
        self._advance(self.position + 1)
        while self.peek() != closing:
            yield None
            if self.peek() != closing:
                self._expect(",")
        self._advance(self.position + 1)

    def _expect(self, character: str) -> None:
        found = self.peek()
        if found != character:
            cause = f"expecting '{character}'" if found else "it ends too soon"
            raise DataError(f"{self.name}:{self.line}", f"is not valid JSON: {cause}", "Correct it there.")
        self._advance(self.position + 1)

    def _value(self) -> _Value:
        """Takes the next value, reading more blocks for as long as it may be incomplete."""
        self.peek()
        while True:
            try:
                value, end = _PLAIN.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise DataError(f"{self.name}:{line}", json_fault(error), "Correct it there.") from error
            except (RecursionError, ValueError) as error:
                cause = f"is nested over {MAX_DEPTH} deep, or has a number of thousands of digits"
                raise DataError(f"{self.name}:{self.line}", cause, "Correct the row.") from error
            else:
                if end < len(self.text) - 2 or not self._read_more():  # a number may go on in the next block
                    found = self.line, self.text[self.position : end], value
                    self._advance(end)
                    return found

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def _read_more(self) -> bool:
        """Adds more of the file to the text, and returns whether there was any."""
        held = len(self.text) - self.position
        if held > MAX_RECORD:
            raise too_large(f"{self.name}:{self.line}")
        # A long value is parsed again after each read, so the reads grow with it.
        more = "".join(islice(self.blocks, 1 + (held >> 21)))
        if more:
            self.text = self.text[self.position :] + more
            self.position = 0
        return bool(more)
