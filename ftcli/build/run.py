"""Puts the built parts together as a Run, which the training loop takes from there."""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ftcli.build.engine import build_engine
from ftcli.build.evaluation import build_training_evaluator, with_streamed_labels
from ftcli.build.generation import build_vllm_generator
from ftcli.build.model import build_policy, build_runner, processor_of
from ftcli.build.trainer import TrainerBuilder
from ftcli.data.packing import Batch
from ftcli.engines.base import Engine
from ftcli.errors import InputError, RunError
from ftcli.forward.activation_memory import dense_mlps, tile
from ftcli.forward.mixers import missing_kernels
from ftcli.forward.probe import PROBE_TEXT, probe_examples
from ftcli.forward.scorer import Scorer
from ftcli.forward.self_check import Verdict
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import TextGenerator
from ftcli.metrics.task import TaskEvaluator
from ftcli.model.export import Exporter
from ftcli.model.precision import DTYPES
from ftcli.model.summary import parameter_counts
from ftcli.optim.qk_clip import QkClip
from ftcli.recipe.load import dump_recipe
from ftcli.recipe.optimizers import MuonClip
from ftcli.runs.folder import RunFolder
from ftcli.runs.guards import check_space
from ftcli.runs.history import History
from ftcli.runs.provenance import versions
from ftcli.runs.state import FORMAT_VERSION, RunState, Start
from ftcli.runs.trackers import Trackers
from ftcli.training.balancing import require_routers
from ftcli.training.checkpointer import Checkpointer
from ftcli.training.loop import Run
from ftcli.training.model_saver import ModelSaver
from ftcli.training.run_writer import RunWriter
from ftcli.training.runner import ModelRunner
from ftcli.training.step import LossScale, Stepper
from ftcli.training.stopping import StopRequest


def build_run(
    builder: TrainerBuilder, start: Start, facts: dict[str, Any], folder: RunFolder, stop: StopRequest
) -> Run:
    """Loads the model, and joins it with its engine, trainer and run folder. `facts` go into run.json."""
    recipe = builder.recipe
    options = recipe.trainer
    ranks = builder.ranks
    observer = builder.observer
    dtype = DTYPES[options.precision]

    step, data_state = (start.progress.step, start.progress.stream) if start.progress else (0, {})
    builder.dataset.load_state_dict(step, data_state)  # a stream's first buffer is made while the model loads
    make_trainer = builder.trainer()
    task = build_training_evaluator(builder.prepared, ranks, observer, builder.closing)
    _score_reference(builder, start, folder)

    model, adapter = build_policy(recipe, builder.prepared, ranks, observer)
    trained, total = parameter_counts(model)  # before the engine shards them
    processor = processor_of(model, builder.prepared.base, recipe)
    scorer = Scorer(model, ranks.device, dtype, options.has_dropout, observer.warn_from_rank, processor)
    scorer.tiled_mlps = dense_mlps(model) if options.tiles else []
    engine = build_engine(recipe, scorer, ranks)
    tokens = builder.prepared.merger.tokens
    samples = bool(task and task.questions and not task.choices)
    runner, verdict = build_runner(
        scorer, engine, engine.lockstep, recipe, tokens, ranks, observer, builder.teacher, samples
    )
    tile(scorer.tiled_mlps, ranks.device)  # only now, around what the self-check has fused
    if options.activation_checkpointing == "tiled" and not scorer.tiled_mlps:
        raise InputError("trainer.activation_checkpointing: this model has no MLP to tile.\n  Write true or offloaded.")
    if builder.reference.identity.recipe.engine.compile is True and not verdict.path.compiled:  # as it was written
        raise RunError(f"engine.compile: {verdict.reasons[-1]}.\n  Set engine.compile to auto or false.")
    if options.router_balancing:
        require_routers(runner, _probe_batch(builder, runner))
    exporter = _build_exporter(builder, model, adapter)
    local = LocalGenerator(runner)
    generator: TextGenerator = local
    if options.server_options:
        generator = build_vllm_generator(builder, options.server_options, runner, engine, exporter)
    trainer = make_trainer(runner, generator)
    _announce(builder, scorer, verdict)

    state = RunState(
        format_version=FORMAT_VERSION,
        status="running",
        engine=recipe.engine.type,
        world_size=ranks.size,
        device=ranks.device.type,
        layout=runner.packer.layout,
        flex_attention=verdict.path.flex,
        head="chunked" if verdict.path.chunked_head else "stock",
        compiled=verdict.path.compiled,
        parameters=total,
        trained_parameters=trained,
        versions=versions(recipe),
        **builder.reference.identity.to_json(),
        **facts,
    )
    loss_scale = LossScale(enabled=dtype == torch.float16)
    writer = _build_writer(builder, state, folder, engine, exporter, loss_scale)
    stepper = Stepper(engine, runner, options.seed, loss_scale, _qk_clip(builder, runner), options.router_balancing)
    rate = replace(builder.prepared.rate, warmup=state.warmup_steps)
    task_metrics = partial(_task_metrics, task, builder, local) if task else None
    hooks = task_metrics, builder.tool_health.failing_tools
    return Run(options, builder.dataset, trainer, stepper, builder.reference, rate, writer, stop, observer, *hooks)


