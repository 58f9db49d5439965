"""Finds the parts of a transformers model: its head, blocks, experts, and the modules for text and for images.

The forward pass and the engines import this module, so it imports nothing that loads or saves a model.
"""

from collections import Counter
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ftcli.errors import InputError

LINEAR = (nn.Linear, Conv1D)  # Conv1D is GPT-2's linear layer, whose weight is [inputs, outputs]


def modules_of(model: nn.Module, kind: Any) -> dict[str, Any]:
    """Returns the modules that are instances of `kind`, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def is_within(name: str, modules: Container[str]) -> bool:
    """Returns whether a dotted name is that of one of the modules, or of something inside one."""
    parts = name.split(".")
    return any(".".join(parts[: depth + 1]) in modules for depth in range(len(parts)))


def _outermost(modules: dict[str, Any]) -> dict[str, Any]:
    """Returns the modules that lie inside none of the others. Parents must come before their children."""
    found: dict[str, Any] = {}
    for name, module in modules.items():
        if not is_within(name, found):
            found[name] = module
    return found


def head_of(model: Any) -> Any:
    """The layer that gives logits, or a reward."""
    return model.get_output_embeddings() or getattr(model, "score", None)


def body_of(model: Any) -> Any:
    """The model without its head. Llama 4 misnames that part, so that `base_model` is the whole."""
    if model.base_model is not model:
        return model.base_model
    inner = getattr(model, "language_model", model)
    return getattr(inner, "model", inner)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """The modules that text passes through: all of them, except in a multimodal model."""
    if model.config.get_text_config(decoder=True) is model.config:
        return dict(model.named_modules())
    roots = (model.get_decoder(), model.get_input_embeddings(), head_of(model))
    inside = {module for root in roots if root is not None for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def image_modules(model: Any) -> dict[str, nn.Module]:
    """The outermost modules that only images pass through: the vision tower, and any projector beside it."""
    text = set(text_modules(model).values())
    for_images = {
        name: module
        for name, module in model.named_modules()
        if "audio" not in name and text.isdisjoint(module.modules()) and list(module.parameters())
    }
    return _outermost(for_images)


def blocks(model: Any) -> list[nn.Module]:
    """The blocks of the model's layer stacks. One that shares a weight with another part is not a block."""
    stacks = _outermost(modules_of(model, nn.ModuleList)).values()
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = [block for stack in stacks for block in stack if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for block in found if all(uses[parameter] == 1 for parameter in block.parameters())]


def text_blocks(model: Any) -> list[nn.Module]:
    """Those of the language model, without a vision tower's."""
    text = set(text_modules(model).values())
    return [block for block in blocks(model) if block in text]


def checkpointable_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated layers that hold nearly all of a model's weights, by name."""
    return _outermost(modules_of(model, GradientCheckpointingLayer))


def shape_of(parameter: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter, and bitsandbytes packs one; each keeps its shape aside."""
    packed = getattr(parameter, "quant_state", None)
    return torch.Size(packed.shape if packed else getattr(parameter, "ds_shape", parameter.shape))


def is_on_meta_device(model: nn.Module) -> bool:
    """Whether its weights have no values."""
    return any(parameter.is_meta for parameter in model.parameters())


def is_quantised(module: object) -> bool:
    """Whether it is one of bitsandbytes' linear layers."""
    return type(module).__name__ in ("Linear4bit", "Linear8bitLt")


def quantised_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that bitsandbytes holds, by name."""
    return {name: m for name, m in model.named_modules() if is_quantised(m)}


def setting(config: Any, *names: str, default: int = 0) -> int:
    """The first of these numbers that the text config has. Where it differs from layer to layer, the largest."""
    text = config.get_text_config(decoder=True)
    layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
    for name in names:
        found = [getattr(layer, name, None) for layer in layers]
        values = [value for one in found for value in (one if isinstance(one, list | tuple) else [one])]
        if largest := max((value for value in values if isinstance(value, int)), default=0):
            return largest
    return default


def expert_count(config: Any) -> int:
    """The experts in each layer of a mixture of experts; 0 for a dense model."""
    counts = (
        setting(config, name) for name in ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    )
    return next((count for count in counts if count > 1), 0)


def experts_per_token(config: Any) -> int:
    """How many experts a router chooses."""
    return setting(
        config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", default=1
    )


def unwrapped(module: Any) -> Any:
    """The module inside any adapters on its stacked weights."""
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is transformers' common module of experts, called with hidden states, choices and their weights."""
    return all(flag in vars(unwrapped(module)) for flag in ("has_gate", "has_bias", "is_transposed"))


def expert_weights(model: Any) -> dict[str, Tensor]:
    """The stacked weights of the routed experts, by name."""
    if not (experts := expert_count(model.config)):
        return {}
    return {
        f"{name}.{leaf}": weight
        for name, module in text_modules(model).items()
        for leaf, weight in module.named_parameters(recurse=False)
        if len(shape := shape_of(weight)) == 3 and shape[0] >= experts and not isinstance(module, nn.Conv1d)
        if "expert" in f"{name} {type(module).__name__}".lower()
    }


def checkpoint_activations(model: Any) -> None:
    """Has each layer recomputed in the backward pass."""
    if not model.supports_gradient_checkpointing:
        raise InputError(f"trainer.activation_checkpointing: {type(model).__name__} cannot do it.\n  Remove the key.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # That makes every embedding's output need a gradient, which would send one back through all of a frozen tower.
    for_images = [part._forward_hooks for module in image_modules(model).values() for part in module.modules()]
    for hook in getattr(model, "_require_grads_hooks", ()):
        if any(hook.id in hooks for hooks in for_images):
            hook.remove()


def recompute_without_dropout(model: Any) -> list[nn.Module]:
    """The layers that are recomputed, which they are only in training mode. Inside, they are now in evaluation mode."""

    def wrapped(layer: nn.Module, checkpoint: Any, forward: Any, *inputs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            layer.training = False
            try:
                return forward(*inputs)
            finally:
                layer.training = True

        return checkpoint(run, *inputs)

    layers = [layer for layer in modules_of(model, GradientCheckpointingLayer).values() if layer.gradient_checkpointing]
    for layer in layers:
        layer._gradient_checkpointing_func = partial(wrapped, layer, layer._gradient_checkpointing_func)
    return layers
