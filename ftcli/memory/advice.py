"""Describes a memory plan in words, and says what to change if it does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ftcli.errors import InputError
from ftcli.memory.estimate import PARTS, loading_peak
from ftcli.memory.plan import SMALLEST_BUDGET, Plan
from ftcli.recipe.models import Lora, Quantization
from ftcli.recipe.optimizers import Adafactor, AdamW, AdamW8bit
from ftcli.recipe.schema import Fsdp
from ftcli.recipe.trainers import Gkd

_WORTH_FREEING = 1.5e9  # bytes. The driver and this process's CUDA context take less
_SMALLER_TEACHER = "That is more than a device has. Set trainer.teacher.quantization, or shard it with fsdp"


def described(facts: dict[str, Any]) -> str:
    """Returns the sentence that reports a memory plan, from the dict that `Plan.facts` gives."""
    share = f"{_gigabytes(facts['total'])} of {_gigabytes(facts['capacity'])}"
    where = facts["device"]
    if facts["devices"] > 1:
        where = f"each of {facts['devices']} x {facts['device']}"
    parts = ", ".join(f"{name} {facts[name] / 1e9:,.1f}" for name in PARTS)
    how = f"micro-batches of {facts['micro_batch_tokens']:,} tokens in {facts['precision']}"
    if facts["activation_checkpointing"]:
        how += ", with activation checkpointing"
    if facts.get("tiled"):
        how += ", MLPs in tiles"
    if facts.get("offloaded"):
        how += ", and offloaded activations"
    if facts.get("compact"):
        how += ". The optimizer is compact: it keeps no fp32 copy of the weights, and rounds its updates stochastically"
    if facts.get("host"):
        how += f". Offloading takes {_gigabytes(facts['host'])} of each machine's CPU memory"
    return f"Memory: about {share} on {where} ({parts}), for {how}"


def memory_warnings(plan: Plan) -> Iterator[str]:
    """Yields a warning if the run may not fit in the device's or the host's memory, with what to change."""
    if plan.estimate.total > plan.devices.capacity:
        yield f"{_shortfall(plan)}. {advice(plan)}"
    elif not plan.fits_host:
        yield _host_shortfall(plan)
    elif plan.stored_teacher > plan.devices.capacity:
        yield f"The teacher takes about {_gigabytes(plan.stored_teacher)} while it scores. {_SMALLER_TEACHER}"
    elif not plan.fits:
        whole = _gigabytes(loading_peak(plan.recipe, plan.model, plan.devices))
        yield f"While it is loaded and quantised, the model takes about {whole}, which is more than a device has"


def require_room(plan: Plan) -> None:
    """Raises an InputError if the weights, gradients and optimizer alone cannot fit in the device or the host.

    Activations are only modelled, so they never stop a run.
    """
    if plan.estimate.state > plan.devices.capacity:
        override = "If the device has more memory than that, set engine.device_memory."
        raise InputError(f"{_shortfall(plan)}.\n  {advice(plan)}\n  {override}")
    offloaded = plan.estimate.offloaded
    on_host = (offloaded.total - offloaded.activations) * plan.devices.on_a_machine
    if on_host > (plan.devices.host_capacity or math.inf):
        raise InputError(_host_shortfall(plan))


def advice(plan: Plan) -> str:
    """Returns a sentence with the recipe changes that would fit, or else that save most, each with its estimate."""
    if plan.peak <= plan.devices.capacity and not plan.fits_host:
        return _host_shortfall(plan)
    now = plan.estimate.total
    best = dict[str, tuple[float, str]]()
    enough = min(plan.devices.capacity, 0.9 * now)
    # Of each knob's settings, the mildest that is enough is kept. It must save at least 2%.
    for knob, words, changed in _alternatives(plan):
        if not plan.may_change_to(changed.recipe):
            continue
        before = best[knob][0] if knob in best else 0.98 * now
        if before > enough and changed.estimate.total < before:
            best[knob] = changed.estimate.total, words
    chosen = [(total, words) for total, words in best.values() if total <= enough] or sorted(best.values())
    if not chosen:
        return "Use a smaller model, or a device with more memory."
    ways = "; ".join(f"{words} ({_gigabytes(total)})" for total, words in chosen[:4])
    return f"It would need less with {ways}."


def _alternatives(plan: Plan) -> Iterator[tuple[str, str, Plan]]:
    """Yields the changes that may save memory, each as its knob, its overrides in words, and the changed plan.

    A knob's settings come mildest first. The knobs that leave the result alone come before those that change it.
    """
    recipe = plan.recipe

    def having(**sections: Any) -> Plan:
        return replace(plan, recipe=recipe.model_copy(update=sections))

    for budget in _halves(int(recipe.trainer.micro_batch_tokens)):
        yield "budget", f"trainer.micro_batch_tokens={budget}", plan.changed("trainer", micro_batch_tokens=budget)
    if plan.model.can_recompute:
        recomputing = plan.changed("trainer", activation_checkpointing=True)
        yield "recompute", "trainer.activation_checkpointing=true", recomputing
        for level in plan.further_checkpointing:
            further = plan.changed("trainer", activation_checkpointing=level)
            yield "recompute", f"trainer.activation_checkpointing={level}", further
    if loading_peak(recipe, plan.model, plan.devices) <= plan.devices.capacity:
        for doublings in range(7 if plan.devices.kind == "cuda" else 1):
            count = plan.devices.count << doublings
            if count > 1:
                sharded = replace(having(engine=Fsdp(type="fsdp")), devices=replace(plan.devices, count=count))
                yield "engine", f"engine.type=fsdp on {count} devices", sharded
    if isinstance(recipe.trainer, Gkd) and not recipe.trainer.teacher_server:
        stored = plan.changed("trainer", teacher_stored=True)
        if stored.stored_teacher <= plan.devices.capacity:
            yield "teacher", "trainer.teacher_stored=true", stored
    yield "compact", "optimizer.compact=true", plan.changed("optimizer", compact=True)
    if isinstance(recipe.optimizer, AdamW):
        yield "optimizer", "optimizer.type=adamw_8bit", having(optimizer=AdamW8bit(type="adamw_8bit"))
        yield "optimizer", "optimizer.type=adafactor", having(optimizer=Adafactor(type="adafactor"))
    adapted = having(adapter=recipe.adapter or Lora()).changed("optimizer", compact=False)
    yield "adapter", "adapter.type=lora", adapted
    if plan.subject.base.dequantised_from in (None, Quantization.NF4):
        words = "base_model.quantization=nf4"
        if not recipe.adapter:
            words = f"adapter.type=lora and {words}"
        yield "adapter", words, adapted.changed("base_model", quantization=Quantization.NF4)
    yield "rounding", "trainer.quantize_for=null", plan.changed("trainer", quantize_for=None)
    if recipe.adapter:
        yield "tables", "base_model.quantize_embeddings=true", plan.changed("base_model", quantize_embeddings=True)
    longest = max(len(sequence) for step in plan.steps for example in step for sequence in example.sequences)
    for cap in _halves(longest):
        shorter = plan.changed("preprocessing", global_max_sequence_length=cap)
        yield "length", f"preprocessing.global_max_sequence_length={cap}", shorter


def _halves(size: int) -> list[int]:
    """Returns the powers of two below `size`, largest first, down to the smallest budget."""
    return [1 << power for power in reversed(range((size - 1).bit_length())) if 1 << power >= SMALLEST_BUDGET]


def _shortfall(plan: Plan) -> str:
    needs = _gigabytes(plan.estimate.total)
    has = _gigabytes(plan.devices.capacity)
    if plan.devices.occupied > _WORTH_FREEING:
        has += f" free. Another {_gigabytes(plan.devices.occupied)} is in use, and nvidia-smi shows by what"
    return f"This run needs about {needs} on each device, and each has {has}"


def _host_shortfall(plan: Plan) -> str:
    needs = _gigabytes(plan.host_memory)
    has = _gigabytes(plan.devices.host_capacity or 0)
    fix = "Use more machines, an adapter or a smaller model."
    return f"Offloading needs about {needs} of CPU memory on each machine, and each has {has}. {fix}"


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 2}f} GB"
