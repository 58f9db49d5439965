"""Describes which of a model's weights train, and which do not."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.other import ModulesToSaveWrapper

from ftcli.errors import listing
from ftcli.model.packed.weights import packed_weights
from ftcli.model.structure import expert_count, expert_weights, head_modules, modules_of, quantised_layers, shape_of


def parameter_counts(model: Any) -> tuple[int, int]:
    """Returns the number of parameters that train, and the number of all parameters."""
    trained = sum(shape_of(weight).numel() for weight in model.parameters() if weight.requires_grad)
    total = sum(shape_of(weight).numel() for weight in model.parameters())
    return trained, total


def what_trains(model: Any, token_rows: Sequence[str], is_balanced: bool) -> Iterator[str]:
    """Yields lines for the start of a run, which say how many parameters train, and in which layers.

    `token_rows` are the tokens whose embedding rows train, and `is_balanced` says that a router balancing loss is on.
    """
    trained, total = parameter_counts(model)
    has_adapter = bool(modules_of(model, LoraLayer))
    layers = _describe_adapter(model) if has_adapter else _describe_full_tuning(model)
    yield f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}): {layers}"
    if token_rows:
        yield f"Also training the embedding rows of {listing(token_rows)}, which the model has not learnt"

    stacked = sum(shape_of(weight).numel() for weight in expert_weights(model).values())
    experts = f"The routed experts, {stacked / total:.0%} of the weights,"
    if has_adapter and stacked and not modules_of(model, ParamWrapper):
        yield f"{experts} have no adapter. adapter.experts: true adds one"
    if stacked and quantised_layers(model) and expert_weights(model).keys().isdisjoint(packed_weights(model)):
        yield f"{experts} are not quantised, since base_model.quantize_experts is false"
    if expert_count(model.config) and not (has_adapter or is_balanced):
        yield "No router balancing loss is applied. trainer.router_balancing adds one"


def _describe_adapter(model: Any) -> str:
    is_dora = any("lora_magnitude" in name for name, _ in model.named_parameters())
    text = f"{'DoRA' if is_dora else 'LoRA'} on {listing(_layer_names(model, LoraLayer), 20)}"
    saved = _layer_names(model, ModulesToSaveWrapper)
    if saved:
        text += f"; all of {listing(saved)}"
    if head_modules(model):
        text += ", and the head"
    return text


def _describe_full_tuning(model: Any) -> str:
    frozen = {".".join(name.split(".")[:2]) for name, weight in model.named_parameters() if not weight.requires_grad}
    if frozen:
        return f"every weight except {listing(sorted(frozen))}"
    return "every weight"


def _layer_names(model: Any, kind: type) -> list[str]:
    """Returns the distinct last names, such as q_proj, of the modules of that class."""
    return sorted({name.replace(".base_layer", "").rpartition(".")[2] for name in modules_of(model, kind)})
