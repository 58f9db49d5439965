"""Finds the files of a data set on the Hugging Face Hub, through `datasets`.

Which local files a request led to is noted in the cache, so that it can be answered again with no network.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.arrow_reader import ArrowReader, ReadInstruction
from huggingface_hub import HfFileSystem, hf_hub_download
from huggingface_hub import errors as hub

from ftcli.data.records import DataError
from ftcli.data.sources.files import DataFile, Found, Reading
from ftcli.data.sources.local import choose_split, data_file
from ftcli.data.sources.reading import read
from ftcli.disk import cache
from ftcli.errors import FtcliError, RunError, causes, first_line, full_disk
from ftcli.http_client import TransientError, status_behind
from ftcli.recipe.data import Format, Source, format_of

_TEXT = (Format.CSV, Format.JSON, Format.JSONL)
_OPTIONS = {"config", "split", "revision", "parser"}  # the keys of a source that are for the Hub
_READER_OPTIONS = ("field", "names", "column_names", "skiprows")  # which a data set's card may set


class _Listed(NamedTuple):
    """A local file with some of a split's rows, as the cache notes it."""

    path: str
    name: str
    format: Format
    start: int = 0
    stop: int | None = None


def find_on_hub(source: Source, evaluation: bool) -> Found:
    """Downloads a data set's split, or finds the files of an earlier download."""
    try:
        if source.streaming:
            return _files_to_stream(source)
        answer = _fetch(source, evaluation)
        for revision in {source.revision, answer["revision"]}:
            note = _note_path(source, evaluation, revision)
            with cache.locked(note):
                note.write_text(json.dumps(answer), encoding="utf-8")
    except FtcliError:
        raise
    except Exception as error:  # datasets and the Hub's client raise many kinds
        answer = {}
        if _is_unreachable(error) and not source.streaming:
            answer = _read_note(source, evaluation)
        if not answer:
            raise explain_hub_error(source, error) from error
    files = [
        DataFile(Path(path), name, Format(kind), (start, stop)) for path, name, kind, start, stop in answer["files"]
    ]
    return Found(files, _OPTIONS, answer["split"], answer["revision"], answer["warnings"])


def _files_to_stream(source: Source) -> Found:
    """Returns a split's files as remote files, all of one commit. It downloads nothing."""
    builder, split = _open(source, evaluation=False)
    urls = (builder.config.data_files or {}).get(split)
    if not urls or not all(map(format_of, urls)) or _has_reader_options(builder):
        cause = (
            "cannot be streamed: streaming needs a whole split, in a file format that ftcli reads without the "
            "datasets library"
        )
        raise DataError(source.path, cause, "Remove streaming, or give its files as an hf:// glob.")
    files = []
    for url in urls:
        name = f"{source.path}/{url.partition(f'@{builder.hash}/')[2]}"
        files.append(replace(data_file(Path(name), name, source), remote=(url, url)))
    return Found(files, _OPTIONS, split, builder.hash)


def _is_unreachable(error: Exception) -> bool:
    """Returns whether an error means that the Hub could not be reached."""
    refusal = status_behind(error)
    if refusal:
        return isinstance(refusal, TransientError)
    is_offline = any(isinstance(link, ConnectionError | hub.LocalEntryNotFoundError) for link in causes(error))
    # With no network `datasets` turns to its cache, and may fail there instead.
    return is_offline or "Couldn't find cache" in str(error)


def _note_path(source: Source, evaluation: bool, revision: str | None) -> Path:
    """Returns where the cache notes the files that this request led to."""
    request = [source.path, source.config, source.split or evaluation, revision]
    if source.parser == "ftcli" and not _is_whole(source):
        request.append("sliced by ftcli")
    return cache.entry("hub", request) / "files.json"


def _is_whole(source: Source) -> bool:
    """Returns whether the source names one whole split, and not one such as train[:10%] or train+test."""
    return bool(re.fullmatch(r"[\w.-]*", source.split or ""))


def _read_note(source: Source, evaluation: bool) -> dict[str, Any]:
    """Returns the noted answer to this request. It is empty if there is none, or if its files are gone."""
    with suppress(OSError, ValueError):
        answer: dict[str, Any] = json.loads(_note_path(source, evaluation, source.revision).read_bytes())
        if all(os.path.exists(file[0]) for file in answer["files"]):
            return answer
    return {}


def _open(source: Source, evaluation: bool) -> tuple[Any, str]:
    """Returns the builder that `datasets` has for the data set, and the split to read."""
    if os.path.exists(source.path):  # datasets would read that instead
        raise DataError(source.path, "is both a Hub id and a folder in the working directory", "Give the whole path.")
    builder = datasets.load_dataset_builder(source.path, source.config, revision=source.revision)
    if builder.name == "cache":  # its own answer to having no network, which may be another revision
        raise ConnectionError
    if not _is_whole(source):
        return builder, str(source.split)
    splits = [str(name) for name in builder.config.data_files or {}]
    return builder, choose_split(splits, source, evaluation)


def _has_reader_options(builder: Any) -> bool:
    return any(getattr(builder.config, name, None) for name in _READER_OPTIONS)


