"""Finds the parts of a transformers model: its head, blocks, experts, and the modules for text and for images.

The forward pass and the engines import this module, so it imports nothing that loads or saves a model.
"""

import sys
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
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


# By a word in the names of a model's functions: the module that has their kernels, and its package.
_MIXER_KERNELS = {
    "causal_conv1d": ("causal_conv1d", "causal-conv1d"),
    "delta_": ("fla", "flash-linear-attention"),
    "mamba_inner": ("mamba_ssm", "mamba-ssm"),
    "mamba2_": ("mamba_ssm", "mamba-ssm"),
}


def head_of(model: Any) -> Any:
    """Returns the model's output layer, which gives the logits of tokens or of labels. An embedding model has none."""
    if predicts_tokens(model):
        return model.get_output_embeddings()
    layers = [layer for module in head_modules(model).values() for layer in module.modules()]
    return next((layer for layer in reversed(layers) if isinstance(layer, nn.Linear)), None)


def predicts_tokens(model: Any) -> bool:
    """Returns whether it is a language model, and not a classifier or an embedding model."""
    return model.get_output_embeddings() is not None or bool(model.can_generate())


def head_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules of a classifier's head by name, with any pooler first. Other models have none."""
    body = body_of(model)
    if predicts_tokens(model) or body is model:
        return {}
    modules = {name: child for name, child in model.named_children() if body not in child.modules()}
    if getattr(body, "pooler", None) is not None:
        modules = {f"{model.base_model_prefix}.pooler": body.pooler} | modules
    return {name: module for name, module in modules.items() if list(module.parameters())}


