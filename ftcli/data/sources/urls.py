"""Files behind a URL, through fsspec. They are copied into the cache and read from there, unless they stream."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.registry import known_implementations

from ftcli.data.records import DataError
from ftcli.data.sources.files import Found
from ftcli.data.sources.local import data_file, find_local, in_folder
from ftcli.data.sources.remote import content_tag
from ftcli.disk import cache
from ftcli.disk.manifest import checksum
from ftcli.errors import FtcliError, RunError, first_line
from ftcli.masking import MASK, masked
from ftcli.recipe.data import Source


def require_package(source: Source) -> None:
    """Raises unless fsspec knows the URL's protocol, and has the package for it."""
    protocol = source.path.partition("://")[0]
    if protocol not in fsspec.available_protocols():
        raise DataError(source.name, f"{protocol}:// is not a kind of URL that fsspec knows", "Correct it.")
    package = known_implementations.get(protocol, {"class": "fsspec"})["class"].partition(".")[0]
    if find_spec(package) is None:
        raise DataError(source.name, f"needs {package}, which is not installed", f"Run pip install {package}.")


def find_url(source: Source, evaluation: bool) -> Found:
    """Copies the files behind a URL into the cache."""
    require_package(source)
    shown = source.name
    if MASK in source.path:
        return _fetched_earlier(source)
    try:
        return _fetch(source, evaluation)
    except FtcliError:
        raise
    except ImportError as error:
        raise DataError(shown, "needs a package that is not installed", first_line(error)) from error
    except Exception as error:  # each file system has its own
        unreachable = isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)
        if isinstance(error, FileNotFoundError | PermissionError) and not unreachable:
            raise DataError(shown, "does not exist, or may not be read", "Check it and your credentials.") from error
        cause = f"{shown} could not be fetched ({type(error.__cause__ or error).__name__})."
        raise RunError(f"{cause}\n  Check the network and your credentials; --debug says more.") from error


def _fetched_earlier(source: Source) -> Found:
    """A run keeps no credentials, so it goes by the copy that training left in the cache."""
    if not (copy := cache.entry("url", source.path) / "file").is_file():
        fix = "Give the whole URL with --data, or fetch it again with `ftcli preprocess RECIPE`."
        raise DataError(source.name, "needs a password or token, which a run does not keep", fix)
    return Found([data_file(copy, _file_name(source.path), source)])


def _file_name(url: str) -> str:
    return unquote(url.partition("?")[0]).rpartition("/")[2]


def _fetch(source: Source, evaluation: bool) -> Found:
    system, path = fsspec.url_to_fs(source.path)
    on_web = source.path.startswith(("http://", "https://"))  # where ? starts a query, and any page is a folder
    if not on_web and system.isdir(path):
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
        paths = sorted(system.glob(path)) if "*" in path and not on_web else [path]
        if not paths:
            raise FileNotFoundError(path)
        found = Found([data_file(Path(), _file_name(one), source) for one in paths])
    for file, remote in zip(found.files, paths, strict=True):
        file.path = cache.entry("url", system.unstrip_protocol(remote)) / "file"
        if source.streaming:
            file.path = Path(masked(remote))
            file.remote = source.path, remote
        else:
            _copy(system, remote, file.path)
    if paths == [path] and not source.streaming and (stored := masked(source.path)) != source.path:
        with cache.locked(link := cache.entry("url", stored) / "file"):
            link.unlink(missing_ok=True)
            link.symlink_to(found.files[0].path)
    return found


def _copy(system: Any, remote: str, local: Path) -> None:
    tag = content_tag(system.info(remote))  # without one, a copy is never taken for current
    noted = local.with_name(f".{local.name}.tag")
    with cache.locked(local):
        if tag and local.exists() and noted.exists() and noted.read_text() == f"{tag} {checksum(local)}":
            return
        noted.unlink(missing_ok=True)
        partial = local.with_name(f".{local.name}.partial")
        with system.open(remote, "rb", **_streaming(remote)) as origin, partial.open("wb") as copy:
            shutil.copyfileobj(origin, copy, 1 << 22)
        partial.replace(local)
        noted.write_text(f"{tag} {checksum(local)}")


def _streaming(remote: str) -> dict[str, int]:
    return {"block_size": 0} if remote.startswith(("http://", "https://")) else {}  # not every server has ranges
