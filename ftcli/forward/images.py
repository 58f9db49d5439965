"""What a model is given for the images in a batch: their features, and where their tokens are.

Padded rows tell the model which tokens are an image's, and it works out the rest. In a tree, we do two things for it:

    positions on several axes   as in Qwen-VL, where an image's tokens count rows and columns, and the text after it
                                goes on from the longer side
    two-way attention           as in Gemma 3, where an image's tokens all see one another
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ftcli.data.images.ids import image_ids, image_with
from ftcli.data.packing import Batch, Indices
from ftcli.errors import RunError
from ftcli.forward.tower import Shape, Tower
from ftcli.forward.transfer import on_device
from ftcli.model.structure import body_of
from ftcli.model.vision import FEATURES

Occurrence = tuple[int, Indices]  # an image's id, and the places of its tokens in the flattened batch


class Images:
    """Gives one model its images."""

    def __init__(self, model: Any, tower: Tower, device: torch.device) -> None:
        self.tower = tower
        # The self-check finds these two.
        self.type_inputs: list[str] = []  # the arguments that say which tokens are an image's
        self.two_way_layers: set[nn.Module] = set()
        self._rope_index = getattr(body_of(model), "get_rope_index", None)
        self._placeholder = tower.processor.placeholder_id
        self._device = device
        # For the embedding's next call alone.
        self._strays: Tensor | None = None
        self._zero: Tensor | None = None
        model.get_input_embeddings().register_forward_pre_hook(self._with_strays)
        model.get_input_embeddings().register_forward_hook(self._with_zero)

    @property
    def has_axes(self) -> bool:
        return self._rope_index is not None

    def inputs(self, batch: Batch) -> tuple[dict[str, Any], Indices | None]:
        """Keyword arguments for the model, to replace any others; and under two-way attention, the reach."""
        ids = batch.input_ids
        features, self._zero = self.tower.encode(image_ids(ids.ravel()))
        occurrences = list(self._occurrences(ids.ravel()))
        inputs: dict[str, Any] = {"input_ids": on_device(self._model_ids(ids, bool(occurrences)), self._device)}
        if occurrences:
            inputs[FEATURES] = {"image": self.tower.joined([features[image] for image, _ in occurrences])}
        if batch.ends is None:
            return inputs | (self._for_rows(ids, occurrences) if occurrences else {}), None
        if self.has_axes:
            inputs["position_ids"] = on_device(self._positions(batch, occurrences), self._device)
        return inputs, _reach(ids.size, occurrences) if occurrences and self.two_way_layers else None

    def keep_in_step(self) -> None:
        """Before a pass that has no Batch. Another rank's pass may have images."""
        self.tower.encode([])

    def shift(self, ids: NDArray[np.integer]) -> int:
        """What the images among these tokens add to the positions of later ones. They have all been encoded."""
        shapes = (self.tower.shapes[image] for image, _ in self._occurrences(ids)) if self.has_axes else ()
        return sum(int(self._offsets(shape).max()) + 1 - shape.tokens for shape in shapes)

    def _occurrences(self, ids: NDArray[np.integer]) -> Iterator[Occurrence]:
        """A tree has no fork within an image, so its tokens follow one another there too."""
        places = np.flatnonzero(ids < 0)
        while len(places):
            image = int(ids[places[0]])
            count = self.tower.shapes[image].tokens
            if np.count_nonzero(ids[places[:count]] == image) != count:
                cause = f"The model makes {count:,} tokens of the image {image_with(image).name}, unlike the processor."
                raise RunError(f"{cause}\n  Give every model the processor that belongs to base_model.")
            yield image, places[:count]
            places = places[count:]

    def _model_ids(self, ids: Indices, has_images: bool) -> Indices:
        """A sample may hold a placeholder, which the model would want an image for. Only the embedding sees it."""
        strays = (ids == self._placeholder) & has_images
        self._strays = on_device(strays, self._device) if strays.any() else None
        return np.where(ids < 0, self._placeholder, np.where(strays, 0, ids))

    def _with_strays(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        strays, self._strays = self._strays, None
        return None if strays is None else (inputs[0].masked_fill(strays, self._placeholder),)

    def _with_zero(self, _: nn.Module, __: object, embeddings: Tensor) -> Tensor | None:
        """So every rank's backward pass goes through the same modules in the same order, whatever its images."""
        zero, self._zero = self._zero, None
        return None if zero is None else embeddings + zero.to(embeddings.dtype)

    def _for_rows(self, ids: Indices, occurrences: list[Occurrence]) -> dict[str, Tensor]:
        grids = [self.tower.shapes[image].grids for image, _ in occurrences]
        inputs = {name: torch.cat([one[name] for one in grids]).to(self._device) for name in grids[0]}
        return inputs | dict.fromkeys(self.type_inputs, on_device(ids < 0, self._device, torch.int64))

    def _positions(self, batch: Batch, occurrences: list[Occurrence]) -> Indices:
        """[axes, 1, tokens]; or [1, tokens] if the axes agree. An image moves all that follows it in its subtree."""
        assert batch.positions is not None and batch.ends is not None
        positions = batch.positions + (self.shift(batch.after.ids) if batch.after else 0)
        on_axes = []
        for image, places in occurrences:
            offsets = self._offsets(self.tower.shapes[image])
            on_axes.append((places, positions[places[0]] + offsets))
            positions[places[-1] + 1 : batch.ends[places[0]]] += offsets.max() + 1 - len(places)
        if not on_axes:
            return positions[None]
        result = np.tile(positions, (len(on_axes[0][1]), 1))
        for places, own in on_axes:
            result[:, places] = own
        return result[:, None]

    def _offsets(self, shape: Shape) -> Indices:
        """The model's own positions for an image alone, [axes, tokens]."""
        assert self._rope_index is not None
        ids = torch.full((1, shape.tokens), self._placeholder)
        types = dict.fromkeys(self.type_inputs, torch.ones_like(ids))
        offsets: Indices = self._rope_index(ids, **types, **shape.grids)[0][:, 0].numpy()
        return offsets


def _reach(tokens: int, occurrences: list[Occurrence]) -> Indices:
    """Itself; or within an image, the last of its run of placeholders."""
    reach = np.arange(tokens)
    for _, places in occurrences:
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            reach[run] = run[-1]
    return reach
