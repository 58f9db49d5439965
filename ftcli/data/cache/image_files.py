"""What a store keeps of its images: where they are and their digests, and never their pixels.

The files lie outside the data's own, so they are read again whenever the store is opened. If one has changed, or one
that was missing is there now, the store is built again.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ftcli.data.example import Example, TokenSequence
from ftcli.data.images.file import ImageError, ImageFile
from ftcli.data.images.ids import id_of, image_with, renumbered

_UNREADABLE = ""


def as_stored(example: Example) -> tuple[Example, list[ImageFile]]:
    """The Example with its images numbered -1, -2 and so on, and those images."""
    ids = example.image_ids
    numbers = {image: -number for number, image in enumerate(ids, 1)}
    return Example(example.source, tuple(_renumbered(example.sequences, numbers))), list(map(image_with, ids))


def written(images: Sequence[ImageFile]) -> bytes:
    """Nothing for none."""
    return json.dumps([(str(one.path), one.name, one.digest) for one in images]).encode() if images else b""


def restored(sequences: Sequence[TokenSequence], images: bytes) -> list[TokenSequence]:
    """From what `as_stored` and `written` gave."""
    files = [ImageFile(Path(path), name, known_digest=digest) for path, name, digest in json.loads(images)]
    return _renumbered(sequences, {-number: id_of(image) for number, image in enumerate(files, 1)})


def _renumbered(sequences: Sequence[TokenSequence], new: dict[int, int]) -> list[TokenSequence]:
    return [TokenSequence(renumbered(one.ids, new), one.weights, one.columns) for one in sequences]


def listing_of(images: Iterable[ImageFile]) -> bytes:
    """A line for each file that some records name, those of bad rows too. One that was not fetched has its URL."""
    digests = {image: readable_digest(image) for image in images}
    lines = ((str(image.path), digest, "" if digest else image.url) for image, digest in digests.items())
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def readable_digest(image: ImageFile) -> str:
    """Its digest, or what stands for one that cannot be had."""
    if not (image.url or os.path.isfile(image.path)):
        return _UNREADABLE
    try:
        return image.digest
    except ImageError:
        return _UNREADABLE


def _read(listing: bytes) -> dict[ImageFile, str]:
    return {ImageFile(Path(path), path, url): digest for path, digest, url in map(json.loads, listing.splitlines())}


def are_unchanged(listing: bytes) -> bool:
    """Whether every listed file is as it was."""
    before = _read(listing)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(readable_digest, before)) == list(before.values())


def contents_digest(listing: bytes) -> str:
    """Of the listed files, wherever they are."""
    return hashlib.sha256("\n".join(_read(listing).values()).encode()).hexdigest()
