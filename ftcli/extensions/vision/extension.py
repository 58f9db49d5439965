"""Gives a model the images in a batch: their features, and where their tokens are.

Padded rows tell the model which tokens are an image's, and it works out the rest. In a tree, we do two things for it:

    positions on several axes   as in Qwen-VL, where an image's tokens count rows and columns, and the text after it
                                goes on from the longer side
    two-way attention           as in Gemma 3, where an image's tokens all see one another
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.data.images.ids import id_of, image_ids, image_with
from ftcli.data.packing import Batch, Indices, padded_batch
from ftcli.errors import InputError, RunError
from ftcli.extensions.vision.encoder import ImageEncoder, ImageShape, MaxOverRanks
from ftcli.forward.attention.plan import Attend, AttentionCall, AttentionPlan
from ftcli.forward.context import ForwardContext
from ftcli.forward.extension import Extension
from ftcli.forward.probe import fault_or_failure
from ftcli.forward.scorer import Scorer
from ftcli.forward.tolerances import TOLERANCES, scores_fault
from ftcli.forward.transfer import on_device
from ftcli.model.structure import body_of, text_blocks
from ftcli.model.vision import FEATURES

Occurrence = tuple[int, Indices]  # an image's id, and the places of its tokens in the flattened batch
_PROBE_SIZES = ((64, 224), (256, 64))  # narrow, so that a processor makes few tiles of them
_PROBE_TEXT = "Look:{0}and then{0}The ferry left at nine, so Ada walked north."


class Vision(Extension):
    """Encodes a batch's images apart from its text, and adds them to the model's arguments."""

    blocks = {"stock_generate": "transformers' generate would not be given the images"}  # noqa: RUF012

    def __init__(self, processor: ImageProcessor, max_over_ranks: MaxOverRanks | None = None) -> None:
        """Takes `max_over_ranks` for a sharded model, whose ranks must all call the tower equally often."""
        self._processor = processor
        self._max_over_ranks = max_over_ranks
        self._placeholder = processor.placeholder_id
        # `calibrate` finds these two.
        self._type_arguments: list[str] = []  # the arguments that say which tokens are an image's
        self._two_way_layers: set[nn.Module] = set()
        # These two are for the embedding's next call alone.
        self._stray_placeholders: Tensor | None = None
        self._zero: Tensor | None = None

    def attach(self, model: Any, device: torch.device) -> None:
        self._device = device
        self._encoder = ImageEncoder(model, self._processor, device, self._max_over_ranks)
        self._rope_index = getattr(body_of(model), "get_rope_index", None)  # only with positions on several axes
        model.get_input_embeddings().register_forward_pre_hook(self._restore_strays)
        model.get_input_embeddings().register_forward_hook(self._add_zero)

    def begin_passes(self, micro_batches: Sequence[Sequence[Example]], upcoming: Iterable[Example]) -> None:
        self._encoder.begin_passes(micro_batches, upcoming)

    def fixed_weights(self, is_gathered: bool) -> AbstractContextManager[object]:
        return self._encoder.fixed_weights(is_gathered)

    def before_forward(self, context: ForwardContext) -> None:
        """Encodes the batch's images, and adds their features and positions to the model's arguments."""
        batch = context.batch
        if batch is None:  # another rank's pass may have images, and a sharded tower needs this rank for those
            self._encoder.encode([], [])
            return
        ids = batch.input_ids
        features, self._zero = self._encoder.encode(image_ids(ids.ravel()), batch.examples)
        occurrences = list(self._occurrences(ids.ravel()))
        kwargs = context.model_kwargs
        if occurrences:
            kwargs["input_ids"] = on_device(self._ids_for_model(ids), self._device)
            kwargs[FEATURES] = {"image": self._encoder.joined([features[image] for image, _ in occurrences])}
        if context.attention is None:
            kwargs |= self._arguments_for_rows(ids, occurrences)
            return
        if self._rope_index:
            kwargs["position_ids"] = on_device(self._positions(batch, occurrences), self._device)
            context.position_shift = self._shift
        if occurrences and self._two_way_layers:
            kernels = context.attention.kernels & {"cascade"}  # the GPU kernels are for causal attention alone
            two_way = replace(context.attention, reach=_reach(ids.size, occurrences), kernels=kernels)
            context.attention.wrappers.append(partial(self._attend_both_ways, two_way))

    def after_forward(self, context: ForwardContext) -> None:
        """Has the backward pass go on into the features of the images that no later pass needs."""
        assert context.batch is not None
        context.finished_activations += self._encoder.end_pass(context.batch.examples)

    def _attend_both_ways(
        self, two_way: AttentionPlan, attend: Attend, call: AttentionCall, plan: AttentionPlan
    ) -> Tensor:
        return attend(call, two_way if call.layer in self._two_way_layers else plan)

    def _occurrences(self, ids: NDArray[np.integer]) -> Iterator[Occurrence]:
        """Yields each image among the tokens. A tree has no fork within an image, so its tokens are consecutive."""
        places = np.flatnonzero(ids < 0)
        while len(places):
            image = int(ids[places[0]])
            count = self._encoder.shapes[image].tokens
            if np.count_nonzero(ids[places[:count]] == image) != count:
                cause = f"The model makes {count:,} tokens of the image {image_with(image).name}, unlike the processor."
                raise RunError(f"{cause}\n  Give every model the processor that belongs to base_model.")
            yield image, places[:count]
            places = places[count:]

    def _ids_for_model(self, ids: Indices) -> Indices:
        """Returns the ids with the model's placeholder for each image's token.

        A sample may hold a stray placeholder, which the model would want an image for. So only the embedding sees it.
        """
        is_stray = ids == self._placeholder
        self._stray_placeholders = on_device(is_stray, self._device) if is_stray.any() else None
        return np.where(ids < 0, self._placeholder, np.where(is_stray, 0, ids))

    def _restore_strays(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        is_stray, self._stray_placeholders = self._stray_placeholders, None
        return None if is_stray is None else (inputs[0].masked_fill(is_stray, self._placeholder),)

    def _add_zero(self, _: nn.Module, __: object, embeddings: Tensor) -> Tensor | None:
        """Ties all calls of a sharded tower into the graph, so every rank's backward pass runs the same modules."""
        zero, self._zero = self._zero, None
        return None if zero is None else embeddings + zero.to(embeddings.dtype)

    def _arguments_for_rows(self, ids: Indices, occurrences: list[Occurrence]) -> dict[str, Tensor]:
        if not occurrences:
            return {}
        grids = [self._encoder.shapes[image].grids for image, _ in occurrences]
        arguments = {name: torch.cat([grid[name] for grid in grids]).to(self._device) for name in grids[0]}
        return arguments | dict.fromkeys(self._type_arguments, on_device(ids < 0, self._device, torch.int64))

    def _positions(self, batch: Batch, occurrences: list[Occurrence]) -> Indices:
        """Returns a tree's positions, [axes, 1, tokens], or [1, tokens] if it has no image."""
        assert batch.positions is not None and batch.ends is not None
        positions = batch.positions + (self._shift(batch.prefix.ids) if batch.prefix else 0)
        on_axes = []
        for image, places in occurrences:
            offsets = self._offsets(self._encoder.shapes[image])
            on_axes.append((places, positions[places[0]] + offsets))
            after_image = slice(places[-1] + 1, batch.ends[places[0]])  # the rest of its subtree
            positions[after_image] += offsets.max() + 1 - len(places)
        if not on_axes:
            return positions[None]
        result = np.tile(positions, (len(on_axes[0][1]), 1))
        for places, image_positions in on_axes:
            result[:, places] = image_positions
        return result[:, None]

    def _shift(self, ids: NDArray[np.integer]) -> int:
        """Returns what the images among these tokens add to the positions of later tokens. All must be encoded."""
        shapes = (self._encoder.shapes[image] for image, _ in self._occurrences(ids))
        return sum(int(self._offsets(shape).max()) + 1 - shape.tokens for shape in shapes)

    def _offsets(self, shape: ImageShape) -> Indices:
        """Returns the positions that the model gives to an image alone, [axes, tokens]."""
        assert self._rope_index is not None
        ids = torch.full((1, shape.tokens), self._placeholder)
        types = dict.fromkeys(self._type_arguments, torch.ones_like(ids))
        offsets: Indices = self._rope_index(ids, **types, **shape.grids)[0][:, 0].numpy()
        return offsets

    @torch.no_grad()
    def calibrate(self, scorer: Scorer, tokens: Tokens) -> list[list[int]]:
        """Learns how the stock model is given images, and raises unless our way gives the same scores.

        One row with two images goes through the stock processor and forward pass, and then our way. After that, our way
        can stand in for the stock one in the self-check. Returns the tokens of the two images, for the probe.
        """
        from ftcli.data.images.pixels import made_up_file  # Pillow is an extra

        processor = self._processor
        images = [id_of(made_up_file(*size)) for size in _PROBE_SIZES]
        text = _PROBE_TEXT.format(processor.stock.image_token)
        ids = np.array(processor.encode_pair(tokens, text, "", images)[0], np.int32)
        pixels = [list(map(processor.pixels, images))]
        inputs = processor.stock(text=[text], images=pixels, add_special_tokens=False, return_tensors="pt")
        self._type_arguments = [name for name in inputs if name.endswith("token_type_ids")]
        places = np.flatnonzero(ids < 0)
        is_scored = np.arange(len(ids)) > places[-1]

        if np.where(ids < 0, self._placeholder, ids).tolist() != inputs["input_ids"][0].tolist():
            fault = "its processor does more to the text than expand the images"
        else:
            expected = scorer.eval()(partial(self._read_stock, inputs, int(places[0])))[is_scored[1:]]
            batch = padded_batch([Example("probe", (TokenSequence(ids, is_scored.astype(np.float32)),))])
            tolerance = TOLERANCES[scorer.compute_dtype].images
            fault = fault_or_failure(lambda: scores_fault(scorer(batch).log_probs.cpu(), expected, tolerance))
        if fault:
            cause = f"{type(scorer.model).__name__} cannot be given images that are encoded apart from its text"
            raise InputError(f"{cause}: {fault}.\n  Choose a model of another family.")
        return [list(processor.with_ids(tokens, tokens.encode(processor.expansion(i)), [i])) for i in images]

    def _read_stock(self, inputs: Any, first_place: int, scorer: Scorer) -> Tensor:
        """Returns the stock log-probability of each token but the first, and notes the layers that attend both ways."""

        def read_mask(block: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
            mask = kwargs.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 4:
                entry = mask[0, 0, first_place, first_place + 1]  # does an image's first token see its second?
                if entry if mask.dtype == torch.bool else entry == 0:
                    self._two_way_layers.update(block.modules())

        inputs = {name: value.to(scorer.device) for name, value in inputs.items()}
        with ExitStack() as hooks:
            for block in text_blocks(scorer.model):
                hooks.enter_context(block.register_forward_pre_hook(read_mask, with_kwargs=True))
            logits = scorer.stock_model()(**inputs, use_cache=False).logits[0, :-1]
        return -nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, 1:], reduction="none").cpu()


def _reach(tokens: int, occurrences: list[Occurrence]) -> Indices:
    """Returns the last token that each token sees: itself, or within an image, the last of its run of placeholders."""
    reach = np.arange(tokens)
    for _, places in occurrences:
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            reach[run] = run[-1]
    return reach
