"""What a model's weights are for: which are hidden matrices, which route, and which hold several matrices in one."""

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
    """How a weight's outputs divide into matrices: they are `runs` runs, and each has a piece of every matrix."""

    axis: int = -2
    runs: int = 1
    pieces: tuple[int, ...] = ()  # none for a single matrix

    def indices(self) -> list[Tensor]:
        """Each matrix's outputs."""
        table = torch.arange(self.runs * sum(self.pieces)).view(self.runs, -1)
        return [part.flatten() for part in table.split(list(self.pieces), 1)]


def is_router(model: Any, name: str, module: nn.Module) -> bool:
    """Whether the layer chooses among experts."""
    parent, _, leaf = name.rpartition(".")
    experts = expert_count(model.config)
    owner = type(model.get_submodule(parent)).__name__
    named = "router" in f"{name} {owner}".lower() or leaf.endswith("expert_gate")
    return bool(experts) and (named or ("gate" in name.split(".") and getattr(module, "out_features", 0) == experts))


def outputs_of(model: Any, name: str, layer: Any) -> Outputs:
    """For a linear layer: query, key and value if it makes all three, or gate and up if it makes both."""
    parent, _, leaf = name.rpartition(".")
    axis = -1 if isinstance(layer, Conv1D) else -2
    size = shape_of(layer.weight)[axis]
    config = model.config.get_text_config(decoder=True)
    if leaf == "gate_up_proj":
        return Outputs(axis, 1, (size // 2, size // 2))
    heads = setting(config, "num_attention_heads")
    if leaf not in _FUSED_QKV or not heads or config.model_type == "codegen":  # whose order is its own
        return Outputs(axis)
    width = getattr(model.get_submodule(parent), "head_dim", None) or config.hidden_size // heads
    keys, rest = divmod(size - heads * width, 2 * width)
    if rest or keys < 1 or heads % keys:
        return Outputs(axis)
    # NeoX, BLOOM, Falcon and their kin keep each key head beside its queries and its value.
    beside = leaf in ("query_key_value", "wqkv") and config.model_type != "chatglm"
    runs = keys if beside or config.model_type == "gpt_bigcode" else 1
    return Outputs(axis, runs, (heads * width // runs, keys * width // runs, keys * width // runs))


def hidden_matrices(model: Any) -> dict[Tensor, Outputs]:
    """The trained weights of linear layers and of stacked experts, but for the embedding, the head and routers."""
    ends = {p for module in (model.get_input_embeddings(), head_of(model)) if module for p in module.parameters()}
    return {weight: outputs for weight, outputs in _matrices(model) if weight.requires_grad and weight not in ends}


def _matrices(model: Any) -> Iterator[tuple[Tensor, Outputs]]:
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
                if len(shape := shape_of(weight)) == 3:
                    axis = -1 if getattr(module, "is_transposed", shape[-1] != width) else -2
                    runs = 1 if getattr(module, "is_concatenated", True) else shape[axis] // 2
                    halves = (shape[axis] // runs // 2,) * 2
                    yield weight, Outputs(axis, runs, halves) if leaf == "gate_up_proj" else Outputs()


def _expert_factors(wrapper: Any) -> Iterator[tuple[Tensor, Outputs]]:
    """peft keeps all the experts' A in one weight, one after another, and their B in another, interleaved."""
    rank = wrapper.r["default"]
    yield wrapper.lora_A["default"].weight, Outputs(-2, 1, (rank,) * wrapper.num_experts)
    yield wrapper.lora_B["default"].weight, Outputs(-1, rank, (1,) * wrapper.num_experts)
