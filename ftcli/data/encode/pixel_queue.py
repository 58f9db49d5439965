"""Makes images' pixels on other threads, a few ahead of the model. Pillow and numpy let go of the GIL as they work."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.images.file import ImageError
from ftcli.data.workers import cores
from ftcli.errors import RunError

FEATURE_CACHE_BYTES = 1 << 30  # of a frozen vision tower's features, which are kept so that no pixels are made again
_MOST_WORKERS = 8


def images_ahead() -> int:
    """Returns how many images' pixels are made or held at once: two for each worker."""
    local_cores = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 2 * min(_MOST_WORKERS, max(1, local_cores // 2))


class PixelQueue:
    """The processor's output for each image, in the order that they are expected."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._ahead = images_ahead()
        self._workers = ThreadPoolExecutor(self._ahead // 2, "ftcli-pixels")
        self._expected: dict[int, None] = {}  # as an ordered set
        self._begun: dict[int, Future[Any]] = {}

    def expect(self, image_ids: Iterable[int]) -> None:
        """Starts to make these images' pixels, in this order, and forgets any that were expected before."""
        self._expected = dict.fromkeys(image_ids)
        self._begin()

    def take(self, image_id: int) -> Any:
        """Returns the processor's output for an image. If it was not expected, it is made now."""
        begun = self._begun.pop(image_id, None)
        self._expected.pop(image_id, None)
        self._begin()
        try:
            return begun.result() if begun else self._make(image_id)
        except ImageError as error:
            raise RunError(f"{error.args[0][:1].upper()}{error.args[0][1:]}.\n  {error.args[1]}") from error

    def _begin(self) -> None:
        first = islice(self._expected, self._ahead)
        self._begun = {image: self._begun.get(image) or self._workers.submit(self._make, image) for image in first}

    def _make(self, image_id: int) -> Any:
        return self._processor.process(self._processor.pixels(image_id))
