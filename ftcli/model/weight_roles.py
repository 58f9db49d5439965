"""Tells what a model's weights are for: which are hidden matrices, which route, and which fuse several matrices."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftcli.model.structure import LINEAR, expert_count, head_of, modules_of, setting, shape_of

_FUSED_QKV = ("qkv_proj", "c_attn", "Wqkv", "W_pack", "qkv", "query_key_value", "wqkv")
_WRAPPING = re.compile(r"\.(base_layer|original_module|(lora_B|modules_to_save)\.default)(?=\.|$)")


class Outputs(NamedTuple):
    """Describes how a fused weight's outputs divide into matrices, such as query, key and value.

    The outputs are `runs` equal runs, and each run has a piece of every matrix.
    """

    axis: int = -2  # of the weight's outputs
    runs: int = 1
    pieces: tuple[int, ...] = ()  # each matrix's outputs in one run; empty for a single matrix

    def indices(self) -> list[Tensor]:
        """Returns, for each matrix, the indices of its outputs along `axis`."""
        table = torch.arange(self.runs * sum(self.pieces)).view(self.runs, -1)
        return [columns.flatten() for columns in table.split(list(self.pieces), 1)]


def is_router(model: Any, name: str, module: nn.Module) -> bool:
    """Returns whether the layer `name` is a router, which chooses among experts."""
    parent, _, leaf = name.rpartition(".")
    experts = expert_count(model.config)
    if not experts:
        return False
    parent_class = type(model.get_submodule(parent)).__name__
    if "router" in f"{name} {parent_class}".lower() or leaf.endswith("expert_gate"):
        return True
    return "gate" in name.split(".") and getattr(module, "out_features", 0) == experts


def outputs_of(model: Any, name: str, layer: Any) -> Outputs:
    """Returns how a linear layer's outputs divide: into query, key and value, into gate and up, or not at all."""
    parent, _, leaf = name.rpartition(".")
    axis = -1 if isinstance(layer, Conv1D) else -2
    size = shape_of(layer.weight)[axis]
    config = model.config.get_text_config(decoder=True)
    if leaf == "gate_up_proj":
        return Outputs(axis, 1, (size // 2, size // 2))
    heads = setting(config, "num_attention_heads")
    if leaf not in _FUSED_QKV or not heads or config.model_type == "codegen":  # CodeGen has another order
        return Outputs(axis)
    width = getattr(model.get_submodule(parent), "head_dim", None) or config.hidden_size // heads
    key_heads, remainder = divmod(size - heads * width, 2 * width)
    if remainder or key_heads < 1 or heads % key_heads:
        return Outputs(axis)
    # NeoX, BLOOM, Falcon and their kin keep each key head beside its queries and its value.
    is_interleaved = leaf in ("query_key_value", "wqkv") and config.model_type != "chatglm"
    runs = key_heads if is_interleaved or config.model_type == "gpt_bigcode" else 1
    query_size = heads * width // runs
    key_size = key_heads * width // runs
    return Outputs(axis, runs, (query_size, key_size, key_size))


def hidden_matrices(model: Any) -> dict[Tensor, Outputs]:
    """Returns the trained weights of linear layers and stacked experts, each with how its outputs divide.

    The embedding, the head and routers are left out.
    """
    ends = {weight for end in (model.get_input_embeddings(), head_of(model)) if end for weight in end.parameters()}
    return {weight: outputs for weight, outputs in _matrices(model) if weight.requires_grad and weight not in ends}


def _matrices(model: Any) -> Iterator[tuple[Tensor, Outputs]]:
    """Yields each weight of a linear layer or of stacked experts, but for routers', with how its outputs divide."""
    width = getattr(model.config.get_text_config(decoder=True), "hidden_size", None)
    of_experts = {inner for wrapper in modules_of(model, ParamWrapper).values() for inner in wrapper.modules()}
    for path, module in model.named_modules():
        name = _WRAPPING.sub("", path)  # LoRA's B has the outputs of the layer that it adapts
        if isinstance(module, ParamWrapper):
            yield from _expert_factors(module)
        elif isinstance(module, LINEAR) and module not in of_experts:
            layer = name.removesuffix(".lora_A.default")
            if not is_router(model, layer, model.get_submodule(layer)):
                yield module.weight, outputs_of(model, name, module)
        elif "expert" in f"{name} {type(module).__name__}".lower():
            for leaf, weight in module.named_parameters(recurse=False):
                shape = shape_of(weight)
                if len(shape) == 3:
                    yield weight, _gate_and_up(module, shape, width) if leaf == "gate_up_proj" else Outputs()


def _gate_and_up(experts: nn.Module, shape: torch.Size, hidden_size: int | None) -> Outputs:
    """Returns how the experts' stacked gate_up_proj divides into the gate and the up projection."""
    is_transposed = getattr(experts, "is_transposed", shape[-1] != hidden_size)
    axis = -1 if is_transposed else -2
    half = shape[axis] // 2
    if getattr(experts, "is_concatenated", True):
        return Outputs(axis, 1, (half, half))
    return Outputs(axis, half, (1, 1))  # their outputs alternate


def _expert_factors(wrapper: Any) -> Iterator[tuple[Tensor, Outputs]]:
    """Yields the LoRA weights of stacked experts, each divided into one matrix for each expert.

    peft keeps all the experts' A in one weight, one after another, and their B in another, interleaved.
    """
    rank = wrapper.r["default"]
    yield wrapper.lora_A["default"].weight, Outputs(-2, 1, (rank,) * wrapper.num_experts)
    yield wrapper.lora_B["default"].weight, Outputs(-1, rank, (1,) * wrapper.num_experts)
