"""Counts the weights that a checkpoint has in 4 or 8 bits, and their bytes, without reading them."""

import re
from typing import Any, NamedTuple

from ftcli.model.base import ModelInfo
from ftcli.model.structure import LINEAR, expert_weights, head_of, modules_of, text_modules
from ftcli.model.unpacking import PACKED_KINDS, bytes_per_weight

_LISTS_OF_WHOLE_LAYERS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


class StoredPacked(NamedTuple):
    """Counts the weights that a checkpoint has in FP8, MXFP4 or int4."""

    weights: int = 0
    bytes: float = 0


def stored_packed(model: Any, base: ModelInfo) -> StoredPacked:
    """Counts the packed weights from the checkpoint's config alone. `model` has no adapter yet."""
    kind = base.dequantised_from
    if kind not in PACKED_KINDS:
        return StoredPacked()
    # The checkpoint has a layer for each expert, and its settings go by those names.
    sizes = {name.replace(".experts.", ".experts.0."): weight.numel() for name, weight in expert_weights(model).items()}
    if kind != "mxfp4":
        in_text = text_modules(model)
        layers = {name: layer for name, layer in modules_of(model, LINEAR).items() if name in in_text}
        sizes |= {name: layer.weight.numel() for name, layer in layers.items() if layer is not head_of(model)}
    settings = base.quantization_config
    whole = [entry for key in _LISTS_OF_WHOLE_LAYERS for entry in settings.get(key) or ()]
    count = sum(size for name, size in sizes.items() if not any(_names(entry, name) for entry in whole))
    return StoredPacked(count, count * bytes_per_weight(settings))


def _names(entry: str, layer: str) -> bool:
    """Returns whether an entry of such a list names the layer: as a pattern, or as whole parts of its name."""
    if entry.startswith("re:"):
        return bool(re.match(entry.removeprefix("re:"), layer))
    return bool(re.search(rf"(^|\.){re.escape(entry).replace(re.escape('*'), '.*')}(\.|$)", layer))
