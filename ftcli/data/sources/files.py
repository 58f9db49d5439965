"""Defines what every reader is given: a file, and the options for reading it."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ftcli.data.records import DataError
from ftcli.disk.fingerprint import file_digest, joined_digest
from ftcli.errors import first_line
from ftcli.recipe.data import Format, Source

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}


@dataclass
class DataFile:
    """A file of rows, which may be compressed."""

    path: Path
    name: str  # as messages give it
    format: Format
    rows: tuple[int, int | None] = (0, None)  # the part of it that a slice of a Hub split takes
    remote: tuple[str, str] | None = None  # if it is streamed from where it lies: its source's URL, and its path there
    _reader: io.BufferedReader | None = field(default=None, init=False)  # the last that was opened, while it is open

    @property
    def size(self) -> int:
        """Returns the size in bytes, or 0 if the file is remote."""
        return 0 if self.remote else self.path.stat().st_size

    def version(self) -> str:
        """Returns a text that changes when the file is written: its size, with its time or its server's tags."""
        if self.remote:
            from ftcli.data.sources.remote import remote_version

            return remote_version(*self.remote, self.name)
        with self._explained():
            status = self.path.stat()
        return f"{status.st_size} {status.st_mtime_ns}"

    def share_read(self) -> float:
        """Returns the fraction of the open file that has been read, or 1 if it is closed or remote."""
        if self._reader and self.size:
            return self._reader.tell() / self.size
        return 1.0

    def digest(self) -> str:
        """Returns a digest of the file's contents, and of which of its rows are taken."""
        with self._explained():
            whole = file_digest(self.path)
        if self.rows == (0, None):
            return whole
        return joined_digest([whole, str(self.rows)])

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file for reading bytes. It is decompressed if its first bytes show that it is compressed."""
        with self._explained(), self._raw() as raw:
            start = raw.peek(8)
            opener = next((opener for mark, opener in _COMPRESSIONS.items() if re.match(mark, start)), None)
            self._reader = raw
            try:
                yield opener(raw) if opener else raw
            finally:
                if self._reader is raw:
                    self._reader = None

    def _raw(self) -> io.BufferedReader:
        if not self.remote:
            return self.path.open("rb")
        from ftcli.data.sources.remote import RemoteFile

        return io.BufferedReader(RemoteFile(*self.remote, self.name))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns a failure to read or decompress the file into a DataError."""
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise DataError(self.name, f"cannot be read: {first_line(error)}", "Check its permissions.") from error
            raise self.damaged(error) from error

    def damaged(self, error: Exception) -> DataError:
        """Returns the error for a file that its reader could not make sense of."""
        fix = "Fetch or save it again, or say what it is, as in {path: ..., format: csv}."
        return DataError(self.name, f"is damaged, or is not a {self.format} file ({first_line(error)})", fix)


@dataclass
class Found:
    """A source's files in order, with what was learnt in finding them."""

    files: list[DataFile]
    options: set[str] = field(default_factory=set)  # the source's keys that took effect in finding them
    split: str | None = None
    revision: str | None = None  # a Hub data set's commit
    warnings: list[str] = field(default_factory=list)


@dataclass
class Reading:
    """The options for reading a source, and the warnings that its reader has gathered."""

    source: Source
    wanted: frozenset[str]  # the loose names of the columns that may be used; they show which row is the header
    warnings: list[str] = field(default_factory=list)
    share_read: Callable[[], float] = lambda: 0.0
