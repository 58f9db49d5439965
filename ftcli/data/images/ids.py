"""The token id that stands for an image.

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

_MOST_IDS = 2**31 - 1
_BY_ID: dict[int, ImageFile] = {}  # every image that this process has given an id


def id_of(image: ImageFile) -> int:
    """The same in every process, so that ranks sort their rows alike. If another image has it, the next one."""
    number = int(image.digest[:8], 16) % _MOST_IDS
    while _BY_ID.get(-1 - number, image).digest != image.digest:
        number = (number + 1) % _MOST_IDS
    _BY_ID[-1 - number] = image
    return -1 - number


def image_with(image_id: int) -> ImageFile:
    """The image that `id_of` gave this id."""
    return _BY_ID[image_id]


def image_ids(ids: NDArray[np.integer]) -> list[int]:
    """The distinct images among some tokens, in the order that they come."""
    return list(dict.fromkeys(ids[ids < 0].tolist()))


def renumbered(ids: NDArray[np.int32], new: dict[int, int]) -> NDArray[np.int32]:
    """A copy of the tokens, with other ids for their images."""
    result = ids.copy()
    for old in image_ids(ids):
        result[ids == old] = new[old]
    return result


def whole_images(ids: NDArray[np.integer], length: int | None) -> int | None:
    """`length`; or, if the first so many tokens would end within an image, the length before that image."""
    before = np.flatnonzero(ids[:length] < 0)
    after = ids[ids < 0][len(before) :]
    if not len(before) or not len(after) or ids[before[-1]] != after[0]:
        return length
    others = np.flatnonzero(ids[before] != after[0])
    return int(before[others[-1] + 1 if len(others) else 0])
