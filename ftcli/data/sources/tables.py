"""Finds the header of a table and names its cells, and reads CSV files."""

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
    """Scores a row as a header: how many wanted columns it names, and whether it has several text cells."""
    names = _names(cells)
    return len(reading.wanted.intersection(names)), len(names) > 1


def _names(cells: Sequence[Any]) -> list[str]:
    return [loose(cell) for cell in cells if isinstance(cell, str) and cell.strip()]


def header_row(rows: Sequence[Sequence[Any]], reading: Reading) -> int:
    """Returns the index of the header: the first row with the most wanted columns, or else with several cells.

    Under a lone `text`, a document may hold any words. So that header gives way only to a row that adds to it.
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
    """Adds a warning if over two of the rows above a header have text.

    A title or two is usual. More may be data, under a header that was not recognised.
    """
    count = sum(1 for cells in rows if _names(cells))
    if count > 2:
        warning = f"{name}:{len(rows) + 1} is taken for the header, so the {count} rows above are not read"
        reading.warnings.append(warning)


def checked_header(cells: list[str], place: str, reading: Reading) -> list[str]:
    """Returns a header's cells as the column names. Raises if a wanted column stands twice."""
    for name, count in Counter(cells).items():
        if count > 1 and loose(name) in reading.wanted:
            raise DataError(place, f"has two columns named {name}", "Rename one.")
    return cells


def by_column(header: list[str], cells: Sequence[Any]) -> dict[str, Any]:
    """Returns a row's cells by the names of their columns.

    Spreadsheets end rows with unnamed columns, so after the first of those only filled cells are kept.
    """
    names, spare = _distinct(*header)
    fields = dict(zip(names, cells, strict=False))
    if not spare:
        return fields
    return {name: cell for name, cell in fields.items() if cell or name not in spare}


@lru_cache(maxsize=16)
def _distinct(*header: str) -> tuple[list[str], set[str]]:
    """Returns a distinct name for each column, and those of the names that were made up for unnamed columns.

    A second column named note, which no template uses, is `note (2)`. A second with no name is `(2)`.
    """
    seen = Counter[str]()
    names = []
    for name in header:
        seen[name] += 1
        if seen[name] > 1:
            names.append(f"{name} ({seen[name]})".lstrip())
        else:
            names.append(name)
    return names, {name for name, given in zip(names, header, strict=True) if name and not given}


def is_record(cells: Sequence[Any], header: list[str]) -> bool:
    """Returns whether a row holds data. An empty row does not, nor does the header again, as in joined files."""
    if len(header) > 1 and cells[1:] == header[1:] and str(cells[0]).lstrip("\ufeff") == header[0]:
        return False
    return any(not isinstance(cell, str) or cell.strip() for cell in cells)


def read_csv(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields the rows under a CSV or TSV file's header."""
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
                if "field limit" in str(error):
                    raise too_large(place) from error
                raise fault from error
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
    """Returns a line's cells by column, or the fault that makes it a bad row."""
    width = len(header)
    while width > 1 and not header[width - 1].strip() and len(cells) > len(header):
        width -= 1
    if any(cell.strip() for cell in cells[width:]):
        cause = f"has {len(cells)} cells under {width} column names"
        return DataError(place, cause, f"Put double quotes around a cell that holds {separator!r}, or set separator.")
    if any(map(has_undecoded, cells)):
        return undecodable(place)
    return by_column(header, cells)


def _swallowed_rows(cells: list[str], width: int) -> bool:
    """Returns whether the cells are really several whole rows of a tab-separated file.

    Such files are often written with no quoting, so a text that starts with a quote can run on into later rows.
    """
    rows = "\t".join(cells).split("\n")
    return len(rows) > 1 and all(row.count("\t") == width - 1 for row in rows)


def _find_header(top: list[str], name: str, reading: Reading) -> tuple[int, str]:
    """Returns the header's index among a file's first lines, and its separator."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0])  # a line that Excel understands
    separators = reading.source.separator or (declared[1] if declared else _SEPARATORS)

    def best_split(line: str) -> tuple[list[str], str]:
        splits = (
            (next(csv.reader([line[:1_000_000]], delimiter=separator), []), separator) for separator in separators
        )
        return max(splits, key=lambda split: (*header_evidence(split[0], reading), len(split[0])))

    rows, chosen = zip(*map(best_split, top), strict=True)
    # A line after an odd number of quotes is within a quoted cell, so its words are not column names.
    quotes_before = accumulate((line.count('"') for line in top), initial=0)
    outside_cells: list[list[str]] = [
        [] if quotes % 2 else cells for cells, quotes in zip(rows, quotes_before, strict=False)
    ]
    is_found = any(header_evidence(cells, reading)[0] for cells in outside_cells)
    index = header_row(outside_cells if is_found else rows, reading)
    warn_of_rows_above(rows[:index], name, reading)
    return index, chosen[index]
