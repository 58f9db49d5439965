"""Saying what trains, and what does not."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft.tuners.lora import LoraLayer

from ftcli.errors import listing
from ftcli.model.loading import expert_count


def parameter_counts(model: Any) -> tuple[int, int]:
    """Trained, and all."""
    return sum(p.numel() for p in model.parameters() if p.requires_grad), sum(p.numel() for p in model.parameters())


def what_trains(model: Any, token_rows: Sequence[str]) -> Iterator[str]:
    parameters = dict(model.named_parameters())
    trained, total = parameter_counts(model)
    adapted = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, LoraLayer)})
    frozen = sorted({".".join(name.split(".")[:2]) for name, p in parameters.items() if not p.requires_grad})
    if adapted:
        what = f"LoRA on {listing(adapted, 20)}" + ", and the reward head" * hasattr(model, "score")
    else:
        what = "every weight" + (f" except {listing(frozen)}" if frozen else "")
    yield f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}): {what}"
    if token_rows:
        yield f"Also training the embedding rows of {listing(token_rows)}, which the model has not learnt"
    if expert_count(model.config):
        fused = adapted and any(p.ndim == 3 and "expert" in name for name, p in parameters.items())
        tail = "; the experts' fused weights stay frozen" if fused else ""
        yield f"No router balancing loss is applied, since it would depend on the micro-batch{tail}"
