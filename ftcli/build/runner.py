"""Makes a loaded model a ModelRunner: adds its extensions, places its weights, and verifies its optimizations."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, assert_never

import torch

from ftcli.build.config import BuildContext
from ftcli.build.forward import (
    architecture_extensions,
    build_packer,
    choose_extensions,
    optimization_table,
    probe_images,
)
from ftcli.build.race import choose_fastest
from ftcli.data.encode.tokens import Tokens
from ftcli.data.packing import Packer
from ftcli.engines.base import Engine, Setup
from ftcli.engines.compact import CompactEngine
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.deepspeed import DeepSpeedEngine
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError, RunError
from ftcli.forward.activation_memory import dense_mlps, tile
from ftcli.forward.attention import flash, flex
from ftcli.forward.gpu_optimizations import ATTENTION_KERNELS
from ftcli.forward.probe import PROBE_TEXT, Probe
from ftcli.forward.scorer import Scorer
from ftcli.forward.verify import RunFacts, VerifyReport, verify
from ftcli.generation.vllm_lora import adapts_embeddings
from ftcli.model.adapter import stand_ins_for_zeros
from ftcli.model.base import ModelInfo
from ftcli.model.expert_lora import expert_adapters
from ftcli.model.precision import DTYPES, compute_capability, has_fp8, tf32
from ftcli.model.quantize_for import RoundedWeights
from ftcli.model.structure import body_of, has_module_per_expert, missing_kernels, token_mixers
from ftcli.model.vision import require_separate_tower
from ftcli.observer import Observer
from ftcli.optim.optimizers import build_optimizer
from ftcli.optim.two_stage import WEIGHT
from ftcli.recipe.compatibility import EMBEDDING_LORA, MODULE_PER_EXPERT, require_compatible
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp, Recipe
from ftcli.recipe.trainers import Precision
from ftcli.recipe.values import size_in_bytes
from ftcli.runs.state import RaceResult
from ftcli.training.race import Course
from ftcli.training.runner import ModelRunner

_LAYOUTS = {
    "tree": "prefix tree",
    "shared": "padded rows with shared prefixes",
    "padded": "padded rows",
    "single": "one row at a time",
}


def build_frozen_runner(
    model: Any,
    info: ModelInfo,
    recipe: Recipe,
    tokens: Tokens,
    ranks: Ranks,
    observer: Observer,
    teacher: ModelRunner | None = None,
    samples: bool = False,
    shard_with: Fsdp | None = None,
) -> ModelRunner:
    """Returns the runner of a model that does not train. `samples` says that it is to sample, whatever the trainer."""
    is_sharded = shard_with is not None
    scorer = _build_scorer(model.requires_grad_(False), info, recipe, ranks, observer, False, is_sharded)
    sharding = None
    if shard_with:
        from ftcli.engines.fsdp import shard  # not every build of torch has it

        sharding = shard(scorer, ranks, shard_with)
    else:
        scorer.to(ranks.device)
    _verify(scorer, info, _facts(scorer, recipe, ranks, samples, is_sharded), tokens, ranks)
    packer = _packer(scorer, teacher, recipe, observer)
    return ModelRunner(scorer, scorer, ranks, is_sharded, packer, observer.warn, _capacity(recipe), sharding)


def build_training_runner(
    context: BuildContext, model: Any, teacher: ModelRunner | None, samples: bool, course: Course
) -> tuple[ModelRunner, Engine, RaceResult | None]:
    """Returns the runner and the engine of the model that trains, and any race's result. It tells the user of those."""
    recipe, ranks, observer = context.recipe, context.ranks, context.observer
    info = context.models.base
    is_sharded = recipe.engine.type != "ddp"
    scorer = _build_scorer(model, info, recipe, ranks, observer, True, is_sharded)
    tiled_mlps = dense_mlps(model) if recipe.trainer.tiles else []
    if recipe.trainer.activation_checkpointing == "tiled" and not tiled_mlps:
        raise InputError("trainer.activation_checkpointing: this model has no MLP to tile.\n  Write true or offloaded.")
    engine = build_engine(recipe, scorer, ranks, tiled_mlps, info.sees_images)
    facts = replace(
        _facts(scorer, recipe, ranks, samples, is_sharded),
        uses_fp8=recipe.trainer.precision == Precision.FP8,
        why_not_replay=_why_not_replay(recipe, ranks),
        measures_drift=recipe.trainer.has_drift,
    )
    with _adapter_in_effect(engine):
        report = _verify(scorer, info, facts, context.models.merger.tokens, ranks)
    if context.config.written.engine.compile is True and "compile" in report.faults:
        raise RunError(f"engine.compile: {report.faults['compile']}.\n  Set engine.compile to auto or false.")
    tile(tiled_mlps, ranks.device)  # only now, around what the self-check has fused
    packer = _packer(scorer, teacher, recipe, observer)
    runner = ModelRunner(
        scorer, engine.score, ranks, is_sharded, packer, observer.warn, _capacity(recipe), engine.sharding
    )
    result = choose_fastest(context, runner, engine, optimization_table(scorer.extensions), course)
    _announce(scorer, replace(report, enabled=scorer.optimizations.names), recipe, ranks, observer)
    return runner, engine, result


