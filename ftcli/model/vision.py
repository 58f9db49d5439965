"""Finds the parts of a vision-language model that images pass through, and loads and saves its processor.

The vision tower encodes an image's patches. The projector turns those into the embeddings of the image's tokens.
"""

import hashlib
import inspect
import json
import re
from pathlib import Path
from typing import Any

from torch import nn
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from ftcli.errors import InputError
from ftcli.model.base import ModelInfo, explained, hub_options
from ftcli.model.carrying import PROCESSOR_FILES, base_files
from ftcli.model.structure import body_of, image_modules, is_within, quantised_layers
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import TrainVision

FEATURES = "mm_encoder_outputs"  # the argument in which a model takes images that are encoded already

_PROJECTOR_IN_A_TOWER = re.compile("merger|projector|adapter")


def placeholder_id(config: Any) -> int | None:
    """Returns the id of the token that an image's embeddings replace, or None for a model that takes only text."""
    if "vision_config" not in config.sub_configs:
        return None
    return getattr(config, "image_token_id", None)


def processor_digest(spec: BaseModel) -> str:
    """Returns the SHA-256 of the files that hold the processor's settings."""
    files = base_files(spec, PROCESSOR_FILES)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load_processor(spec: BaseModel, config: Any, key: str) -> Any:
    """Returns the model's processor, with its tokenizer and Pillow's image processor.

    Its parts for video and audio are not loaded, since they need more libraries.
    """
    if type(config) not in PROCESSOR_MAPPING:
        raise InputError(f"{key}: transformers has no processor for {config.model_type}.\n  Choose another model.")
    if not base_files(spec, PROCESSOR_FILES):
        raise InputError(f"{key}: {spec.name} has no processor, which images need.\n  Save one beside the model.")
    with explained(spec, key):
        stock: Any = PROCESSOR_MAPPING[type(config)]
        others = [name for name in stock.get_attributes() if not ("image" in name or "tokenizer" in name)]

        def check(processor: Any, name: str, part: Any) -> Any:
            if name in others:
                return None
            return stock.check_argument_for_proper_class(processor, name, part)

        # A subclass that does not insist on the other parts.
        for_images: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": check})
        unused = dict.fromkeys(others, False)  # a part that is given as anything but None is not loaded
        return for_images.from_pretrained(spec.name, backend="pil", **unused, **hub_options(spec))


def save_processor(spec: BaseModel, size: dict[str, int], folder: Path) -> None:
    """Copies the model's processor files to `folder`, with any `size` that training limited images to."""
    for file in base_files(spec, PROCESSOR_FILES):
        settings = json.loads(file.read_bytes())
        for_images = settings if file.name == "preprocessor_config.json" else settings.get("image_processor")
        if size and for_images:
            for_images["size"] = size
            for older, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                if older in for_images:  # it would override `size`
                    for_images[older] = size.get(edge)
        (folder / file.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def require_separate_tower(model: Any, base: ModelInfo) -> None:
    """Raises an InputError unless the model takes images that are already encoded, so each is encoded once."""
    body = body_of(model)
    if not hasattr(body, "get_image_features") or FEATURES not in inspect.signature(type(body).forward).parameters:
        cause = f"{base.key}: {type(model).__name__} cannot be given images that are encoded apart from its text."
        raise InputError(f"{cause}\n  Choose a model of another family, or install the vision extra's transformers.")


def projectors(model: Any) -> list[str]:
    """Returns the names of the modules that turn the vision tower's output into token embeddings.

    They are the modules beside the tower, and those inside it that merge its patches.
    """
    tower = model.get_encoder("image")
    names = []
    for name, module in image_modules(model).items():
        if module is tower:
            names += [f"{name}.{child}" for child, _ in module.named_children() if _PROJECTOR_IN_A_TOWER.search(child)]
        else:
            names.append(name)
    return [member for name in names for member in _members(model, name)]


def _members(model: Any, name: str) -> list[str]:
    """Returns the names of a ModuleList's members, since the list itself is never called. Else it returns `name`."""
    module = model.get_submodule(name)
    if isinstance(module, nn.ModuleList):
        return [f"{name}.{index}" for index in range(len(module))]
    return [name]


def tower_layers(model: Any) -> list[str]:
    """Returns the names of the vision tower's linear layers, without the projector's. These can get LoRA."""
    inside = image_modules(model)
    whole = projectors(model)
    # The exact type leaves out the projection of torch's attention, whose weight is read without a call.
    linear = (name for name, module in model.named_modules() if type(module) is nn.Linear)
    return [name for name in linear if is_within(name, inside) and not is_within(name, whole)]


def trained_whole(model: Any, wanted: TrainVision, has_adapter: bool) -> list[str]:
    """Returns the names of the image modules that train in full, and not through LoRA, under `train_vision`."""
    if wanted == TrainVision.NONE:
        return []
    for_images = list(image_modules(model))
    if wanted == TrainVision.TOWER and not has_adapter:
        return for_images
    if any(is_within(name, for_images) for name in quantised_layers(model)):
        cause = "trainer.train_vision: this checkpoint stores its vision tower quantised."
        raise InputError(f"{cause}\n  Give the unquantised checkpoint, or remove the key.")
    names = projectors(model)
    if not names:
        raise InputError("trainer.train_vision: this model has no projector that ftcli can find.\n  Remove the key.")
    return names


def what_trains_of_vision(model: Any) -> TrainVision:
    """Returns the value of `train_vision` that matches which of the model's weights need a gradient."""
    inside = image_modules(model)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad and is_within(name, inside)]
    if not trained:
        return TrainVision.NONE
    whole = projectors(model)
    if all(is_within(name, whole) for name in trained):
        return TrainVision.PROJECTOR
    return TrainVision.TOWER
