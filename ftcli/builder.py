"""Recipe to a run."""

import gc
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, assert_never

import torch

from ftcli import weights
from ftcli.data.cache.counts import splits_facts
from ftcli.engines.base import Engine, Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.deepspeed import DeepSpeedEngine
from ftcli.engines.devices import idle_gpu_warning
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError, RunError, is_out_of_memory, listing
from ftcli.forward.probe import PROBE_TEXT, probe_examples
from ftcli.forward.scorer import Scorer
from ftcli.memory.advice import advice, described, memory_warnings, require_room
from ftcli.memory.device import devices
from ftcli.memory.heap import keep_freed_memory
from ftcli.memory.plan import Plan, plan_memory
from ftcli.methods import Method
from ftcli.model.export import Exporter
from ftcli.model.precision import DTYPES, choose_precision, has_bf16, precision_of, tf32
from ftcli.model.summary import parameter_counts
from ftcli.observer import Observer
from ftcli.optim.optimizers import build_optimizer
from ftcli.optim.qk_clip import QkClip
from ftcli.prepare import WSD_DECAY, Prepared, prepare
from ftcli.recipe.locations import without_credentials
from ftcli.recipe.optimizers import MuonClip, Schedule
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp, Recipe
from ftcli.recipe.trainers import Dpo, Precision
from ftcli.runs.folder import RunFolder
from ftcli.runs.guards import check_output_dir
from ftcli.runs.history import History
from ftcli.runs.identity import Identity
from ftcli.runs.provenance import fingerprints, local_model_files, token_digest, versions
from ftcli.runs.resume import Request, Start, choose_start, with_pinned_revisions
from ftcli.runs.trackers import Trackers
from ftcli.training.loop import Run
from ftcli.training.micro_batches import Passes, TooLargeError
from ftcli.training.reference import Reference
from ftcli.training.run_writer import Keeper
from ftcli.training.step import LossScale, Stepper
from ftcli.training.stopping import StopRequest


@dataclass(frozen=True)
class Outcome:
    state: dict[str, Any]  # as in run.json
    history: History
    prepared: Prepared
    folder: RunFolder
    already_finished: bool = False


def train(recipe: Recipe, request: Request, ranks: Ranks, stop: StopRequest, observer: Observer) -> Outcome:
    assert recipe.output_dir is not None
    folder = RunFolder(recipe.output_dir, observer.warn)
    if ranks.first:
        check_output_dir(folder, recipe, request.overwrite)
    with folder.claimed() if ranks.first else nullcontext(), ExitStack() as closing:
        pinned = ranks.from_first(lambda: with_pinned_revisions(recipe, folder, request))
        prepared = prepare(pinned, observer)
        identity = _identity(recipe, prepared, ranks)
        start = ranks.from_first(lambda: choose_start(identity, folder, request, observer))
        if start.finished:
            history = History(recipe.trainer, ranks.from_first(folder.metrics))
            return Outcome(start.finished, history, prepared, folder, already_finished=True)
        for split in prepared.splits:
            shapes = listing(list({name: 0 for s in split.shares for name in s.origin.store.summary.shapes}))
            observer.note(f"Using {split.records(split.used):,} of {split.read:,} {split.name} rows ({shapes})")
        for warning in (warnings := [*prepared.warnings(), *filter(None, [idle_gpu_warning(recipe.engine.device)])]):
            observer.warn(warning)
        if start.earlier:  # a run that is made longer keeps the warmup that it began with
            identity = replace(identity, warmup_steps=start.earlier.warmup_steps)
            if start.progress and identity.has_other_tokens(start.earlier):
                observer.warn("The same data now gives other tokens: a library, or a date in the template, has changed")
            if start.progress and identity.has_other_code(start.earlier):
                observer.warn("A reward function's file has changed since this run stopped")
        if recipe.trainer.tf32 and not (ranks.device.type == "cuda" and has_bf16(ranks.device)):  # the same GPUs
            raise InputError("trainer.tf32: this device has no TF32.\n  Remove the key.")
        closing.enter_context(tf32(recipe.trainer.tf32))
        if ranks.device.type == "cpu":
            keep_freed_memory()
        plan = _plan(identity.recipe, prepared, ranks, observer)
        method = Method(
            plan.recipe, prepared, Reference(identity, prepared.order, observer), ranks, observer, [], closing
        )
        facts = {"memory": plan.facts(), "branch": recipe.base_model.revision}  # the revision before it was pinned
        facts |= _data_facts(prepared, warnings)
        try:
            run = _run(method, start, facts, folder, stop)
            return Outcome(run.train(start), run.keeper.history, prepared, folder)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            where = f": {error}" if isinstance(error, TooLargeError) else ""
            raise RunError(f"The device ran out of memory{where}.\n  {advice(plan)}") from error


