"""A file that is read where it lies, through fsspec, a block at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from ftcli.errors import RunError


class RemoteFile(io.RawIOBase):
    """Its failures are the network's, and must not be taken for faults in the data."""

    _file: Any = None

    def __init__(self, url: str, path: str, name: str) -> None:
        """`url` says which file system, with any host and login."""
        self._name = name
        with self._explained():
            self._file = fsspec.url_to_fs(url)[0].open(path, "rb")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._explained():
            return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        with self._explained():
            return int(self._file.readinto(buffer))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has its own, whose words may hold a signed URL
            fix = "Check the network and your credentials, and that the server takes ranges. The same command resumes."
            raise RunError(f"{self._name} could not be streamed ({type(error).__name__}).\n  {fix}") from error
