"""A file that is read where it lies, through fsspec, a block at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from ftcli.errors import RunError

# What stores call a file's content hash.
_TAGS = ("ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "blob_id")
_TIMES = ("Last-Modified", "LastModified", "mtime", "updated", "created")


def content_tag(info: dict[str, Any]) -> str:
    """Returns the hash that a file system's `info` has for a file's contents. It is empty if there is none."""
    return "".join(str(info.get(name) or "") for name in _TAGS)


def remote_version(url: str, path: str, name: str) -> str:
    """Returns the file's size with its content hash. Where its server gives none, the time of writing stands in."""
    with _explained(name):
        info = fsspec.url_to_fs(url)[0].info(path)
    written = next(filter(None, map(info.get, _TIMES)), "")
    return f"{info.get('size')} {content_tag(info) or written}"


class RemoteFile(io.RawIOBase):
    """Reads a remote file. Its failures are the network's, and must not be taken for faults in the data."""

    _file: Any = None

    def __init__(self, url: str, path: str, name: str) -> None:
        """`url` says which file system, with any host and login."""
        self._name = name
        with _explained(name):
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
        with _explained(self._name):
            return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        with _explained(self._name):
            count = int(self._file.readinto(buffer))
        size = getattr(self._file, "size", None) or 0
        if len(buffer) and not count and self.tell() < size:
            cause = f"{self._name} ended after {self.tell():,} of its {size:,} bytes."
            raise RunError(f"{cause}\n  Check that it has not changed. The same command resumes.")
        return count


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system has its own, whose words may hold a signed URL
        fix = "Check the network and your credentials, and that the server takes ranges. The same command resumes."
        raise RunError(f"{name} could not be streamed ({type(error).__name__}).\n  {fix}") from error