def _data_facts(prepared: Prepared, warnings: list[str]) -> dict[str, Any]:
    """What using the run needs to know of its data, which may be gone by then."""
    splits = splits_facts(prepared.train, prepared.eval, prepared.recipe.trainer.task)
    systems = {text: None for share in prepared.train.shares for text in share.origin.store.summary.systems}
    prompting = {"stop_ids": prepared.stop_ids, "has_chats": prepared.has_chats, "systems": list(systems)[:2]}
    return {"data": splits, "warnings": warnings, **prompting}


def _plan(recipe: Recipe, prepared: Prepared, ranks: Ranks, observer: Observer) -> Plan:
    """Before any weights are fetched. Every rank plans for the smallest device."""
    own = devices(recipe, ranks.device, ranks.size)
    plan = plan_memory(recipe, prepared, replace(own, capacity=min(ranks.gather(own.capacity))))
    require_room(plan)
    observer.note(described(plan.facts()))
    for warning in memory_warnings(plan):
        observer.warn(warning)
    return plan


def _identity(recipe: Recipe, prepared: Prepared, ranks: Ranks) -> Identity:
    """Writes out every default that affects the result."""
    precision = ranks.from_first(lambda: choose_precision(recipe.trainer.precision, ranks.device))
    save_dtype = recipe.trainer.save_dtype
    if save_dtype == Precision.AUTO:
        stored = precision_of(prepared.base.config.dtype)
        save_dtype = Precision.FP32 if recipe.adapter or precision == Precision.FP32 else stored
    decay = (recipe.optimizer.decay or WSD_DECAY) if recipe.optimizer.schedule == Schedule.WSD else None
    recipe = recipe.updated("base_model", revision=prepared.base.spec.revision)
    if isinstance(recipe.trainer, Dpo):
        recipe = recipe.model_copy(update={"trainer": recipe.trainer.resolved()})
    recipe = recipe.with_consulted({key: base.spec.revision for key, base in prepared.consulted.items()})
    recipe = recipe.updated("trainer", precision=precision, save_dtype=save_dtype)
    recipe = recipe.updated("optimizer", learning_rate=recipe.learning_rate, decay=decay)
    origins = prepared.origins
    commits = {
        key: source.model_copy(update={"revision": origins[key].found.revision})
        for key, source in recipe.data.sources()
    }
    recipe = recipe.model_copy(update={"data": recipe.data.with_sources(commits)})
    tokens = token_digest([*prepared.splits, *filter(None, [prepared.expert])])
    if len(set(ranks.gather((tokens, prepared.rate)))) > 1:
        raise InputError("The ranks made different tokens or schedules.\n  Give every node the same recipe and files.")
    model_files = ranks.from_first(lambda: local_model_files(recipe))
    files = ranks.from_first(lambda: fingerprints(recipe, origins, model_files))
    if prepared.expert:
        files["trainer.chord.expert"] = [share.origin.fingerprint for share in prepared.expert.shares]
    lengths = prepared.rate.total, prepared.rate.warmup
    return Identity(without_credentials(recipe), files, tokens, *lengths, model_files)


