"""Gives each image a token id that stands for it.

A model's placeholder token is the same for every image. In an Example, each of an image's placeholders is a negative id
instead, which follows from the image's contents:

    the processor's ids    1  7  <image> <image>  9  4
    an Example's           1  7   -80211  -80211  9  4

So all that compares tokens, from the prefix tree to the sampler's cache, tells two images apart without knowing of
them. The Scorer puts the placeholders back, and looks each image up by its id.
"""

import numpy as np
from numpy.typing import NDArray

from ftcli.data.images.file import ImageFile

_MAX_IDS = 2**31 - 1
_BY_ID: dict[int, ImageFile] = {}  # every image that this process has given an id


def id_of(image: ImageFile) -> int:
    """Returns the negative token id of an image, and remembers the image for `image_with`.

    The id follows from the contents, so it is the same in every process, and ranks sort their rows alike. If another
    image has that id already, this image gets the next that is free.
    """
    number = int(image.digest[:8], 16) % _MAX_IDS
    while _BY_ID.get(-1 - number, image).digest != image.digest:
        number = (number + 1) % _MAX_IDS
    _BY_ID[-1 - number] = image
    return -1 - number


def image_with(image_id: int) -> ImageFile:
    """Returns the image that `id_of` gave this id."""
    return _BY_ID[image_id]


def image_ids(ids: NDArray[np.integer]) -> list[int]:
    """Returns the ids of the distinct images among some tokens, in the order that they come."""
    return list(dict.fromkeys(ids[ids < 0].tolist()))


def renumbered(ids: NDArray[np.int32], new: dict[int, int]) -> NDArray[np.int32]:
    """Returns a copy of the tokens in which each image's id is replaced by its entry in `new`."""
    result = ids.copy()
    for old in image_ids(ids):
        result[ids == old] = new[old]
    return result


def whole_images(ids: NDArray[np.integer], length: int | None) -> int | None:
    """Returns where to cut the tokens so that no image is split: at `length`, or else before the image there."""
    before = np.flatnonzero(ids[:length] < 0)  # the positions of the image tokens before the cut
    after = ids[ids < 0][len(before) :]  # the ids of those after it
    if not len(before) or not len(after) or ids[before[-1]] != after[0]:
        return length
    of_other_images = np.flatnonzero(ids[before] != after[0])
    first_of_split_image = of_other_images[-1] + 1 if len(of_other_images) else 0
    return int(before[first_of_split_image])
