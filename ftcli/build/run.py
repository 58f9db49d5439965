"""Puts the built parts together as a Run, which the training loop takes from there."""

from functools import partial
from typing import Any

import torch

from ftcli.build.config import BuildContext, build_schedule
from ftcli.build.data import DataSummary
from ftcli.build.dataset import build_datasets
from ftcli.build.drift import with_drift
from ftcli.build.evaluation import build_training_evaluator, metrics_in_training
from ftcli.build.frozen import FrozenModels
from ftcli.build.generation import build_vllm_generator
from ftcli.build.learning_rate import RateChoice
from ftcli.build.model import load_base
from ftcli.build.policy import new_policy
from ftcli.build.reuse import Reusable
from ftcli.build.rewards import build_rewards
from ftcli.build.trainer import SamplingParts, build_trainer
from ftcli.data.dataset import Dataset
from ftcli.data.labels import are_classes
from ftcli.engines.base import Engine
from ftcli.engines.ranks import Ranks
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import TextGenerator
from ftcli.model.export import Exporter
from ftcli.model.precision import DTYPES
from ftcli.recipe.load import dump_recipe
from ftcli.recipe.trainers import Sft
from ftcli.rewards.tool_health import ToolHealth
from ftcli.runs.checkpoints import Progress
from ftcli.runs.folder import RunFolder
from ftcli.runs.guards import check_space
from ftcli.runs.history import History
from ftcli.runs.provenance import versions
from ftcli.runs.state import FORMAT_VERSION, Identity, RunState, Start
from ftcli.runs.trackers import Trackers
from ftcli.trainers.drift import DriftLimit
from ftcli.training.checkpointer import Checkpointer
from ftcli.training.contenders import RacedRun
from ftcli.training.loop import Run
from ftcli.training.model_saver import ModelSaver
from ftcli.training.race import Course
from ftcli.training.reference import ReferenceCache
from ftcli.training.run_writer import RunWriter
from ftcli.training.speed import Speedometer, matrix_rate
from ftcli.training.step import LossScale, Stepper
from ftcli.training.stopping import StopRequest
from ftcli.training.suspect_rows import SuspectRows
from ftcli.training.trainer import Trainer