def _task_metrics(
    task: TaskEvaluator, builder: TrainerBuilder, generator: LocalGenerator, step: int
) -> dict[str, float]:
    task = with_streamed_labels(task, builder.prepared, builder.dataset.state_dict(step))
    return task.in_training(generator, builder.recipe.trainer.keep_best, step)


def _score_reference(builder: TrainerBuilder, start: Start, folder: RunFolder) -> None:
    """Takes over any stored scores. A named reference computes the rest now, so it never shares the policy's memory."""
    reference = builder.reference
    if start.earlier:
        home = RunFolder(start.checkpoint.parent.parent) if start.checkpoint else folder
        homes = [folder] if home.path.resolve() == folder.path.resolve() else [folder, home]
        reference.adopt(builder.ranks.from_first(lambda: next(filter(None, map(reference.stored, homes)), {})))
    if "trainer.reference" in builder.prepared.frozen_models and any(reference.missing()):
        stays = builder.recipe.keeps_reference
        reference.fill(builder.resident_reference if stays else builder.load_frozen("trainer.reference"))
        gc.collect()


def _announce(builder: TrainerBuilder, scorer: Scorer, verdict: Verdict) -> None:
    """Says where the run is and on which path, as a warning if that is not the fastest."""
    ranks = builder.ranks
    where = (
        f"{ranks.size} x {ranks.device.type} ({builder.recipe.engine.type})" if ranks.size > 1 else ranks.device.type
    )
    say = builder.observer.warn if verdict.reasons else builder.observer.note
    say(f"Running on {where} in {builder.recipe.trainer.precision}: {verdict}")
    for note in verdict.notes if builder.recipe.trainer.sampling_options else ():
        builder.observer.warn(note)
    if ranks.device.type == "cuda" and (missing := missing_kernels(scorer.mixers.modules)):
        builder.observer.warn(
            f"This model's token mixers are far slower without their kernels. Run pip install {' '.join(missing)}"
        )


def _build_exporter(builder: TrainerBuilder, model: Any, adapter: Any) -> Exporter:
    prepared = builder.prepared
    options = builder.recipe.trainer
    return Exporter(
        base=prepared.base,
        model=model,
        adapter=adapter,
        dtype=DTYPES[options.save_dtype],
        template=prepared.merger.renderer.template,
        stop_ids=prepared.stop_ids,
        trained_in=DTYPES[options.precision],
        processor=prepared.merger.images if prepared.base.sees_images else None,
    )


def _build_writer(
    builder: TrainerBuilder,
    state: RunState,
    folder: RunFolder,
    engine: Engine,
    exporter: Exporter,
    loss_scale: LossScale,
) -> RunWriter:
    prepared = builder.prepared
    options = builder.recipe.trainer
    observer = builder.observer

    recipe = builder.reference.identity.recipe  # as it is stored, with the memory settings as they were written
    if state.warmup_steps != prepared.rate.warmup:
        recipe = recipe.updated("optimizer", warmup=state.warmup_steps)
    trackers = builder.closing.enter_context(Trackers(recipe if builder.ranks.first else None, folder, observer.warn))
    history = History(options, [])
    saved_parameters = state.trained_parameters if exporter.saves_adapter else state.parameters
    free_bytes = builder.ranks.from_first(folder.free_bytes)
    check_space(folder, recipe, free_bytes, saved_parameters * exporter.dtype.itemsize, state.trained_parameters)
    # recipe.yaml names no folder, so that a copy of it cannot replace this run.
    recipe_yaml = dump_recipe(recipe.model_copy(update={"output_dir": None}))
    checkpointer = Checkpointer(engine, folder)
    write_model = ModelSaver(recipe, folder, engine, exporter).save
    parts = recipe_yaml, state, folder, engine, loss_scale, checkpointer, write_model, history, observer, trackers
    return RunWriter(*parts, builder.samples, builder.dataset)


def _probe_batch(builder: TrainerBuilder, runner: ModelRunner) -> Batch:
    return runner.packer.batch(probe_examples(list(builder.prepared.merger.tokens.encode(PROBE_TEXT))))


def _qk_clip(builder: TrainerBuilder, runner: ModelRunner) -> QkClip | None:
    """MuonClip's bound on the attention logits."""
    if not isinstance(options := builder.recipe.optimizer, MuonClip):
        return None
    clip = QkClip(runner.scorer, options.tau, partial(runner.score, _probe_batch(builder, runner)))
    if clip.by_layer:
        builder.observer.note("This model's heads share a query norm, so QK-Clip scales a layer's heads together")
    return clip
