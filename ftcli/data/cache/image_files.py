"""Records a store's images by their paths and digests, and never their pixels.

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
    """Returns a copy of the Example with its images numbered -1, -2 and so on, and the files of those images."""
    ids = example.image_ids
    numbers = {image: -number for number, image in enumerate(ids, 1)}
    return Example(example.source, tuple(_renumbered(example.sequences, numbers))), list(map(image_with, ids))


def serialize_images(images: Sequence[ImageFile]) -> bytes:
    """Returns each image's path, name and digest as JSON, for the token cache. No images give empty bytes."""
    if not images:
        return b""
    return json.dumps([(str(image.path), image.name, image.digest) for image in images]).encode()


def restored(sequences: Sequence[TokenSequence], images: bytes) -> list[TokenSequence]:
    """Returns sequences from the cache with their images' token ids, which the cache stores as -1, -2 and so on.

    `images` is what `serialize_images` gave.
    """
    files = [ImageFile(Path(path), name, known_digest=digest) for path, name, digest in json.loads(images)]
    return _renumbered(sequences, {-number: id_of(image) for number, image in enumerate(files, 1)})


def _renumbered(sequences: Sequence[TokenSequence], new: dict[int, int]) -> list[TokenSequence]:
    return [TokenSequence(renumbered(sequence.ids, new), sequence.weights, sequence.columns) for sequence in sequences]


def listing_of(images: Iterable[ImageFile]) -> bytes:
    """Returns a line of JSON for each image, with its path and its digest, for `are_unchanged` to check.

    An image that could not be fetched has its URL instead, so that it is tried again.
    """
    digests = {image: readable_digest(image) for image in images}
    lines = ((str(image.path), digest, "" if digest else image.url) for image, digest in digests.items())
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def readable_digest(image: ImageFile) -> str:
    """Returns an image's digest, or an empty text if its file cannot be read."""
    if not (image.url or os.path.isfile(image.path)):
        return _UNREADABLE
    try:
        return image.digest
    except ImageError:
        return _UNREADABLE


def _parse_listing(listing: bytes) -> dict[ImageFile, str]:
    return {ImageFile(Path(path), path, url): digest for path, digest, url in map(json.loads, listing.splitlines())}


def are_unchanged(listing: bytes) -> bool:
    """Returns whether every file in what `listing_of` gave still has the same contents."""
    before = _parse_listing(listing)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(readable_digest, before)) == list(before.values())


def contents_digest(listing: bytes) -> str:
    """Returns one digest of the contents of the files in a listing, which does not depend on their paths."""
    return hashlib.sha256("\n".join(_parse_listing(listing).values()).encode()).hexdigest()