def _fetch(source: Source, evaluation: bool) -> dict[str, Any]:
    """Downloads a split, and returns its name, revision, warnings and local files, as the cache notes them."""
    builder, split = _open(source, evaluation)
    answer = {"split": split, "revision": builder.hash, "warnings": []}
    files = _text_files(builder, split, source)
    if files:
        return answer | {"files": files}
    if builder.name in ("csv", "json"):
        if source.parser != "datasets":
            cause = "has files that only datasets can read, which may turn text such as 007 into 7"
            fix = "Give its files as an hf:// glob, or accept that with parser: datasets."
            raise DataError(source.path, cause, fix)
        answer["warnings"] = [f"{source.path} was parsed by datasets, which may have turned text such as 007 into 7"]
    builder.download_and_prepare()
    reader = ArrowReader(builder.cache_dir, builder.info)
    files = []
    shards = reader.get_file_instructions(builder.dataset_name, split, builder.info.splits.values())
    for number, shard in enumerate(shards):
        name = f"{source.path}/{split}"
        if len(shards) > 1:
            name += f"-{number}"
        start = shard["skip"]
        stop = start + shard["take"] if shard["take"] >= 0 else None
        files.append(_Listed(shard["filename"], name, Format.ARROW, start, stop))
    return answer | {"files": files}


def _text_files(builder: Any, split: str, source: Source) -> list[_Listed]:
    """Downloads a split's CSV or JSON files, to be read like local files. Returns none if it has other files.

    The loaders of `datasets` would turn `NA` into nothing and `007` into 7.
    """
    by_split = builder.config.data_files or {}
    names = [split]
    if split not in by_split:  # it is slices of splits, as in train[:10%]+test
        names = re.findall(r"(?:^|\+)\s*([\w.]+)", split)
    urls = [url for name in names for url in by_split.get(name, [""])]
    if not all(format_of(url) in _TEXT for url in urls) or _has_reader_options(builder):
        return []
    if split in by_split:
        return list(map(_download, urls))
    if source.parser == "datasets":
        return []
    return _sliced({name: list(map(_download, by_split[name])) for name in names}, split, source)


def _sliced(files: dict[str, list[_Listed]], slices: str, source: Source) -> list[_Listed]:
    """Returns the parts of the splits' files that `slices` takes, as in train[:10%]+test."""
    reading = Reading(source, frozenset())
    counts = {
        name: [sum(1 for _ in read(DataFile(Path(file.path), file.name, file.format), reading)) for file in listed]
        for name, listed in files.items()
    }
    totals = {name: sum(sizes) for name, sizes in counts.items()}
    parts = []
    for wanted in ReadInstruction.from_spec(slices).to_absolute(totals):
        before = 0
        for file, count in zip(files[wanted.splitname], counts[wanted.splitname], strict=True):
            start = max(0, wanted.from_ - before)
            stop = min(count, wanted.to - before)
            if start < stop:
                parts.append(file._replace(start=start, stop=stop))
            before += count
    if not parts:
        raise DataError(source.path, f"has no rows in {slices}", "Give another split.")
    return parts


def _download(url: str) -> _Listed:
    location: Any = HfFileSystem().resolve_path(url)
    path = hf_hub_download(location.repo_id, location.path_in_repo, repo_type="dataset", revision=location.revision)
    return _Listed(path, f"{location.repo_id}/{location.path_in_repo}", format_of(url) or Format.AUTO)


def explain_hub_error(source: Source, error: Exception) -> FtcliError:
    """Returns the short error for an exception of `datasets` or of the Hub's client."""
    chain = causes(error)
    disk_error = full_disk(error)
    if disk_error:
        return RunError(f"{source.path} cannot be downloaded: {disk_error}.\n  Free some space, or set HF_HOME.")
    if any(isinstance(link, hub.GatedRepoError) for link in chain):
        return DataError(source.path, "is gated", "Accept its terms on huggingface.co, then run `hf auth login`.")
    if any(isinstance(link, hub.RevisionNotFoundError) for link in chain):
        return DataError(source.path, f"has no revision {source.revision}", "Give a branch, tag or commit.")
    refusal = status_behind(error)
    if refusal and refusal.http_status not in (401, 404):  # which the Hub gives for a data set that it does not show
        return RunError(refusal.message(f"{source.path} could not be fetched: the Hub"))
    if _is_unreachable(error):
        fix = "Check the network and HF_HUB_OFFLINE, or give local files."
        return RunError(f"{source.path} is not in the cache, and the Hub cannot be reached.\n  {fix}")
    if isinstance(error, FileNotFoundError):
        fix = "Check the spelling. For a private data set, run `hf auth login`."
        return DataError(source.path, "is not a file or folder, nor a data set that you can read on the Hub", fix)
    configs = re.search(r"(?:available configs|Available): \[(.*?)\]", str(error))
    if configs:
        cause = f"has no config named {source.config}" if source.config else "has several configs"
        return DataError(source.path, cause, f"Set config to one of {configs[1][:300]}.")
    return DataError(source.path, f"could not be loaded: {first_line(error)}", "Check its config and split.")
