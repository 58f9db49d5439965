"""CSV and JSON Lines files to records. Values stay as written: `NA` is not missing and `007` is not seven."""

import codecs
import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftcli.errors import InputError, closest
from ftcli.recipe.schema import Source

_FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # lines
_UNDECODABLE = re.compile("[\0\ud800-\udfff]")


class DataError(InputError):
    """A fault in a data file. `place` is the file, with the line if there is one; `column`, one that is missing."""

    def __init__(self, place: str, cause: str, fix: str, column: str = "") -> None:
        super().__init__(f"{place}: {cause}\n  {fix}")
        self.cause, self.fix, self.column = f"{place}: {cause}", fix, column


@dataclass(frozen=True)
class Record:
    source: str  # file name and the line that the record starts on
    fields: dict[str, Any]


class Number(float):
    """A JSON number with its spelling, so that 2.50 is trained as 2.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def loose(name: str) -> str:
    """A column name without its case, spacing and punctuation, so that a template can name any column."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def read_records(source: Source, wanted: Sequence[str]) -> Iterator[Record]:
    """`wanted` names the columns that will be used, by which a CSV file's header and separator are recognised."""
    path = source.path
    if not path.is_file():
        near = closest(path.name, [p.name for p in path.parent.glob("*") if p.is_file()], cutoff=0.8)
        fix = (
            f"Did you mean {near}?" if near else "Give a local file. Paths in a recipe start from the recipe's folder."
        )
        raise DataError(str(path), "is not a file" if path.exists() else "does not exist", fix)
    kind = _FORMATS.get(path.suffix.lower()) if source.format == "auto" else source.format
    if kind is None:
        fix = "Save it as .csv or .jsonl, or say which it is, as in {path: ..., format: jsonl}."
        raise DataError(path.name, "is not a CSV or JSON Lines file", fix)
    lines = _lines(path, source.encoding)
    records = _csv(path.name, lines, wanted) if kind == "csv" else _json_lines(path.name, lines)
    first = next(records, None)
    if first is None:
        raise DataError(path.name, "has no rows", "Add rows, or give another file.")
    return chain([first], records)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    fix = "Save it as UTF-8, or name its encoding, as in {path: ..., encoding: cp1252}."
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = encoding or next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _UNDECODABLE.search(line):
                    raise DataError(f"{path.name}:{number}", f"is not {encoding} text", fix)
                yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError as error:
        raise DataError(path.name, f"is not {encoding} text", fix) from error
    except OSError as error:
        raise DataError(str(path), f"cannot be read: {error.strerror}", "Check its permissions.") from error


def _json_lines(name: str, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place, fix = f"{name}:{number}", "Each line must be one whole JSON object."
        try:
            fields = json.loads(line.rstrip(), parse_float=Number, parse_constant=_constant, object_pairs_hook=_object)
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
            raise DataError(place, cause, fix) from error
        except RecursionError as error:
            raise DataError(place, "is nested too deeply", fix) from error
        except ValueError as error:
            raise DataError(place, str(error), "Correct the line.") from error
        if not isinstance(fields, dict):
            raise DataError(place, "is not a JSON object", fix)
        yield Record(place, fields)


def _constant(text: str) -> Number | None:
    return None if text == "NaN" else Number(text)  # NaN is how Python writes pandas' blank cell


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"has the field {max(fields, key=names.count)} twice")
    return fields


def _csv(name: str, lines: Iterator[str], wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(lines, _HEADER_WITHIN))
    if not top:
        return
    skip, separator = _find_header(top, wanted)
    spaced = top[skip].count(separator + " ") == top[skip].count(separator) > 0  # typed as `text, category`
    reader = csv.reader(chain(top[skip:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    place = f"{name}:{skip + 1}"
    try:
        header = next(reader)
        for column in header:
            if header.count(column) > 1 and loose(column) in map(loose, wanted):
                raise DataError(place, f"has two columns named {column}", "Rename one.")
        place = f"{name}:{skip + reader.line_num + 1}"
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(header) :]):
                    cause = f"has {len(cells)} cells under {len(header)} column names"
                    raise DataError(place, cause, f"Put double quotes around a cell that holds {separator!r}.")
                if separator == "\t" and _swallowed_rows(cells, len(header)):
                    raise csv.Error("it would join several rows into one")
                yield Record(place, dict(zip(header, cells, strict=False)))
            place = f"{name}:{skip + reader.line_num + 1}"
    except csv.Error as error:
        fix = 'Close the quote, and write a quote inside a quoted cell as "".'
        raise DataError(place, f"has a stray double quote ({error})", fix) from error


def _swallowed_rows(cells: list[str], width: int) -> bool:
    """Tab files are often written with no quoting, so a text that starts with a quote can run on into later rows."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _find_header(top: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    """The line and separator that show the most wanted columns; failing that, the first line that has cells."""
    names = {loose(name) for name in wanted}

    def evidence(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        cells = [loose(cell) for cell in next(csv.reader([top[index]], delimiter=separator), []) if cell.strip()]
        return len(names.intersection(cells)), len(cells) > 1, -index, len(cells)

    return max(((index, separator) for index in range(len(top)) for separator in _SEPARATORS), key=evidence)
