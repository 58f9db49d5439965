"""Counts a model's parameters on the meta device, where they take no memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftcli.forward.activation_memory import dense_mlps
from ftcli.forward.fused.recognition import is_rms_norm, is_silu_mlp
from ftcli.memory.stored_packed import StoredPacked, stored_packed
from ftcli.model.adapter import add_lora, add_lora_like, can_switch_off
from ftcli.model.base import ModelInfo
from ftcli.model.loading import skeleton, train_text_weights
from ftcli.model.packed.weights import token_tables
from ftcli.model.structure import (
    LINEAR,
    blocks,
    expert_count,
    expert_weights,
    experts_per_token,
    head_of,
    missing_kernels,
    setting,
    text_blocks,
    text_modules,
    token_mixers,
)
from ftcli.model.vision import trained_whole, what_trains_of_vision
from ftcli.model.weight_roles import hidden_matrices
from ftcli.recipe.models import ContinuedLora, Lora
from ftcli.recipe.trainers import TrainVision

_TRIAL_TOKENS = 256


class MixerSizes(NamedTuple):
    """Holds the sizes of a hybrid model's recurrent or convolutional layers, going by the first."""

    number: int = 0
    width: int = 0  # the outputs of its linear layers
    chunk: int = 1  # tokens that its reference code takes at a time
    reference_bytes: int = 0  # what that code keeps of a token for the backward pass
    has_kernels: bool = False


@dataclass(frozen=True)
class ParameterCount:
    """Holds a model's parameter counts by their role in training, and the sizes that its activations depend on."""

    config: Any
    frozen: int
    quantisable: int  # of the frozen: the linear layers but for the head
    experts: int  # of the frozen: the stacked ones
    token_tables: int  # of the frozen: the embedding and the head
    stored_packed: StoredPacked
    largest_in_blocks: int  # the elements of the decoder layers' largest tensor
    trained: int
    matrices: int  # of the trained: those that Muon takes
    embeddings: int  # of the trained
    head: int  # of the trained; an embedding if it is tied
    largest: int  # the elements of the largest trained tensor
    active: int  # the weights that a token is multiplied by
    in_use: int  # what a sharded model holds whole at once: the embedding, the head and two layers
    dora_widths: int  # the outputs of all DoRA layers
    dropout_widths: int  # the inputs of all LoRA layers, if they have dropout
    norm_widths: int  # the inputs of all norms
    gated: bool  # its MLP has a gate
    fused_mlp: bool  # see forward/fused/layers.py
    fused_norms: bool
    mixers: MixerSizes
    can_recompute: bool
    can_tile: bool
    can_switch_off: bool  # its adapter, so that it serves as its own reference
    trains_vision: TrainVision  # a saved adapter may have it too


