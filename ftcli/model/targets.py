"""The modules that an adapter's keys name, resolved here so that each name is known to take effect."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ftcli.errors import InputError, closest, listing
from ftcli.model.structure import (
    LINEAR,
    expert_count,
    expert_weights,
    head_of,
    is_within,
    quantised_layers,
    text_modules,
)
from ftcli.model.weight_roles import is_router
from ftcli.recipe.models import Lora

_EXPERT_NAMES = (
    "experts",
    "gate_proj",
    "up_proj",
    "down_proj",
    "w1",
    "w2",
    "w3",
)  # as checkpoints and other tools have them


def adapted_layers(model: Any, lora: Lora, saved: Sequence[str]) -> list[str]:
    """The full names of the layers that get LoRA."""
    layers = {name: module for name, module in _modules(model).items() if isinstance(module, (*LINEAR, nn.Embedding))}
    if lora.target_modules == "all-linear":
        return [name for name, layer in layers.items() if _is_plain(model, name, layer) and not is_within(name, saved)]
    stacked = list(expert_weights(model))
    expert_names = {*(name.rpartition(".")[2] for name in stacked), *_EXPERT_NAMES} if stacked else set()
    of_experts_alone = [
        target
        for target in lora.target_modules
        if target.rpartition(".")[2] in expert_names and not any(ends_with(name, target) for name in layers)
    ]
    if of_experts_alone and not lora.experts:
        cause = f"adapter.target_modules: in this model, {listing(of_experts_alone)} can only mean the routed experts."
        raise InputError(f"{cause}\n  Write adapter.experts: true, which adapts all of their projections.")
    targets = _named(
        "target_modules", [one for one in lora.target_modules if one not in of_experts_alone], list(layers)
    )
    if lora.experts:  # where each is a module of its own
        targets += [
            name
            for name, layer in layers.items()
            if ".experts." in name and name not in targets and _is_plain(model, name, layer)
        ]
    for name in (name for name in targets if is_within(name, saved)):
        raise InputError(
            f"adapter.modules_to_save: {name} is in adapter.target_modules too.\n  Keep it in one of them."
        )
    return targets


def adapted_experts(model: Any, lora: Lora, saved: Sequence[str]) -> list[str]:
    """The full names of the stacked weights that get LoRA."""
    if not lora.experts:
        return []
    names = list(expert_weights(model))
    if not names and not any(".experts." in name for name in _modules(model)):
        raise InputError("adapter.experts: this model has no routed experts that ftcli can adapt.\n  Remove the key.")
    for name in (name for name in names if is_within(name, saved)):
        raise InputError(f"adapter.modules_to_save: {name} gets LoRA from adapter.experts.\n  Keep one of them.")
    return names


def saved_modules(model: Any, lora: Lora) -> list[str]:
    """A tied embedding and head are one weight, so naming either trains both."""
    modules = {
        name: module
        for name, module in _modules(model).items()
        if name and list(module.parameters()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    names = _named("modules_to_save", lora.modules_to_save, list(modules))
    tied = tied_ends(model)
    names += [name for name in tied if name not in names] if set(tied) & set(names) else []
    for name in (name for name in quantised_layers(model) if is_within(name, names)):
        fix = "Remove it, or base_model.quantization."
        raise InputError(f"adapter.modules_to_save: {name} is quantised, so it cannot train whole.\n  {fix}")
    if set(tied) & set(names) and getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise InputError("adapter.modules_to_save: peft would drop this tied head's bias.\n  Leave the head out.")
    return [name for name in names if not is_within(name.rpartition(".")[0], names)]


def tied_ends(model: Any) -> list[str]:
    """The names of the embedding and the head, if they share a weight."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    return _ends(model) if head is not None and head.weight is embedding.weight else []


def row_owners(model: Any, reached: list[str], rows: Sequence[int]) -> dict[str, list[int]]:
    """The embedding and an untied head, each with the rows to train, unless the adapter already reaches it."""
    free = [name for name in _ends(model) if not is_within(name, reached)]
    tied = tied_ends(model)
    if rows and tied and len(free) == 1:
        cause = "adapter.target_modules: new tokens need their tied embedding rows trained."
        raise InputError(f"{cause}\n  Take the embedding and the head out of the list.")
    head = model.get_output_embeddings()
    if rows and free and isinstance(head, nn.Linear) and type(head).forward is not nn.Linear.forward:
        cause = "adapter: some embedding rows must train, and peft would then skip part of this model's output layer."
        raise InputError(f"{cause}\n  Use the model's own template and tokens, or remove adapter.")
    return {name: list(rows) for name in free if rows and not (tied and model.get_submodule(name) is head)}


def short_names(targets: list[str], model: Any) -> list[str]:
    """`q_proj` for every layer's `q_proj`, where that selects the same layers."""
    endings = {name.rpartition(".")[2] for name in targets}
    selected = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    return sorted(endings) if selected == set(targets) and not expert_count(model.config) else targets


def ends_with(name: str, ending: str) -> bool:
    """Whether a module's dotted name ends with these whole parts."""
    return f".{name}".endswith(f".{ending}")


def _modules(model: Any) -> dict[str, nn.Module]:
    """A reward head always trains whole."""
    return {name: module for name, module in text_modules(model).items() if name != "score"}


def _ends(model: Any) -> list[str]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name for name, module in model.named_modules() if module in ends]


def _is_plain(model: Any, name: str, layer: nn.Module) -> bool:
    """Whether all-linear takes it."""
    parent, _, leaf = name.rpartition(".")
    owner = model.get_submodule(parent)
    # Mamba's kernels read these layers' weights without calling them, which would skip an adapter.
    bypassed = leaf in ("dt_proj", "out_proj") and hasattr(owner, "A_log") and "Delta" not in type(owner).__name__
    cross_attention = "encoder_attn" in parent or "crossattention" in parent  # idle without an encoder
    grouped = "Grouped" in type(layer).__name__  # a block-diagonal product, which peft would take for a dense one
    special = layer is head_of(model) or is_router(model, name, layer) or bypassed or cross_attention or grouped
    return isinstance(layer, LINEAR) and not special


def _named(key: str, wanted: Sequence[str], names: list[str]) -> list[str]:
    endings = sorted({leaf for name in names if not (leaf := name.rpartition(".")[2]).isdecimal()})
    for target in wanted:
        if not any(ends_with(name, target) for name in names):
            near = closest(target, endings)
            fix = (f"Did you mean {near}? " if near else "") + f"Its layers are {listing(endings, 20)}."
            raise InputError(f"adapter.{key}: the language model has no layer named {target}.\n  {fix}")
    return [name for name in names if any(ends_with(name, target) for target in wanted)]
