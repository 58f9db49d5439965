"""Converts a config's data sets to sources of the recipe: where their rows are, and which are taken."""

import os
import re
from typing import Any

from ftcli.commands.init.convert.ledger import THE_SECTION, Conversion
from ftcli.commands.init.survey import TASKS, Survey, survey_source
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.formats.messages import ROLES
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.errors import FtcliError, InputError, first_line
from ftcli.recipe.data import Columns, Source

PLACE_KEYS = ("path", "data_files", "name", "split", "revision")  # the arguments of the datasets library's loader
_READERS = ("json", "csv", "parquet", "text", "arrow")
_LEADING_ROWS = re.compile(r"train\[0?:(\d+)(%?)\]")


def locate(c: Conversion, entry: dict[str, Any], is_train: bool = True) -> list[dict[str, Any]]:
    """Returns a source of the recipe for each file of a data set. `entry` has the PLACE_KEYS.

    Data from the command line takes the place of a training set.
    """
    if c.data and is_train:
        return [{"path": c.data.path} | c.data.model_dump(mode="json", exclude_defaults=True)]
    files = entry.get("data_files") or []
    if isinstance(files, dict):
        c.refuse("data_files", "files by split", "List the files of the split that you want.")
    if isinstance(files, str):
        files = [files]
    paths = [_file(c, entry, file) for file in files]
    split = entry.get("split")
    if not paths:
        path = c.place(entry["path"])
        if is_hub_id(path):
            return [{"path": path, "config": entry.get("name"), "split": split, "revision": entry.get("revision")}]
        if entry.get("name"):
            c.refuse("name", "configurations of a local data set", "Give that configuration's files.")
        if os.path.isdir(path) and split != "train" and str(split).isidentifier():
            return [{"path": path, "split": split}]
        paths = [path]
    located = [{"path": path, "format": "lines" if path.endswith(".txt") else None} for path in paths]
    if split in (None, "train"):  # which is what the datasets library calls the rows of any file
        return located
    leading = _LEADING_ROWS.fullmatch(split)
    if not leading or len(located) > 1:
        c.refuse("split", f"split {split} of these files", "Write train, or for a single file train[:N].")
    count = int(leading[1])
    if leading[2]:  # a percentage
        count = round(count * row_count(c, "split", located[0]) / 100)
    return [located[0] | {"first": count}]


def is_hub_id(place: str) -> bool:
    """Returns whether what `Conversion.place` gave names a repository, and not a file, a folder or a URL."""
    is_file_name = place.endswith((".json", ".jsonl", ".parquet", ".csv", ".txt"))
    return not (os.path.isabs(place) or "://" in place or is_file_name)


def _file(c: Conversion, entry: dict[str, Any], name: str) -> str:
    """Returns where one of the `data_files` is: on this machine for a reader such as json, or else in the data set."""
    if entry["path"] in _READERS or os.path.isabs(c.place(name)):
        return c.place(name)
    folder = c.place(entry["path"])
    if os.path.isabs(folder):
        return f"{folder}/{name}"
    revision = f"@{entry['revision']}" if entry.get("revision") else ""
    return f"hf://datasets/{entry['path']}{revision}/{name}"


def _as_source(source: dict[str, Any]) -> Source:
    return Source.model_validate({key: value for key, value in source.items() if value is not None})


def try_survey(c: Conversion, source: dict[str, Any]) -> Survey | None:
    """Returns a survey of a source's first rows. Returns None if they cannot be read, or are a remote stream."""
    if c.streams and not os.path.isabs(source["path"]):
        return None
    try:
        return survey_source(_as_source(source), {})
    except FtcliError:
        return None


def fits(c: Conversion, source: dict[str, Any]) -> bool:
    """Returns whether the source's column keys can read its rows."""
    survey = try_survey(c, source)
    columns = {key: value for key, value in source.items() if key in Columns.model_fields}
    return bool(survey and survey.data_format(columns, TASKS[c.recipe["trainer.type"]]))


def is_raw_text(c: Conversion, source: dict[str, Any]) -> bool:
    """Returns whether a source's rows can be read, and are documents."""
    survey = try_survey(c, source)
    return bool(survey and survey.data_format({}, TASKS["sft"]) == RAW_TEXT)


def row_count(c: Conversion, key: str, source: dict[str, Any]) -> int:
    """Counts a source's rows, for the config's `key`, which cannot be converted without that number."""
    counted = _as_source(source)
    try:
        return sum(1 for _ in read_all(find(counted, False), Reading(counted, RecordParser(counted).wanted)))
    except FtcliError as error:
        cause = f"{c.path}: {c.full_key(key)}: the rows must be counted, and cannot be read: {first_line(error)}"
        raise InputError(f"{cause}\n  Convert the config where its data can be read.") from error


def first_rows(source: dict[str, Any], count: int | None) -> dict[str, Any]:
    """Returns the source's `first` key that keeps at most `count` rows, or no key if `count` is None."""
    if count is None:
        return {}
    return {"first": min(count, source.get("first", count))}


def resampled(c: Conversion, key: str, source: dict[str, Any], count: int) -> dict[str, Any]:
    """Returns the key that makes `count` rows of a source: a sample if it has more, and repeats if it has fewer."""
    rows = row_count(c, key, source)
    if count <= rows:
        return {"limit": count}
    return {"weight": count / rows}


def require_no_other_columns(c: Conversion, source: dict[str, Any], *found_there: str) -> None:
    """Refuses local rows that have a column which ftcli would find by its name, and which the tool ignores.

    `found_there` has the parts of a row that the tool finds by name too.
    """
    if not os.path.isabs(source["path"]):
        return
    survey = try_survey(c, source)
    if survey is None:
        return
    try:
        found = RecordParser(survey.source, TASKS[c.recipe["trainer.type"]]).data_format(survey.records[0])
    except DataError:  # which checking the recipe reports
        return
    for part in ("system", "tools", "history", "material", "template_args"):
        column = str(getattr(found, part)).strip("{}")
        if part not in found_there and not source.get(part) and column in survey.samples:
            fix = "Remove the column from the rows, or name it in the config."
            c.refuse(THE_SECTION, f"way to leave out the column {column}, which the tool does not read", fix)


def unusual_roles(names: dict[str, list[str]]) -> dict[str, list[str]] | None:
    """Returns the recipe's `roles`: of each role's names, those that would otherwise mean something else."""
    unusual = {}
    for role, listed in names.items():
        others = [name for name in listed if ROLES.get(name.lower()) != ROLES[role]]
        if others:
            unusual[role] = others
    return unusual or None


def require_usual_fields(c: Conversion, role: str, content: str) -> None:
    """Settles the config's keys that name a message's two fields, and refuses names that ftcli does not read."""
    for key, usual in ((role, ("role", "from")), (content, ("content", "value"))):
        if c.get(key, usual[0]) not in usual:
            c.refuse(key, f"reader for messages with a field {c.get(key)}", f"Rename it {usual[0]} in the rows.")
        c.not_needed("messages are read so anyway", key)


def convert_streaming(c: Conversion, *keys: str) -> None:
    """Notes that the config streams its data, if one of `keys` is on. Whether the recipe can is decided last."""
    key = next(filter(c.get, keys), None)
    if key is not None and "data.train" in c.recipe:
        c.streams = True
        c.streaming_key = key
        c.set("data.train", None, *keys)
