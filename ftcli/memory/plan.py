"""Choosing the micro-batch and the kind of activation checkpointing from the estimate."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ftcli.build.data import DataSummary
from ftcli.build.packer import build_packer
from ftcli.build.run_models import RunModels
from ftcli.data.branches import CALL_COST
from ftcli.data.example import Example
from ftcli.data.packing import Packer
from ftcli.forward.activation_memory import TILE
from ftcli.memory.activations import Activations
from ftcli.memory.device import Devices
from ftcli.memory.estimate import PARTS, Estimate, Resident, estimate, loading_peak
from ftcli.memory.images import ImageSizes, image_sizes
from ftcli.memory.parameter_count import ParameterCount, count_parameters
from ftcli.memory.workload import Epoch, epoch_of, heavy_steps, largest_step, loads, sharing_budget
from ftcli.model.base import ModelInfo
from ftcli.recipe.compatibility import HYBRID, IMAGES, incompatibilities
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.models import Lora
from ftcli.recipe.schema import Recipe

# Beyond the first budget, only more sharing gains speed. Below the second, recomputing costs less than shrinking.
_BUDGETS = {"cuda": (8192, 1024), "cpu": (768, 384), "mps": (2048, 512)}
SMALLEST_BUDGET = 128
_OFFLOADED_ABOVE = 512  # tokens in a row. With shorter ones, a smaller micro-batch saves as much
# Tokens x layers x width. In the traced model of an H100, fusing so many saves the minute that compiling may take.
_REPAYS_COMPILING = 3e11
_KNOBS = {"precision", "micro_batch_tokens"}


class Subject(NamedTuple):
    """What a plan needs to know of a run, besides its recipe and its heaviest steps."""

    base: ModelInfo
    frozen_models: dict[str, ModelInfo]
    cap: int | None  # on a sequence's tokens
    total_steps: int


@dataclass(frozen=True)
class Plan:
    """A recipe with its memory settings chosen, and the estimate for them."""

    recipe: Recipe  # with the precision and the memory knobs resolved
    devices: Devices
    subject: Subject
    steps: list[list[Example]]
    known: dict[str, ParameterCount] = field(default_factory=dict)  # shared with the plans that are made from this one
    images: ImageSizes | None = None

    @property
    def model(self) -> ParameterCount:
        if (key := repr(self.recipe.adapter)) not in self.known:
            self.known[key] = count_parameters(self.subject.base, self.recipe.adapter, self.recipe.trainer.train_vision)
        return self.known[key]

    @property
    def teams(self) -> int:
        """How many sets of ranks a step is dealt to."""
        return max(1, self.devices.count // self.recipe.engine.sequence_parallel)

    def _packer(self, budget: int) -> Packer:
        base = self.subject.base
        readers = [base, *filter(None, [self.subject.frozen_models.get("trainer.teacher")])]
        configs = [reader.text_config for reader in readers]
        return build_packer(self.recipe, configs, base.scalar, bool(self.model.mixers.number), budget)

    def epoch(self, data: DataSummary) -> Epoch:
        """Returns the work in the first epoch, under this plan."""
        packer = self._packer(int(self.recipe.trainer.micro_batch_tokens))
        return epoch_of(data.preview, data.order, packer, self.teams)

    @cached_property
    def estimate(self) -> Estimate:
        cap = self.recipe.preprocessing.global_max_sequence_length or self.subject.cap
        call_cost = CALL_COST[self.devices.kind] if self.model.mixers.number else None
        budget = int(self.recipe.trainer.micro_batch_tokens)
        heaviest = list(loads(self.steps, budget, self.teams, cap, call_cost))
        return estimate(self.recipe, self.model, self._resident(), self.devices, heaviest, self.images)

    @property
    def peak(self) -> float:
        """In a step, or in loading a quantised model, which is whole before it is sharded."""
        return max(self.estimate.total, loading_peak(self.recipe, self.model, self.devices))

    @property
    def fits(self) -> bool:
        return self.peak <= self.devices.capacity and self.fits_host

    @property
    def host_memory(self) -> float:
        """The CPU memory that offloading takes on one machine."""
        return self.estimate.offloaded.total * self.devices.on_a_machine

    @property
    def fits_host(self) -> bool:
        return self.devices.host_capacity is None or self.host_memory <= self.devices.host_capacity

    @property
    def has_room(self) -> bool:
        """Whether a step would fit even if the estimate is somewhat low."""
        return self.estimate.total + self.estimate.activations / 4 <= 0.95 * self.devices.capacity

    @property
    def further_checkpointing(self) -> list[str]:
        """The settings beyond `true` that would save memory on rows as long as these."""
        longest = max(sum(map(len, one.sequences)) for step in self.steps for one in step)
        own = longest / self.recipe.engine.sequence_parallel
        is_worth = {"tiled": self.model.can_tile and own > TILE[self.devices.kind], "offloaded": own > _OFFLOADED_ABOVE}
        return list(filter(is_worth.get, is_worth))

    def _resident(self) -> list[Resident]:
        """The frozen models that stay in memory. A reference that only scores cached rows has gone by step 1."""
        options = self.recipe.trainer
        resident = []
        for key, base in self.subject.frozen_models.items():
            if key != "trainer.reference" or self.recipe.keeps_reference:
                if key not in self.known:
                    whole = count_parameters(base, None)
                    self.known[key] = replace(whole, frozen=whole.frozen + whole.trained, trained=0)
                resident.append(Resident(self.known[key], base.spec.quantization, key == "trainer.reference"))
        is_own_reference = isinstance(self.recipe.adapter, Lora) and self.model.can_switch_off
        is_named = "reference" in options.frozen_models()
        if options.needs_reference and self.recipe.keeps_reference and not (is_named or is_own_reference):
            resident.append(Resident(self.model, self.recipe.base_model.quantization, is_reference=True))
        return resident

    def incompatibilities(self, recipe: Recipe) -> list[Conflict]:
        """Returns what would be refused in a recipe for this plan's model and data."""
        found = []
        if self.model.mixers.number:
            found.append(HYBRID)
        if self.subject.base.sees_images:
            found.append(IMAGES)
        return list(incompatibilities(recipe, found))

    def may_change_to(self, recipe: Recipe) -> bool:
        """Returns whether the other recipe adds no pair of features that is refused."""
        return set(self.incompatibilities(recipe)) <= set(self.incompatibilities(self.recipe))

    def changed(self, section: str, **changes: Any) -> "Plan":
        return replace(self, recipe=self.recipe.updated(section, **changes))

    def settled(self) -> "Plan":
        """The fastest choice that fits with room for the estimate's error, or else the leanest."""
        options = self.recipe.trainer
        (most, least) = _BUDGETS[self.devices.kind]
        most = sharing_budget(self.steps, self._packer(most))
        asked = options.micro_batch_tokens
        recompute = options.activation_checkpointing
        halves = [most >> times for times in range((most // SMALLEST_BUDGET).bit_length())]
        budgets = halves if asked == "auto" else [asked]
        choices: list[tuple[int, bool | str]]
        if recompute == "auto" and self.model.can_recompute:
            choices = [(budget, False) for budget in budgets if budget >= least or budget == asked]
            levels: list[bool | str] = [True, *self.further_checkpointing]
            choices += [(budget, level) for level in levels for budget in budgets]
        else:
            choices = [(budget, False if recompute == "auto" else recompute) for budget in budgets]
        tried = []
        for budget, again in choices:
            plan = self.changed("trainer", micro_batch_tokens=budget, activation_checkpointing=again)
            if plan.has_room:
                return plan
            tried.append((plan.estimate.activations, plan))
        return next(plan for size, plan in tried if size <= 1.05 * min(size for size, _ in tried))

    def with_compiling_chosen(self, earlier: bool | None) -> "Plan":
        """A run that is resumed on a GPU keeps its `earlier` choice, so that it rounds as it did."""
        engine = self.recipe.engine
        if engine.compile != "auto":
            return self
        compiled = self.recipe.updated("engine", compile=True)
        if self.devices.kind != "cuda" or engine.attention != "auto" or not self.may_change_to(compiled):
            return self.changed("engine", compile=False)
        if earlier is not None:
            return self.changed("engine", compile=earlier)
        sizes = Activations(self.model, size=2, on_cpu=False)
        tokens = self.subject.total_steps * largest_step(self.steps) / self.devices.count
        return self.changed("engine", compile=tokens * sizes.layers * sizes.hidden >= _REPAYS_COMPILING)

    def facts(self) -> dict[str, Any]:
        need = self.estimate
        on = self.devices
        sizes = {name: round(getattr(need, name)) for name in (*PARTS, "total")} | {"host": round(self.host_memory)}
        options = self.recipe.trainer
        knobs = options.model_dump(mode="json", include=_KNOBS)
        knobs |= {"activation_checkpointing": options.recomputes, "tiled": options.tiles and self.model.can_tile}
        knobs |= {"offloaded": options.activation_checkpointing == "offloaded"}
        return sizes | {"capacity": on.capacity, "device": on.kind, "devices": on.count} | knobs


def plan_memory(recipe: Recipe, models: RunModels, data: DataSummary, devices: Devices) -> Plan:
    """The recipe's precision must be resolved."""
    subject = Subject(models.base, models.frozen, models.merger.cap, data.steps)
    return Plan(recipe, devices, subject, heavy_steps(recipe, data), images=image_sizes(models, data.preview)).settled()
