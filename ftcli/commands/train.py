"""Runs `ftcli train` on one rank: it tokenises, chooses where to start, plans the memory, builds the run and trains."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ftcli.build.config import BuildContext, build_config, build_identity, with_defaults
from ftcli.build.data import DataSummary, prepare
from ftcli.build.data_checks import data_warnings, require_keys_in_effect
from ftcli.build.learning_rate import choose_rate
from ftcli.build.reuse import Reusable
from ftcli.build.run import build_run
from ftcli.build.run_models import RunModels
from ftcli.data.cache.findings import splits_facts
from ftcli.data.cache.splits import Split
from ftcli.data.streaming import StreamedSources
from ftcli.engines.devices import choose_device, idle_gpu_warning
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError, RunError, TooLargeError, is_out_of_memory, listing
from ftcli.memory.advice import advice, described, memory_warnings, require_room
from ftcli.memory.device import devices
from ftcli.memory.heap import keep_freed_memory, return_freed_memory
from ftcli.memory.plan import Plan, plan_memory
from ftcli.metrics.labels import labels_of
from ftcli.model.precision import has_bf16, tf32
from ftcli.observer import Observer
from ftcli.recipe.compatibility import incompatibilities
from ftcli.recipe.machine import check_machine
from ftcli.recipe.requirements import group_conflicts
from ftcli.recipe.schema import Recipe
from ftcli.runs.folder import RunFolder, open_run
from ftcli.runs.guards import check_output_dir
from ftcli.runs.history import History
from ftcli.runs.identity import changes_between, has_other_code, has_other_tokens
from ftcli.runs.resume import Request, choose_start, with_pinned_defaults
from ftcli.runs.state import Identity, RunState, Start
from ftcli.training.race import Course
from ftcli.training.stopping import StopRequest


@dataclass(frozen=True)
class Outcome:
    """How a run ended, with its metrics and its data."""

    state: RunState  # as in run.json
    history: History
    data: DataSummary
    folder: RunFolder
    already_finished: bool = False


def train_on_rank(
    recipe: Recipe,
    request: Request,
    ranks: Ranks,
    stop: StopRequest,
    observer: Observer,
    reusable: Reusable | None = None,
) -> Outcome:
    """Trains, or resumes, until the run finishes or is stopped. Every rank calls it.

    `reusable` holds what earlier runs in this process have built, and gets what this run builds.
    """
    assert recipe.output_dir is not None
    for conflict in group_conflicts(recipe, ranks.size):
        raise InputError(str(conflict))
    folder = RunFolder(recipe.output_dir, observer.warn)
    with ExitStack() as closing:
        if ranks.first:
            check_output_dir(folder, recipe, request.overwrite)
            closing.enter_context(folder.claimed())
        pinned = ranks.from_first(lambda: with_pinned_defaults(recipe, folder, request))
        models, data = prepare(pinned, observer)
        require_keys_in_effect(pinned, models, data)
        if reusable and not recipe.adapter:  # before the memory decides whether the optimizer is compact
            reusable.release_weights()
        completed = _with_optimizer_chosen(with_defaults(pinned, models, data, ranks), models, data, ranks)
        identity = build_identity(completed, models, data, ranks)
        start = ranks.from_first(lambda: choose_start(identity, folder, request, observer))
        if start.finished:
            history = History(recipe.trainer, ranks.from_first(folder.metrics))
            return Outcome(start.finished, history, data, folder, already_finished=True)
        for split in data.splits:
            observer.note(_rows_in_use(split, data))
        warnings = [*data_warnings(pinned, models, data), *filter(None, [idle_gpu_warning(recipe.engine.device)])]
        for warning in (*warnings, *_changes_since_stop(start, identity)):
            observer.warn(warning)
        if start.earlier:  # a run that is made longer keeps the warmup and the default rate that it began with
            identity = replace(
                identity, warmup_steps=start.earlier.warmup_steps, default_rate=start.earlier.default_rate
            )
        has_tf32 = ranks.device.type == "cuda" and has_bf16(ranks.device)  # GPUs with bf16 have TF32
        if recipe.trainer.tf32 and not has_tf32:
            raise InputError("trainer.tf32: this device has no TF32.\n  Remove the key.")
        closing.enter_context(tf32(recipe.trainer.tf32))
        if reusable:
            reusable.keep_only_for(identity)
        plan = _plan(completed, models, data, ranks, observer, holds_the_model=bool(reusable and reusable.has_weights))
        if ranks.device.type == "cpu":
            _tune_allocator(plan.recipe)
        before = ranks.from_first(lambda: _state_before_stop(start, folder))
        plan = plan.with_compiling_chosen(before.compiled if before else None)
        may_resize = recipe.trainer.micro_batch_tokens == "auto"
        budgets = plan.budgets_to_race() if may_resize else [int(plan.recipe.trainer.micro_batch_tokens)]
        course = Course(plan.fullest_step(), budgets, data.steps, before.race if before else None)
        rate = choose_rate(identity, data, start, before, observer)
        context = BuildContext(build_config(identity, plan.recipe, data, rate.peak), models, ranks, observer, closing)
        facts = {"memory": plan.facts(), "branch": recipe.base_model.revision}  # the revision before it was pinned
        facts |= data_facts(recipe, models, data, warnings)
        try:
            run = build_run(context, data, identity, start, facts, folder, stop, course, rate, reusable)
            if start.progress:
                observer.note(f"Resuming after step {start.progress.step:,}, from {start.checkpoint}")
            return Outcome(run.train(start), run.history, data, folder)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            where = f": {error}" if isinstance(error, TooLargeError) else ""
            raise RunError(f"The device ran out of memory{where}.\n  {advice(plan)}") from error


def _changes_since_stop(start: Start, identity: Identity) -> Iterator[str]:
    """Yields a warning for each change since the checkpoint that does not keep the run from resuming."""
    if not (start.earlier and start.progress):
        return
    if has_other_tokens(start.earlier, identity):
        yield (
            "The same data now gives other tokens than before the run stopped. "
            "A library, or a date in the chat template, has changed"
        )
    if has_other_code(start.earlier, identity):
        yield "The file of a reward, a tool or the environment has changed since this run stopped"


def _tune_allocator(recipe: Recipe) -> None:
    """Has a CPU run give freed memory back to the system if its recipe is set to save memory, and else keep it."""
    if recipe.trainer.recomputes or recipe.engine.type != "ddp":
        return_freed_memory()
    else:
        keep_freed_memory()


def _rows_in_use(split: Split, data: DataSummary) -> str:
    """Returns the note that says how many of a split's rows are used, or which sources are streamed."""
    formats = listing(split.data_formats)
    stream = data.train
    if split is data.eval or not isinstance(stream, StreamedSources):
        return f"Using {split.records(split.used):,} of {split.read:,} {split.name} rows ({formats})"
    sources = [f"{share:.0%} from {origin.name}" for origin, share in zip(stream.origins, stream.shares, strict=True)]
    return f"Streaming the train rows ({formats}): {listing(sources)}. The plan goes by a sample of {split.read:,}"


