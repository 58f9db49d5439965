"""Tells what a model's position encoding allows: how long a sequence may be, and which may share a pass."""

import re
from typing import Any

from torch import nn

# The first position of these families is the padding id + 1.
_NUMBERED_AFTER_PADDING = re.compile("roberta|camembert|data2vec|xmod|mpnet")


def _ropes(config: Any) -> list[dict[str, Any]]:
    """Returns the config's sets of RoPE parameters: a single set, or a set for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return [parameters]
    return [rope for rope in parameters.values() if isinstance(rope, dict)]


def context_length(config: Any) -> int | None:
    """Returns the most tokens that the model takes, with any RoPE scaling, or None if its config does not say."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    length = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not isinstance(length, int) or length <= 0:
        return None
    if _NUMBERED_AFTER_PADDING.search(config.model_type):
        length -= config.pad_token_id + 1
    stretched = [
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length))
        for rope in _ropes(config)
        if rope.get("rope_type") in ("dynamic", "yarn")
    ]
    return max([length, *stretched])


def rope_group(config: Any, length: int) -> tuple[int, ...]:
    """Returns a key that is equal for two sequence lengths if the model gives them the same RoPE frequencies.

    LongRoPE and dynamic RoPE pick frequencies from the longest row in a pass. For other models the key is empty.
    """
    group: list[int] = []
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            group.append(length > rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            group.append(max(length, config.max_position_embeddings))
    return tuple(group)


def rope_depends_on_length(config: Any) -> bool:
    """Returns whether the model's RoPE frequencies change with the length of a pass."""
    return bool(rope_group(config, 1))


def reset_dynamic_rope_in_each_pass(model: nn.Module) -> None:
    """Keeps one pass from changing the next. Dynamic RoPE would keep the frequencies of the longest row so far."""
    for module in model.modules():
        if "dynamic" in str(vars(module).get("rope_type", "")):
            module.register_forward_pre_hook(_forget_length)


def _forget_length(rope: Any, _: object) -> None:
    for name in [name for name in vars(rope) if name.endswith("max_seq_len_cached")]:
        prefix = name.removesuffix("max_seq_len_cached")  # a type of layer, if each has a RoPE
        if getattr(rope, name) > rope.original_max_seq_len:
            setattr(rope, name, rope.original_max_seq_len)
            setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").clone())
