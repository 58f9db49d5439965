"""Reads a remote file a block at a time, without downloading it."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import fsspec

from ftcli.data.locations import fetch_failure, is_on_web
from ftcli.errors import RunError

# What stores call a file's content hash.
_TAGS = ("ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "blob_id")
_TIMES = ("Last-Modified", "LastModified", "mtime", "updated", "created")


def content_tag(info: dict[str, Any]) -> str:
    """Returns the hash that a file system's `info` has for a file's contents. It is empty if there is none."""
    return "".join(str(info.get(name) or "") for name in _TAGS)


def remote_version(url: str, path: str, name: str) -> str:
    """Returns the file's size with its content hash. Where its server gives none, the time of writing stands in."""
    from ftcli import web

    with _explained(name):
        info = web.describe(url) if is_on_web(url) else fsspec.url_to_fs(url)[0].info(path)
    written = next(filter(None, map(info.get, _TIMES)), "")
    return f"{info.get('size')} {content_tag(info) or written}"


class RemoteFile(io.RawIOBase):
    """Reads a remote file. Its failures are the network's, and must not be taken for faults in the data."""

    def __init__(self, url: str, path: str, name: str) -> None:
        """Opens the file at `path`. `url` says which file system that is in, with any host and login."""
        from ftcli.web import WebFile

        self._name = name
        self._opened = ExitStack()
        with _explained(name):
            if is_on_web(url):
                self._file: Any = self._opened.enter_context(WebFile(url)).decoded()
            else:
                self._file = self._opened.enter_context(fsspec.url_to_fs(url)[0].open(path, "rb"))

    def close(self) -> None:
        self._opened.close()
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
    """Turns a failure of the network or the file system into a RunError."""
    try:
        yield
    except Exception as error:  # each file system has its own exceptions
        failure = fetch_failure(error)
        if not failure:
            raise
        cause = f"{name} could not be streamed: {failure.clause}"
        raise RunError(f"{cause}.\n  {failure.fix} The same command resumes.") from error
