"""Writing so that a kill, a power cut or a full disk leaves the old thing or the new one, never half of either."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL, DISCARDED = ".partial", ".discarded"


def write_text(path: Path, text: str, foreign: bool = False) -> None:
    with replacing(path, foreign) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path, foreign: bool = False) -> Iterator[Path]:
    """Yields a name beside `path` to make a file or folder under; it takes `path`'s place once it is on the disk.

    In a `foreign` folder, where any fixed name could be the user's, the names are random.
    """
    tag = f".{secrets.token_hex(4)}" * foreign
    partial = path.with_name(path.name + tag + PARTIAL)
    _delete(partial)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            _sync(written)
        old = _set_aside(path, tag) if partial.is_dir() else None  # only a file can be renamed over another
        partial.replace(path)
        _sync(path.parent)
        if old:
            _delete(old)
    finally:
        _delete(partial)


def remove(path: Path) -> None:
    """It vanishes at once, however long deleting takes."""
    _delete(_set_aside(path))


def remove_leftovers(path: Path) -> None:
    """What a killed `replacing` or `remove` left of `path`."""
    for suffix in (PARTIAL, DISCARDED):
        _delete(path.with_name(path.name + suffix))


def _set_aside(path: Path, tag: str = "") -> Path:
    aside = path.with_name(path.name + tag + DISCARDED)
    _delete(aside)
    if os.path.lexists(path):
        path.rename(aside)
    return aside


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
