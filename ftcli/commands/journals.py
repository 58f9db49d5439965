"""Gives a command its journal of finished answers, and tells the user when that is kept or reused."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ftcli.disk import cache
from ftcli.disk.journal import Journal
from ftcli.observer import Observer


@contextmanager
def keeping_work(output: Path | None, command: object, observer: Observer) -> Iterator[Journal]:
    """Yields the journal beside `output`, or else in the cache, under the `command`. It is deleted on success.

    A server may have another model behind the same name later, so its answers are kept no longer than that.
    """
    folder = cache.entry("answers", command)
    if output:
        path = output.with_name(f"{output.name}.progress")
    else:
        path = folder / "progress"
        with cache.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(path)
    if journal.exists:
        observer.note(f"Resuming with the answers in {path}. If a server's model has changed, delete that file")
    try:
        yield journal
        journal.remove()
    finally:
        if journal.exists:
            observer.note(
                f"The finished answers are kept in {path}, so running the same command again continues from there"
            )
        with suppress(OSError):  # it stays if it holds the journal
            folder.rmdir()
