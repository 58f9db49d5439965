"""Choosing the micro-batch and activation checkpointing from the estimate, and what to change if it is too high."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from ftcli.data.example import Example
from ftcli.errors import InputError
from ftcli.memory.census import Census, census
from ftcli.memory.device import Devices
from ftcli.memory.estimate import Estimate, estimate
from ftcli.memory.workload import heavy_steps, loads
from ftcli.prepare import Prepared
from ftcli.recipe.models import Lora, Quantization
from ftcli.recipe.optimizers import Adafactor, AdamW, AdamW8bit, MuonClip
from ftcli.recipe.sampling import Grpo
from ftcli.recipe.schema import Fsdp, Recipe

# Beyond the first budget there is little speed to gain. Below the second, recomputing costs less than shrinking.
_BUDGETS = {"cuda": (8192, 1024), "cpu": (2048, 512), "mps": (2048, 512)}
_SMALLEST = 128


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 2}f} GB"


def described(facts: dict[str, Any]) -> str:
    """`Plan.facts` in words."""
    parts = ", ".join(
        f"{name} {facts[name] / 1e9:,.1f}" for name in ("weights", "gradients", "optimizer", "activations")
    )
    where = f"each of {facts['devices']} x {facts['device']}" if facts["devices"] > 1 else facts["device"]
    how = f"micro-batches of {facts['micro_batch_tokens']:,} tokens in {facts['precision']}"
    how += ", with activation checkpointing" * facts["activation_checkpointing"]
    return (
        f"Memory: about {gigabytes(facts['total'])} of {gigabytes(facts['capacity'])} on {where} ({parts}), for {how}"
    )


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with the precision and the memory knobs resolved
    devices: Devices
    prepared: Prepared
    steps: list[list[Example]]
    known: dict[str, Census] = field(default_factory=dict)

    @cached_property
    def estimate(self) -> Estimate:
        recipe, options = self.recipe, self.recipe.trainer
        model, caps = (
            self._census("base_model"),
            (recipe.preprocessing.global_max_sequence_length, self.prepared.merger.cap),
        )
        keys = [key for key in self.prepared.consulted if key != "trainer.reference" or isinstance(options, Grpo)]
        consulted = [(self._census(key), self.prepared.consulted[key].spec.quantization) for key in keys]
        if isinstance(options, Grpo) and options.beta and not options.reference:
            shared = isinstance(recipe.adapter, Lora) and model.can_switch_off
            consulted += [] if shared else [(model, recipe.base_model.quantization)]
        heaviest = list(loads(self.steps, int(options.micro_batch_tokens), self.devices.count, caps[0] or caps[1]))
        return estimate(recipe, model, consulted, self.devices, heaviest)

    def _census(self, key: str) -> Census:
        adapter = self.recipe.adapter if key == "base_model" else None
        if (name := f"{key} {adapter!r}") not in self.known:
            found = census(self.prepared.consulted.get(key, self.prepared.base), adapter)
            self.known[name] = (
                found if key == "base_model" else replace(found, frozen=found.frozen + found.trained, trained=0)
            )
        return self.known[name]

    def changed(self, section: str, **changes: Any) -> "Plan":
        return replace(self, recipe=self.recipe.updated(section, **changes))

    def settled(self) -> "Plan":
        """The fastest choice that fits with room for the estimate's error, or else the leanest."""
        options, (most, least) = self.recipe.trainer, _BUDGETS[self.devices.kind]
        asked, recompute = options.micro_batch_tokens, options.activation_checkpointing
        budgets = [most >> times for times in range((most // _SMALLEST).bit_length())] if asked == "auto" else [asked]
        if recompute == "auto" and self._census("base_model").can_recompute:
            choices = [(b, False) for b in budgets if b >= least or b == asked] + [(b, True) for b in budgets]
        else:
            choices = [(budget, recompute is True) for budget in budgets]
        tried = []
        for budget, again in choices:
            plan = self.changed("trainer", micro_batch_tokens=budget, activation_checkpointing=again)
            if (need := plan.estimate).total + need.activations / 4 <= 0.95 * self.devices.capacity:
                return plan
            tried.append((need.activations, plan))
        return next(plan for size, plan in tried if size <= 1.05 * min(size for size, _ in tried))

    def facts(self) -> dict[str, Any]:
        options, need = self.recipe.trainer, self.estimate
        knobs = options.model_dump(mode="json", include={"precision", "micro_batch_tokens", "activation_checkpointing"})
        sizes = {name: round(size) for name, size in (asdict(need) | {"total": need.total}).items()}
        return (
            sizes
            | {"capacity": self.devices.capacity, "device": self.devices.kind, "devices": self.devices.count}
            | knobs
        )

    def warnings(self) -> Iterator[str]:
        if (need := self.estimate).total > self.devices.capacity:
            yield f"{self._shortfall(need)}. {self.advice()}"

    def require_room(self) -> None:
        """Only what is certain stops a run."""
        if (need := self.estimate).state > self.devices.capacity:
            override = "If there is more memory than that, say so in engine.device_memory."
            raise InputError(f"{self._shortfall(need)}.\n  {self.advice()}\n  {override}")

    def _shortfall(self, need: Estimate) -> str:
        needs, has = gigabytes(need.total), gigabytes(self.devices.capacity)
        return f"This run needs about {needs} on each device, and each has {has}"

    def advice(self) -> str:
        """The changes that would fit, or failing that those that save most, each with its own estimate."""
        now, best = self.estimate.total, dict[str, tuple[float, str]]()
        enough = min(self.devices.capacity, 0.9 * now)
        for knob, words, plan in self._alternatives():  # of a knob's settings, the mildest that is enough
            if (before := best.get(knob, (0.98 * now, ""))[0]) > enough and (total := plan.estimate.total) < before:
                best[knob] = total, words
        chosen = [one for one in best.values() if one[0] <= enough] or sorted(best.values())
        ways = "; ".join(f"{words} ({gigabytes(total)})" for total, words in chosen[:4])
        return f"It would need less with {ways}." if ways else "Use a smaller model, or a device with more memory."

    def _alternatives(self) -> Iterator[tuple[str, str, "Plan"]]:
        """Those that leave the result alone come first."""
        recipe, options, can_shard = self.recipe, self.recipe.trainer, not self.recipe.base_model.quantization
        for budget in _halves(int(options.micro_batch_tokens)):
            yield "budget", f"trainer.micro_batch_tokens={budget}", self.changed("trainer", micro_batch_tokens=budget)
        if self._census("base_model").can_recompute:
            yield (
                "recompute",
                "trainer.activation_checkpointing=true",
                self.changed("trainer", activation_checkpointing=True),
            )
        for count in (self.devices.count << times for times in range(7 if self.devices.kind == "cuda" else 1)):
            if can_shard and count > 1 and not isinstance(recipe.optimizer, AdamW8bit):
                sharded = recipe.model_copy(update={"engine": Fsdp(type="fsdp")})
                yield (
                    "engine",
                    f"engine.type=fsdp on {count} devices",
                    replace(self, recipe=sharded, devices=replace(self.devices, count=count)),
                )
        if isinstance(recipe.optimizer, AdamW):
            for lean in [AdamW8bit(type="adamw_8bit")] * (recipe.engine.type == "ddp") + [Adafactor(type="adafactor")]:
                yield (
                    "optimizer",
                    f"optimizer.type={lean.type}",
                    replace(self, recipe=recipe.model_copy(update={"optimizer": lean})),
                )
        if not isinstance(recipe.optimizer, MuonClip):
            adapted = replace(self, recipe=recipe.model_copy(update={"adapter": recipe.adapter or Lora()}))
            yield "adapter", "adapter.type=lora", adapted
            if recipe.engine.type == "ddp":
                words = "adapter.type=lora and " * (not recipe.adapter) + "base_model.quantization=nf4"
                yield "adapter", words, adapted.changed("base_model", quantization=Quantization.NF4)
        for cap in _halves(max(len(sequence) for step in self.steps for one in step for sequence in one.sequences)):
            shorter = self.changed("preprocessing", global_max_sequence_length=cap)
            yield "length", f"preprocessing.global_max_sequence_length={cap}", shorter


def _halves(size: int) -> list[int]:
    """The powers of two below it, largest first."""
    return [1 << power for power in range((size - 1).bit_length() - 1, _SMALLEST.bit_length() - 2, -1)]


def plan_memory(recipe: Recipe, prepared: Prepared, devices: Devices) -> Plan:
    """The recipe's precision must be resolved."""
    return Plan(recipe, devices, prepared, heavy_steps(prepared)).settled()
