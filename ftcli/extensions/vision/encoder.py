"""Passes images through the vision tower and the projector, each distinct image once.

An image goes through alone, so its features do not depend on what else is in the batch. They are kept

    from step to step, in CPU memory      if nothing that made them trains
    until the last pass that needs them   otherwise, as a SharedActivation

A sharded engine reduces each pass's gradients as they come, so there an image that trains is encoded for each pass.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ftcli.data.encode import pixel_queue
from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.example import Example
from ftcli.forward.context import SharedActivation
from ftcli.model.structure import body_of, image_modules

_UNREAD = ("last_hidden_state", "hidden_states", "attentions")  # of the tower's output, by the language model

Features = list[Tensor]  # each [tokens, width]: the embeddings, and any that later layers add, as Qwen3-VL's do
MaxOverRanks = Callable[[int], int]


class ImageShape(NamedTuple):
    """What the positions of an image's tokens depend on."""

    tokens: int
    grids: dict[str, Tensor]  # such as image_grid_thw, on the CPU


class ImageEncoder:
    """Encodes images for one model, and keeps their features for as long as they are valid and needed."""

    def __init__(
        self, model: Any, processor: ImageProcessor, device: torch.device, max_over_ranks: MaxOverRanks | None
    ) -> None:
        """Takes `max_over_ranks` for a sharded model, whose ranks must all call the tower equally often."""
        self.shapes: dict[int, ImageShape] = {}  # of each image that it has encoded
        self._processor = processor
        self._max_over_ranks = max_over_ranks
        self._body = body_of(model)
        self._device = device
        self._modules = list(image_modules(model).values())
        self._trains = any(p.requires_grad for module in self._modules for p in module.parameters())
        self._pixels = pixel_queue.PixelQueue(processor)
        self._frozen: OrderedDict[int, Features] = OrderedDict()  # the least recently used first
        self._frozen_bytes = 0
        self._shared: dict[int, tuple[SharedActivation, Features]] = {}
        self._last_use: dict[int, Sequence[Example]] = {}  # for each image of the coming passes, its last micro-batch
        self._as_output: Callable[[Features], Any] = list  # the first image shows the form that the model takes

    def begin_passes(self, micro_batches: Sequence[Sequence[Example]], upcoming: Iterable[Example]) -> None:
        """Notes which pass last needs each image, and starts to make their pixels, and then those of `upcoming`."""
        self._shared = {}
        self._last_use = {image: examples for examples in micro_batches for image in _images_in(examples)}
        wanted = (*self._last_use, *_images_in(upcoming))
        self._pixels.expect(image for image in wanted if image not in self._frozen)

    def end_pass(self, examples: Sequence[Example]) -> list[SharedActivation]:
        """Returns the shared features that no pass after this micro-batch needs. Their backward pass is then due."""
        for image in _images_in(examples):
            if self._last_use.get(image) is examples:
                del self._last_use[image]
        finished = [image for image in self._shared if image not in self._last_use]
        return [self._shared.pop(image)[0] for image in finished]

    def encode(self, images: Sequence[int], examples: Sequence[Example]) -> tuple[dict[int, Features], Tensor | None]:
        """Returns the features of these images, which are in the micro-batch `examples`.

        For a sharded model it also returns a zero that depends on every call of the tower that needs a gradient. A rank
        that has fewer images than another makes up the number with blank images.
        """
        features = {image: self._cached(image) for image in images}
        missing = [image for image in images if not features[image]]
        blanks = self._max_over_ranks(len(missing)) - len(missing) if self._max_over_ranks else 0
        for image in missing:
            features[image] = self._encode(image, is_needed_later=self._last_use.get(image, examples) is not examples)
        if not self._max_over_ranks:
            return features, None
        made = [features[image] for image in missing] + [self._call_tower(self._blank) for _ in range(blanks)]
        means = [tensor.float().mean() for tensors in made for tensor in tensors if tensor.requires_grad]
        return features, torch.stack(means).sum() * 0 if means else None

    def joined(self, features: Sequence[Features]) -> Any:
        """Returns several images' features in the form that the model takes. It reads them token by token."""
        return self._as_output([torch.cat(parts) for parts in zip(*features, strict=True)])

    @contextmanager
    def fixed_weights(self, is_gathered: bool) -> Iterator[None]:
        """Treats the tower as frozen meanwhile. If its weights are gathered, its calls need no other rank."""
        trains, max_over_ranks = self._trains, self._max_over_ranks
        self._trains = False
        if is_gathered:
            self._max_over_ranks = None
        try:
            yield
        finally:
            self._trains, self._max_over_ranks = trains, max_over_ranks
            if trains:
                self._frozen.clear()
                self._frozen_bytes = 0

    def _cached(self, image: int) -> Features:
        """Returns the image's features on the device, or an empty list if they have to be computed."""
        if image in self._frozen:
            self._frozen.move_to_end(image)
            return [tensor.to(self._device, non_blocking=True) for tensor in self._frozen[image]]
        return self._shared[image][1] if image in self._shared else []

    def _encode(self, image: int, is_needed_later: bool) -> Features:
        inputs = self._pixels.take(image)
        features = self._call_tower(inputs)
        grids = _arguments_for(getattr(self._body, "get_rope_index", None), inputs)
        self.shapes[image] = ImageShape(len(features[0]), grids)
        is_reduced_in_each_pass = self._max_over_ranks and torch.is_grad_enabled()
        if not self._trains:
            self._keep_frozen(image, [tensor.cpu() for tensor in features])
        elif is_needed_later and not is_reduced_in_each_pass:
            activation = SharedActivation()
            features = [activation.share(tensor) for tensor in features]
            self._shared[image] = activation, features
        return features

    def _keep_frozen(self, image: int, features: Features) -> None:
        """Keeps the features, and drops the oldest that the coming passes do not need, until all fit."""
        self._frozen[image] = features
        self._frozen_bytes += sum(tensor.nbytes for tensor in features)
        if self._frozen_bytes <= pixel_queue.FEATURE_CACHE_BYTES:
            return
        for old in [old for old in self._frozen if old not in self._last_use]:
            self._frozen_bytes -= sum(tensor.nbytes for tensor in self._frozen.pop(old))
            if self._frozen_bytes <= pixel_queue.FEATURE_CACHE_BYTES:
                return

    def _call_tower(self, inputs: Any) -> Features:
        if not self._trains:  # dropout would give an image other features each time
            for module in self._modules:
                module.eval()
        arguments = _arguments_for(self._body.get_image_features, inputs)
        arguments = {name: value.to(self._device) for name, value in arguments.items()}
        with torch.set_grad_enabled(self._trains and torch.is_grad_enabled()):
            output = self._body.get_image_features(**arguments, return_dict=True)

        embeddings = output.pooler_output
        fields = {"pooler_output": embeddings if torch.is_tensor(embeddings) else [torch.cat(list(embeddings))]}
        fields |= {name: value for name, value in output.items() if name not in (*fields, *_UNREAD)}
        tensors, structure = pytree.tree_flatten(fields)
        output_type = type(output)
        leading_axes = [(None,) * (tensor.ndim - 2) for tensor in tensors]

        def as_output(features: Features) -> Any:
            shaped = [tensor[axes] for tensor, axes in zip(features, leading_axes, strict=True)]
            return output_type(**pytree.tree_unflatten(shaped, structure))

        self._as_output = as_output
        return [tensor.flatten(0, -2) for tensor in tensors]

    @cached_property
    def _blank(self) -> Any:
        """The pixels of a narrow image, of which a processor makes few tiles."""
        from ftcli.data.images.pixels import made_up  # Pillow is an extra

        return self._processor.process(made_up(32, 128))


def _images_in(examples: Iterable[Example]) -> list[int]:
    return [image for example in examples for image in example.image_ids]


def _arguments_for(function: Any, inputs: Any) -> dict[str, Tensor]:
    """Returns those of the processor's outputs that describe the image and that the function takes."""
    names = inspect.signature(function).parameters if function else ()
    of_text = [name for name in inputs if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")]
    return {name: value for name, value in inputs.items() if name in names and name not in of_text}
