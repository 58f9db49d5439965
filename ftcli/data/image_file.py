"""An image that a row names or holds, as a file that is known by its contents."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ftcli.disk import cache
from ftcli.disk.staging import write_file
from ftcli.errors import first_line

MAX_BYTES = 200 * 10**6  # of one image's file


class ImageError(Exception):
    """An image cannot be used. The arguments are the cause and the fix."""


@dataclass(frozen=True)
class ImageFile:
    """A local file. An image that came as bytes or from a URL has one in the cache."""

    path: Path
    name: str  # as messages give it
    url: str = ""  # to download it from, if it is not there yet
    known_digest: str = ""

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its contents, when they were first read."""
        return self.known_digest or hashlib.sha256(self._contents()).hexdigest()

    def read(self) -> bytes:
        """Its contents, which must still be those."""
        contents = self._contents()
        if hashlib.sha256(contents).hexdigest() != self.digest:
            raise ImageError(f"the image {self.name} has changed since it was tokenised", "Put it back.")
        return contents

    def _contents(self) -> bytes:
        if self.url and not self.path.is_file():
            self._download()
        try:
            with self.path.open("rb") as file:
                return self._within_limit(file)
        except OSError as error:
            raise ImageError(f"the image {self.name} cannot be read ({error.strerror})", "Check the file.") from error

    def _download(self) -> None:
        import fsspec

        streaming = {"block_size": 0} if self.url.startswith("http") else {}  # not every server has ranges
        try:
            system, path = fsspec.url_to_fs(self.url)
            with system.open(path, "rb", **streaming) as file:
                contents = self._within_limit(file)
        except ImageError:
            raise
        except Exception as error:  # each file system has its own
            why = first_line(error) if isinstance(error, ImportError) else type(error).__name__
            fix = "Check the URL, the network and your credentials."
            raise ImageError(f"the image {self.name} could not be fetched ({why})", fix) from error
        _keep(self.path, contents)

    def _within_limit(self, file: Any) -> bytes:
        contents = bytearray()
        while piece := file.read(1 << 22):
            contents += piece
            if len(contents) > MAX_BYTES:
                raise ImageError(f"the image {self.name} is over the limit of {MAX_BYTES // 10**6} MB", "Shrink it.")
        return bytes(contents)


def images_folder(data_file: Path | None) -> Path:
    """Where the cache keeps the images that a data file holds as bytes, or names by URL."""
    return cache.entry("images", str(data_file))


def in_cache(contents: bytes, name: str, data_file: Path | None = None) -> ImageFile:
    """A file for an image that came as bytes."""
    digest = hashlib.sha256(contents).hexdigest()
    _keep(path := images_folder(data_file) / digest, contents)
    return ImageFile(path, name, known_digest=digest)


def _keep(path: Path, contents: bytes) -> None:
    if path.is_file() and path.read_bytes() == contents:
        return
    with cache.locked(path.parent), cache.writing(path.parent):  # other ranks and workers may have the same image
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, contents)
