"""The files that a path names: one, those of a glob, or those in a folder."""

import glob
import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from ftcli.data.records import DataError
from ftcli.data.sources.files import DataFile, Found
from ftcli.errors import closest, listing
from ftcli.recipe.data import Format, Source, format_of
from ftcli.recipe.machine import nearest_existing

_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|~\$.*", re.IGNORECASE)


def find_local(source: Source, evaluation: bool) -> Found:
    path = Path(source.path)
    if path.is_file():
        return Found([data_file(path, path.name, source)])
    if (path / "dataset_dict.json").is_file():
        split = choose_split(_listed(path / "dataset_dict.json", "splits"), source, evaluation)
        return Found(_saved(path / split), {"split"}, split)
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return Found(_saved(path))
    root = nearest_existing(path)
    if path.is_dir():
        names = [name for name in glob.glob("**", root_dir=root, recursive=True) if (root / name).is_file()]
        return in_folder(root, names, source, evaluation)
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True) if root != path else []
    if names := sorted(name for name in names if (root / name).is_file()):
        return Found([data_file(root / name, name, source) for name in names])
    near = closest(path.name, [other.name for other in path.parent.glob("*")], cutoff=0.8)
    fix = "Paths in a recipe start from the recipe's folder, and a Hub data set is written owner/name."
    cause = "is not a file" if path.exists() else "matches no file" if "*" in source.path else "does not exist"
    raise DataError(source.path, cause, f"Did you mean {near}?" if near else fix)


def data_file(path: Path, name: str, source: Source) -> DataFile:
    kind = format_of(name) if source.format == Format.AUTO else source.format
    if kind is None:
        fix = "Save it as .csv, .xlsx, .jsonl or .parquet, or say what it is, as in {path: ..., format: jsonl}."
        raise DataError(name, "is not a kind of file that ftcli knows", fix)
    return DataFile(path, name, kind)


def in_folder(root: Path, names: list[str], source: Source, evaluation: bool) -> Found:
    """The data files among `names`. If they are named after several splits, those of one split."""
    names = sorted(name for name in names if not _NOT_DATA.fullmatch(PurePath(name).name))
    known = [name for name in names if format_of(name)] or (names if source.format != Format.AUTO else [])
    chosen = [name for name in known if format_of(name) != Format.TEXT or source.format != Format.AUTO] or known
    if not chosen:
        raise DataError(source.path, "holds no data files", "Give another folder, or a glob and its format.")
    # In a folder of documents, test_drive.txt is no split; a subfolder named test is.
    parts = {name: os.path.dirname(name) if format_of(name) == Format.TEXT else name for name in chosen}
    words = {name: set(re.findall("[a-z]+", part.lower())) for name, part in parts.items()}
    splits = [split for split in ("train", *_EVALUATION, source.split) if any(split in one for one in words.values())]
    found, others = Found([], {"split"}), []
    if source.split or ("train" in splits and len(splits) > 1):
        found.split = choose_split([split for split in splits if split], source, evaluation)
        others = [name for name in chosen if words[name].intersection(splits)]
        chosen = [name for name in chosen if found.split in words[name]]
    if left := sorted(set(names) - set(chosen) - set(others)):
        found.warnings.append(f"These files in {source.path} are not read: {listing(left, 5)}")
    found.files = [data_file(root / name, name, source) for name in chosen]
    return found


def choose_split(splits: Collection[str], source: Source, evaluation: bool) -> str:
    usual = [split for split in (_EVALUATION if evaluation else ("train",)) if split in splits]
    chosen = source.split or next(iter(usual or (splits if len(splits) == 1 else [])), None)
    if chosen is None or chosen not in splits:
        cause = f"has no split named {chosen or ('validation or test' if evaluation else 'train')}"
        raise DataError(source.path, cause, f"Set split to one of {listing(list(splits))}." if splits else "Remove it.")
    return chosen


def _saved(folder: Path) -> list[DataFile]:
    """A folder from `save_to_disk` lists its Arrow files."""
    names = [shard["filename"] for shard in _listed(folder / "state.json", "_data_files")]
    return [DataFile(folder / name, name if len(names) > 1 else folder.name, Format.ARROW) for name in names]


def _listed(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(str(path), "is not as save_to_disk writes it", "Save the data set again.") from error
