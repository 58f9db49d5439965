"""Rows of cells under a header, and CSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, islice
from typing import Any

from ftcli.data.records import MAX_RECORD, DataError, Record, loose, too_large
from ftcli.data.sources.files import DataFile, Reading
from ftcli.data.sources.text import has_undecoded, lines, undecodable

HEADER_WITHIN = 30  # rows
_SEPARATORS = ",;\t|"


def header_evidence(cells: Sequence[Any], reading: Reading) -> tuple[int, bool]:
    """How many wanted columns a row names, and whether it has several cells."""
    names = _names(cells)
    return len(reading.wanted.intersection(names)), len(names) > 1


def _names(cells: Sequence[Any]) -> list[str]:
    return [loose(cell) for cell in cells if isinstance(cell, str) and cell.strip()]


def header_row(rows: Sequence[Sequence[Any]], reading: Reading) -> int:
    """The first row with the most wanted columns; failing that, the first with several cells.

    Under a lone `text`, a document may hold any words. So that gives way only to a row that adds to it.
    """
    named = [reading.wanted.intersection(_names(cells)) for cells in rows]
    candidates: Sequence[int] = range(len(rows))
    if not any(named):
        return max(candidates, key=lambda index: len(_names(rows[index])) > 1, default=0)
    first = next(index for index in candidates if named[index])
    if named[first] == {"text"} and len(_names(rows[first])) == 1:
        candidates = [index for index in candidates if "text" in named[index]]
    return max(candidates, key=lambda index: len(named[index]))


def warn_of_rows_above(rows: Sequence[Sequence[Any]], name: str, reading: Reading) -> None:
    """A title or two is usual. More may be data, under a header that was not recognised."""
    if (count := sum(bool(_names(cells)) for cells in rows)) > 2:
        reading.warnings.append(
            f"{name}:{len(rows) + 1} is taken for the header, so the {count} rows above are not read"
        )


def checked_header(cells: list[str], place: str, reading: Reading) -> list[str]:
    """The column names. One that is used must not stand twice."""
    for name, count in Counter(cells).items():
        if count > 1 and loose(name) in reading.wanted:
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
    seen = Counter[str]()
    names = []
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
    """The rows under a CSV or TSV file's header."""
    csv.field_size_limit(MAX_RECORD)
    rest = lines(file, reading)
    top = list(islice(rest, HEADER_WITHIN))
    if not top:
        return
    skip, separator = _find_header(top, file.name, reading)
    spaced = separator != " " and top[skip].count(separator + " ") == top[skip].count(separator) > 0  # `text, label`
    quoting: Any = csv.QUOTE_MINIMAL if reading.source.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        chain(top[skip:], rest), delimiter=separator, skipinitialspace=spaced, strict=True, quoting=quoting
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
            lacks = tuple(name for name in header[len(cells) :] if loose(name) in reading.wanted)
            yield Record(file.name, line, _fields(cells, header, place, separator), lacks=lacks)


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
    rows = "\t".join(cells).split("\n")
    return len(rows) > 1 and all(row.count("\t") == width - 1 for row in rows)


def _find_header(top: list[str], name: str, reading: Reading) -> tuple[int, str]:
    """Its index among the first lines, and its separator."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0])  # a line that Excel understands
    separators = reading.source.separator or (declared[1] if declared else _SEPARATORS)

    def best_split(line: str) -> tuple[list[str], str]:
        splits = ((next(csv.reader([line[:1_000_000]], delimiter=one), []), one) for one in separators)
        return max(splits, key=lambda split: (*header_evidence(split[0], reading), len(split[0])))

    rows, chosen = zip(*map(best_split, top), strict=True)
    open_quotes = accumulate((line.count('"') for line in top), initial=0)
    outside_cells: list[list[str]] = [
        [] if quotes % 2 else cells for cells, quotes in zip(rows, open_quotes, strict=False)
    ]
    is_found = any(header_evidence(cells, reading)[0] for cells in outside_cells)
    index = header_row(outside_cells if is_found else rows, reading)
    warn_of_rows_above(rows[:index], name, reading)
    return index, chosen[index]