def idle_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that have no part in the model's output, by name. That is an embedding model's pooler."""
    if body_of(model) is model and getattr(model, "pooler", None) is not None:
        return {"pooler": model.pooler}
    return {}


def is_bidirectional(config: Any) -> bool:
    """Returns whether each token sees the tokens after it too, as in an encoder."""
    text = config.get_text_config(decoder=True)
    if getattr(text, "is_causal", True) is False or getattr(text, "use_bidirectional_attention", None) is True:
        return True
    is_decoder = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    return text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def body_of(model: Any) -> Any:
    """Returns the model without its output layer."""
    if model.base_model is not model:
        return model.base_model
    # Llama 4 misnames its body, so that `base_model` is the whole model.
    inner = getattr(model, "language_model", model)
    return getattr(inner, "model", inner)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that text passes through, by name. Except in a multimodal model, that is all of them."""
    if model.config.get_text_config(decoder=True) is model.config:
        return dict(model.named_modules())
    roots = (model.get_decoder(), model.get_input_embeddings(), head_of(model))
    inside = {module for root in roots if root is not None for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def image_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the outermost modules that only images pass through, by name: the vision encoder and any projector."""
    text = set(text_modules(model).values())
    for_images = {
        name: module
        for name, module in model.named_modules()
        if "audio" not in name and text.isdisjoint(module.modules()) and list(module.parameters())
    }
    return _outermost(for_images)


def blocks(model: Any) -> list[nn.Module]:
    """Returns the layers in the model's stacks of layers, such as its decoder layers and a vision encoder's.

    A layer that shares a weight with another part of the model is left out.
    """
    stacks = _outermost(modules_of(model, nn.ModuleList)).values()
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    found = [block for stack in stacks for block in stack if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for block in found if all(uses[parameter] == 1 for parameter in block.parameters())]


def text_blocks(model: Any) -> list[nn.Module]:
    """Returns the language model's decoder layers: the `blocks` that are not a vision encoder's."""
    text = set(text_modules(model).values())
    return [block for block in blocks(model) if block in text]


def checkpointable_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the repeated layers that transformers can recompute, by name. They hold nearly all of the weights.

    Unlike `blocks`, it goes by their class, and includes layers that share weights.
    """
    return _outermost(modules_of(model, GradientCheckpointingLayer))


def shape_of(parameter: Tensor) -> torch.Size:
    """Returns a parameter's full shape, even if ZeRO-3 has emptied it or bitsandbytes has packed it."""
    quant_state = getattr(parameter, "quant_state", None)
    if quant_state:
        return torch.Size(quant_state.shape)
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def is_on_meta_device(model: nn.Module) -> bool:
    """Returns whether any of the model's weights is on the meta device, where it has a shape and no values."""
    return any(parameter.is_meta for parameter in model.parameters())


def is_quantised(module: object) -> bool:
    """Returns whether a module is one of bitsandbytes' 4-bit or 8-bit linear layers."""
    return type(module).__name__ in ("Linear4bit", "Linear8bitLt")


def quantised_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the model's 4-bit and 8-bit linear layers, by name."""
    return {name: module for name, module in model.named_modules() if is_quantised(module)}


def setting(config: Any, *names: str, default: int = 0) -> int:
    """Returns an integer from the language model's config: that of the first of `names` that is set and not 0.

    If it differs from layer to layer, the largest is returned.
    """
    text = config.get_text_config(decoder=True)
    layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
    for name in names:
        values: list[Any] = []
        for layer in layers:
            value = getattr(layer, name, None)
            values += value if isinstance(value, list | tuple) else [value]
        largest = max((value for value in values if isinstance(value, int)), default=0)
        if largest:
            return largest
    return default


def expert_count(config: Any) -> int:
    """Returns the number of experts in each layer of a mixture of experts, or 0 for a dense model."""
    for name in ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"):
        count = setting(config, name)
        if count > 1:
            return count
    return 0


def experts_per_token(config: Any) -> int:
    """Returns how many experts a router chooses for each token."""
    return setting(
        config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", default=1
    )


def unwrapped(module: Any) -> Any:
    """Returns a module of experts without peft's LoRA wrappers around it. Any other module is returned as it is."""
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def has_stacked_experts(module: nn.Module) -> bool:
    """Returns whether a module is transformers' standard one for experts, with weights [experts, rows, columns].

    Such a module is called with hidden states, the chosen experts and their weights.
    """
    return all(flag in vars(unwrapped(module)) for flag in ("has_gate", "has_bias", "is_transposed"))


def has_outputs_in_columns(experts: nn.Module, config: Any) -> bool:
    """Returns whether a module's stacked weights are [experts, inputs, outputs], as gpt-oss's and Llama 4's are."""
    if has_stacked_experts(experts):
        return bool(experts.is_transposed)
    down = getattr(experts, "down_proj", None)
    return isinstance(down, Tensor) and shape_of(down)[-1] == setting(config, "hidden_size")


def has_module_per_expert(model: nn.Module) -> bool:
    """Returns whether each expert is a separate module, so that ranks which route differently run different modules."""
    return any(name.endswith("experts") for name in modules_of(model, nn.ModuleList | nn.ModuleDict))


def expert_weights(model: Any) -> dict[str, Tensor]:
    """Returns the routed experts' stacked weights, of shape [experts, rows, columns], by name."""
    experts = expert_count(model.config)
    if not experts:
        return {}
    weights: dict[str, Tensor] = {}
    for name, module in text_modules(model).items():
        if "expert" not in f"{name} {type(module).__name__}".lower() or isinstance(module, nn.Conv1d):
            continue
        for leaf, weight in module.named_parameters(recurse=False):
            shape = shape_of(weight)
            if len(shape) == 3 and shape[0] >= experts:
                weights[f"{name}.{leaf}"] = weight
    return weights


def token_mixers(model: Any) -> list[nn.Module]:
    """Returns the modules that have a convolution over tokens, which recurrent layers begin with too."""
    modules = text_modules(model).values()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def missing_kernels(mixers: Sequence[nn.Module]) -> list[str]:
    """Returns the packages that transformers would use for these token mixers on a GPU, and that are not installed."""
    names = {name for mixer in mixers for name in vars(sys.modules[type(mixer).__module__])}
    wanted = {package for name in names for word, package in _MIXER_KERNELS.items() if word in name}
    return sorted(package for module, package in wanted if find_spec(module) is None)


def checkpoint_activations(model: Any) -> None:
    """Turns on activation checkpointing, so that each layer is computed again in the backward pass."""
    if not model.supports_gradient_checkpointing:
        raise InputError(f"trainer.activation_checkpointing: {type(model).__name__} cannot do it.\n  Remove the key.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = _checkpoint
    # That makes every embedding's output need a gradient, which would send one back through all of a frozen tower.
    for_images = [inner._forward_hooks for module in image_modules(model).values() for inner in module.modules()]
    for hook in getattr(model, "_require_grads_hooks", ()):
        if any(hook.id in hooks for hooks in for_images):
            hook.remove()


def _checkpoint(forward: Any, *inputs: Any, **options: Any) -> Any:
    """Checkpoints a layer. The random state cannot be read while a CUDA graph is recorded, so those have no dropout."""
    is_recorded = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=not is_recorded, **options)


def recompute_without_dropout(model: Any) -> list[nn.Module]:
    """Makes the checkpointed layers run in evaluation mode inside the checkpoint, and returns those layers.

    transformers checkpoints a layer only in training mode. The caller can now set these layers' `training` flag
    without turning on their dropout.
    """

    def wrapped(layer: nn.Module, recompute: Any, forward: Any, *inputs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            layer.training = False
            try:
                return forward(*inputs)
            finally:
                layer.training = True

        return recompute(run, *inputs)

    layers = [layer for layer in modules_of(model, GradientCheckpointingLayer).values() if layer.gradient_checkpointing]
    for layer in layers:
        layer._gradient_checkpointing_func = partial(wrapped, layer, layer._gradient_checkpointing_func)
    return layers
