"""JSON and JSON Lines, a row at a time, whichever of the two the extension promises."""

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
    """The objects of a JSON or JSON Lines file."""
    rows: Iterator[tuple[int, str]]
    if _is_lines(file, reading):
        if reading.source.field:
            raise DataError(file.name, "has a row on each line, so field has no effect", "Remove it.")
        rows = ((n, line.strip("\ufeff, \t\n")) for n, line in enumerate(lines(file, reading), 1))
    else:
        rows = (value[:2] for value in _values(file, reading))
    previous = 0
    for line, text in rows:
        if text:
            previous = max(line, previous + 1)  # rows that share a line are told apart by counting them
            bad = has_undecoded(text)
            yield Record(file.name, previous, undecodable(f"{file.name}:{previous}") if bad else text)


def _is_lines(file: DataFile, reading: Reading) -> bool:
    """Whether each line is a row. Then a broken row does not hide those after it."""
    start = next(blocks(file, reading), "").lstrip()
    if re.match(r"\[\s*[{\]]|\{\s*\n", start):
        return False
    return file.format == Format.JSONL or bool(re.match(r"\{.*\}\s*\n\s*\{", start))


def _values(file: DataFile, reading: Reading) -> Iterator[_Value]:
    """The items of a list, those of the list in an enclosing object, or objects one after another."""
    key = _key_of_rows(file, reading)
    scanner = _Scanner(file, reading)
    if key is not None:
        for name in scanner.members():
            yield from (item for item in scanner.items() if name == key)
        return
    while scanner.peek():
        yield from scanner.items()


def _key_of_rows(file: DataFile, reading: Reading) -> str | None:
    scanner = _Scanner(file, reading)
    asked = reading.source.field
    lists = []
    shapes = {}
    for name in scanner.members() if scanner.peek() == "{" else ():
        opening = scanner.peek()
        items = scanner.items()
        first = [value for _, _, value in islice(items, 1)]
        shapes[name] = (opening, len(first) + sum(1 for _ in items))
        if opening == "[" and first and isinstance(first[0], dict):
            lists.append(name)
    whole = bool(shapes) and not scanner.peek()
    if asked:
        if not whole or asked not in lists:
            fix = f"Write one of {listing(lists)}." if whole and lists else "Remove field."
            raise DataError(file.name, f"has no list of rows under {asked}", fix)
        return asked
    if not whole or (lists and reading.wanted.intersection(map(loose, shapes))):
        return None
    if len(lists) > 1:
        fix = f"Choose one, as in {{path: ..., field: {lists[0]}}}."
        raise DataError(file.name, f"has rows under several keys: {listing(lists)}", fix)
    used = [shape for name, shape in shapes.items() if loose(name) in reading.wanted] or list(shapes.values())
    if not lists and len(set(used)) == 1 and used[0][0] in "[{":
        fix = 'Save a list of rows, as pandas does with to_json(orient="records").'
        raise DataError(file.name, "is one object of columns or of numbered rows", fix)
    return lists[0] if lists else None


class _Scanner:
    """Walks the outer levels of a JSON text, holding little more than one value at a time."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        self.name = file.name
        self.blocks = blocks(file, reading)
        self.text = ""
        self.at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space; nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            assert space is not None
            self._advance(space.end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def members(self) -> Iterator[str]:
        """An object's keys. The caller takes each value."""
        for _ in self._between("}"):
            key = self._value()[2]
            self._expect(":")
            yield str(key)

    def items(self) -> Iterator[_Value]:
        """The line, text and value of each item in the next value, or of that value if it is not a list."""
        for _ in self._between("]") if self.peek() == "[" else [None]:
            yield self._value()

    def _between(self, closing: str) -> Iterator[None]:
        self.peek()
        self._advance(self.at + 1)
        while self.peek() != closing:
            yield None
            if self.peek() != closing:
                self._expect(",")
        self._advance(self.at + 1)

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            cause = f"expecting '{character}'" if found else "it ends too soon"
            raise DataError(f"{self.name}:{self.line}", f"is not valid JSON: {cause}", "Correct it there.")
        self._advance(self.at + 1)

    def _value(self) -> _Value:
        self.peek()
        while True:
            try:
                value, end = _PLAIN.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise DataError(f"{self.name}:{line}", json_fault(error), "Correct it there.") from error
            except (RecursionError, ValueError) as error:
                cause = f"is nested over {MAX_DEPTH} deep, or has a number of thousands of digits"
                raise DataError(f"{self.name}:{self.line}", cause, "Correct the row.") from error
            else:
                if end < len(self.text) - 2 or not self._read_more():  # a number may go on in the next block
                    found = self.line, self.text[self.at : end], value
                    self._advance(end)
                    return found

    def _advance(self, to: int) -> None:
        self.line = self.line + self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        held = len(self.text) - self.at
        if held > MAX_RECORD:
            raise too_large(f"{self.name}:{self.line}")
        if more := "".join(islice(self.blocks, 1 + (held >> 21))):
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)
