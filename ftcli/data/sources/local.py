"""Finds the files that a local path names: a single file, those of a glob, or those in a folder."""

import glob
import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from ftcli.data.records import DataError
from ftcli.data.sources.files import DataFile, Found
from ftcli.disk.manifest import Manifest, read_manifest
from ftcli.errors import did_you_mean, listing
from ftcli.masking import masked
from ftcli.recipe.data import Format, Source, format_of
from ftcli.recipe.machine import nearest_existing

_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys([*_EVALUATION[:-1], "evaluation"], "validation")
_ONLY_A_SPLIT = re.compile(rf"({'|'.join(_SPLITS)})([-_\d]|of)*(\..*)?", re.IGNORECASE)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|~\$.*", re.IGNORECASE)


def find_local(source: Source, evaluation: bool) -> Found:
    """Returns the files that a local source stands for. `evaluation` says which split is the default."""
    path = Path(source.path)
    if path.is_file():
        return Found([data_file(path, path.name, source)])
    if (path / "dataset_dict.json").is_file():
        split = choose_split(_read_list(path / "dataset_dict.json", "splits"), source, evaluation)
        return Found(_saved_files(path / split), {"split"}, split)
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return Found(_saved_files(path))
    root = nearest_existing(path)
    if path.is_dir():
        names = [name for name in glob.glob("**", root_dir=root, recursive=True) if (root / name).is_file()]
        return in_folder(root, without_run_files(root, names), source, evaluation)
    names = []
    if root != path:
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    names = sorted(name for name in names if (root / name).is_file())
    if glob.has_magic(path.name):
        names = without_run_files(root, names)
    if not names:
        raise _not_found(source)
    return Found([data_file(root / name, name, source) for name in names])


def _not_found(source: Source) -> DataError:
    path = Path(source.path)
    if path.exists():
        cause = "is not a file"
    elif "*" in source.path:
        cause = "matches no file"
    else:
        cause = "does not exist"
    fix = did_you_mean(path.name, [other.name for other in path.parent.glob("*")], cutoff=0.8)
    if not fix:
        fix = "Paths in a recipe start from the recipe's folder, and a Hub data set is written owner/name."
    return DataError(source.path, cause, fix)


def data_file(path: Path, name: str, source: Source) -> DataFile:
    """Returns a DataFile in the format that the source names, or else in that of the name's extension."""
    kind = format_of(name) if source.format == Format.AUTO else source.format
    if kind is None:
        fix = "Save it as .csv, .xlsx, .jsonl or .parquet, or say what it is, as in {path: ..., format: jsonl}."
        raise DataError(name, "is not a kind of file that ftcli knows", fix)
    return DataFile(path, name, kind)


def in_folder(root: Path, names: list[str], source: Source, evaluation: bool) -> Found:
    """Returns the data files among a folder's `names`. If they are named after several splits, it takes one."""
    names = sorted(name for name in names if not _NOT_DATA.fullmatch(PurePath(name).name))
    known = [name for name in names if format_of(name)]
    if source.format == Format.AUTO:  # plain text beside other data is notes about it
        chosen = [name for name in known if format_of(name) != Format.TEXT] or known
    else:
        chosen = known or names
    if not chosen:
        raise DataError(masked(source.path), "holds no data files", "Give another folder, or a glob and its format.")
    labels = {name: _split_of(name, source) for name in chosen}
    if "train" not in labels.values():  # data.csv beside test.csv
        labels = {name: label or "train" for name, label in labels.items()}
    found = Found([], {"split"})
    splits = sorted({label for label in labels.values() if label})
    if source.split or len(splits) > 1:
        found.split = choose_split(splits, source, evaluation)
        chosen = [name for name in chosen if labels[name] == found.split]
    named_after_a_split = {
        name for name in labels if any(_ONLY_A_SPLIT.fullmatch(part) for part in PurePath(name).parts)
    }
    unread = sorted(set(names) - set(chosen) - named_after_a_split)
    if unread:
        found.warnings.append(f"These files in {masked(source.path)} are not read: {listing(unread, 5)}")
    found.files = [data_file(root / name, name, source) for name in chosen]
    return found


def _split_of(name: str, source: Source) -> str | None:
    """Returns the split that a file is in, going by the innermost part of its path that names exactly one.

    A text file must be named after the split alone, so test_drive.txt is in none.
    """
    for part in reversed(PurePath(name).parts):
        words = set(re.findall("[a-z]+", part.lower()))
        named = {_SPLITS[word] for word in words & _SPLITS.keys()}
        if len(named) < 2 and source.split and re.search(rf"(?i)(?<![a-z]){re.escape(source.split)}(?![a-z])", part):
            return source.split
        if len(named) == 1 and (format_of(part) != Format.TEXT or _ONLY_A_SPLIT.fullmatch(part)):
            return named.pop()
    return None


def choose_split(splits: Collection[str], source: Source, evaluation: bool) -> str:
    """Returns the split that the source names, or else the usual split for training or evaluation, or the only one."""
    if source.split:
        candidates = [source.split]
    elif len(splits) == 1:
        candidates = list(splits)
    else:
        candidates = list(_EVALUATION) if evaluation else ["train"]
    for split in candidates:
        if split in splits:
            return split
    usual = "validation or test" if evaluation else "train"
    fix = f"Set split to one of {listing(list(splits))}." if splits else "Remove it."
    raise DataError(masked(source.path), f"has no split named {source.split or usual}", fix)


def _saved_files(folder: Path) -> list[DataFile]:
    """Returns the Arrow files of a folder that `save_to_disk` wrote."""
    names = [shard["filename"] for shard in _read_list(folder / "state.json", "_data_files")]
    return [DataFile(folder / name, name if len(names) > 1 else folder.name, Format.ARROW) for name in names]


def _read_list(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(str(path), "is not as save_to_disk writes it", "Save the data set again.") from error


def is_run_file(path: Path, manifest_in: Callable[[Path], Manifest | None] = read_manifest) -> bool:
    """Returns whether ftcli wrote a file, going by its folder's manifest."""
    manifest = manifest_in(path.parent)
    return manifest is not None and path.name in manifest.files


def without_run_files(root: Path, names: Sequence[str]) -> list[str]:
    """Returns the names without the files that ftcli wrote.

    If there are no others, as with runs/*/evaluations/*/*.jsonl, those files are what is meant, and they stay.
    """
    manifest_in = cache(read_manifest)
    return [name for name in names if not is_run_file(root / name, manifest_in)] or list(names)
