"""Manages ftcli's cache folder. An entry is complete or invisible, and only one process at a time builds it."""

import hashlib
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ftcli.errors import RunError

VARIABLE = "FTCLI_CACHE"
KEPT_DAYS = 30
_ENTRY_NAME = re.compile(r"(answers|tokens|url|hub|rows|images|converter|race|teacher)-[0-9a-f]{32}.*")


def cache_root() -> Path:
    """Returns the folder of ftcli's cache."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ftcli")
    return Path(os.environ.get(VARIABLE) or usual).expanduser().absolute()


def entry(kind: str, identity: object) -> Path:
    """Returns the path of the cache entry for `identity`, which may not exist yet, and marks the entry as used."""
    path = cache_root() / f"{kind}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}"
    with suppress(OSError):
        os.utime(path)
    return path


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds a cache entry's lock. If another process has it, this calls `on_wait` and then waits.

    The system releases the lock however the process ends.
    """
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def building(path: Path) -> Iterator[Path]:
    """Yields a folder that becomes `path` once it is whole. The caller holds the lock."""
    partial = path.with_name(f"{path.name}.{socket.gethostname()}.partial")  # a lock may not reach other machines
    _evict(path.parent)
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(path, ignore_errors=True)  # it is there only if it is damaged
    try:
        with writing(path):
            partial.mkdir()
            yield partial
            if not path.exists():
                partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write this cache entry into a RunError that says what to do."""
    try:
        yield
    except OSError as error:
        fix = f"Free some space, or set {VARIABLE} to another folder."
        raise RunError(f"Cannot write the cache in {path.parent}: {error.strerror}.\n  {fix}") from error


def _evict(folder: Path) -> None:
    """Deletes the entries that have not been used for KEPT_DAYS."""
    for path in folder.iterdir():
        with suppress(OSError):
            if _ENTRY_NAME.fullmatch(path.name) and time.time() - path.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(path)
                path.with_name(f".{path.name}.lock").unlink()
