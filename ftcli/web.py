"""Downloads files from web servers, or reads them in place. A file arrives whole and in one version."""

import gzip
import hashlib
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from ftcli.disk.staging import replacing
from ftcli.errors import first_line
from ftcli.http_client import TransientError, WebError, explained, retried, send

_BLOCK = 1 << 20  # bytes
_LONGEST_SKIP = 1 << 24  # bytes that a seek may read and discard, on a server that takes no ranges
_AS_STORED = {"Accept-Encoding": "identity"}  # ranges count encoded bytes, and compression may differ each time


def download(url: str, path: Path) -> dict[str, Any]:
    """Writes the file at `url` to `path`, whole or not at all. Returns its description, as `describe` does.

    It raises a WebError if the download fails, and an OSError if `path` cannot be written.
    """
    with WebFile(url) as file, replacing(path) as partial, partial.open("wb") as copy:
        copy.writelines(file.contents())
    return file.description


def describe(url: str) -> dict[str, Any]:
    """Returns a file's size, and the headers that tell its versions apart, under the names that fsspec gives them."""

    def ask(method: str) -> dict[str, Any]:
        with send(method, url, _AS_STORED) as response:
            return _description(response)

    with suppress(WebError):  # a signed URL is good for GET alone
        description = ask("HEAD")
        if description["size"] is not None:
            return description
    return retried(lambda: ask("GET"))


def _description(response: requests.Response) -> dict[str, Any]:
    headers = response.headers
    tags = {name: headers[name] for name in ("ETag", "Content-MD5", "Digest", "Last-Modified") if name in headers}
    return {"size": None if _encoding(response) else _size(response), **tags}


def _encoding(response: requests.Response) -> str:
    """Returns the compression of a response. Object stores also repeat stray words here, such as UTF-8."""
    names = re.findall(r"[\w-]+", response.headers.get("Content-Encoding", "").lower())
    return ", ".join(name for name in names if name in ("gzip", "x-gzip", "deflate", "br", "zstd", "compress"))


def _size(response: requests.Response) -> int | None:
    """Returns the whole file's size as it is sent, if the response gives it."""
    if response.status_code == 206:
        length = response.headers.get("Content-Range", "")  # such as "bytes 0-99/1234"
    elif response.raw.chunked:
        return None
    else:
        length = response.headers.get("Content-Length", "")
    size = length.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


