"""Decodes an image's file to RGB pixels, as a viewer shows it. It needs Pillow, so it is imported only for images."""

import base64
import io
import re
import sys
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageChops,
    ImageCms,
    ImageStat,
    JpegImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)
from PIL import ImageFile as PillowFile

from ftcli.data.images.file import ImageError, ImageFile, in_cache
from ftcli.data.images.levels import NEARLY_BLACK, STRAY, in_256_levels
from ftcli.errors import first_line, listing

MAX_PIXELS = 80 * 10**6
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # none of which runs another program
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # in an image's `info`
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's names for layouts of 16 bits, with their byte order
_LEAST_DETAIL = 0.2  # the share of its detail on black that a picture must keep on white


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """A JPEG whose resolution is not read. Pillow refuses the whole file for some odd values of that tag."""

    def _read_dpi_from_exif(self) -> None:
        pass


class _Tiff(TiffImagePlugin.TiffImageFile):
    """A TIFF whose resolution is not read, nor an XMP tag of the wrong type. Pillow may refuse the file for either."""

    def _setup(self) -> None:
        self.tag_v2.pop(TiffImagePlugin.RESOLUTION_UNIT, None)
        if not isinstance(self.info.get("xmp"), bytes):
            self.info.pop("xmp", None)
        super()._setup()


def decoded(image: ImageFile) -> Image.Image:
    """Decodes a whole image file to upright RGB. Raises an ImageError if it is damaged, too large or no image."""
    contents = image.read()
    try:
        with warnings.catch_warnings(action="ignore"):  # about its size, which is checked here
            opened = _opened(contents)
        pages = 1
        if opened.format == "TIFF":
            pages = getattr(opened, "n_frames", 1)
        if pages > 1:
            raise ImageError(f"the image {image.name} has {pages} pages", "Save each as a file, and list them.")
        if opened.width * opened.height <= MAX_PIXELS:
            return as_shown(opened)
    except ImageError:
        raise
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError as error:
        raise ImageError(f"{image.name} is not an image", f"Give one of {listing(_FORMATS)}.") from error
    except Exception as error:  # a damaged file can make Pillow raise anything
        cause = f"the image {image.name} is damaged ({first_line(error)[:80]})"
        raise ImageError(cause, "Fetch or save it again.") from error
    raise ImageError(f"the image {image.name} is over the limit of {MAX_PIXELS // 10**6} million pixels", "Shrink it.")


def _opened(contents: bytes) -> PillowFile.ImageFile:
    if contents.startswith(b"\xff\xd8\xff"):
        return _Jpeg(io.BytesIO(contents))
    if contents.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _Tiff(io.BytesIO(contents))
    return Image.open(io.BytesIO(contents), formats=_FORMATS)


def as_shown(image: Image.Image) -> Image.Image:
    """Returns the image upright, opaque, and in 8 bits of sRGB. Of an animation, it returns the first frame."""
    upright = _upright(_colour_in_8_bits(image))
    shown = _opaque(_in_srgb(_grey_in_8_bits(upright)))
    for key in _ORIENTATION_KEYS:  # or a processor would turn it again
        shown.info.pop(key, None)
    return shown


def _upright(image: Image.Image) -> Image.Image:
    """Turns an image as its EXIF orientation says.

    Pillow's exif_transpose is not used: it writes all tags back, and fails on any of an odd type.
    """
    image.load()  # which turns a TIFF
    turn = None
    with suppress(Exception):  # the picture is of use even if its EXIF cannot be read
        turn = _TURNS.get(int(image.getexif()[ExifTags.Base.Orientation]))
    if turn is None:
        return image
    return image.transpose(turn)


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scales deeper grey, which Pillow's conversion would clip to 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    return Image.fromarray(in_256_levels(np.asarray(image)))


def _colour_in_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit colour. Pillow keeps only each value's high byte, which is dark if the file uses fewer bits."""
    if not isinstance(image, PillowFile.ImageFile) or not image.tile or not image.fp:
        return image
    if image.format not in _FORMATS or image.tell() or not _DEEP_COLOUR.search(str(image.tile[0].args)):
        return image
    image.fp.seek(0)
    contents = image.fp.read()
    high_bytes = _opened(contents)
    pixels = np.array(high_bytes)
    if np.quantile(pixels[..., :3], 1 - STRAY) > NEARLY_BLACK:
        return high_bytes

    low_bytes = _opened(contents)
    low_bytes.tile = [tile._replace(args=_in_other_byte_order(tile.args)) for tile in low_bytes.tile]
    values = pixels[..., :3].astype(np.uint16) * 256 + np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = in_256_levels(values)
    scaled = Image.fromarray(pixels)
    scaled.info = {key: value for key, value in high_bytes.info.items() if key != "transparency"}
    return scaled


def _in_other_byte_order(decoder_arguments: Any) -> Any:
    """Changes a decoder's layout, which is its only or its first argument, so that it keeps the low bytes."""
    if isinstance(decoder_arguments, tuple):
        return _in_other_byte_order(decoder_arguments[0]), *decoder_arguments[1:]
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    return decoder_arguments[:-1] + other_order[decoder_arguments[-1]]


def _in_srgb(image: Image.Image) -> Image.Image:
    """Converts an image to sRGB by its colour profile, if it has a profile that fits it."""
    profile_bytes = image.info.get("icc_profile")
    if profile_bytes and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            profile = ImageCms.getOpenProfile(io.BytesIO(profile_bytes))
            return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return image


def _opaque(image: Image.Image) -> Image.Image:
    """Puts a transparent picture on white; or on black, if white would hide most of it."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _on_background(image, "white")
    if image.getchannel("A").getextrema() == (255, 255):
        return on_white
    on_black = _on_background(image, "black")
    if _detail(on_white) < _LEAST_DETAIL * _detail(on_black):
        return on_black
    return on_white


def _on_background(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


def _detail(image: Image.Image) -> float:
    """Sums the differences between neighbouring pixels, in the channel that has most."""
    neighbours = ImageChops.offset(image, 1, 0), ImageChops.offset(image, 0, 1)
    return sum(max(ImageStat.Stat(ImageChops.difference(image, shifted)).sum) for shifted in neighbours)


def shrunk(image: Image.Image, max_pixels: int) -> Image.Image:
    """Returns the image scaled down to at most `max_pixels`, in the same proportions. It is never enlarged."""
    scale = (max_pixels / (image.width * image.height)) ** 0.5
    if scale >= 1:
        return image
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))


def saved(image: Image.Image, kind: str) -> bytes:
    """Returns the image encoded in a file format, such as PNG."""
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def data_url(image: Image.Image, kind: str = "PNG") -> str:
    """Returns the image as a base64 `data:` URL, for a web page or a request."""
    return f"data:image/{kind.lower()};base64,{base64.b64encode(saved(image, kind)).decode()}"


def made_up(width: int, height: int) -> Image.Image:
    """Returns a test image of this size, with patches of random colour. The same size gives the same image."""
    colours = np.random.RandomState([width, height]).randint(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def made_up_file(width: int, height: int) -> ImageFile:
    """Writes the test image of this size to the cache, and returns its file."""
    return in_cache(saved(made_up(width, height), "PNG"), "that is made up")
