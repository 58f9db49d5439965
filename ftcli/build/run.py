"""Puts the built parts together as a Run, which the training loop takes from there."""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ftcli.build.data import WSD_DECAY, Prepared
from ftcli.build.engine import build_engine
from ftcli.build.model import build_policy, build_runner
from ftcli.build.trainer import TrainerBuilder
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.forward.probe import PROBE_TEXT, probe_examples
from ftcli.forward.scorer import Scorer
from ftcli.model.export import Exporter
from ftcli.model.precision import DTYPES, choose_precision, precision_of
from ftcli.model.summary import parameter_counts
from ftcli.optim.qk_clip import QkClip
from ftcli.recipe.locations import without_credentials
from ftcli.recipe.optimizers import MuonClip, Schedule
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.runs.folder import RunFolder
from ftcli.runs.history import History
from ftcli.runs.identity import Identity
from ftcli.runs.provenance import fingerprints, local_model_files, token_digest, versions
from ftcli.runs.resume import Start
from ftcli.runs.state import FORMAT_VERSION, RunState
from ftcli.runs.trackers import Trackers
from ftcli.training.loop import Run
from ftcli.training.micro_batches import MicroBatchRunner
from ftcli.training.run_writer import RunWriter
from ftcli.training.step import LossScale, Stepper
from ftcli.training.stopping import StopRequest


def build_identity(recipe: Recipe, prepared: Prepared, ranks: Ranks) -> Identity:
    """What tells this run from any other: its recipe with every default written out, and its files' fingerprints."""
    precision = ranks.from_first(lambda: choose_precision(recipe.trainer.precision, ranks.device))
    save_dtype = recipe.trainer.save_dtype
    if save_dtype == Precision.AUTO:
        stored = precision_of(prepared.base.config.dtype)
        save_dtype = Precision.FP32 if recipe.adapter or precision == Precision.FP32 else stored
    decay = (recipe.optimizer.decay or WSD_DECAY) if recipe.optimizer.schedule == Schedule.WSD else None
    recipe = recipe.updated("base_model", revision=prepared.base.spec.revision)
    recipe = recipe.model_copy(update={"trainer": recipe.trainer.resolved()})
    recipe = recipe.with_revisions({key: base.spec.revision for key, base in prepared.frozen_models.items()})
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


def build_run(
    builder: TrainerBuilder, start: Start, facts: dict[str, Any], folder: RunFolder, stop: StopRequest
) -> Run:
    """Loads the model, and joins it with its engine, trainer and run folder. `facts` go into run.json."""
    recipe = builder.recipe
    prepared = builder.prepared
    reference = builder.reference
    ranks = builder.ranks
    base = prepared.base
    renderer = prepared.merger.renderer
    identity = reference.identity
    observer = builder.observer
    options = recipe.trainer
    dtype = DTYPES[recipe.trainer.precision]
    make_trainer = builder.trainer()
    if start.earlier:
        home = RunFolder(start.checkpoint.parent.parent) if start.checkpoint else folder
        homes = [folder] if home.path.resolve() == folder.path.resolve() else [folder, home]
        reference.adopt(ranks.from_first(lambda: next(filter(None, map(reference.stored, homes)), {})))
    if "trainer.reference" in prepared.frozen_models and any(reference.missing()):  # never in memory with the policy
        reference.fill(builder.load_frozen("trainer.reference"))
        gc.collect()

    model, adapter = build_policy(recipe, prepared, ranks, observer)
    trained, total = parameter_counts(model)
    engine = build_engine(recipe, Scorer(model, ranks.device, dtype, options.has_dropout), ranks)
    tokens = prepared.merger.tokens
    runner, verdict = build_runner(engine.scorer, engine, engine.lockstep, recipe, tokens, ranks, observer)
    trainer = make_trainer(runner)
    where = f"{ranks.size} x {ranks.device.type} ({recipe.engine.type})" if ranks.size > 1 else ranks.device.type
    (observer.warn if verdict.reasons else observer.note)(f"Running on {where} in {options.precision}: {verdict}")

    scale = LossScale(enabled=dtype == torch.float16)
    state = RunState(
        format_version=FORMAT_VERSION,
        status="running",
        engine=recipe.engine.type,
        world_size=ranks.size,
        device=ranks.device.type,
        layout=runner.packer.layout,
        flex_attention=verdict.path.flex,
        head="chunked" if verdict.path.chunked_head else "stock",
        parameters=total,
        trained_parameters=trained,
        versions=versions(recipe),
        **identity.to_json(),
        **facts,
    )
    rate = replace(prepared.rate, warmup=identity.warmup_steps)
    recipe = identity.recipe  # as it is stored, with the memory knobs as they were written
    if rate != prepared.rate:
        recipe = recipe.updated("optimizer", warmup=rate.warmup)
    exporter = Exporter(base, model, adapter, DTYPES[options.save_dtype], renderer.template, prepared.stop_ids, dtype)
    trackers = builder.closing.enter_context(Trackers(recipe if ranks.first else None, folder, observer.warn))
    history = History(options, [])
    writer = RunWriter(recipe, state, folder, engine, scale, exporter, history, observer, trackers, builder.samples)
    stepper = Stepper(engine, runner, options.seed, scale, _qk_clip(builder, runner))
    return Run(options, trainer, stepper, reference, rate, writer, stop, observer)


def _qk_clip(builder: TrainerBuilder, runner: MicroBatchRunner) -> QkClip | None:
    if not isinstance(options := builder.recipe.optimizer, MuonClip):
        return None
    probe = runner.packer.batch(probe_examples(list(builder.prepared.merger.tokens.encode(PROBE_TEXT))))
    clip = QkClip(runner.scorer, options.tau, partial(runner.score, probe))
    if clip.by_layer:
        builder.observer.note("This model's heads share a query norm, so QK-Clip scales a layer's heads together")
    return clip
