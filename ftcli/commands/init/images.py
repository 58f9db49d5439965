"""Whether a data source has images, and in which column."""

import os
import re
from collections.abc import Sequence
from typing import Any

from ftcli.data.formats.images import IMAGE_COLUMNS, listed_images
from ftcli.data.records import Binary, Record, loose

_IMAGE_FILE = re.compile(r"(?i).*\.(png|jpe?g|webp|gif|bmp|tiff?|avif)")
_LOOKED_AT = 100  # rows


def images_column(records: Sequence[Record]) -> str | None:
    """The first that holds images or names files that exist. One of URLs must be called images or image."""
    for record in records[:_LOOKED_AT]:
        for name in filter(loose, record.fields):
            values = listed_images(record, name)
            if values and all(_is_image(value, record, loose(name) in IMAGE_COLUMNS) for value in values):
                return name
    return None


def repeats_images(records: Sequence[Record]) -> bool:
    """Whether several of the records that have been parsed begin with the same image."""
    firsts = [record.images[0].path for record in records if record.images]
    return len(set(firsts)) < len(firsts)


def _is_image(value: Any, record: Record, is_named_so: bool) -> bool:
    if isinstance(value, dict):
        return value.keys() <= {"bytes", "path", "url"} and any(
            _is_image(v, record, is_named_so) for v in value.values()
        )
    if isinstance(value, Binary):
        return is_named_so or value.contents.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8"))
    if not isinstance(value, str):
        return False
    if value.startswith("data:image/") or (is_named_so and value.startswith(("http://", "https://"))):
        return True
    folder = record.path.parent if record.path else ""
    return bool(_IMAGE_FILE.fullmatch(value)) and (is_named_so or os.path.isfile(os.path.join(folder, value)))