def _why_not_replay(recipe: Recipe, ranks: Ranks) -> str | None:
    """Returns why the run's training passes are not to be replayed as CUDA graphs, or None if they are."""
    obstacles = {
        "the engine communicates within a pass": recipe.engine.type != "ddp",
        "the ranks could not sum the gradient during a backward pass": ranks.size > 1 and not recipe.adapter,
        "sampling needs the memory that they would hold": bool(recipe.trainer.samples_per_prompt),
        "the optimizer needs that memory": not recipe.adapter and recipe.optimizer.type in ("adafactor", "muon"),
        "compact gradients are summed outside of autograd": recipe.optimizer.compact is True,
        "a pass that is tiled or offloaded is too long to gain": recipe.trainer.tiles,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _build_scorer(
    model: Any, info: ModelInfo, recipe: Recipe, ranks: Ranks, observer: Observer, trains: bool, is_sharded: bool
) -> Scorer:
    if (trains or is_sharded) and has_module_per_expert(model):
        require_compatible(recipe, MODULE_PER_EXPERT)
    if info.sees_images:
        require_separate_tower(model, info)
    extensions = choose_extensions(recipe, info, bool(token_mixers(model)), ranks, observer, trains, is_sharded)
    dtype = DTYPES[recipe.trainer.precision]
    return Scorer(model, ranks.device, dtype, extensions, recipe.trainer.has_dropout, observer.warn_from_rank)


def build_engine(
    recipe: Recipe, scorer: Scorer, ranks: Ranks, tiled_mlps: list[torch.nn.Module], has_images: bool
) -> Engine:
    """Puts the weights where the recipe's engine keeps them, and makes the optimizer."""
    optimizer = partial(build_optimizer, recipe.optimizer, lora_plus=recipe.adapter.lora_plus if recipe.adapter else 1)
    rounded = None
    if recipe.trainer.quantize_for:
        if adapts_embeddings(scorer.model):
            require_compatible(recipe, EMBEDDING_LORA)
        rounded = RoundedWeights(scorer.to(ranks.device).model, recipe.trainer.quantize_for)
    setup = Setup(scorer, ranks, optimizer, recipe.optimizer.max_grad_norm, rounded)
    match recipe.engine:
        case Ddp() if recipe.optimizer.compact is True:
            return CompactEngine(setup, recipe.trainer.seed)
        case Ddp():
            return DdpEngine(setup)
        case Fsdp():
            from ftcli.engines.fsdp import FsdpEngine  # not every build of torch has it

            return FsdpEngine(setup, recipe.engine)
        case DeepSpeed():
            model = scorer.model
            whole_modules = [*token_mixers(model), *expert_adapters(model), *tiled_mlps]
            # Encoding an image reads these without calling their module. LLaVA-NeXT's image_newline is one.
            loose_parameters = list(body_of(model).parameters(recurse=False)) if has_images else []
            return DeepSpeedEngine(setup, recipe.engine, recipe.adapter is not None, whole_modules, loose_parameters)
        case _:
            assert_never(recipe.engine)


def _facts(scorer: Scorer, recipe: Recipe, ranks: Ranks, samples: bool, is_sharded: bool) -> RunFacts:
    return RunFacts(
        scorer.config,
        scorer.extensions,
        samples=(samples or recipe.trainer.sampling_options is not None) and scorer.predicts_tokens,
        engine=recipe.engine.type,
        is_sharded=is_sharded,
        dtype=scorer.compute_dtype,
        capability=compute_capability(ranks.device),
        allows_gpu_attention=recipe.engine.attention == "auto" and flex.suits(ranks.device),
        allows_compiling=recipe.engine.compile is True,  # the memory plan has resolved auto
    )


def _verify(scorer: Scorer, info: ModelInfo, facts: RunFacts, tokens: Tokens, ranks: Ranks) -> VerifyReport:
    """Runs the self-check. It bypasses the engine, since DeepSpeed would take its backward passes for a step's."""
    # TF32's rounding would hide a fault. cuDNN uses TF32 too, in a vision tower's convolutions.
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if info.sees_images else nullcontext()
    with tf32(False), without_cudnn, scorer.fixed_weights():
        images = probe_images(scorer, tokens)
        probe = Probe(scorer, list(tokens.encode(PROBE_TEXT)), images, ranks.gather)
        return verify(probe, facts, optimization_table(scorer.extensions))


def verified_scorer(model: Any, dtype: torch.dtype, ids: list[int], **allowed: Any) -> tuple[Scorer, VerifyReport]:
    """Returns a text model's Scorer after the self-check, in one process and with no recipe. `ids` are for the probe.

    `allowed` has further fields of RunFacts, such as `allows_compiling`.
    """
    extensions = architecture_extensions(model.config, bool(token_mixers(model)))
    scorer = Scorer(model, model.device, dtype, extensions, dropout=False)
    facts = RunFacts(scorer.config, extensions, dtype=dtype, capability=compute_capability(model.device), **allowed)
    return scorer, verify(Probe(scorer, ids), facts, optimization_table(extensions))


def _packer(scorer: Scorer, teacher: ModelRunner | None, recipe: Recipe, observer: Observer) -> Packer:
    """Returns the model's Packer. A teacher reads its student's micro-batches, so their layout must suit both."""
    readers = [scorer, teacher.scorer] if teacher else [scorer]
    common = frozenset.intersection(*(reader.optimizations.names for reader in readers))
    configs = [reader.config for reader in readers]
    packer = build_packer(common, configs, scorer.predicts_tokens, int(recipe.trainer.micro_batch_tokens))
    if packer.name != Packer.using(scorer.optimizations.names, 0).name:
        observer.warn(f"The teacher needs {packer.name} rows, so the student uses them too")
    return packer


def _capacity(recipe: Recipe) -> int | None:
    return None if recipe.engine.device_memory == "auto" else size_in_bytes(recipe.engine.device_memory)


def describe(report: VerifyReport, predicts_tokens: bool = True) -> str:
    """Says in one line how the model is computed, and why any faster way is not used."""
    text = _LAYOUTS[Packer.using(report.enabled, 0).name]
    titles = {entry.name: entry.title for entry in ATTENTION_KERNELS}
    newest_flash = next((name for name in flash.VERSIONS if name in report.enabled), None)
    kernels = [titles[name] for name in ("cudnn", newest_flash, "flex") if name and name in report.enabled]
    if kernels:
        text += f" through {' or '.join(kernels)}"
    if predicts_tokens:
        text += ", chunked head" if "chunked_head" in report.enabled else ", stock head"
    for name, words in {"liger": "Liger's kernels", "compile": "compiled", "training_graphs": "CUDA graphs"}.items():
        if name in report.enabled:
            text += f", {words}"
    if report.warnings:
        text += f", because {'; '.join(report.warnings)}"
    return text


def _announce(scorer: Scorer, report: VerifyReport, recipe: Recipe, ranks: Ranks, observer: Observer) -> None:
    """Says where the run is and how it computes, as a warning if that is not the fastest way."""
    where = ranks.device.type
    if ranks.size > 1:
        where = f"{ranks.size} x {where} ({recipe.engine.type})"
    say = observer.warn if report.warnings else observer.note
    say(f"Running on {where} in {recipe.trainer.precision}: {describe(report, scorer.predicts_tokens)}")
    if recipe.trainer.precision == Precision.FP8 and not has_fp8(ranks.device):
        observer.warn("This device has no FP8, so its rounding is emulated. That is slower than bf16")
    if recipe.trainer.sampling_options:
        for warning in report.sampling_warnings:
            observer.warn(warning)
    packages = " ".join(missing_kernels(token_mixers(scorer.model)))
    if packages and ranks.device.type == "cuda":
        observer.warn(
            "This model's recurrent or convolutional layers are far slower without their kernels. "
            f"Run pip install {packages}"
        )


@contextmanager
def _adapter_in_effect(engine: Engine) -> Iterator[None]:
    """Gives a new adapter some values meanwhile. At zero it passes no gradient back, which would hide a wrong path."""
    changed = []
    for parameter, value in stand_ins_for_zeros(engine.scorer.model):
        if not engine.read(parameter).any():
            engine.write(parameter, WEIGHT, value.to(engine.ranks.device))
            changed.append((parameter, value.shape))
    with engine.outside_a_step():
        yield
    for parameter, shape in changed:
        engine.write(parameter, WEIGHT, torch.zeros(shape, device=engine.ranks.device))
