"""This module checks an output file, and writes rows to it as JSON Lines or CSV."""

import csv
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import Any

from ftcli.data.inputs import input_files, is_among, source_files
from ftcli.data.records import dump_json
from ftcli.disk.staging import claimed, replacing
from ftcli.errors import InputError, RunError
from ftcli.recipe.data import Source
from ftcli.recipe.schema import Recipe
from ftcli.results import Answer
from ftcli.runs.folder import owner_of

# The fields of an answer, in the order of a table's columns.
_FIELDS = [
    name
    for name in dict.fromkeys(["generated", "stopped", *Answer.__annotations__])
    if name not in ("source", "columns")
]
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


@contextmanager
def claimed_output(
    path: Path | None, overwrite: bool, recipes: Sequence[Recipe], data: Source | None
) -> Iterator[None]:
    """Checks any output file and holds it against other commands. `data` and the runs' recipes name the inputs."""
    if path is None:
        yield
        return
    for recipe in recipes:
        _check_output(path, recipe, data)
    with claimed(path):
        if path.exists() and not overwrite:
            raise InputError(f"--output: {path} exists.\n  Choose another file, or pass --overwrite.")
        yield


def _check_output(path: Path, recipe: Recipe, data: Source | None) -> None:
    sources = list(recipe.all_sources())
    if data:
        sources.append(data)
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"--output: {path} is neither .jsonl nor .csv.\n  Choose one of those.")
    if not path.parent.is_dir():
        raise InputError(f"--output: the folder {path.parent} does not exist.\n  Make it, or choose another.")
    is_input = is_among(path, chain(input_files(recipe), source_files(sources)))
    if is_input or any(_would_read(source, path.resolve()) for source in sources if source.is_local):
        raise InputError(f"--output: {path} is the data itself, or would be read with it.\n  Choose another file.")
    owner = owner_of(path)
    if owner:
        raise InputError(f"--output: {path} is among the files of the run {owner.path}.\n  Choose another file.")


def _would_read(source: Source, path: Path) -> bool:
    """Returns whether the source's folder or pattern would take in a file at this path."""
    return path.is_relative_to(Path(source.path).resolve()) or fnmatch(str(path), os.path.realpath(source.path))


def flat(answer: Answer) -> dict[str, Any]:
    """Returns an answer as one table row: its source, the input row's columns, and then the answer's fields."""
    inputs = {input_name(name): value for name, value in answer["columns"].items()}
    outputs = {name: value for name, value in answer.items() if name != "columns"}
    return {"source": answer["source"]} | inputs | outputs


def flat_names(answers: Sequence[Answer], expected: Collection[str]) -> list[str]:
    """Returns the column names of these answers' flat rows, and the `expected` fields, as a CSV's header."""
    inputs = dict.fromkeys(input_name(name) for answer in answers for name in answer["columns"])
    given = {name for answer in answers for name in answer}.union(expected)
    return ["source", *inputs, *(name for name in _FIELDS if name in given)]


def input_name(name: str, taken: Collection[str] = Answer.__optional_keys__) -> str:
    """Returns an input column's name, with `input_` before it if it could clash with a field that is `taken`."""
    if re.sub("^(input_)*", "", name) in taken:
        return f"input_{name}"
    return name


def json_line(value: Any, ascii_only: bool = True) -> str:
    """Returns the value as one line of JSON. A number keeps its spelling, and an image or the like becomes null."""
    return dump_json(value, ensure_ascii=ascii_only, default=lambda _: None)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], names: Sequence[str]) -> None:
    """Writes the rows to a file, which appears only when it is whole. `names` are a CSV's columns."""
    is_csv = path.suffix.lower() == ".csv"
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel takes a CSV file for UTF-8 only after a byte order mark
    is_special = path.exists() and not path.is_file()  # such as a pipe
    try:
        with (
            nullcontext(path) if is_special else replacing(path.resolve()) as target,
            target.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            if is_csv:
                table.writerow(map(_cell, names))
            for row in rows:
                if is_csv:
                    table.writerow(_cell(row.get(name)) for name in names)
                else:
                    print(json_line(row), file=file)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.\n  Free some space, or choose another file.") from error


def _cell(value: Any) -> str:
    """Returns a value as a CSV cell. An apostrophe goes before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json_line(value, ascii_only=False)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    return text