def count_parameters(
    base: ModelInfo, adapter: Lora | ContinuedLora | None, vision: TrainVision = TrainVision.NONE
) -> ParameterCount:
    """Counts a model's frozen and trained parameters from its config alone, with the adapter attached."""
    model = skeleton(base, torch.float32)
    head = head_of(model)
    layers = blocks(model)
    linear: Iterable[Any] = text_modules(model).values() if base.sees_images else model.modules()
    quantisable = _count(m.weight for m in linear if type(m) in LINEAR and m is not head)
    experts = _count(expert_weights(model).values())
    tables = _count(token_tables(model))
    packed = stored_packed(model, base)
    active = _active(model)
    mixers = _mixer_sizes(token_mixers(model), setting(base.config, "hidden_size"))
    with torch.device("meta"):
        if isinstance(adapter, ContinuedLora):
            add_lora_like(model, base, adapter, [])
        elif adapter:
            add_lora(model, base, adapter, [], vision)
        else:
            train_text_weights(model, trained_whole(model, vision, has_adapter=False))
    parameters = dict(model.named_parameters())
    trained = [p for p in model.parameters() if p.requires_grad]
    total = _count(parameters.values())
    sizes = [_count(layer.parameters()) for layer in layers]
    adapted = [module for module in model.modules() if isinstance(module, lora.Linear)]
    return ParameterCount(
        config=base.text_config,
        frozen=total - _count(trained),
        quantisable=quantisable,
        experts=experts,
        token_tables=tables,
        stored_packed=packed,
        largest_in_blocks=max((p.numel() for layer in layers for p in layer.parameters()), default=0),
        trained=_count(trained),
        matrices=_count(hidden_matrices(model)),
        embeddings=_count(m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad),
        head=_count(p for p in head_of(model).parameters() if p.requires_grad) if head is not None else 0,
        largest=max(map(Tensor.numel, trained), default=0),
        active=active,
        in_use=total - sum(sizes) + 2 * max(sizes, default=0),
        dora_widths=_count(p for name, p in parameters.items() if "lora_magnitude" in name),
        dropout_widths=sum(m.in_features or 0 for m in adapted) if adapter and adapter.dropout else 0,
        norm_widths=sum(_norm_width(name, p, base.text_config) for name, p in parameters.items()),
        gated=any("gate" in name or ".w3." in name for name in parameters),
        fused_mlp=any(map(is_silu_mlp, model.modules())),
        fused_norms=any(map(is_rms_norm, model.modules())),
        mixers=mixers,
        can_recompute=model.supports_gradient_checkpointing,
        can_tile=bool(dense_mlps(model)),
        can_switch_off=can_switch_off(model, adapter),
        trains_vision=what_trains_of_vision(model) if base.sees_images else TrainVision.NONE,
    )


def count_frozen(base: ModelInfo) -> ParameterCount:
    """Counts the parameters of a model that does not train."""
    whole = count_parameters(base, None)
    return replace(whole, frozen=whole.frozen + whole.trained, trained=0)


def _active(model: Any) -> int:
    """Counts the weights that a token is multiplied by: the text layers, with only its experts, and the head."""
    in_layers = [pair for layer in text_blocks(model) for pair in layer.named_parameters()]
    routed = _count(parameter for name, parameter in in_layers if ".experts." in f".{name}")
    idle = 1 - experts_per_token(model.config) / (expert_count(model.config) or 1)
    head = head_of(model)
    active = _count(parameter for _, parameter in in_layers) - round(routed * idle)
    if head:
        active += _count(head.parameters())
    return active


def _mixer_sizes(mixers: list[Any], hidden: int) -> MixerSizes:
    """Measures the first token mixer, by running it on the meta device and adding up what autograd keeps."""
    if not mixers:
        return MixerSizes()
    mixer = mixers[0]
    width = sum(layer.out_features for layer in mixer.modules() if isinstance(layer, nn.Linear)) or hidden
    kept: dict[Any, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            mixer(torch.empty(1, _TRIAL_TOKENS, hidden, device="meta", requires_grad=True))
        weights = {parameter.untyped_storage() for parameter in mixer.parameters()}
        per_token = sum(size for storage, size in kept.items() if storage not in weights) // _TRIAL_TOKENS
    except Exception:  # it takes other inputs, or looks at their values
        per_token = 32 * width
    chunk = getattr(mixer, "chunk_size", 64 if hasattr(mixer, "A_log") else 1)
    return MixerSizes(len(mixers), width, chunk, per_token, has_kernels=not missing_kernels(mixers))


def _norm_width(name: str, parameter: Tensor, config: Any) -> int:
    """Returns how many elements of a token a norm is applied to, or 0 if the parameter is not a norm's weight."""
    if not re.search(r"(norm|ln)\w*\.(original_module\.)?weight$", name):
        return 0
    if parameter.numel() != setting(config, "head_dim"):
        return parameter.numel()
    # A norm that is as wide as one attention head is applied to each.
    heads = setting(config, "num_key_value_heads" if ".k_" in name else "num_attention_heads")
    return parameter.numel() * (heads or 1)


def _count(tensors: Iterable[Tensor]) -> int:
    """Counts the tensors' elements, and a tied tensor's only once."""
    return sum(map(Tensor.numel, set(tensors)))
