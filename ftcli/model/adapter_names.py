"""Fits an adapter whose layers were named after another class of the same checkpoint.

A multimodal model's first layer is `model.language_model.layers.0` today. It was `language_model.model.layers.0` in
transformers 4.51, and is `model.layers.0` when only the text part is loaded.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from peft.utils.other import get_pattern_key

_PEFT = "base_model.model."  # what peft puts before each name
_CONTAINERS = {"model", "language_model", "vision_model"}  # the parts of a name in which the classes differ


class AdapterNames:
    """Translates the names in an adapter's file to those of `model`, which must not have its adapter yet."""

    def __init__(self, model: Any) -> None:
        self._modules = {name for name, _ in model.named_modules()}
        self._by_essence: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self._modules:
            if name.rpartition(".")[2] not in _CONTAINERS:
                self._by_essence[_essence(name)].append(name)

    def module(self, name: str) -> str:
        """Returns the model's name for one of the adapter's modules.

        The name changes only if the model lacks it, and has exactly one like it.
        """
        alike = self._by_essence.get(_essence(name), [])
        if name not in self._modules and len(alike) == 1:
            return alike[0]
        return name

    def weight(self, name: str) -> str:
        """Returns the name of one of the adapter's weights, with its module's name translated."""
        parts = name.removeprefix(_PEFT).split(".")
        for length in range(len(parts) - 1, 0, -1):
            module = self.module(".".join(parts[:length]))
            if module in self._modules:
                return ".".join([_PEFT + module, *parts[length:]])
        return name

    def translate(self, config: Any, weights: Collection[str]) -> None:
        """Changes a LoraConfig to name exactly the layers that `weights` adapt, if they have other names here."""
        adapted = {name.removeprefix(_PEFT).partition(".lora_")[0] for name in weights if ".lora_" in name}
        renamed = {old: self.module(old) for old in adapted}
        if all(old == new for old, new in renamed.items()):
            return

        def by_new_name(pattern: dict[str, Any]) -> dict[str, Any]:
            keys = {new: get_pattern_key(list(pattern), old) for old, new in renamed.items()}
            return {new: pattern[key] for new, key in keys.items() if key in pattern}

        config.target_modules = set(renamed.values())
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        config.rank_pattern = by_new_name(config.rank_pattern)
        config.alpha_pattern = by_new_name(config.alpha_pattern)
        if config.modules_to_save:
            config.modules_to_save = [self.module(name) if "." in name else name for name in config.modules_to_save]
        rows = config.trainable_token_indices
        if isinstance(rows, dict):
            config.trainable_token_indices = {self.module(name): rows[name] for name in rows}


def _essence(name: str) -> tuple[str, ...]:
    """Returns the parts of a module's name that are the same in every class of the checkpoint."""
    return tuple(part for part in name.split(".") if part not in _CONTAINERS)
