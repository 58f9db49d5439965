"""Finds the files behind a URL. They are copied into the cache and read from there, unless they stream.

ftcli.web fetches from web servers, and fsspec from every other kind of store.
"""

import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.registry import known_implementations

from ftcli.data.locations import fetch_failure, is_on_web
from ftcli.data.records import DataError
from ftcli.data.sources.files import Found
from ftcli.data.sources.local import data_file, find_local, in_folder
from ftcli.data.sources.remote import content_tag
from ftcli.disk import cache
from ftcli.disk.manifest import checksum
from ftcli.disk.staging import replacing
from ftcli.errors import RunError, first_line
from ftcli.masking import MASK, masked
from ftcli.recipe.data import Source

Description = dict[str, Any]  # of a remote file, as fsspec's `info` gives it


def require_package(source: Source) -> None:
    """Raises unless fsspec knows the URL's protocol, and has the package for it."""
    if is_on_web(source.path):
        return
    protocol = source.path.partition("://")[0]
    if protocol not in fsspec.available_protocols():
        raise DataError(source.name, f"{protocol}:// is not a kind of URL that fsspec knows", "Correct it.")
    package = known_implementations.get(protocol, {"class": "fsspec"})["class"].partition(".")[0]
    if find_spec(package) is None:
        raise DataError(source.name, f"needs {package}, which is not installed", f"Run pip install {package}.")


def find_url(source: Source, evaluation: bool) -> Found:
    """Returns the files behind a URL, after copying them into the cache unless the source streams."""
    require_package(source)
    shown = source.name
    if MASK in source.path:
        return _fetched_earlier(source)
    try:
        if is_on_web(source.path):
            return _fetch_from_web(source)
        return _fetch(source, evaluation)
    except ImportError as error:
        raise DataError(shown, "needs a package that is not installed", first_line(error)) from error
    except Exception as error:  # each file system has its own exceptions
        failure = fetch_failure(error)
        if not failure:
            raise
        if failure.is_input_fault:
            raise DataError(shown, failure.cause, failure.fix) from error
        raise RunError(f"{shown} could not be fetched: {failure.cause}.\n  {failure.fix}") from error


def _fetched_earlier(source: Source) -> Found:
    """Returns the copy that training left in the cache, for a URL whose secrets a run has masked."""
    copy = _cache_path(source.path)
    if not copy.is_file():
        fix = "Give the whole URL with --data, or fetch it again with `ftcli preprocess RECIPE`."
        raise DataError(source.name, "needs a password or token, which a run does not keep", fix)
    return Found([data_file(copy, _file_name(source.path), source)])


def _file_name(url: str) -> str:
    return unquote(url.partition("?")[0]).rpartition("/")[2]


def _cache_path(url: str) -> Path:
    return cache.entry("url", url) / "file"


def _fetch_from_web(source: Source) -> Found:
    url = source.path
    file = data_file(Path(masked(url)), _file_name(url), source)
    if source.streaming:
        file.remote = url, url
    else:
        file.path = _downloaded(url)
        _link_masked(url, file.path)
    return Found([file])


def _fetch(source: Source, evaluation: bool) -> Found:
    """Returns the files of a folder, a glob or a single path in one of fsspec's file systems."""
    address = _with_local_archive(source)
    archive = address.partition("::")[2]
    system, path = fsspec.url_to_fs(address)
    # isdir would take a failure of the store for a no.
    if "*" not in path and system.info(path)["type"] == "directory":
        root = path.rstrip("/") + "/"
        names = [name.removeprefix(root) for name in system.find(path) if "/." not in name[len(root) - 1 :]]
        if {"state.json", "dataset_dict.json"}.intersection(names):
            if source.streaming:
                raise DataError(source.name, "is a saved data set", "To stream it, give a glob of its .arrow files.")
            folder = cache.entry("url", source.path) / root.split("/")[-2]
            for name in names:
                _copy(system, root + name, folder / name)
            return find_local(source.model_copy(update={"path": str(folder)}), evaluation)
        found = in_folder(Path(), names, source, evaluation)
        paths = [root + file.name for file in found.files]
    else:
        paths = sorted(system.glob(path)) if "*" in path else [path]
        if not paths:
            raise FileNotFoundError(path)
        found = Found([data_file(Path(), _file_name(remote), source) for remote in paths])
    for file, remote in zip(found.files, paths, strict=True):
        file.path = _cache_path(system.unstrip_protocol(remote) + archive)
        if source.streaming:
            file.path = Path(masked(remote))
            file.remote = source.path, remote
        else:
            _copy(system, remote, file.path)
    if paths == [path] and not source.streaming:
        _link_masked(source.path, found.files[0].path)
    return found


def _with_local_archive(source: Source) -> str:
    """Returns the source's URL. In a chain such as zip://a.csv::https://host/a.zip, a copy replaces the web's file."""
    member, _, archive = source.path.partition("::")
    if not is_on_web(archive):
        return source.path
    if source.streaming:
        raise DataError(source.name, "is in an archive on the web, which must be downloaded", "Remove streaming.")
    return f"{member}::{_downloaded(archive)}"


def _downloaded(url: str) -> Path:
    """Returns the cache's copy of a file on the web, once it is current."""
    from ftcli import web

    copy = _cache_path(url)
    _refresh(copy, partial(web.describe, url), partial(web.download, url))
    return copy


def _link_masked(url: str, copy: Path) -> None:
    """Lets the URL as a run stores it, without its secrets, lead to the copy."""
    if masked(url) == url:
        return
    link = _cache_path(masked(url))
    with cache.locked(link):
        link.unlink(missing_ok=True)
        link.symlink_to(copy)


def _copy(system: Any, remote: str, local: Path) -> None:
    """Makes `local` a current copy of a file in one of fsspec's file systems."""
    info = system.info(remote)

    def download(path: Path) -> Any:
        with system.open(remote, "rb") as origin, replacing(path) as staged, staged.open("wb") as copy:
            shutil.copyfileobj(origin, copy, 1 << 22)
        return info

    _refresh(local, lambda: info, download)


def _refresh(local: Path, describe: Callable[[], Description], download: Callable[[Path], Description]) -> None:
    """Downloads the file, unless the copy is intact and has the file's content tag. Without a tag, it always does."""
    tag_file = local.with_name(f".{local.name}.tag")
    with cache.locked(local):
        tag = ""
        if local.exists() and tag_file.exists():
            tag = content_tag(describe())
        if tag and tag_file.read_text() == f"{tag} {checksum(local)}":
            return
        tag_file.unlink(missing_ok=True)
        tag = content_tag(download(local))
        tag_file.write_text(f"{tag} {checksum(local)}")
