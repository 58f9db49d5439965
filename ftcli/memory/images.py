"""Estimates the memory that images take: the vision encoder's activations, kept features, and waiting pixels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ftcli.build.run_models import RunModels
from ftcli.data.cache.splits import Split
from ftcli.data.encode.pixel_queue import FEATURE_CACHE_BYTES, images_ahead
from ftcli.model.structure import setting
from ftcli.recipe.trainers import TrainVision


@dataclass(frozen=True)
class ImageSizes:
    """Holds the sizes of a run's vision encoder and its images, going by the row whose images have most tokens."""

    tokens: int  # of one image
    patches: int  # of that image
    pixel_bytes: int  # of all that the processor makes of it
    all_tokens: int  # of the training rows' images
    feature_width: int  # of a token
    layers: int
    width: int
    inner_width: int

    def activations(self, image_tokens: int, size: int, trains: TrainVision, recompute: bool) -> int:
        """Returns the encoder's bytes for a micro-batch with so many image tokens. An element has `size` bytes."""
        layer = (7 * self.width + 2 * self.inner_width) * size  # what autograd keeps of a patch
        patches = image_tokens * self.patches // self.tokens
        # An image's forward pass holds one layer's activations. Some encoders keep every layer's output too.
        forward = self.patches * (layer + self.layers * self.width * size) + self.pixel_bytes
        if trains == TrainVision.PROJECTOR:
            return forward + patches * 4 * self.width * size
        if trains != TrainVision.TOWER:
            return forward
        if recompute:
            return forward + patches * (layer + self.layers * self.width * 4)
        return forward + patches * self.layers * layer

    def in_cpu_memory(self, size: int, trains: TrainVision) -> int:
        """Returns the bytes of CPU memory for the pixels that are made ahead, and a frozen encoder's kept features."""
        pixels = images_ahead() * self.pixel_bytes
        if trains != TrainVision.NONE:
            return pixels
        return pixels + min(FEATURE_CACHE_BYTES, self.all_tokens * self.feature_width * size)


def image_sizes(models: RunModels, train: Split) -> ImageSizes | None:
    """Measures the training rows' largest image and the vision encoder. Returns None if no row has an image."""
    processor = models.merger.images
    if processor is None or not train.has_images:
        return None
    tokens_per_image = train.column("image_tokens") / np.maximum(1, train.column("images") * train.column("sequences"))
    example = train.example(int(tokens_per_image.argmax()))
    inputs = processor.process(processor.pixels(example.image_ids[0]))
    config = models.base.config.vision_config
    deepstack = len(getattr(config, "deepstack_visual_indexes", None) or ())
    width = setting(config, "embed_dim", "hidden_size")
    return ImageSizes(
        tokens=int((inputs["input_ids"] == processor.placeholder_id).sum()),
        patches=_patches(inputs["pixel_values"], config),
        pixel_bytes=sum(value.nbytes for value in inputs.values()),
        all_tokens=int(train.column("image_tokens").sum()),
        feature_width=setting(models.base.config, "hidden_size") * (1 + deepstack),
        layers=setting(config, "num_hidden_layers", "depth", default=1),
        width=width,
        inner_width=setting(config, "intermediate_size", default=4 * width),
    )


def _patches(pixels: Tensor, config: Any) -> int:
    """Returns the number of patches in an image's pixels. Some processors repeat it as the frames of a video."""
    patch = 3 * setting(config, "patch_size", default=16) ** 2 * setting(config, "temporal_patch_size", default=1)
    return math.ceil(pixels.numel() / patch)
