"""Small copies of the rows' images, which the page holds itself."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from ftcli.data.images.file import ImageError, ImageFile

_PIXELS = 240 * 240


@lru_cache(maxsize=1024)
def thumbnail(path: str) -> str | None:
    """As a data URL. None if the file is gone, or Pillow is not installed."""
    if find_spec("PIL") is None:
        return None
    from ftcli.data.images.pixels import data_url, decoded, shrunk

    try:
        return data_url(shrunk(decoded(ImageFile(Path(path), path)), _PIXELS), "JPEG")
    except ImageError:
        return None
