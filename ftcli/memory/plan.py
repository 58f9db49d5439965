"""Chooses the micro-batch size, the kind of activation checkpointing and whether to compile, from the estimate."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ftcli.build.data import DataSummary
from ftcli.build.forward import build_packer, expected_optimizations
from ftcli.build.run_models import TEACHER, RunModels
from ftcli.data.branches import CALL_COST
from ftcli.data.example import Example
from ftcli.data.packing import Packer
from ftcli.errors import InputError
from ftcli.forward.activation_memory import TILE
from ftcli.memory.activations import Activations
from ftcli.memory.device import Devices
from ftcli.memory.estimate import PARTS, Estimate, Resident, estimate, loading_peak, scoring_weights
from ftcli.memory.images import ImageSizes, image_sizes
from ftcli.memory.parameter_count import ParameterCount, count_frozen, count_parameters
from ftcli.memory.workload import Epoch, epoch_of, heavy_steps, largest_step, loads, sharing_budget
from ftcli.model.base import ModelInfo
from ftcli.model.compressed import require_storable
from ftcli.model.loading import skeleton
from ftcli.model.structure import is_bidirectional
from ftcli.recipe.compatibility import HYBRID, IMAGES, incompatibilities
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Gkd, Precision

# Beyond the first budget, only more sharing gains speed. Below the second, recomputing costs less than shrinking.
_BUDGETS = {"cuda": (8192, 1024), "cpu": (768, 384), "mps": (2048, 512)}
SMALLEST_BUDGET = 128
_OFFLOADED_ABOVE = 512  # tokens in a row. With shorter ones, a smaller micro-batch saves as much
# Tokens x layers x width: about half an hour on an H200. Beside Liger's kernels, compiling saves little, and
# it may take a minute.
_REPAYS_COMPILING = 5e12


class Subject(NamedTuple):
    """What a plan needs to know of a run, besides its recipe and its heaviest steps."""

    base: ModelInfo
    frozen_models: dict[str, ModelInfo]
    cap: int | None  # on a sequence's tokens
    total_steps: int


@dataclass(frozen=True)
class Plan:
    """A recipe with its memory settings chosen, and the estimate for them."""

    recipe: Recipe  # with the precision and the memory settings resolved
    devices: Devices
    subject: Subject
    steps: list[list[Example]]
    known: dict[str, ParameterCount] = field(default_factory=dict)  # shared with the plans that are made from this one
    images: ImageSizes | None = None

    @property
    def model(self) -> ParameterCount:
        """Returns the policy's parameters, with the recipe's adapter."""
        key = repr(self.recipe.adapter)
        if key not in self.known:
            self.known[key] = count_parameters(self.subject.base, self.recipe.adapter, self.recipe.trainer.train_vision)
        return self.known[key]

    @property
    def data_parallel_size(self) -> int:
        """Returns the number of parts that a step is split into. The ranks of a sequence-parallel group share one."""
        return max(1, self.devices.count // self.recipe.engine.sequence_parallel)

    def _packer(self, budget: int) -> Packer:
        base = self.subject.base
        optimizations = expected_optimizations(self.recipe, base, bool(self.model.mixers.number))
        configs = [base.text_config]
        options = self.recipe.trainer
        if isinstance(options, Gkd) and options.top_k is None:  # the teacher reads the same micro-batches
            teacher = self.subject.frozen_models[TEACHER]
            has_token_mixers = bool(self._frozen_count(TEACHER).mixers.number)
            optimizations &= expected_optimizations(self.recipe, teacher, has_token_mixers)
            configs.append(teacher.text_config)
        return build_packer(optimizations, configs, not base.head, budget)

    def _frozen_count(self, key: str) -> ParameterCount:
        if key not in self.known:
            self.known[key] = count_frozen(self.subject.frozen_models[key])
        return self.known[key]

    def epoch(self, data: DataSummary) -> Epoch:
        """Returns the work in the first epoch, under this plan."""
        packer = self._packer(int(self.recipe.trainer.micro_batch_tokens))
        return epoch_of(data.preview, data.order, self.recipe.trainer, packer, self.data_parallel_size)

    @cached_property
    def estimate(self) -> Estimate:
        cap = self.recipe.preprocessing.global_max_sequence_length or self.subject.cap
        call_cost = CALL_COST[self.devices.kind] if self.model.mixers.number else None
        budget = int(self.recipe.trainer.micro_batch_tokens)
        packer = Packer("rows" if is_bidirectional(self.subject.base.config) else "tree", budget)
        heaviest = list(loads(self.steps, packer, self.data_parallel_size, cap, call_cost))
        return estimate(self.recipe, self.model, self._resident(), self.devices, heaviest, self.images)

    @property
    def peak(self) -> float:
        """Returns the most bytes on a device: in a step, or before the first."""
        return max(self.estimate.total, loading_peak(self.recipe, self.model, self.devices), self.stored_teacher)

    @property
    def stored_teacher(self) -> float:
        """Returns the bytes that a stored teacher takes on a device, alone, before the student is loaded."""
        options = self.recipe.trainer
        if not (isinstance(options, Gkd) and options.teacher_stored):
            return 0
        return scoring_weights(self.recipe, self._teacher(), self.devices)

    def _teacher(self) -> Resident:
        """Returns gkd's teacher: the named one, or else a copy of the student."""
        named = self.subject.frozen_models.get(TEACHER)
        if named:
            return Resident(self._frozen_count(TEACHER), named.spec, is_reference=False)
        return Resident(self.model, self.recipe.base_model, is_reference=True)

    @property
    def fits(self) -> bool:
        return self.peak <= self.devices.capacity and self.fits_host

    @property
    def host_memory(self) -> float:
        """Returns the CPU memory that offloading takes on one machine."""
        return self.estimate.offloaded.total * self.devices.on_a_machine

    @property
    def fits_host(self) -> bool:
        return self.devices.host_capacity is None or self.host_memory <= self.devices.host_capacity

    @property
    def has_room(self) -> bool:
        """Returns whether a step would fit even if the estimate is somewhat low."""
        return self.estimate.total + self.estimate.activations / 4 <= 0.95 * self.devices.capacity

    @property
    def further_checkpointing(self) -> list[str]:
        """Returns the settings beyond `true` that would save memory on rows as long as these."""
        longest = max(example.tokens for step in self.steps for example in step)
        tokens_per_rank = longest / self.recipe.engine.sequence_parallel
        settings = []
        if self.model.can_tile and tokens_per_rank > TILE[self.devices.kind]:
            settings.append("tiled")
        if tokens_per_rank > _OFFLOADED_ABOVE:
            settings.append("offloaded")
        return settings

    def _resident(self) -> list[Resident]:
        """Returns the frozen models that stay in memory. A reference that only scores cached rows leaves by step 1."""
        options = self.recipe.trainer
        is_own_reference = self.model.can_switch_off and self.recipe.removable_adapter
        if isinstance(options, Gkd):
            is_second_model = options.teacher or not is_own_reference
            return [self._teacher()] if options.keeps_teacher and is_second_model else []
        resident = []
        for key, base in self.subject.frozen_models.items():
            if key != "trainer.reference" or self.recipe.keeps_reference:
                resident.append(Resident(self._frozen_count(key), base.spec, key == "trainer.reference"))
        is_named = "reference" in options.frozen_models()
        if options.needs_reference and self.recipe.keeps_reference and not (is_named or is_own_reference):
            resident.append(Resident(self.model, self.recipe.base_model, is_reference=True))
        return resident

    def require_possible(self, recipe: Recipe) -> None:
        """Raises an InputError for what is refused in a recipe, now that its precision and its model are known."""
        for conflict in self.incompatibilities(recipe):
            raise InputError(str(conflict))
        if recipe.trainer.quantize_for:
            model = skeleton(self.subject.base, torch.float32)
            require_storable(model, recipe.trainer.quantize_for, "trainer.quantize_for")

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
        """Returns a copy with these keys of a section of its recipe changed. Nothing is chosen again."""
        return replace(self, recipe=self.recipe.updated(section, **changes))

    def settled(self) -> "Plan":
        """Returns the plan with every `auto` of memory resolved.

        The optimizer is compact only where nothing else fits, since that changes the result. Several devices can shard.
        """
        if self.recipe.optimizer.compact != "auto":
            return self._with_passes_settled()
        usual = self.changed("optimizer", compact=False)._with_passes_settled()
        compact = self.changed("optimizer", compact=True)
        if usual.fits or self.devices.count > 1 or not self.may_change_to(compact.recipe):
            return usual
        compact = compact._with_passes_settled()
        return compact if compact.fits else usual

    def _with_passes_settled(self) -> "Plan":
        """Returns the plan with the fastest passes that fit with a margin for error, or else with the leanest."""
        tried = []
        for budget, checkpointing in self._settings_to_try():
            plan = self.changed("trainer", micro_batch_tokens=budget, activation_checkpointing=checkpointing)
            if plan.has_room:
                return plan
            tried.append(plan)
        # A slower setting that saves under 5% is not worth it.
        leanest = min(plan.estimate.activations for plan in tried)
        return next(plan for plan in tried if plan.estimate.activations <= 1.05 * leanest)

    def _settings_to_try(self) -> list[tuple[int, bool | str]]:
        """Returns each micro-batch size and kind of activation checkpointing that the recipe allows, fastest first."""
        options = self.recipe.trainer
        busy_budget, smallest_without_recomputing = _BUDGETS[self.devices.kind]
        if options.micro_batch_tokens == "auto":
            largest = sharing_budget(self.steps, self._packer(busy_budget))
            budgets = [largest >> times for times in range((largest // SMALLEST_BUDGET).bit_length())]
            without_recomputing = [budget for budget in budgets if budget >= smallest_without_recomputing]
        else:
            budgets = without_recomputing = [options.micro_batch_tokens]
        if options.activation_checkpointing != "auto":
            return [(budget, options.activation_checkpointing) for budget in budgets]
        if not self.model.can_recompute:
            return [(budget, False) for budget in budgets]
        settings: list[tuple[int, bool | str]] = [(budget, False) for budget in without_recomputing]
        levels: list[bool | str] = [True, *self.further_checkpointing]
        return settings + [(budget, level) for level in levels for budget in budgets]

    def budgets_to_race(self) -> list[int]:
        """Returns the planned micro-batch size, and then the sizes next to it that a GPU may be faster at."""
        planned = int(self.recipe.trainer.micro_batch_tokens)
        if self.devices.kind != "cuda":
            return [planned]
        # Ranks that communicate within a pass cannot go on after running out of memory.
        can_recover = self.recipe.engine.type == "ddp" and self.recipe.engine.sequence_parallel == 1
        may_double = can_recover and self.changed("trainer", micro_batch_tokens=2 * planned).has_room
        larger = [2 * planned] if may_double else []
        return [planned, *larger, *([planned // 2] if planned // 2 >= SMALLEST_BUDGET else [])]

    def fullest_step(self) -> list[Example]:
        """Returns the examples of the step with the most rows and tokens. Any samples in it are made up."""
        fullest = max(self.steps, key=lambda step: (len(step), sum(example.tokens for example in step)))
        cap = self.subject.cap  # a made-up sample may run beyond the model's positions
        return [Example(row.source, tuple(sequence.cut(cap) for sequence in row.sequences)) for row in fullest]

    def with_compiling_chosen(self, earlier: bool | None) -> "Plan":
        """Returns the plan with `engine.compile: auto` resolved: true on a GPU, if the run is long enough to repay it.

        A run that is resumed on a GPU keeps its `earlier` choice, so that it rounds as it did.
        """
        engine = self.recipe.engine
        if engine.compile != "auto":
            return self
        compiled = self.recipe.updated("engine", compile=True)
        if self.devices.kind != "cuda" or engine.attention != "auto" or not self.may_change_to(compiled):
            return self.changed("engine", compile=False)
        if earlier is not None:
            return self.changed("engine", compile=earlier)
        if self.recipe.trainer.precision == Precision.FP8:  # unfused, rounding the factors costs what FP8 saves
            return self.changed("engine", compile=True)
        sizes = Activations(self.model, size=2, on_cpu=False)
        tokens = self.subject.total_steps * largest_step(self.steps) / self.devices.count
        return self.changed("engine", compile=tokens * sizes.layers * sizes.hidden >= _REPAYS_COMPILING)

    def facts(self) -> dict[str, Any]:
        """Returns the plan as the dry run and run.json give it: its sizes in bytes, its devices and its settings."""
        options = self.recipe.trainer
        return {
            **{name: round(getattr(self.estimate, name)) for name in (*PARTS, "total")},
            "peak": round(self.peak),
            "host": round(self.host_memory),
            "capacity": self.devices.capacity,
            "device": self.devices.kind,
            "devices": self.devices.count,
            **options.model_dump(mode="json", include={"precision", "micro_batch_tokens"}),
            "activation_checkpointing": options.recomputes,
            "compact": self.recipe.optimizer.compact is True,
            "tiled": options.tiles and self.model.can_tile,
            "offloaded": options.activation_checkpointing == "offloaded",
        }


def plan_memory(recipe: Recipe, models: RunModels, data: DataSummary, devices: Devices) -> Plan:
    """Returns the fastest plan that fits these devices, or else the leanest. The precision must not be `auto`."""
    subject = Subject(models.base, models.frozen, models.merger.cap, data.steps)
    return Plan(recipe, devices, subject, heavy_steps(recipe, data), images=image_sizes(models, data.preview)).settled()
