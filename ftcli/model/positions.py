"""What a model's position encoding allows: how long a sequence may be, and which may share a forward pass."""

import re
from typing import Any

from torch import nn

_NUMBERED_AFTER_PADDING = re.compile("roberta|camembert|data2vec|xmod")  # their first position is the padding id + 1


def _ropes(config: Any) -> list[dict[str, Any]]:
    """One set of RoPE parameters, or one per layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [parameters] if "rope_type" in parameters else [p for p in parameters.values() if isinstance(p, dict)]


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, with any RoPE scaling. None if its config does not say."""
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
    """LongRoPE and dynamic RoPE pick frequencies from the longest row in a pass. Equal answers, equal frequencies."""
    group: list[int] = []
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            group.append(length > rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            group.append(max(length, config.max_position_embeddings))
    return tuple(group)


def dynamic_ropes(model: nn.Module) -> list[nn.Module]:
    """The rotary embeddings that change with the longest sequence that they have seen."""
    return [module for module in model.modules() if "dynamic" in str(vars(module).get("rope_type", ""))]


def forget_length(rope: Any) -> None:
    """Dynamic RoPE keeps the frequencies of the longest row that it has seen, so one pass would change the next."""
    for name in [name for name in vars(rope) if name.endswith("max_seq_len_cached")]:
        prefix = name.removesuffix("max_seq_len_cached")
        if getattr(rope, name) > rope.original_max_seq_len:
            setattr(rope, name, rope.original_max_seq_len)
            setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").clone())
