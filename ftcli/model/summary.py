"""Saying what trains, and what does not."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper

from ftcli.errors import listing
from ftcli.model.loading import expert_count
from ftcli.model.quantised import quantised_layers
from ftcli.model.weight_roles import shape_of


def parameter_counts(model: Any) -> tuple[int, int]:
    """Trained, and all."""
    sizes = [(p.requires_grad, shape_of(p).numel()) for p in model.parameters()]
    return sum(size for trains, size in sizes if trains), sum(size for _, size in sizes)


def what_trains(model: Any, token_rows: Sequence[str]) -> Iterator[str]:
    """Lines for the start of a run: how many parameters train, and in which layers."""
    parameters = dict(model.named_parameters())
    trained, total = parameter_counts(model)
    adapted, saved = (
        sorted({name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, kind)})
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
    if expert_count(model.config):
        fused = adapted and any(p.ndim == 3 and "expert" in name for name, p in parameters.items())
        tail = "; the experts' fused weights stay frozen" if fused else ""
        tail += ", and are not quantised" * bool(fused and quantised_layers(model))
        yield f"No router balancing loss is applied, since it would depend on the micro-batch{tail}"