def build_run(
    context: BuildContext,
    data: DataSummary,
    identity: Identity,
    start: Start,
    facts: dict[str, Any],
    folder: RunFolder,
    stop: StopRequest,
    course: Course,
    rate: RateChoice,
    reusable: Reusable | None,
) -> Run | RacedRun:
    """Loads the model, and joins it with its engine, trainer and run folder. `facts` go into run.json."""
    recipe = context.recipe
    options = recipe.trainer
    ranks = context.ranks
    observer = context.observer
    dtype = DTYPES[options.precision]

    rate_of_products = sum(ranks.gather(matrix_rate(ranks.device, dtype)))  # now, while the device is empty
    reference = ReferenceCache(identity, observer)
    datasets = build_datasets(context, data, reference)
    # This comes first, so that a stream makes its first buffer while the models load.
    if start.progress:
        datasets.train.load_state_dict(start.progress.step, start.progress.stream)
    else:
        datasets.train.load_state_dict(0, {})
    rewards = build_rewards(context)
    task = build_training_evaluator(context, data)
    frozen = FrozenModels(context)
    alike = reusable.run_with_same_reference(recipe, folder) if reusable else None
    _adopt_stored_scores(reference, start, folder, ranks, alike)
    frozen.score_ahead(reference, keep=recipe.keeps_reference)  # now, while the policy takes no memory

    evaluation_samples = bool(task and task.questions and not task.choices)
    build = partial(new_policy, context, teacher=frozen.teacher, samples=evaluation_samples, course=course)
    policy, engine = reusable.policy(context, build) if reusable else build(load_base(recipe, context.models, ranks))
    runner = policy.runner
    speed = Speedometer(policy.cost, 1 if recipe.adapter else 2, rate_of_products, ranks.device)
    facts = facts | {"memory": facts["memory"] | {"micro_batch_tokens": runner.packer.budget}}
    optimizations = runner.scorer.optimizations
    exporter = _build_exporter(context, policy.model, policy.adapter)
    local = LocalGenerator(runner)
    generator: TextGenerator = local
    if options.server_options:
        generator = build_vllm_generator(context, data, options.server_options, runner, engine, exporter)
    shown: list[dict[str, Any]] = []  # the samples that go with the next line of metrics
    tool_health = ToolHealth(observer.warn)
    sampling = SamplingParts(generator, tool_health, shown.extend, rewards)
    trainer = build_trainer(context, datasets, runner, frozen, sampling)
    trainer, measure_drift = with_drift(context, data.drift_prompts, trainer, runner)
    if start.progress:
        _resume_trainer(trainer, start.progress)

    state = RunState(
        format_version=FORMAT_VERSION,
        status="running",
        engine=recipe.engine.type,
        world_size=ranks.size,
        device=ranks.device.type,
        layout=runner.packer.name,
        flex_attention="flex" in optimizations,
        head="chunked" if "chunked_head" in optimizations else "stock",
        compiled="compile" in optimizations,
        optimizations=sorted(optimizations.names),
        race=policy.fastest,
        parameters=policy.parameters,
        trained_parameters=policy.trained_parameters,
        learning_rate=None if rate.is_to_be_raced else rate.peak,
        rate_race=rate.race,
        versions=versions(recipe),
        **identity.to_json(),
        **facts,
    )
    loss_scale = LossScale(enabled=dtype == torch.float16)
    counts_whole_answers = are_classes(state.labels or [], len(data.preview)) and isinstance(options, Sft)
    suspects = SuspectRows(first_step=data.steps // 2 + 1, counts_whole_answers=counts_whole_answers)
    writer = _build_writer(context, state, folder, engine, exporter, loss_scale, shown, datasets.train, suspects)
    # Sampling reads from the device anyway, fp16 must see an overflow at once, and a tiled step is too long to gain.
    needs_each_step = options.samples_per_prompt or loss_scale.enabled or options.tiles
    is_replayable = all(extension.is_replayable for extension in runner.scorer.extensions)
    runs_ahead = engine.can_queue_steps and is_replayable and not needs_each_step
    stepper = Stepper(engine, runner, options.seed, loss_scale, runs_ahead, suspects.add)
    task_metrics = partial(metrics_in_training, task, context, data, datasets.train, local) if task else None
    run = Run(
        options,
        datasets.train,
        trainer,
        stepper,
        reference,
        build_schedule(recipe, data.steps, rate.peak),
        writer,
        stop,
        observer,
        speed,
        task_metrics,
        tool_health.failing_tools,
        measure_drift,
        recipe.optimizer.head_learning_rate,
    )
    if not (rate.race and rate.is_to_be_raced):
        return run

    def rewind(progress: Progress) -> None:
        if not recipe.adapter:  # restoring makes a whole gradient, beside the one that the CUDA graphs hold
            optimizations.replay.release()
        datasets.train.load_state_dict(progress.step, progress.stream)
        _resume_trainer(trainer, progress)

    return RacedRun(run, rate.race, rewind)


def _resume_trainer(trainer: Trainer, progress: Progress) -> None:
    """Gives the trainer the state that it had at a checkpoint. Only a limit on the drift has any."""
    if isinstance(trainer, DriftLimit):
        trainer.go_on_after(progress.history)


def _adopt_stored_scores(
    reference: ReferenceCache, start: Start, folder: RunFolder, ranks: Ranks, alike: RunFolder | None
) -> None:
    """Takes over the reference's scores from the run's folder, its checkpoint's, or that of a run `alike`."""
    homes = [folder] if start.earlier else []
    if start.checkpoint and start.checkpoint.parent.parent.resolve() != folder.path.resolve():
        homes.append(RunFolder(start.checkpoint.parent.parent))
    if alike:
        homes.append(alike)
    reference.adopt(ranks.from_first(lambda: next(filter(None, map(reference.stored, homes)), {})))


def _build_exporter(context: BuildContext, model: Any, adapter: Any) -> Exporter:
    """Returns what saves the model, with the template and the stop tokens that it is trained with."""
    models = context.models
    options = context.recipe.trainer
    return Exporter(
        base=models.base,
        model=model,
        adapter=adapter,
        dtype=DTYPES[options.save_dtype],
        template=models.merger.renderer.template,
        stop_ids=models.stop_ids,
        trained_in=DTYPES[options.precision],
        rounds_for=options.quantize_for,
        processor=models.merger.images if models.base.sees_images else None,
    )


def _build_writer(
    context: BuildContext,
    state: RunState,
    folder: RunFolder,
    engine: Engine,
    exporter: Exporter,
    loss_scale: LossScale,
    samples: list[dict[str, Any]],
    dataset: Dataset,
    suspects: SuspectRows,
) -> RunWriter:
    """Returns what writes the run's folder. It raises if the disk has too little space for the run."""
    recipe = context.config.written
    observer = context.observer
    trackers = context.closing.enter_context(Trackers(recipe if context.ranks.first else None, folder, observer.warn))
    history = History(context.recipe.trainer, [])
    saved_parameters = state.trained_parameters if exporter.saves_adapter else state.parameters
    free_bytes = context.ranks.from_first(folder.free_bytes)
    check_space(folder, recipe, free_bytes, saved_parameters * exporter.dtype.itemsize, state.trained_parameters)
    # recipe.yaml names no folder, so that a copy of it cannot replace this run.
    recipe_yaml = dump_recipe(recipe.model_copy(update={"output_dir": None}))
    checkpointer = Checkpointer(engine, folder)
    write_model = ModelSaver(recipe, folder, engine, exporter).save
    return RunWriter(
        recipe_yaml,
        state,
        folder,
        engine,
        loss_scale,
        checkpointer,
        write_model,
        history,
        observer,
        trackers,
        samples,
        dataset,
        suspects,
    )
