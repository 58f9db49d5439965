"""An image's file to RGB pixels, as a viewer shows it. This module needs Pillow, so it is imported only for images."""

import base64
import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ftcli.data.image_file import ImageError, ImageFile, in_cache
from ftcli.errors import first_line, listing

MAX_PIXELS = 80 * 10**6
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # none of which runs another program


def decoded(image: ImageFile) -> Image.Image:
    """All of the file, `as_shown`."""
    contents = image.read()
    try:
        with warnings.catch_warnings(action="ignore"):  # about its size, which is checked here
            opened = Image.open(io.BytesIO(contents), formats=_FORMATS)
        if opened.format == "TIFF" and (pages := getattr(opened, "n_frames", 1)) > 1:
            raise ImageError(f"the image {image.name} has {pages} pages", "Save each as a file, and list them.")
        if opened.width * opened.height <= MAX_PIXELS:
            return as_shown(opened)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError as error:
        raise ImageError(f"{image.name} is not an image", f"Give one of {listing(_FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = f"the image {image.name} is damaged ({first_line(error)[:80]})"
        raise ImageError(cause, "Fetch or save it again.") from error
    raise ImageError(f"the image {image.name} is over the limit of {MAX_PIXELS // 10**6} million pixels", "Shrink it.")


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent. Of an animation, the first frame."""
    return _on_white(_in_srgb(_in_8_bits(ImageOps.exif_transpose(image))))


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper grey to 255, which makes nearly all of it white."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1 if image.mode == "F" else 65535
    return Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _in_srgb(image: Image.Image) -> Image.Image:
    """By its colour profile, if it has one that fits."""
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError):
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            own = ImageCms.getOpenProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def shrunk(image: Image.Image, max_pixels: int) -> Image.Image:
    """In the same proportions."""
    scale = (max_pixels / (image.width * image.height)) ** 0.5
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale)))) if scale < 1 else image


def saved(image: Image.Image, kind: str) -> bytes:
    """The contents of its file, in a format such as PNG."""
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def data_url(image: Image.Image, kind: str = "PNG") -> str:
    """As a page or a request holds an image."""
    return f"data:image/{kind.lower()};base64,{base64.b64encode(saved(image, kind)).decode()}"


def made_up(width: int, height: int) -> Image.Image:
    """Patches of random colour, which follow from the size."""
    colours = np.random.RandomState([width, height]).randint(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def made_up_file(width: int, height: int) -> ImageFile:
    """The same, as a row would have it."""
    return in_cache(saved(made_up(width, height), "PNG"), "that is made up")
