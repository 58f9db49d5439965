"""Keeps finished work in a file as it is done, so that a command that is killed or fails does not do it twice.

Each result is one line of JSON under the digest of all that it depends on. So a command with other settings finds
nothing to reuse, and a line that a kill has cut short is only a result that is missing.
"""

import json
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.disk.fingerprint import value_digest
from ftcli.errors import InputError, RunError

_HEADER = b"# The finished work of an ftcli command that has not ended. Delete this file to start again."


class Journal:
    """Holds results by their keys. Threads may share it. Without a path, it keeps nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._earlier: dict[str, Any] = {}  # what earlier commands finished
        if path and path.exists():
            self._read(path)

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            if not _HEADER.startswith(file.readline().rstrip(b"\n")):
                raise InputError(
                    f"{path} already exists, and ftcli did not write it.\n  Move it, or choose another file."
                )
            for line in file:
                checksum, _, text = line.rstrip(b"\n").partition(b" ")
                with suppress(ValueError):
                    if int(checksum) == zlib.crc32(text):
                        digest, value = json.loads(text)
                        self._earlier[digest] = value

    @property
    def exists(self) -> bool:
        """Returns whether its file holds any work."""
        return bool(self.path and self.path.exists())

    @property
    def has_earlier_work(self) -> bool:
        return bool(self._earlier)

    def get(self, key: object) -> Any:
        """Returns the result that an earlier command finished for this key, or None."""
        return self._earlier.get(value_digest(key)) if self._earlier else None

    def put(self, key: object, value: object) -> None:
        """Adds a result, which is in the file when this returns."""
        if not self.path:
            return
        text = json.dumps([value_digest(key), value]).encode()
        try:
            with self._lock, self.path.open("ab") as file:
                header = b"" if file.tell() else _HEADER
                # A line opens with its line break, since the line before may have been cut short.
                file.write(b"%s\n%d %s" % (header, zlib.crc32(text), text))
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}.\n  Free some space.") from error

    def remove(self) -> None:
        """Deletes the file, once the command's result is safe."""
        if self.path:
            self.path.unlink(missing_ok=True)
        self.path = None
