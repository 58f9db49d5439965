"""Rows of cells under a header, and CSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from ftcli.data.records import MAX_RECORD, DataError, Record, loose, too_large
from ftcli.data.sources.files import DataFile, Reading
from ftcli.data.sources.text import blocks, has_undecoded, undecodable

HEADER_WITHIN = 30  # rows
_SEPARATORS = ",;\t|"


def header_evidence(cells: Sequence[Any], reading: Reading) -> tuple[int, bool]:
    """The header is the first row with the most wanted columns; failing that, the first with several cells."""
    names = [loose(cell) for cell in cells if isinstance(cell, str) and cell.strip()]
    return len(reading.wanted.intersection(names)), len(names) > 1


def checked_header(cells: list[str], place: str, reading: Reading) -> list[str]:
    for name in cells:
        if loose(name) in reading.wanted and cells.count(name) > 1:
            raise DataError(place, f"has two columns named {name}", "Rename one.")
    return cells


def by_column(header: list[str], cells: Sequence[Any]) -> dict[str, Any]:
    """Spreadsheets end rows with unnamed columns, so after the first of those only filled cells are kept."""
    names, spare = _distinct(*header)
    fields = dict(zip(names, cells, strict=False))
    return {name: cell for name, cell in fields.items() if cell or name not in spare} if spare else fields


@lru_cache(maxsize=16)
def _distinct(*header: str) -> tuple[list[str], set[str]]:
    """A second column named note, which no template uses, is `note (2)`; a second with no name is `(2)`."""
    seen, names = Counter[str](), []
    for name in header:
        seen[name] += 1
        names.append(f"{name} ({seen[name]})".lstrip() if seen[name] > 1 else name)
    return names, {name for name, given in zip(names, header, strict=True) if name and not given}


def is_record(cells: Sequence[Any], header: list[str]) -> bool:
    """Empty rows are not records, nor is the header again, as in files that were joined."""
    if len(header) > 1 and cells[1:] == header[1:] and str(cells[0]).lstrip("\ufeff") == header[0]:
        return False
    return any(not isinstance(cell, str) or cell.strip() for cell in cells)


def read_csv(file: DataFile, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    lines = blocks(file, reading, by_line=True)
    top = list(islice(lines, HEADER_WITHIN))
    if not top:
        return
    skip, separator = _find_header(top, reading)
    spaced = separator != " " and top[skip].count(separator + " ") == top[skip].count(separator) > 0  # `text, label`
    quoting: Any = csv.QUOTE_MINIMAL if reading.source.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        chain(top[skip:], lines), delimiter=separator, skipinitialspace=spaced, strict=True, quoting=quoting
    )
    header: list[str] | None = None
    while True:
        line = skip + reader.line_num + 1
        place = f"{file.name}:{line}"
        try:
            cells = next(reader, None)
            if cells and header and separator == "\t" and _swallowed_rows(cells, len(header)):
                raise csv.Error("it would join several rows into one")
        except csv.Error as error:
            fix = 'Close the quote, and write a quote inside a quoted cell as ""; or set quoted to false if no cell is.'
            fault = DataError(place, f"has a stray double quote ({error})", fix)
            if header is None or skip + reader.line_num > line:  # nobody can tell where the next row starts
                raise (too_large(place) if "field limit" in str(error) else fault) from error
            yield Record(file.name, line, fault)
            continue
        if cells is None:
            return
        if header is None:
            header = checked_header(cells, place, reading)
        elif is_record(cells, header):
            yield Record(file.name, line, _fields(cells, header, place, separator))


def _fields(cells: list[str], header: list[str], place: str, separator: str) -> dict[str, str] | DataError:
    width = len(header)
    while width > 1 and not header[width - 1].strip() and len(cells) > len(header):
        width -= 1
    if any(cell.strip() for cell in cells[width:]):
        cause = f"has {len(cells)} cells under {width} column names"
        return DataError(place, cause, f"Put double quotes around a cell that holds {separator!r}, or set separator.")
    return undecodable(place) if any(map(has_undecoded, cells)) else by_column(header, cells)


def _swallowed_rows(cells: list[str], width: int) -> bool:
    """Tab files are often written with no quoting, so a text that starts with a quote can run on into later rows."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _find_header(top: list[str], reading: Reading) -> tuple[int, str]:
    def evidence(candidate: tuple[int, str]) -> tuple[bool, int, bool, int, int]:
        index, separator = candidate
        cells = next(csv.reader([top[index][:100_000]], delimiter=separator), [])
        wanted, several = header_evidence(cells, reading)
        inside_a_cell = sum(line.count('"') for line in top[:index]) % 2
        return bool(wanted and not inside_a_cell), wanted, several, -index, len(cells)

    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0])  # a line that Excel understands
    separators = reading.source.separator or (declared[1] if declared else _SEPARATORS)
    return max(((index, separator) for index in range(len(top)) for separator in separators), key=evidence)
