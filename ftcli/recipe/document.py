"""Reads YAML into plain containers, and remembers the line on which each key was written.

YAML's guesses at types are not used: they make `1e-4` text, `no` false and `007` seven. Every scalar but `null` stays
text, and the schema decides what it means. No tag constructs an object.
"""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ftcli.disk.kinds import MANIFEST
from ftcli.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000  # that aliases may add

Key = tuple[str, ...]
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = {"null", "Null", "NULL", "~"}


@dataclass(frozen=True)
class Problem:
    """Describes one mistake in a recipe, with its place and a suggested fix."""

    key: Key
    message: str
    suggestion: str
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        place = self.file
        if self.line is not None:
            place += f":{self.line}"
        text = ": ".join(part for part in (place, ".".join(self.key), self.message) if part)
        if self.suggestion:
            text += f"\n  {self.suggestion}"
        return text


class RecipeError(InputError):
    """Reports all of a recipe's mistakes at once."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


class Scalar(str):
    """Holds a YAML value as text, with the folder that it is relative to if it turns out to be a path."""

    folder: Path
    quoted: bool


def scalar(text: str, folder: Path, quoted: bool = False) -> Scalar:
    """Returns the text as a Scalar, which is relative to `folder` if it turns out to be a path."""
    value = Scalar(text)
    value.folder = folder
    value.quoted = quoted
    return value


@dataclass
class Document:
    """Holds a recipe as plain containers, with the file and line of each key, and any mistakes in its YAML."""

    name: str
    folder: Path
    data: Any = None
    places: dict[Key, tuple[str, int | None]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def problem(self, key: Key, message: str, suggestion: str) -> Problem:
        """Returns a Problem at the line of `key`, or of the nearest section above it that was written."""
        written = (self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places)
        return Problem(key, message, suggestion, *next(written, (self.name, 1)))


def read(path: Path) -> Document:
    """Reads a recipe's file into a Document.

    A recipe that ftcli stored may be of any size, since it holds the contents of any file of values or tools.
    """
    is_stored = (path.parent / MANIFEST).is_file()
    try:
        with path.open("rb") as file:
            raw = file.read(None if is_stored else MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(Problem((), f"cannot be read: {error.strerror}", "Give a YAML file.", str(path))) from error
    if len(raw) > MAX_BYTES and not is_stored:
        raise RecipeError(Problem((), "is over 1 MiB", "Give the recipe here, and the data in data.train.", str(path)))
    try:
        is_utf16 = raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RecipeError(Problem((), "is not UTF-8", "Save the recipe as UTF-8.", str(path), line)) from error
    return parse(text, str(path), path.absolute().parent)


def parse(text: str, name: str, folder: Path) -> Document:
    """Reads YAML text. `name` is for messages, and paths in it are relative to `folder`."""
    document = Document(name, folder)
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except RecursionError as error:
        raise RecipeError(Problem((), f"is nested over {MAX_DEPTH} deep", "Flatten it.", name, 1)) from error
    except yaml.YAMLError as error:
        raise RecipeError(_syntax_problem(error, text, name)) from error
    document.data = {} if node is None else _Converter(document).convert(node, (), 0)
    return document


def _syntax_problem(error: yaml.YAMLError, text: str, name: str) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text[: getattr(error, "position", 0)].count("\n") + 1
        return Problem((), "holds a control character", "Remove it.", name, line)
    mark = error.problem_mark
    cause = error.problem or ""
    if error.context_mark and "scanning" in (error.context or ""):
        mark = error.context_mark  # where the unfinished quote or key began
    if "\\t" in cause:
        fix = "Use spaces, not tabs."
    elif "escape" in cause:
        fix = "Put text with backslashes, such as a Windows path, in single quotes."
    else:
        fix = 'Check the indentation, and quote text that starts with { or holds ": ", as in prompt: "Q: {text}".'
    return Problem((), f"is not valid YAML: {cause}", fix, name, mark.line + 1)


class _Converter:
    """Converts YAML nodes to plain containers, and notes each key's line in the document."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.seen: set[int] = set()
        self.aliased_values = 0  # nodes that were seen before come from an alias

    def convert(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._guard(node, depth)
        if isinstance(node, yaml.ScalarNode):
            quoted = bool(node.style)
            if not quoted and node.value in _NULLS:
                return None
            return scalar(node.value, self.document.folder, quoted)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.document.places[(*key, str(index))] = (self.document.name, item.start_mark.line + 1)
            return [self.convert(item, (*key, str(i)), depth + 1) for i, item in enumerate(node.value)]
        mapping = {}
        for name, (line, value) in self._entries(node, key, depth).items():
            self.document.places[(*key, name)] = (self.document.name, line)
            mapping[name] = self.convert(value, (*key, name), depth + 1)
        return mapping

    def _entries(self, node: yaml.Node, key: Key, depth: int) -> dict[str, tuple[int, yaml.Node]]:
        """Returns a mapping's lines and values by key, including those that `<<` merges in.

        A key that is written beats a merged one, and among merged mappings the first wins.
        """
        self._guard(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "<< merges mappings only", "Point it at an anchored mapping.")
        written: dict[str, tuple[int, yaml.Node]] = {}
        merged: dict[str, tuple[int, yaml.Node]] = {}
        for name, value in node.value:
            self._guard(name, depth)
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "has a key that is not text", 'Quote templates, as in prompt: "{text}".')
            if name.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(source, key, depth + 1) | merged
            elif name.value in written:
                cause = f"repeats the key on line {written[name.value][0]}"
                self.document.problems.append(Problem((*key, name.value), cause, "Keep one.", self.document.name, line))
            else:
                written[name.value] = (line, value)
        return merged | written

    def _guard(self, node: yaml.Node, depth: int) -> None:
        """Raises for a tag, for nesting that is too deep, and for aliases that expand to too many values."""
        if id(node) in self.seen:
            self.aliased_values += 1
        self.seen.add(id(node))
        if depth > MAX_DEPTH:
            raise self._error(node, f"is nested over {MAX_DEPTH} deep", "Look for an alias inside its own anchor.")
        if self.aliased_values > MAX_VALUES:
            raise self._error(node, f"expands to over {MAX_VALUES:,} values", "Use fewer aliases.")
        if node.tag not in _TAGS:
            raise self._error(node, f"has the tag {node.tag}", "Remove it: a recipe holds plain values only.")

    def _error(self, node: yaml.Node, cause: str, fix: str) -> RecipeError:
        return RecipeError(Problem((), cause, fix, self.document.name, node.start_mark.line + 1))
