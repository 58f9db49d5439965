"""Reads Excel workbooks.

A cell gives the text that the sheet shows, as saving it as CSV would. Dates are in ISO form.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from itertools import chain, islice, repeat
from typing import IO, Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from ftcli.data.records import MAX_RECORD, DataError, Record, Unusable, loose, too_large
from ftcli.data.sources.files import DataFile, Reading
from ftcli.data.sources.tables import (
    HEADER_WITHIN,
    by_column,
    checked_header,
    header_evidence,
    header_row,
    is_record,
    warn_of_rows_above,
)
from ftcli.errors import FtcliError, listing

_UNCALCULATED = Unusable("is a formula with no saved result", "Open the workbook in a spreadsheet, and save it.")
_LAST_ROW = 1 << 20
_FAR_ROW = re.compile(rb"""row\s(?:[^<>]*\s)?r=["'](\d{7,30})""")
_NUMBER_FORMAT = re.compile(r"([^#0?]*)(?=[#0])([#,]*?)(0*)(?:\.(0*)(#*))?(?<!,)(,*)([^#0?E/,.][^#0?E/]*)?")


def read_workbook(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields the rows of the sheet that has the wanted columns."""
    with file.open() as raw:
        try:
            _require_within_limits(raw, file)
            yield from _records(raw, file, reading)
        except FtcliError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl each have their own exceptions
            raise file.damaged(error) from error


def _require_within_limits(raw: IO[bytes], file: DataFile) -> None:
    """Raises if a workbook has a huge cell or an impossible row number.

    This comes before openpyxl, which would hold all of such a cell in memory, and count its way up to any row number.
    """
    with zipfile.ZipFile(raw) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".xml")):
            bytes_since_tag = 0
            tail = b""
            with archive.open(name) as xml:
                while block := xml.read(1 << 20):
                    bytes_since_tag = 0 if b"<" in block else bytes_since_tag + len(block)
                    if bytes_since_tag > MAX_RECORD:
                        raise too_large(f"{file.name}: a cell")
                    for row in map(int, _FAR_ROW.findall(tail + block)):
                        if row > _LAST_ROW:
                            cause = f"has a row numbered {row:,}, and a sheet ends at {_LAST_ROW:,}"
                            raise DataError(file.name, cause, "Save it again, or as CSV.")
                    tail = block[-200:]  # a tag may lie across two blocks


def _load(raw: IO[bytes], results: bool) -> Any:
    """Opens a workbook. A formula's cell has its saved result if `results` is set, and else the formula."""
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which do not matter here
    return openpyxl.load_workbook(raw, read_only=True, data_only=results, keep_links=False)


def _records(raw: IO[bytes], file: DataFile, reading: Reading) -> Iterator[Record]:
    sheet, skip = _choose_sheet(_load(raw, results=True), file, reading)
    merged, has_formulas = _survey(sheet)
    # Only a second reading, with the formulas, tells an empty cell from a formula that has no saved result.
    formulas = _rows(_load(raw, results=False)[sheet.title]) if has_formulas else repeat(())
    header: list[str] = []
    carried: dict[int, tuple[int, Any]] = {}  # column -> the last row of a merged cell, and its value
    for number, (row, written) in enumerate(zip(_rows(sheet), formulas, strict=False), 1):
        cells = [_value(cell, twin) for cell, twin in zip(row, chain(written, repeat(None)), strict=False)]
        if number <= skip:
            continue
        if number == skip + 1:
            header = checked_header([str(cell) for cell in cells], f"{file.name}:{number}", reading)
            continue
        cells += [""] * (len(header) - len(cells))
        carried |= {column: (last, cells[column]) for column, last in merged.get(number, ()) if column < len(cells)}
        if is_record(cells, header):
            for column, (last, value) in carried.items():
                if number <= last and column < len(cells):
                    cells[column] = value
            yield Record(file.name, number, by_column(header, cells))


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the sheet short
    yield from sheet.iter_rows()


def _choose_sheet(book: Any, file: DataFile, reading: Reading) -> tuple[Any, int]:
    """Returns the sheet whose header fits best, and the number of rows above that header."""
    found = []
    for sheet in _candidate_sheets(book.worksheets, reading.source.sheet, file):
        top = [[cell.value for cell in row] for row in islice(_rows(sheet), HEADER_WITHIN)]
        skip = header_row(top, reading)
        evidence = header_evidence(top[skip], reading) if top else (-1, False)
        found.append((evidence, sheet, top[:skip]))
    strongest = max(evidence for evidence, _, _ in found)
    best = [(sheet, above) for evidence, sheet, above in found if evidence == strongest or evidence[0] > 1]
    if len(best) > 1 and strongest[0] > 0:
        cause = f"has the columns on several sheets: {listing([sheet.title for sheet, _ in best])}"
        raise DataError(file.name, cause, f"Choose one, as in {{path: ..., sheet: {best[0][0].title}}}.")
    sheet, above = best[0]
    warn_of_rows_above(above, file.name, reading)
    return sheet, len(above)


def _candidate_sheets(sheets: list[Any], title: str | None, file: DataFile) -> list[Any]:
    """Returns the sheets that have the title, exactly or else loosely. With no title, it returns the visible sheets."""
    if not title:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    exact = [sheet for sheet in sheets if sheet.title == title]
    matching = exact or [sheet for sheet in sheets if loose(sheet.title) == loose(title)]
    if not matching:
        titles = listing([sheet.title for sheet in sheets])
        raise DataError(file.name, f"has no sheet named {title}", f"It has {titles}.")
    return matching


def _survey(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], bool]:
    """Returns a sheet's merged cells, and whether it has formulas.

    The merged cells are listed by their first row, each with its column and its last row. openpyxl's streaming reader
    tells neither, so they are looked for in the sheet's XML.
    """
    ranges = set()
    has_formulas = False
    tail = b""
    with sheet._get_source() as xml:
        while block := xml.read(1 << 20):
            ranges.update(re.findall(rb'[<:]mergeCell ref="([A-Z0-9:]+)"', tail + block))
            has_formulas = has_formulas or bool(re.search(rb"[<:]f[ >]", tail + block))
            tail = block[-64:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in (range_boundaries(cells.decode()) for cells in ranges):
        merged.setdefault(first, []).append((column - 1, last))
    return merged, has_formulas


def _value(cell: Any, written: Any) -> str | Unusable:
    """Returns the text that a cell shows. `written` is the same cell with its formula, if the sheet has any."""
    value = cell.value
    if value is None:  # a formula whose result is empty text has the type of text
        if written is not None and written.data_type == "f" and cell.data_type == "n":
            return _UNCALCULATED
        return ""
    if cell.data_type == "e":
        return Unusable(f"is the error {value}", "Correct the cell.")
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in cell.number_format:
        return value.date().isoformat()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return str(value)


def _number(value: float, style: str) -> str:
    """Formats a number as a cell's style shows it.

    Leading zeros, decimals, thousands, percent and a unit count. Other styles are ignored.
    """
    exact = Decimal(f"{value:.15g}")  # a sheet has 15 digits
    # Take the style for positive numbers, without its colours, padding and quotes. Of [$€-407], the symbol stays.
    plain = re.sub(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', lambda match: match[1] or "", style.split(";")[0])
    if re.fullmatch(r"\(?0+([-() ]+0+)+", plain) and 0 <= value == int(value) < 10 ** plain.count("0"):  # a postcode
        figures = iter(str(int(value)).zfill(plain.count("0")))
        return re.sub("0", lambda _: next(figures), plain)
    parts = _NUMBER_FORMAT.fullmatch(plain)
    if plain == "General" or not parts:
        if isinstance(value, int):
            return str(value)
        return f"{value:.15g}"
    before, grouping, digits, decimals, optional, thousands, after = parts.groups("")
    places = len(decimals + optional)
    exponent = places - 3 * len(thousands)  # each comma after the digits divides by 1,000
    if "%" in after:
        exponent += 2
    scaled = abs(exact).scaleb(exponent).to_integral(ROUND_HALF_UP)
    whole, _, rest = f"{scaled.scaleb(-places):f}".partition(".")
    whole = f"{int(whole):,}" if "," in grouping else whole.zfill(len(digits))
    fraction = rest.rstrip("0").ljust(len(decimals), "0")
    sign = "-" if value < 0 else ""
    number = f"{whole}.{fraction}".removesuffix(".")
    return f"{sign}{before}{number}{after}"
