"""Images through the vision tower and the projector, each distinct one once.

An image goes through alone, so its features do not depend on what else is in the batch. They are kept

    from step to step, in CPU memory      if nothing that made them trains
    until the last pass that needs them   otherwise. Those passes get copies, whose gradients add up and go back once

A sharded engine reduces each pass's gradients as they come, so there an image that trains is encoded for each pass.
"""

import inspect
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.encode.pixel_queue import PixelQueue
from ftcli.model.structure import body_of, image_modules

KEPT_BYTES = 1 << 30  # of a frozen tower's features
_UNREAD = ("last_hidden_state", "hidden_states", "attentions")  # of the tower's output, by the language model

Features = list[Tensor]  # each [tokens, width]: the embeddings, and any that later layers add, as Qwen3-VL's do


class Shape(NamedTuple):
    """What the positions of an image's tokens depend on."""

    tokens: int
    grids: dict[str, Tensor]  # such as image_grid_thw, on the CPU


class Tower:
    """Encodes images for one model."""

    def __init__(self, model: Any, processor: ImageProcessor, device: torch.device) -> None:
        self.processor = processor
        self.shapes: dict[int, Shape] = {}  # of each image that it has encoded
        self.upcoming: Sequence[int] = ()  # the images of the next step
        # Where a call of the tower needs every rank: from this rank's calls in a pass, to the most that any makes.
        self.most_calls: Callable[[int], int] | None = None
        self._body = body_of(model)
        self._device = device
        self._modules = list(image_modules(model).values())
        self._trains = any(p.requires_grad for module in self._modules for p in module.parameters())
        self._pixels = PixelQueue(processor)
        self._kept: OrderedDict[int, Features] = OrderedDict()  # the one that was used longest ago first
        self._kept_bytes = 0
        self._passes: deque[Sequence[int]] = deque()  # each one's images, from the pass in hand on
        self._uses = Counter[int]()  # in those
        self._held: dict[int, tuple[Features, Features]] = {}  # the originals, and their copies
        self._as_output: Callable[[Features], Any] = list  # the first image shows the form that the model takes

    def begin(self, passes: Sequence[Sequence[int]]) -> None:
        """Is told the images of each of the coming passes. `end_pass` follows each one's backward pass."""
        self._held = {}
        self._passes = deque(passes)
        self._uses = Counter(image for images in passes for image in images)
        self._pixels.expect(image for image in (*self._uses, *self.upcoming) if image not in self._kept)

    def end_pass(self) -> None:
        """Sends back the gradients of the images that no later pass needs."""
        self._uses.subtract(self._passes.popleft())
        for image in [image for image in self._held if not self._uses[image]]:
            pairs = zip(*self._held.pop(image), strict=True)
            if reached := [(original, copy.grad) for original, copy in pairs if copy.grad is not None]:
                torch.autograd.backward([original for original, _ in reached], [grad for _, grad in reached])

    def encode(self, image_ids: Sequence[int]) -> tuple[dict[int, Features], Tensor | None]:
        """Each image's features; and on a sharded engine, a zero that depends on all the calls that need a gradient.

        A rank that has fewer images than another makes up the number with blank ones.
        """
        features = {image: known for image in image_ids if (known := self._known(image))}
        missing = [image for image in image_ids if image not in features]
        spare_calls = self.most_calls(len(missing)) - len(missing) if self.most_calls else 0
        features |= {image: self._encoded(image) for image in missing}
        made = [*(features[image] for image in missing), *(self._call(self._blank) for _ in range(spare_calls))]
        means = [one.float().mean() for own in made for one in own if self.most_calls and one.requires_grad]
        return features, torch.stack(means).sum() * 0 if means else None

    def joined(self, features: Sequence[Features]) -> Any:
        """As the model takes them. It reads them token by token, so they can be given as one image's."""
        return self._as_output([torch.cat(parts) for parts in zip(*features, strict=True)])

    def keep_frozen_in_evaluation_mode(self) -> None:
        """Dropout would give an image other features each time."""
        for module in () if self._trains else self._modules:
            module.eval()

    @contextmanager
    def as_if_frozen(self) -> Iterator[None]:
        """For work during which the weights stay as they are, and in which the tower needs no gradient."""
        trains, self._trains = self._trains, False
        try:
            yield
        finally:
            self._trains = trains
            if trains:
                self._kept.clear()
                self._kept_bytes = 0

    @contextmanager
    def sampling(self, alone: bool) -> Iterator[None]:
        """`alone` says that the weights are gathered meanwhile, so that no call needs another rank."""
        most_calls = self.most_calls
        self.most_calls = None if alone else most_calls
        try:
            with self.as_if_frozen():
                yield
        finally:
            self.most_calls = most_calls

    def _known(self, image: int) -> Features | None:
        if image in self._kept:
            self._kept.move_to_end(image)
            return [one.to(self._device, non_blocking=True) for one in self._kept[image]]
        return self._held[image][1] if image in self._held else None

    def _encoded(self, image: int) -> Features:
        inputs = self._pixels.take(image)
        features = self._call(inputs)
        self.shapes[image] = Shape(len(features[0]), _arguments(getattr(self._body, "get_rope_index", None), inputs))
        if not self._trains:
            self._keep(image, [one.cpu() for one in features])
        elif self._uses[image] > 1 and not (self.most_calls and torch.is_grad_enabled()):
            copies = [one.detach().float().requires_grad_(one.requires_grad) for one in features]
            self._held[image] = features, copies
            return copies
        return features

    def _keep(self, image: int, features: Features) -> None:
        self._kept[image] = features
        self._kept_bytes += sum(one.nbytes for one in features)
        unneeded = (old for old in list(self._kept) if not self._uses[old]) if self._kept_bytes > KEPT_BYTES else ()
        for old in unneeded:
            self._kept_bytes -= sum(one.nbytes for one in self._kept.pop(old))
            if self._kept_bytes <= KEPT_BYTES:
                break

    def _call(self, inputs: Any) -> Features:
        given = _arguments(self._body.get_image_features, inputs)
        with torch.set_grad_enabled(self._trains and torch.is_grad_enabled()):
            output = self._body.get_image_features(
                **{k: v.to(self._device) for k, v in given.items()}, return_dict=True
            )
        embeddings = output.pooler_output
        fields = {"pooler_output": embeddings if torch.is_tensor(embeddings) else [torch.cat(list(embeddings))]}
        fields |= {name: value for name, value in output.items() if name not in (*fields, *_UNREAD)}
        tensors, structure = pytree.tree_flatten(fields)
        kind = type(output)
        leading = [(None,) * (tensor.ndim - 2) for tensor in tensors]

        def as_output(features: Features) -> Any:
            shaped = [tensor[axes] for tensor, axes in zip(features, leading, strict=True)]
            return kind(**pytree.tree_unflatten(shaped, structure))

        self._as_output = as_output
        return [tensor.flatten(0, -2) for tensor in tensors]

    @cached_property
    def _blank(self) -> Any:
        """A narrow image, of which a processor makes few tiles."""
        from ftcli.data.images.pixels import made_up

        return self.processor.process(made_up(32, 128))


def _arguments(function: Any, inputs: Any) -> dict[str, Tensor]:
    """Those of the processor's outputs for an image that the function takes, without the text's."""
    names = inspect.signature(function).parameters if function else ()
    return {name: value for name, value in inputs.items() if name in names and name not in text_inputs(inputs)}


def text_inputs(inputs: Any) -> list[str]:
    """The names of a processor's outputs that have a value for each token."""
    return [name for name in inputs if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")]
