"""This module checks an output file, and writes rows to it as JSON Lines or CSV."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.data.inputs import input_files, is_among, source_files
from ftcli.data.records import dump_json
from ftcli.disk.staging import claimed, replacing
from ftcli.errors import InputError, RunError
from ftcli.recipe.data import Source
from ftcli.recipe.schema import Recipe
from ftcli.results import Answer
from ftcli.runs.folder import owner_of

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
    inputs = {_input_name(name): value for name, value in answer["columns"].items()}
    outputs = {name: value for name, value in answer.items() if name != "columns"}
    return {"source": answer["source"]} | inputs | outputs


def flat_names(
    prompts: Sequence[EncodedPrompt], scores: bool, reasons: bool, chooses: bool, is_agent: bool
) -> list[str]:
    """Returns every column name that `flat` may give for the answers to these prompts, as a CSV's header."""
    names = ["source"]
    names += dict.fromkeys(_input_name(name) for prompt in prompts for name in prompt.record.fields)
    if scores:
        sizes = {len(prompt.example.sequences) for prompt in prompts if prompt.example}
        if 1 in sizes:
            names.append("score")
        if 2 in sizes:
            names += ["chosen_score", "rejected_score"]
    else:
        names += ["generated", "stopped"]
        if reasons:
            names += ["generated_reasoning", "generated_answer", "generated_calls"]
        if chooses:
            names += ["generated_probability", "generated_probabilities"]
        if is_agent:
            names.append("generated_messages")
    if any(prompt.error for prompt in prompts):
        names.append("error")
    return names


def _input_name(name: str) -> str:
    """Returns an input column's name, with `input_` before it if it could clash with a field of the answer."""
    if re.sub("^(input_)*", "", name) in Answer.__optional_keys__:
        return f"input_{name}"
    return name


def json_line(value: Any, ascii_only: bool = True) -> str:
    """Returns the value as one line of JSON. A number keeps its spelling, and an image or the like becomes null."""
    return dump_json(value, ensure_ascii=ascii_only, default=lambda _: None)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], names: Sequence[str]) -> None:
    """Writes each row once it is made. An earlier file stays until the last row is. `names` are a CSV's columns."""
    is_csv = path.suffix.lower() == ".csv"
    rest = iter(rows)
    first = list(islice(rest, 1))  # a model that cannot be loaded leaves no empty file
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel takes a CSV file for UTF-8 only after a byte order mark
    try:
        with (
            replacing(path.resolve()) if path.is_file() else nullcontext(path) as target,
            target.open("w", buffering=1, encoding=encoding, errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            if is_csv:
                table.writerow(map(_cell, names))
            for row in chain(first, rest):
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
