"""Writes files and folders so that a kill, a power cut or a full disk leaves the old or the new, never half of either.

Each is made under a hidden, random name, which cannot be one of the user's, and then renamed.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ftcli.errors import InputError

_LOCK = ".ftcli-lock"
_STAGED = re.compile(r"\.(.*)\.ftcli-[0-9a-f]{16}")


def is_staged(name: str) -> bool:
    """Returns whether a file or folder of this name is work in progress, or was left by a killed command."""
    return bool(_STAGED.fullmatch(name)) or name.endswith(_LOCK)


def acquire_lock(path: Path, patience: float, refusal: str) -> AbstractContextManager[object]:
    """Takes the lock file at `path` now, and returns the context that releases it. So does the end of the process.

    If another process holds it for `patience` seconds, this raises an InputError with the message `refusal`.
    """
    try:
        return FileLock(path, timeout=patience).acquire()
    except Timeout as error:
        raise InputError(refusal) from error


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Holds an output against other commands, from the check that it is free until it is written.

    A second command is refused. The system releases the lock however the process ends.
    """
    target = path.resolve()
    # The lock lies beside the output, or within it if that is a mount point whose parent cannot be written.
    writable = (home for home in (target.parent, target) if home.is_dir() and os.access(home, os.W_OK))
    lock_path = next(writable, target.parent) / f".{target.name[:100]}{_LOCK}"
    refusal = f"Another command is writing {path}.\n  Wait for it, or choose another --output."
    try:
        lock = acquire_lock(lock_path, 0, refusal)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.\n  Choose another --output.") from error
    with lock:
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


@contextmanager
def staged(path: Path, inside: bool = False) -> Iterator[Path]:
    """Yields an unused temporary path beside `path`, or `inside` it. Whatever is still there at the end is deleted."""
    home = path if inside else path.parent
    remove_leftovers(home, path.name[:100])
    partial = home / f".{path.name[:100]}.ftcli-{secrets.token_hex(8)}"
    try:
        yield partial
    finally:
        _delete(partial)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty temporary folder on the same disk as `path`, which may be a mount point. See `move_in`."""
    with staged(path, inside=path.is_dir()) as partial:
        partial.mkdir(parents=True)
        yield partial


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which takes the place of any file at `path` once it is whole.

    Another hard link to the old file keeps its contents.
    """
    with staged(path) as partial:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)


def write_file(path: Path, content: str | bytes) -> None:
    """Writes a file atomically, and replaces any file that is there."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def flush(partial: Path) -> None:
    """Syncs a staged folder's files to the disk, and gives them the permissions that the umask gives."""
    mode = partial.stat().st_mode & 0o666  # safetensors would leave them to their owner alone
    for path in (*partial.rglob("*"), partial):
        if path.is_file() and path.stat().st_mode & 0o777 != mode:
            path.chmod(mode)
        _sync(path)


def move_in(partial: Path, path: Path) -> None:
    """Renames a staged folder to `path`. If that exists, it gets the files one by one, in the order of their names."""
    if not path.exists():
        partial.rename(path)
        _sync(path.parent)
        return
    for name in sorted(files_in(partial)):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(path / name)
    _sync(path)


def files_in(folder: Path) -> list[str]:
    """Returns the relative path of each file under a folder, but for staged work. A link counts as a file."""
    if not folder.is_dir():
        return []
    names = []
    for entry in os.scandir(folder):
        if is_staged(entry.name) or entry.name == "lost+found":
            continue
        if entry.is_dir(follow_symlinks=False):
            names += [f"{entry.name}/{name}" for name in files_in(Path(entry))]
        else:
            names.append(entry.name)
    return names


def json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. It is empty if the file is missing, damaged or holds anything else."""
    with suppress(OSError, ValueError):
        value = json.loads(path.read_bytes())
        if isinstance(value, dict):
            return value
    return {}


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """Deletes what killed commands had staged in `folder`: for `name`, or for anything."""
    for path in folder.glob(".*.ftcli-*"):
        match = _STAGED.fullmatch(path.name)
        if match and name in (None, match[1]):
            _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
