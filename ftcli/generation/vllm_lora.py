"""This module says what vLLM needs to apply all of an adapter. It silently skips layers it was not told of."""

from collections.abc import Collection
from typing import Any

from ftcli.errors import InputError

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
# The model types for which vLLM declares LoRA on both the embedding and the head.
ADAPTS_EMBEDDINGS = (
    *("apertus", "exaone4", "falcon_h1", "granite", "granitemoe", "granitemoehybrid", "lfm2", "llama", "mixtral"),
    *("nemotron_h", "phi3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_moe"),
)


def lora_flags(config: Any, adapts_embeddings: bool = False) -> list[str]:
    """Returns the flags of `vllm serve` for the adapter with this peft config."""
    rank = max([config.r, *config.rank_pattern.values()])
    if rank > _RANKS[-1]:
        raise InputError(f"adapter.r: vLLM takes ranks up to {_RANKS[-1]}.\n  Lower it, or serve a merged export.")
    flags = ["--enable-lora", "--max-lora-rank", str(next(size for size in _RANKS if size >= rank))]
    if adapts_embeddings:
        flags.append("--enable-lora-embedding-modules")
    if config.target_parameters:
        flags.append("--enable-mixed-moe-lora-format")
    return flags


def adapts_embeddings(model: Any) -> bool:
    """Returns whether the embedding or the head has LoRA."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return any(hasattr(end, "lora_A") for end in ends)


def has_unreadable_experts(config: Any) -> bool:
    """Returns whether the adapter's stacked weights are any but the pair that vLLM looks for."""
    endings = {".".join(name.split(".")[-2:]) for name in config.target_parameters or ()}
    return bool(endings) and endings != {"experts.gate_up_proj", "experts.down_proj"}


def has_renamed_experts(config: Any, stored_names: Collection[str]) -> bool:
    """Returns whether transformers calls the adapted experts' block `mlp`, and vLLM `block_sparse_moe`.

    vLLM keeps the names that the checkpoint has, as for Mixtral.
    """
    is_in_mlp = any(".mlp.experts." in f".{name}" for name in config.target_parameters or ())
    return is_in_mlp and any(".block_sparse_moe.experts." in name for name in stored_names)
