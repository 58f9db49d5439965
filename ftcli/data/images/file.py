"""Represents an image that a row names or holds as a local file, which is identified by its contents."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ftcli.data.locations import fetch_failure, is_on_web
from ftcli.disk import cache
from ftcli.disk.staging import write_file

MAX_BYTES = 200 * 10**6  # of one image's file


class ImageError(Exception):
    """An image cannot be used. The arguments are the cause and the fix."""


@dataclass(frozen=True)
class ImageFile:
    """An image's local file. An image that came as bytes or from a URL has its file in the cache."""

    path: Path
    name: str  # as messages give it
    url: str = ""  # to download it from, if it is not there yet
    known_digest: str = ""

    @cached_property
    def digest(self) -> str:
        """Returns the SHA-256 of the contents, as they were when they were first read."""
        return self.known_digest or hashlib.sha256(self._contents()).hexdigest()

    def read(self) -> bytes:
        """Returns the file's contents. Raises an ImageError if they no longer match `digest`."""
        contents = self._contents()
        if hashlib.sha256(contents).hexdigest() != self.digest:
            raise ImageError(f"the image {self.name} has changed since it was tokenised", "Put it back.")
        return contents

    def _contents(self) -> bytes:
        if self.url and not self.path.is_file():
            self._download()
        try:
            with self.path.open("rb") as file:
                return self._within_limit(_blocks(file))
        except OSError as error:
            raise ImageError(f"the image {self.name} cannot be read ({error.strerror})", "Check the file.") from error

    def _download(self) -> None:
        try:
            with closing(_fetched_blocks(self.url)) as blocks:
                contents = self._within_limit(blocks)
        except ImageError:
            raise
        except Exception as error:  # each file system has its own exceptions
            failure = fetch_failure(error)
            if not failure:
                raise
            raise ImageError(f"the image {self.name} could not be fetched: {failure.clause}", failure.fix) from error
        _write_to_cache(self.path, contents)

    def _within_limit(self, blocks: Iterable[bytes]) -> bytes:
        contents = bytearray()
        for block in blocks:
            contents += block
            if len(contents) > MAX_BYTES:
                raise ImageError(f"the image {self.name} is over the limit of {MAX_BYTES // 10**6} MB", "Shrink it.")
        return bytes(contents)


def _blocks(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read, 1 << 22), b"")


def _fetched_blocks(url: str) -> Generator[bytes, None, None]:
    if is_on_web(url):
        from ftcli.web import WebFile

        with WebFile(url) as web_file:
            yield from web_file.contents()
    else:
        import fsspec

        system, path = fsspec.url_to_fs(url)
        with system.open(path, "rb") as file:
            yield from _blocks(file)


def images_folder(data_file: Path | None) -> Path:
    """Returns the cache's folder for the images that a data file holds as bytes, or names by URL."""
    return cache.entry("images", str(data_file))


def in_cache(contents: bytes, name: str, data_file: Path | None = None) -> ImageFile:
    """Writes an image's bytes to the cache, and returns that file. `name` is what messages will call it."""
    digest = hashlib.sha256(contents).hexdigest()
    path = images_folder(data_file) / digest
    _write_to_cache(path, contents)
    return ImageFile(path, name, known_digest=digest)


def _write_to_cache(path: Path, contents: bytes) -> None:
    if path.is_file() and path.read_bytes() == contents:
        return
    with cache.locked(path.parent), cache.writing(path.parent):  # other ranks and workers may have the same image
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, contents)
