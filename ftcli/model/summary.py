"""Saying what trains, and what does not."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.other import ModulesToSaveWrapper

from ftcli.errors import listing
from ftcli.model.structure import expert_count, expert_weights, modules_of, quantised_layers, shape_of


def parameter_counts(model: Any) -> tuple[int, int]:
    """Trained, and all."""
    sizes = [(p.requires_grad, shape_of(p).numel()) for p in model.parameters()]
    return sum(size for trains, size in sizes if trains), sum(size for _, size in sizes)


def what_trains(model: Any, token_rows: Sequence[str], is_balanced: bool = False) -> Iterator[str]:
    """Lines for the start of a run: how many parameters train, and in which layers."""
    parameters = dict(model.named_parameters())
    trained, total = parameter_counts(model)
    adapted, saved = (
        sorted({name.replace(".base_layer", "").rpartition(".")[2] for name in modules_of(model, kind)})
        for kind in (LoraLayer, ModulesToSaveWrapper)
    )
    frozen = sorted({".".join(name.split(".")[:2]) for name, p in parameters.items() if not p.requires_grad})
    if adapted:
        kind = "DoRA" if any("lora_magnitude" in name for name in parameters) else "LoRA"
        what = f"{kind} on {listing(adapted, 20)}" + f"; all of {listing(saved)}" * bool(saved)
        what += ", and the reward head" * hasattr(model, "score")
    else:
        what = "every weight" + (f" except {listing(frozen)}" if frozen else "")
    yield f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}): {what}"
    if token_rows:
        yield f"Also training the embedding rows of {listing(token_rows)}, which the model has not learnt"
    stacked = sum(shape_of(weight).numel() for weight in expert_weights(model).values())
    experts = f"The routed experts, {stacked / total:.0%} of the weights,"
    if adapted and stacked and not modules_of(model, ParamWrapper):
        yield f"{experts} have no adapter. adapter.experts: true adds one"
    if stacked and quantised_layers(model):
        yield f"{experts} are not quantised, since bitsandbytes takes only linear layers"
    if expert_count(model.config) and not (adapted or is_balanced):
        yield "No router balancing loss is applied. trainer.router_balancing adds one"
