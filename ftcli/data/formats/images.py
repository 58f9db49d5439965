"""Reads a record's images, and puts them in their places in its messages.

An image is a part of a message, or a value in the images column. That column's images go, in order, to the `<image>`
markers and to the image parts that have no image of their own. If there are none of those, they open the user's first
message.
"""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ftcli.data.formats.columns import as_list, column_json
from ftcli.data.formats.conversation import Message, Part
from ftcli.data.formats.items import Item
from ftcli.data.images.file import ImageFile, images_folder, in_cache
from ftcli.data.records import Binary, DataError, Record
from ftcli.masking import without_secrets

MARKER = "<image>"
IMAGE_COLUMNS = ("images", "image")
IMAGE_PARTS = ("image", "image_url", "input_image")
UNFILLED = Part(MARKER, fixed=True)  # an image part that waits for the column's next image

_HOLDERS = ("bytes", "image_url", "image", "url", "path", "source", "value")
_ENCODED = ("base64", "data")
IMAGE_KEYS = (*_HOLDERS, *_ENCODED)  # under which an object has its image


def image_part(part: Item) -> Part:
    """Reads an image in a message's content. A part that holds none waits for the images column."""
    values = {key: part.take(key) for key in IMAGE_KEYS}
    if not any(values.values()):
        return UNFILLED
    return UNFILLED._replace(image=_image(values, part.record, part.name))


def listed_images(record: Record, name: str) -> list[Any]:
    """Returns the values in an images column as a list. It is empty if the column is missing or blank."""
    return [value for value in as_list(column_json(record, name)) if value not in (None, "", {})]


def with_images(messages: Sequence[Message], record: Record, name: str | None, is_named: bool) -> list[Message]:
    """Returns the messages with the images of the column `name` in their places.

    `is_named` says that the recipe names the column. If not, a row uses it only if it has a place for an image.
    """
    _require_no_other_media(messages, record)
    if name:
        messages = [message._replace(parts=tuple(_cut_at_markers(message))) for message in messages]
    places = sum(part is UNFILLED for message in messages for part in message.parts)
    if not name and places:
        raise _miscounted(record, name, places, 0)
    if not name or not (places or is_named):
        return list(messages)

    values = listed_images(record, name)
    if values and not places:
        inline = [image.path for message in messages for image in message.images]
        if not inline:
            messages = _opened_by(messages, len(values), record)
            places = len(values)
        elif inline == [_image(value, record, name).path for value in values]:  # the column repeats them
            return list(messages)
    if places != len(values):
        raise _miscounted(record, name, places, len(values))
    images = iter([_image(value, record, name) for value in values])

    def filled(message: Message) -> Message:
        parts = tuple(part._replace(image=next(images)) if part is UNFILLED else part for part in message.parts)
        return message._replace(parts=parts)

    return list(map(filled, messages))


def _miscounted(record: Record, name: str | None, places: int, images: int) -> DataError:
    cause = f"has {_count(places, 'place')} for an image, and {_count(images, 'image')}"
    fix = f"Give each {MARKER} marker or image part one image"
    if name:
        return DataError(record.source, f"{cause} in {name}", f"{fix}.")
    return DataError(record.source, cause, f"{fix}, and set data.images.")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _require_no_other_media(messages: Sequence[Message], record: Record) -> None:
    for kind in ("video", "audio"):
        is_in_column = record.fields.get(f"{kind}s") or record.fields.get(kind)
        if is_in_column and any(f"<{kind}>" in message.content for message in messages):
            raise DataError(record.source, f"has {kind}, which cannot be trained", "Use only text and images.")


def _cut_at_markers(message: Message) -> Iterator[Part]:
    """Yields a message's parts, with each `<image>` marker as a part. In an answer, a marker stays text."""
    for part in message.parts:
        if part is UNFILLED or part.image or message.role == "assistant" or MARKER not in part.text:
            yield part
            continue
        for piece in filter(None, re.split(f"({MARKER})", part.text)):
            yield UNFILLED if piece == MARKER else part._replace(text=piece)


def _opened_by(messages: Sequence[Message], images: int, record: Record) -> list[Message]:
    """Returns the messages with places for so many images at the start of the user's first message."""
    first = next((message for message in messages if message.role == "user"), None)
    if first is None:
        raise DataError(record.source, "has images, and no message of the user's to put them in", "Add one.")
    opened = first._replace(parts=(*[UNFILLED] * images, *first.parts))
    return [opened if message is first else message for message in messages]


def _image(value: Any, record: Record, name: str) -> ImageFile:
    """Returns the file for a path, a URL, a data URL, bytes, or an object that holds any of them.

    The file is also noted in the record's `images`.
    """
    if isinstance(value, dict):
        key = next((key for key in IMAGE_KEYS if value.get(key)), "")
        inner = value.get(key)
        if isinstance(inner, str) and key in ("bytes", *_ENCODED) and not inner.startswith("data:"):
            inner = f"data:;base64,{inner}"
        return _image(inner, record, name)
    if isinstance(value, Binary):
        image = in_cache(value.contents, f"in {name}", record.path)
    elif not isinstance(value, str) or "\0" in value:
        raise DataError(record.source, f"{name} is not an image", "Give a path, a URL, a data URL or bytes.")
    elif value.startswith("data:"):
        image = in_cache(_from_base64(value.partition(",")[2], record, name), f"in {name}", record.path)
    elif "://" in value and not value.startswith("file://"):
        path = images_folder(record.path) / hashlib.sha256(value.encode()).hexdigest()
        if record.path is None:  # the user typed the URL, which may show something else by now
            path.unlink(missing_ok=True)
        image = ImageFile(path, without_secrets(value), url=value)
    else:
        image = ImageFile(_folder_of(record) / os.path.expanduser(value.removeprefix("file://")), value[:200])
    record.images.append(image)
    if not image.url and not os.path.isfile(image.path):
        fix = f"Correct it. A relative path starts from {_folder_of(record)}."
        raise DataError(record.source, f"the image {image.name} does not exist", fix)
    return image


def _folder_of(record: Record) -> Path:
    """Returns the folder that a record's relative paths start from."""
    return record.path.parent if record.path else Path.cwd()


def _from_base64(text: str, record: Record, name: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise DataError(record.source, f"{name} holds an image that is not valid base64", "Encode it again.") from error