def changes_to(folder: RunFolder, recipe: Recipe, observer: Observer) -> list[str]:
    """Returns how the recipe and its files differ from those of the finished run in the folder."""
    _, state = open_run(folder.path)
    pinned = with_pinned_defaults(recipe, folder, Request())
    models, data = prepare(pinned, observer)
    ranks = Ranks(choose_device(recipe.engine.device))
    identity = build_identity(with_defaults(pinned, models, data, ranks), models, data, ranks)
    return changes_between(state.identity, identity, finished=True)


def _state_before_stop(start: Start, folder: RunFolder) -> RunState | None:
    """Returns run.json of the run that is being resumed, or None for a new run."""
    if start.checkpoint:
        return RunFolder(start.checkpoint.parent.parent).state()
    state = folder.state() if start.earlier else None
    return state if state and state.rate_race else None  # a race's checkpoints are in its contenders' folders


def data_facts(recipe: Recipe, models: RunModels, data: DataSummary, warnings: list[str]) -> dict[str, Any]:
    """Returns the fields of run.json that describe the data, which may be gone by the time the model is used."""
    return {
        "data": splits_facts(data.preview, data.eval, recipe.trainer.task),
        "warnings": warnings,
        "labels": (models.classes.labels or []) if models.classes else labels_of(data.splits),
        "stop_ids": models.stop_ids,
        "has_chats": models.has_chats,
        "systems": data.preview.systems[:2],
        "has_images": models.base.sees_images,
    }


def _with_optimizer_chosen(recipe: Recipe, models: RunModels, data: DataSummary, ranks: Ranks) -> Recipe:
    """Resolves `optimizer.compact: auto` by the memory. Unlike the plan's other choices, it is part of the identity."""
    if recipe.optimizer.compact != "auto":
        return recipe
    compact = recipe.updated("optimizer", compact=True)
    if any(incompatibilities(compact)) or not _plan_for(recipe, models, data, ranks).recipe.optimizer.compact:
        return recipe.updated("optimizer", compact=False)
    for conflict in check_machine(compact):
        if conflict.key == "optimizer.compact":
            raise InputError(f"This run fits only with optimizer.compact, which {conflict.cause}.\n  {conflict.fix}")
    return compact


def _plan_for(
    recipe: Recipe, models: RunModels, data: DataSummary, ranks: Ranks, holds_the_model: bool = False
) -> Plan:
    """Plans for the device with the least memory, so that all ranks choose the same settings."""
    by_rank = ranks.gather(devices(recipe, ranks.device, ranks.size, holds_the_model))
    return plan_memory(recipe, models, data, min(by_rank, key=lambda found: found.capacity))


def _plan(
    recipe: Recipe, models: RunModels, data: DataSummary, ranks: Ranks, observer: Observer, holds_the_model: bool
) -> Plan:
    """Plans the memory and reports the plan, before any weights are fetched. It raises if the run cannot fit."""
    plan = _plan_for(recipe, models, data, ranks, holds_the_model)
    plan.require_possible(recipe)
    require_room(plan)
    observer.note(described(plan.facts()))
    for warning in memory_warnings(plan):
        observer.warn(warning)
    return plan
