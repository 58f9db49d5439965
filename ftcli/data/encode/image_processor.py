"""Wraps the model's own processor, which says what tokens an image becomes and makes its pixels.

A chat template writes one token for an image. The processor expands it to a text: the image's placeholders, and any
markers around and between its tiles. That text is tokenised with the rest of the prompt.
"""

import math
import re
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from ftcli.data.encode.rendering import OTHER_TEMPLATE
from ftcli.data.encode.tokens import MARK, Ids, Tokens, UnfitError
from ftcli.data.images.file import ImageError
from ftcli.data.images.ids import image_with
from ftcli.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Until the template is applied, an image is its id in a message's text, between marks that no other text can hold.
IMAGE_IN_TEXT = re.compile(f"{MARK}{MARK}(-\\d+){MARK}{MARK}")
INSTALL = "Install ftcli with its vision extra, as in pip install '.[vision]'."


def in_text(image_id: int) -> str:
    """Returns the text that stands for an image in a message until the chat template is applied."""
    return f"{MARK}{MARK}{image_id}{MARK}{MARK}"


class ImageProcessor:
    """Turns images into tokens and pixels with transformers' processor.

    That is loaded when the first image comes, so rows of text need nothing of it.
    """

    def __init__(self, load: Callable[[], Any], settings: str, placeholder_id: int, max_pixels: int | None) -> None:
        """Keeps `load`, which loads transformers' processor. `settings` is a digest of its files."""
        self._load = load
        self.settings = settings
        self.placeholder_id = placeholder_id
        self.max_pixels = max_pixels
        self._by_id: dict[int, str] = {}
        self._by_size: dict[tuple[int, int], str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the loaded processor, which a worker process loads again."""
        return {name: value for name, value in vars(self).items() if name != "stock"}

    @cached_property
    def stock(self) -> Any:
        """Returns transformers' processor, with the limit on pixels set if it has a setting for that."""
        if find_spec("PIL") is None:
            raise InputError(f"Images need Pillow, which is not installed.\n  {INSTALL}")
        processor = self._load()
        for name, value in _limited_size(processor.image_processor, self.max_pixels).items():
            setattr(processor.image_processor.size, name, value)
        return processor

    @property
    def size_setting(self) -> dict[str, int]:
        """Returns the changes to the processor's `size` that enforce the limit on pixels.

        It is empty if there is no limit, or if the processor has no such setting and images are shrunk before it.
        """
        return _limited_size(self.stock.image_processor, self.max_pixels)

    def pixels(self, image_id: int) -> "Image":
        """Returns the decoded image to give to the processor, shrunk if the processor cannot enforce the limit."""
        has_setting = bool(self.size_setting)  # before the import, so that a missing Pillow gets its short message
        from ftcli.data.images.pixels import decoded, shrunk

        image = decoded(image_with(image_id))
        if self.max_pixels and not has_setting:
            return shrunk(image, self.max_pixels)
        return image

    def process(self, image: "Image", **options: Any) -> Any:
        """Returns the processor's output, as tensors, for a prompt that is only this image."""
        text = self.stock.image_token
        return self.stock(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", **options)

    def expansion(self, image_id: int) -> str:
        """Returns the text of placeholders and markers that the processor makes of an image.

        That depends on the size alone, but the whole file is decoded, so that damage shows before training.
        """
        if image_id not in self._by_id:
            image = self.pixels(image_id)
            if image.size not in self._by_size:
                self._by_size[image.size] = self._expanded(image, image_with(image_id).name)
            self._by_id[image_id] = self._by_size[image.size]
        return self._by_id[image_id]

    def _expanded(self, image: "Image", name: str) -> str:
        try:
            output = self.process(image, return_text_replacement_offsets=True)
        except (ValueError, ZeroDivisionError) as error:
            cause = f"the model's processor refuses the image {name} ({first_line(error)[:100]})"
            raise ImageError(cause, "Crop or pad it.") from error
        replaced = output.get("text_replacement_offsets")
        if not replaced:
            cause = f"base_model: {type(self.stock).__name__} does not say what an image's tokens are."
            raise InputError(f"{cause}\n  Choose a model of another family.")
        return str(replaced[0][0]["replacement"])

    def encode_pair(self, tokens: Tokens, prompt: str, answer: str, images: Sequence[int]) -> tuple[Ids, Ids]:
        """Returns the tokens of a prompt that has these images, and those of its answer."""
        first, *rest = prompt.split(self.stock.image_token)
        if len(rest) != len(images):
            cause = f"has {len(images)} images, and the chat template writes {len(rest)} of {self.stock.image_token}"
            raise UnfitError(cause, OTHER_TEMPLATE)
        texts = list(map(self.expansion, images))
        expanded = first + "".join(text + after for text, after in zip(texts, rest, strict=True))
        prompt_ids, answer_ids = tokens.encode_pair(expanded, answer)
        return self.with_ids(tokens, prompt_ids, images), answer_ids

    def with_ids(self, tokens: Tokens, encoded: Ids, images: Sequence[int]) -> Ids:
        """Returns the tokens with each image's id in place of its placeholders."""
        ids = np.array(encoded, np.int32)
        counts = [self.expansion(image).count(tokens.spelling(self.placeholder_id)) for image in images]
        places = ids == self.placeholder_id
        if places.sum() != sum(counts) or not all(counts):
            raise UnfitError("has other image tokens than the processor makes", "Check the row and the tokenizer.")
        ids[places] = np.repeat(images, counts)
        return array("i", ids.tobytes())

    def require_limit_in_effect(self) -> None:
        """Raises if `max_pixels` is set, and the processor scales all images to one size."""
        if not self.max_pixels or self.size_setting:
            return
        from ftcli.data.images.pixels import made_up

        small, large = (self._expanded(made_up(side, side), "of a trial") for side in (32, 2048))
        if small == large:
            cause = (
                "preprocessing.max_image_pixels has no effect: this model turns every image into the same number of "
                "tokens."
            )
            raise InputError(f"{cause}\n  Remove it.")


def _limited_size(image_processor: Any, max_pixels: int | None) -> dict[str, int]:
    """Returns the values of a processor's `size` that enforce `max_pixels`, if it has such a setting.

    A setting is better than shrinking: it goes with an export to any server, and no processor enlarges the image again.
    """
    size = getattr(image_processor, "size", None)
    longest = getattr(size, "longest_edge", None)
    shortest = getattr(size, "shortest_edge", None)
    if not max_pixels or not longest:
        return {}
    if not shortest:
        return {"longest_edge": min(longest, math.isqrt(max_pixels))}
    if hasattr(image_processor, "merge_size"):  # despite their names, these two are then numbers of pixels
        return {"shortest_edge": min(shortest, max_pixels), "longest_edge": min(longest, max_pixels)}
    return {}