def _run(method: Method, start: Start, facts: dict[str, Any], folder: RunFolder, stop: StopRequest) -> Run:
    recipe, prepared, reference, ranks = method.recipe, method.prepared, method.reference, method.ranks
    base, renderer, identity, observer = prepared.base, prepared.merger.renderer, reference.identity, method.observer
    options, dtype = recipe.trainer, DTYPES[recipe.trainer.precision]
    make_trainer = method.trainer()
    if start.earlier:
        home = RunFolder(start.checkpoint.parent.parent) if start.checkpoint else folder
        homes = [folder] if home.path.resolve() == folder.path.resolve() else [folder, home]
        reference.adopt(ranks.from_first(lambda: next(filter(None, map(reference.stored, homes)), {})))
    if "trainer.reference" in prepared.consulted and any(reference.missing()):  # never in memory with the policy
        reference.fill(method.consult("trainer.reference"))
        gc.collect()

    model, adapter = weights.policy(recipe, prepared, ranks, observer)
    trained, total = parameter_counts(model)
    engine = _engine(recipe, Scorer(model, ranks.device, dtype, options.has_dropout), ranks)
    tokens = prepared.merger.tokens
    passes, verdict = weights.checked(engine.scorer, engine, engine.lockstep, recipe, tokens, ranks, observer)
    trainer = make_trainer(passes)
    where = f"{ranks.size} x {ranks.device.type} ({recipe.engine.type})" if ranks.size > 1 else ranks.device.type
    (observer.warn if verdict.reasons else observer.note)(f"Running on {where} in {options.precision}: {verdict}")

    scale = LossScale(enabled=dtype == torch.float16)
    facts = facts | {
        "engine": recipe.engine.type,
        "world_size": ranks.size,
        "device": ranks.device.type,
        "layout": passes.packer.layout,
        "flex_attention": verdict.path.flex,
        "head": "chunked" if verdict.path.chunked_head else "stock",
        "parameters": total,
        "trained_parameters": trained,
        "versions": versions(recipe),
    }
    rate = replace(prepared.rate, warmup=identity.warmup_steps)
    recipe = identity.recipe  # as it is stored, with the memory knobs as they were written
    if rate != prepared.rate:
        recipe = recipe.updated("optimizer", warmup=rate.warmup)
    exporter = Exporter(base, model, adapter, DTYPES[options.save_dtype], renderer.template, prepared.stop_ids, dtype)
    trackers = method.closing.enter_context(Trackers(recipe if ranks.first else None, folder, observer.warn))
    history = History(options, [])
    keeper = Keeper(
        recipe, identity, facts, folder, engine, scale, exporter, history, observer, trackers, method.samples
    )
    stepper = Stepper(engine, passes, options.seed, scale, _qk_clip(method, passes))
    return Run(options, trainer, stepper, reference, rate, keeper, stop, observer)


def _qk_clip(method: Method, passes: Passes) -> QkClip | None:
    if not isinstance(options := method.recipe.optimizer, MuonClip):
        return None
    probe = passes.packer.batch(probe_examples(list(method.prepared.merger.tokens.encode(PROBE_TEXT))))
    clip = QkClip(passes.scorer, options.tau, partial(passes.score, probe))
    if clip.by_layer:
        method.observer.note("This model's heads share a query norm, so QK-Clip scales a layer's heads together")
    return clip


def _engine(recipe: Recipe, scorer: Scorer, ranks: Ranks) -> Engine:
    optimizer = partial(build_optimizer, recipe.optimizer, lora_plus=recipe.adapter.lora_plus if recipe.adapter else 1)
    setup = Setup(scorer, ranks, optimizer, recipe.optimizer.max_grad_norm)
    match recipe.engine:
        case Ddp():
            return DdpEngine(setup)
        case Fsdp():
            from ftcli.engines.fsdp import FsdpEngine  # not every build of torch has it

            return FsdpEngine(setup)
        case DeepSpeed():
            return DeepSpeedEngine(setup, recipe.engine, has_adapter=recipe.adapter is not None)
        case _:
            assert_never(recipe.engine)
