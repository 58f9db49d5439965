"""A model's parameters, counted on a skeleton that has no memory behind it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftcli.forward.fused_layers import is_rms_norm, is_silu_mlp
from ftcli.model.adapter import add_lora, add_lora_like, can_switch_off
from ftcli.model.base import Base
from ftcli.model.loading import head_of, skeleton, train_text_weights
from ftcli.model.weight_roles import LINEAR, blocks, hidden_matrices
from ftcli.recipe.models import ContinuedLora, Lora


@dataclass(frozen=True)
class ParameterCount:
    """A model's parameters by their part in training, and the sizes that its activations depend on."""

    config: Any
    frozen: int
    quantisable: int  # of the frozen
    trained: int
    matrices: int  # of the trained: those that Muon takes
    embeddings: int  # of the trained
    head: int  # of the trained; an embedding if it is tied
    largest: int  # trained tensor
    in_use: int  # what a sharded model holds whole at once: the embedding, the head and two layers
    dora_widths: int  # the outputs of all DoRA layers
    dropout_widths: int  # the inputs of all LoRA layers, if they have dropout
    norm_widths: int  # the inputs of all norms
    gated: bool  # its MLP
    fused_mlp: bool  # see forward/fused_layers.py
    fused_norms: bool
    can_recompute: bool
    can_switch_off: bool


def count_parameters(base: Base, adapter: Lora | ContinuedLora | None) -> ParameterCount:
    """Counts from the config alone, with the adapter attached."""
    model = skeleton(base, torch.float32)
    head = head_of(model)
    layers = blocks(model)
    quantisable = _count(m.weight for m in model.modules() if type(m) in LINEAR and m is not head)
    with torch.device("meta"):
        if isinstance(adapter, ContinuedLora):
            add_lora_like(model, base, adapter, [])
        elif adapter:
            add_lora(model, base, adapter, [])
        else:
            train_text_weights(model)
    parameters = dict(model.named_parameters())
    trained = [p for p in model.parameters() if p.requires_grad]
    sizes = [_count(layer.parameters()) for layer in layers]
    adapted = [module for module in model.modules() if isinstance(module, lora.Linear)]
    return ParameterCount(
        config=base.text_config,
        frozen=_count(parameters.values()) - _count(trained),
        quantisable=quantisable,
        trained=_count(trained),
        matrices=_count(hidden_matrices(model)),
        embeddings=_count(m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad),
        head=_count(p for p in head_of(model).parameters() if p.requires_grad) if head is not None else 0,
        largest=max(map(Tensor.numel, trained), default=0),
        in_use=_count(parameters.values()) - sum(sizes) + 2 * max(sizes, default=0),
        dora_widths=_count(p for name, p in parameters.items() if "lora_magnitude" in name),
        dropout_widths=sum(m.in_features or 0 for m in adapted) if adapter and adapter.dropout else 0,
        norm_widths=sum(_norm_width(name, p, base.text_config) for name, p in parameters.items()),
        gated=any("gate" in name or ".w3." in name for name in parameters),
        fused_mlp=any(map(is_silu_mlp, model.modules())),
        fused_norms=any(map(is_rms_norm, model.modules())),
        can_recompute=model.supports_gradient_checkpointing,
        can_switch_off=can_switch_off(model),
    )


def _norm_width(name: str, parameter: Tensor, config: Any) -> int:
    """A norm that is as wide as one attention head is applied to each."""
    if not re.search(r"(norm|ln)\w*\.(original_module\.)?weight$", name):
        return 0
    per_head = parameter.numel() == getattr(config, "head_dim", None)
    heads = getattr(config, "num_key_value_heads" if ".k_" in name else "num_attention_heads", None)
    return parameter.numel() * ((heads or 1) if per_head else 1)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(map(Tensor.numel, set(tensors)))
