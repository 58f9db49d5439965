"""Chooses how to find a source's files, and how to read each. A heavy library loads only when it is needed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import DataFile, Found, Reading
from ftcli.data.sources.json_files import read_json
from ftcli.data.sources.local import find_local
from ftcli.data.sources.tables import header_evidence, read_csv
from ftcli.data.sources.text import blocks, read_lines, read_text
from ftcli.errors import listing
from ftcli.recipe.data import Format, Source, format_of

_OPTIONS = {
    Format.CSV: {"encoding", "separator", "quoted"},
    Format.XLSX: {"sheet"},
    Format.JSON: {"encoding", "field"},
    Format.JSONL: {"encoding", "field"},
    Format.TEXT: {"encoding"},
    Format.LINES: {"encoding"},
}


def find(source: Source, evaluation: bool) -> Found:
    """Returns a source's files, downloading them if need be. Raises if a key of the source has no effect on them.

    `source` must have the column keys that it inherits. `evaluation` says which split is the default.
    """
    if source.is_local:
        found = find_local(source, evaluation)
    elif "://" in source.path:
        from ftcli.data.sources.urls import find_url

        found = find_url(source, evaluation)
    else:
        from ftcli.data.sources.hub import find_on_hub

        found = find_on_hub(source, evaluation)
        if source.format != Format.AUTO:
            raise DataError(source.path, "format has no effect on a Hub data set", "Remove it.")
    for file in found.files:  # a spreadsheet saves its "text" as tab-separated cells
        if source.format == Format.AUTO and format_of(file.name) == Format.TEXT and (source.prompt or source.separator):
            file.format = Format.CSV
    used = found.options.union(*(_OPTIONS.get(file.format, ()) for file in found.files))
    for name in ("encoding", "separator", "quoted", "sheet", "field", "config", "split", "revision", "parser"):
        if getattr(source, name) != Source.model_fields[name].default and name not in used:
            raise DataError(found.files[0].name, f"{name} has no effect on this kind of source", "Remove it.")
    return found


def tell_apart(files: Iterable[DataFile]) -> None:
    """Renames files that share a name by putting their folders before it, until `file:line` names one row."""
    files = list(files)
    while True:
        shared = Counter(name for name, _ in {(file.name, file.path) for file in files})
        clashing = [file for file in files if shared[file.name] > 1 and _folder_before_name(file)]
        if not clashing:
            return
        for file in clashing:
            file.name = f"{_folder_before_name(file)}/{file.name}"


def _folder_before_name(file: DataFile) -> str:
    """Returns the innermost folder of a file's path that its name leaves out. It is empty if only the root is left."""
    left_out = len(file.path.parts) - len(Path(file.name).parts)
    return file.path.parts[left_out - 1] if left_out > 1 else ""


def read(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields a file's records, or those of them that a slice of a Hub split takes."""
    return islice(_records(file, reading), *file.rows)


def _records(file: DataFile, reading: Reading) -> Iterator[Record]:
    match file.format:
        case Format.CSV:
            return read_csv(file, reading)
        case Format.JSON | Format.JSONL:
            return read_json(file, reading)
        case Format.TEXT if _has_header(file, reading):
            return read_csv(file, reading)
        case Format.TEXT:
            return read_text(file, reading)
        case Format.LINES:
            return read_lines(file, reading)
        case Format.XLSX:
            from ftcli.data.sources.workbooks import read_workbook

            return read_workbook(file, reading)
        case _:
            from ftcli.data.sources.arrow import read_arrow

            return read_arrow(file)


def _has_header(file: DataFile, reading: Reading) -> bool:
    """Returns whether a text file is really a table: its first line names several wanted columns, with tabs."""
    if reading.source.format != Format.AUTO:
        return False
    first_line = next(blocks(file, reading), "")[:10_000].partition("\n")[0]
    return header_evidence(first_line.split("\t"), reading)[0] > 1


def _share_read(found: Found, number: int) -> float:
    return (number + found.files[number].share_read()) / len(found.files)


def read_all(found: Found, reading: Reading) -> Iterator[tuple[int, Record]]:
    """Yields all of a source's records, up to its `first`, each with the number of its file."""
    return islice(_read_files(found, reading), reading.source.first)


def _read_files(found: Found, reading: Reading) -> Iterator[tuple[int, Record]]:
    empty = []
    for number, file in enumerate(found.files):
        record = None
        reading.share_read = partial(_share_read, found, number)
        for record in read(file, reading):
            record.path = file.path
            yield number, record
        if record is None:
            empty.append(file.name)
    if len(empty) == len(found.files):
        name = empty[0] if len(empty) == 1 else reading.source.name
        raise DataError(name, "has no rows", "Give another source.")
    if empty:
        reading.warnings.append(f"These files have no rows: {listing(empty, 5)}")