class WebFile(io.RawIOBase):
    """Reads one version of a file, as the server sends it. After a break, it continues from the same byte."""

    _response: requests.Response | None = None
    _received: int  # the position of the response's next byte
    _range_end: float  # where the response stops, if it is a range

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0  # of the next byte that the caller gets
        self._hashed = 0  # how many of the file's first bytes are in the digest
        self._digest = hashlib.sha256()
        first = retried(lambda: send("GET", url, _AS_STORED))
        self._keep(first)
        self.description = _description(first)
        self._encoding = _encoding(first)
        self._size = _size(first)
        self._version = _version(first)
        self._is_version_strong = _is_strong(first)
        self._least_size = 0  # a file of unknown size that ends before this was cut short
        if self._size is None and not first.raw.chunked:  # nothing in this response would show that it was cut short
            with suppress(WebError), send("HEAD", url, _AS_STORED) as head:
                if _encoding(head) == self._encoding:
                    self._least_size = _size(head) or 0

    def contents(self) -> Iterator[bytes]:
        """Yields the whole decoded file, a block at a time."""
        file = self.decoded()
        try:
            while block := file.read(_BLOCK):
                yield block
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise WebError(self._url, f"sent damaged gzip data: {first_line(error)}", "Try again.") from error

    def decoded(self) -> io.RawIOBase | gzip.GzipFile:
        """Returns the file without its content encoding, which some servers apply even when asked for none."""
        is_gzip = self._encoding in ("gzip", "x-gzip")
        if not self._encoding or (is_gzip and urlsplit(self._url).path.endswith((".gz", ".tgz"))):
            return self
        if not is_gzip:
            raise WebError(self._url, f"sends the file in the encoding {self._encoding}", "Download it yourself.")
        return gzip.GzipFile(fileobj=io.BufferedReader(self), mode="rb")

    def close(self) -> None:
        self._disconnect()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._size is None:
            self.read(_BLOCK)  # the server has not said where the end is
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not len(buffer) or (self._size is not None and self._position >= self._size):
            return 0
        block = retried(lambda: self._read(len(buffer)))  # each read gains bytes, so each has all the retries
        if not self._is_version_strong and self._position == self._hashed:
            self._digest.update(block)
            self._hashed += len(block)
        self._position += len(block)
        buffer[: len(block)] = block
        return len(block)

    def _read(self, count: int) -> bytes:
        """Returns up to `count` bytes from the present position, reconnecting if need be. It tries once."""
        try:
            is_near = 0 <= self._position - self._received <= _BLOCK
            # A forked worker must not read from its parent's connection.
            is_open = self._response is not None and self._process_id == os.getpid()
            if not is_near:
                self._reconnect(wanted=count)
            elif not is_open or self._position >= self._range_end:
                self._reconnect()
            for _ in self._blocks_until(self._position):
                pass
            return self._receive(count)
        except WebError:
            self._disconnect()
            self._received = self._position  # a break while skipping must not make the next try look like a seek
            raise

    def _reconnect(self, wanted: int | None = None) -> None:
        """Asks for the rest of the file, or after a seek for the `wanted` bytes, since another seek may follow.

        Without a strong version, it reads the file's start again, and compares that with what it has read.
        """
        self._disconnect()
        compares_start = not self._is_version_strong and self._position == self._hashed
        start = 0 if compares_start else self._position
        response = self._request(start, wanted)
        self._keep(response, start)
        is_resized = self._size is not None and _size(response) not in (None, self._size)
        if is_resized or _version(response) != self._version or _encoding(response) != self._encoding:
            raise self._changed()
        self._size = self._size or _size(response)
        if not self._received <= start < self._range_end:
            raise WebError(self._url, "sent another range than was asked for", "Download it yourself.")
        if wanted and start - self._received > _LONGEST_SKIP:
            raise WebError(
                self._url,
                "does not support HTTP range requests, which streaming this format needs",
                "Remove streaming.",
            )
        if compares_start:
            digest = hashlib.sha256()
            for block in self._blocks_until(self._position):
                digest.update(block)
            if digest.digest() != self._digest.digest():
                raise self._changed()

    def _request(self, start: int, wanted: int | None) -> requests.Response:
        """Asks for the file from byte `start`: to its end, or for at least `wanted` bytes."""
        headers = dict(_AS_STORED)
        if start:
            end = self._size
            if end and wanted:
                end = min(end, start + max(wanted, _BLOCK))
            headers["Range"] = f"bytes={start}-{end - 1}" if end else f"bytes={start}-"
        try:
            return send("GET", self._url, headers)
        except WebError as error:
            if error.http_status == 416:  # the file no longer reaches this far
                raise self._changed() from error
            raise

    def _blocks_until(self, position: int) -> Iterator[bytes]:
        """Yields the response's bytes up to that position in the file."""
        while self._received < position:
            block = self._receive(min(_BLOCK, position - self._received))
            if not block:
                raise self._changed()
            yield block

    def _receive(self, count: int) -> bytes:
        """Returns the response's next bytes, as soon as there are any. They are empty only at the file's end."""
        assert self._response is not None
        with explained(self._url):
            block: bytes = self._response.raw.read1(count, decode_content=False)
        self._received += len(block)
        if not block and self._received < max(self._size or self._least_size, self._position):
            raise TransientError(self._url, f"ended the file early, after {self._received:,} bytes", "Try again.")
        if not block:
            self._size = self._received
        return block

    def _keep(self, response: requests.Response, start: int = 0) -> None:
        """Makes `response` the source of the next bytes. `start` is the first byte that was asked for."""
        self._response = response
        self._process_id = os.getpid()
        self._received = 0
        self._range_end = math.inf
        bounds = re.match(r"bytes (\d+)-(\d+)", response.headers.get("Content-Range", ""))
        if bounds:
            self._received = int(bounds[1])
            self._range_end = int(bounds[2]) + 1
        elif response.status_code == 206:
            self._received = start
            self._range_end = start + (response.raw.length_remaining or math.inf)

    def _disconnect(self) -> None:
        if self._response is not None and self._process_id == os.getpid():
            self._response.close()
        self._response = None

    def _changed(self) -> WebError:
        return WebError(self._url, "changed the file while it was being read", "Try again once it no longer changes.")


def _version(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _is_strong(response: requests.Response) -> bool:
    """Returns whether an equal version proves equal bytes. A file may be written twice within the present second."""
    version = _version(response)
    return bool(version) and not version.startswith("W/") and version != response.headers.get("Date")
