"""Resolves an adapter's keys to the model's modules, so that each name is known to take effect."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ftcli.errors import InputError, closest, listing
from ftcli.model.structure import (
    LINEAR,
    expert_count,
    expert_weights,
    head_modules,
    head_of,
    idle_modules,
    is_within,
    quantised_layers,
    text_modules,
)
from ftcli.model.weight_roles import is_router
from ftcli.recipe.models import Lora

# What checkpoints and other tools call the experts and their projections.
_EXPERT_NAMES = ("experts", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def adapted_layers(model: Any, lora: Lora, saved: Sequence[str]) -> list[str]:
    """Returns the full names of the layers that get LoRA. `saved` are the modules that train whole instead."""
    layers = {name: module for name, module in _modules(model).items() if isinstance(module, (*LINEAR, nn.Embedding))}
    if lora.target_modules == "all-linear":
        return [name for name, layer in layers.items() if _is_plain(model, name, layer) and not is_within(name, saved)]

    # Stacked experts are weights and not layers, so only adapter.experts reaches them.
    expert_names = {name.rpartition(".")[2] for name in expert_weights(model)}
    if expert_names:
        expert_names.update(_EXPERT_NAMES)
    of_experts_alone = [
        target
        for target in lora.target_modules
        if target.rpartition(".")[2] in expert_names and not any(ends_with(name, target) for name in layers)
    ]
    if of_experts_alone and not lora.experts:
        cause = f"adapter.target_modules: in this model, {listing(of_experts_alone)} can only mean the routed experts."
        raise InputError(f"{cause}\n  Write adapter.experts: true, which adapts all of their projections.")

    of_layers = [target for target in lora.target_modules if target not in of_experts_alone]
    targets = _named("target_modules", of_layers, list(layers))
    if lora.experts:  # in some models, each expert is a separate module
        targets += [
            name
            for name, layer in layers.items()
            if ".experts." in name and name not in targets and _is_plain(model, name, layer)
        ]
    for name in targets:
        if is_within(name, saved):
            cause = f"adapter.modules_to_save: {name} is in adapter.target_modules too."
            raise InputError(f"{cause}\n  Keep it in only one of the two keys.")
    return targets


def adapted_experts(model: Any, lora: Lora, saved: Sequence[str]) -> list[str]:
    """Returns the full names of the experts' stacked weights that get LoRA."""
    if not lora.experts:
        return []
    names = list(expert_weights(model))
    if not names and not any(".experts." in name for name in _modules(model)):
        raise InputError("adapter.experts: this model has no routed experts that ftcli can adapt.\n  Remove the key.")
    for name in names:
        if is_within(name, saved):
            raise InputError(f"adapter.modules_to_save: {name} gets LoRA from adapter.experts.\n  Keep one of them.")
    return names


def saved_modules(model: Any, lora: Lora) -> list[str]:
    """Returns the full names of the modules that train whole, from adapter.modules_to_save.

    A tied embedding and head are one weight, so naming either trains both.
    """
    modules = {
        name: module
        for name, module in _modules(model).items()
        if name and list(module.parameters()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    names = _named("modules_to_save", lora.modules_to_save, list(modules))
    tied = tied_ends(model)
    saves_tied = any(name in names for name in tied)
    if saves_tied:
        names += [name for name in tied if name not in names]
    for name in quantised_layers(model):
        if is_within(name, names):
            fix = "Remove it, or base_model.quantization."
            raise InputError(f"adapter.modules_to_save: {name} is quantised, so it cannot train whole.\n  {fix}")
    if saves_tied and getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise InputError("adapter.modules_to_save: peft would drop this tied head's bias.\n  Leave the head out.")
    return [name for name in names if not is_within(name.rpartition(".")[0], names)]


def tied_ends(model: Any) -> list[str]:
    """Returns the names of the embedding and the head if they share a weight, and otherwise nothing."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is not None and head.weight is embedding.weight:
        return _ends(model)
    return []


def row_owners(model: Any, reached: list[str], rows: Sequence[int]) -> dict[str, list[int]]:
    """Returns peft's `trainable_token_indices`: the names of the embedding and an untied head, each with `rows`.

    A module that the adapter already trains, by `reached`, is left out.
    """
    if not rows:
        return {}
    free = [name for name in _ends(model) if not is_within(name, reached)]
    tied = tied_ends(model)
    if tied and len(free) == 1:
        cause = "adapter.target_modules: new tokens need their tied embedding rows trained."
        raise InputError(f"{cause}\n  Take the embedding and the head out of the list.")
    head = model.get_output_embeddings()
    if free and isinstance(head, nn.Linear) and type(head).forward is not nn.Linear.forward:
        cause = "adapter: some embedding rows must train, and peft would then skip part of this model's output layer."
        raise InputError(f"{cause}\n  Use the model's own template and tokens, or remove adapter.")
    return {name: list(rows) for name in free if not (tied and model.get_submodule(name) is head)}


def short_names(targets: list[str], model: Any) -> list[str]:
    """Shortens full layer names to their endings, such as `q_proj`, if those select exactly the same layers."""
    endings = {name.rpartition(".")[2] for name in targets}
    selected = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    # In a mixture of experts, peft may take an ending to mean the stacked experts as well.
    if selected == set(targets) and not expert_count(model.config):
        return sorted(endings)
    return targets


def ends_with(name: str, ending: str) -> bool:
    """Returns whether a module's dotted name ends with `ending`, counting only whole parts of the name."""
    return f".{name}".endswith(f".{ending}")


def _modules(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that an adapter may name: the language model's. A classifier's head always trains whole."""
    others = head_modules(model) | idle_modules(model)
    return {name: module for name, module in text_modules(model).items() if not is_within(name, others)}


def _ends(model: Any) -> list[str]:
    """Returns the names of the embedding and the head."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name for name, module in model.named_modules() if module in ends]


def _is_plain(model: Any, name: str, layer: nn.Module) -> bool:
    """Returns whether `target_modules: all-linear` includes the layer."""
    parent, _, leaf = name.rpartition(".")
    owner = model.get_submodule(parent)
    # Mamba's kernels read these layers' weights without calling them, which would skip an adapter.
    bypassed = leaf in ("dt_proj", "out_proj") and hasattr(owner, "A_log") and "Delta" not in type(owner).__name__
    cross_attention = "encoder_attn" in parent or "crossattention" in parent  # idle without an encoder
    grouped = "Grouped" in type(layer).__name__  # a block-diagonal product, which peft would take for a dense one
    special = layer is head_of(model) or is_router(model, name, layer) or bypassed or cross_attention or grouped
    return isinstance(layer, LINEAR) and not special


def _named(key: str, wanted: Sequence[str], names: list[str]) -> list[str]:
    """Returns the `names` that end with one of `wanted`. It raises an InputError if one of those matches nothing."""
    leaves = {name.rpartition(".")[2] for name in names}
    endings = sorted(leaf for leaf in leaves if not leaf.isdecimal())
    for target in wanted:
        if not any(ends_with(name, target) for name in names):
            near = closest(target, endings)
            fix = f"Its layers are {listing(endings, 20)}."
            if near:
                fix = f"Did you mean {near}? {fix}"
            raise InputError(f"adapter.{key}: the language model has no layer named {target}.\n  {fix}")
    return [name for name in names if any(ends_with(name, target) for target in wanted)]
