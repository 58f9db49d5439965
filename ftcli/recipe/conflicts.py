"""Keys that are each valid but together would be ignored, or would train the wrong thing."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ftcli.errors import closest
from ftcli.recipe import template
from ftcli.recipe.conflict import Conflict
from ftcli.recipe.data import READ_BY, TEMPLATES, WAYS, Columns, KeepPrompt, Overflow, Source, Task, TrainOn
from ftcli.recipe.evaluation import FAMILY_OF, BuiltIn, Evaluation, Function, metric_name
from ftcli.recipe.models import ContinuedLora, Lora, Quantization
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.sampling_conflicts import sampling_conflicts
from ftcli.recipe.schema import DeepSpeed, Device, Fsdp, Offload, Recipe
from ftcli.recipe.streaming_conflicts import streaming_conflicts
from ftcli.recipe.trainers import Common, Dpo, Gkd, Precision, TrainVision


def conflicts(recipe: Recipe) -> Iterator[Conflict]:
    """Every conflict among a recipe's keys."""
    yield from _models(recipe)
    yield from _trainer(recipe)
    yield from sampling_conflicts(recipe)
    yield from _data(recipe)
    yield from streaming_conflicts(recipe)
    yield from _preprocessing(recipe)
    yield from _images(recipe)
    yield from _evaluation(recipe)
    yield from _task_metrics(recipe)
    yield from _engine(recipe)
    yield from _optimizer(recipe)


def _optimizer(recipe: Recipe) -> Iterator[Conflict]:
    if recipe.optimizer.type == "muon_clip" and recipe.adapter:
        cause = "muon_clip scales the model's own weights, which an adapter leaves frozen"
        yield Conflict("optimizer.type", cause, "Write muon, or remove adapter.")
    if recipe.optimizer.type == "adamw_8bit" and recipe.engine.type != "ddp":
        cause = f"adamw_8bit rounds its state in blocks, which {recipe.engine.type}'s shards would cut differently"
        yield Conflict("optimizer.type", cause, "Write adamw or adafactor, or use the ddp engine.")
    if recipe.optimizer.decay is not None and recipe.optimizer.schedule != Schedule.WSD:
        fix = "Remove it, or set optimizer.schedule to wsd."
        yield Conflict("optimizer.decay", "has no effect with this schedule", fix, ("optimizer.schedule",))


def _preprocessing(recipe: Recipe) -> Iterator[Conflict]:
    options = recipe.preprocessing
    key = "preprocessing.chat_template"
    if isinstance(options.chat_template, Path) and not options.chat_template.is_file():
        yield Conflict(key, f"{options.chat_template} does not exist", "Correct the path.")
    if options.chat_template == "none" and options.chat_template_args:
        yield Conflict(f"{key}_args", "has no effect without a chat template", "Remove it.")
    if options.keep_prompt != KeepPrompt.END and options.overflow != Overflow.TRUNCATE_PROMPT:
        fix = "Set preprocessing.overflow to truncate_prompt, or remove this key."
        yield Conflict("preprocessing.keep_prompt", "has no prompts to shorten", fix, ("preprocessing.overflow",))
    if all(recipe.data.completed(source).text for _, source in recipe.data.sources()):
        for name in options.only_for_chats():
            yield Conflict(f"preprocessing.{name}", "has no effect on raw text", "Remove it.")


def _images(recipe: Recipe) -> Iterator[Conflict]:
    """Images in messages show only when the rows are read, and are checked then."""
    named = [key for key, columns in [("data", recipe.data), *recipe.data.sources()] if columns.images]
    if named and (obstacle := recipe.obstacle_to_images()):
        yield Conflict(f"{named[0]}.images", *obstacle, ("trainer", "preprocessing.chat_template"))
    if recipe.trainer.train_vision != TrainVision.NONE and isinstance(recipe.adapter, ContinuedLora):
        yield Conflict("trainer.train_vision", "has no effect: a saved adapter brings its own layers", "Remove it.")


def _evaluation(recipe: Recipe) -> Iterator[Conflict]:
    trainer = recipe.trainer
    if trainer.eval_every and recipe.data.eval is None:
        fix = "Add data.eval, such as 0.05, or remove this key."
        yield Conflict("trainer.eval_every", "has nothing to evaluate on", fix, ("data.eval",))
    known = [*trainer.own_metrics, *FAMILY_OF, *recipe.evaluation.names()]
    if trainer.keep_best not in (None, *known):
        fix = f"Write {' or '.join(trainer.own_metrics)}, or a metric of the answers such as macro_f1."
        fix = f"Did you mean {near}?" if (near := closest(str(trainer.keep_best), known, cutoff=0.8)) else fix
        yield Conflict("trainer.keep_best", f"cannot be {trainer.keep_best}", fix, ("trainer.type", "evaluation"))
    if trainer.keep_best and not trainer.eval_every:
        fix = "Set trainer.eval_every, and data.eval."
        yield Conflict("trainer.keep_best", "has no evaluations to choose from", fix, ("trainer.eval_every",))
    if trainer.early_stopping and not trainer.keep_best:
        fix = "Set trainer.keep_best, such as loss."
        yield Conflict("trainer.early_stopping", "has no metric to watch", fix, ("trainer.keep_best",))


def _task_metrics(recipe: Recipe) -> Iterator[Conflict]:
    options = recipe.evaluation_in_training()
    yield from metric_conflicts(options, recipe.trainer)
    if options.metrics and recipe.data.eval is None:
        fix = "Add data.eval, such as 0.05, or remove this key."
        yield Conflict("evaluation.metrics", "has nothing to evaluate on", fix, ("data.eval", "trainer.keep_best"))
    if options.limit and not options.metrics:
        fix = "Set evaluation.metrics, or remove this key."
        yield Conflict("evaluation.limit", "has no effect without metrics", fix, ("evaluation.metrics",))


def metric_conflicts(options: Evaluation, trainer: Common) -> Iterator[Conflict]:
    """Those within an evaluation section, which flags may have set."""
    if options != Evaluation() and options.metrics != [BuiltIn(type="auto")] and trainer.task == Task.SCORED_PAIRS:
        yield Conflict("evaluation", "is about answers, and a reward model gives none", "Remove it.", ("trainer.type",))
    if options.choices and options.max_new_tokens:
        yield Conflict("evaluation.max_new_tokens", "has no effect with choices", "Remove it.")
    taken = [*trainer.own_metrics, *FAMILY_OF, "split", "step", "stopped", "label", "probability"]
    taken += ["turns", "tool_calls", "tool_failures"] * bool(trainer.agent_options)
    for index, metric in enumerate(options.metrics):
        key = f"evaluation.metrics.{index}"
        if isinstance(metric, Function) and not metric.file.is_file():
            yield Conflict(key, f"{metric.file} does not exist", "Correct the path.")
        if not isinstance(metric, BuiltIn):
            if (name := metric_name(metric)) in taken:
                yield Conflict(key, f"is a second metric named {name}", "Keep one, or rename the function.")
            taken.append(name)


def _engine(recipe: Recipe) -> Iterator[Conflict]:
    engine = recipe.engine
    if engine.device == Device.MPS and (engine.type != "ddp" or engine.processes not in ("auto", 1)):
        yield Conflict("engine.device", "mps runs one process, on the ddp engine", "Write auto or cpu.")
    if engine.compile is True and not engine.can_compile:
        yield Conflict("engine.compile", "does not work at zero_stage 3", "Remove it, or use fsdp.")
    if recipe.trainer.tf32 and recipe.trainer.precision != Precision.FP32:
        fix = "Remove it, or set trainer.precision to fp32."
        yield Conflict("trainer.tf32", "has no effect in half precision", fix, ("trainer.precision",))
    if engine.processes != "auto":
        yield from group_conflicts(recipe, engine.processes)
    needs_whole = {"optimizer.type": recipe.optimizer.type == "muon_clip"}
    needs_whole["trainer.router_balancing"] = bool(recipe.trainer.router_balancing)
    for key in filter(needs_whole.get, needs_whole) if engine.sequence_parallel > 1 else ():
        yield Conflict("engine.sequence_parallel", f"does not work with this {key}", "Remove one of them.", (key,))
    if isinstance(engine, Fsdp) and engine.offload == Offload.OPTIMIZER:
        yield Conflict("engine.offload", "fsdp offloads all or nothing", "Write all, or use deepspeed.")
    if not isinstance(engine, DeepSpeed):
        return
    if engine.offload == Offload.ALL and engine.zero_stage < 3:
        yield Conflict("engine.offload", "can offload weights only at zero_stage 3", "Write optimizer, or use stage 3.")
    if recipe.trainer.precision == Precision.FP16:
        yield Conflict(
            "trainer.precision", "fp16 does not work with deepspeed", "Use bf16 or fp32, or the fsdp engine."
        )


def group_conflicts(recipe: Recipe, processes: int) -> Iterator[Conflict]:
    """The keys that put the processes in groups, which must come out even."""
    engine = recipe.engine
    sizes = {"sequence_parallel": engine.sequence_parallel}
    sizes |= {"shard_over": engine.shards(processes)} if isinstance(engine, Fsdp) else {}
    for name, size in sizes.items():
        if processes % size:
            cause = f"is {size}, which does not divide the number of processes, {processes}"
            yield Conflict(f"engine.{name}", cause, "Change it, or engine.processes.", ("engine.processes",))


def _models(recipe: Recipe) -> Iterator[Conflict]:
    if recipe.base_model.quantization and not recipe.adapter:
        fix = "Add adapter: {type: lora}, or remove this key."
        yield Conflict("base_model.quantization", "freezes the weights, so nothing would train", fix, ("adapter",))
    if (kind := recipe.base_model.quantization) and recipe.engine.type != "ddp":
        if recipe.engine.type != "fsdp" or kind != Quantization.NF4:
            cause = f"{kind} weights cannot be spread by {recipe.engine.type}"
            yield Conflict(
                "base_model.quantization", cause, "Use nf4 with fsdp, or the ddp engine, or remove this key."
            )
        elif isinstance(recipe.adapter, Lora) and recipe.adapter.dora:
            yield Conflict("adapter.dora", "does not work on sharded nf4 weights", "Remove it, or use the ddp engine.")
    for key, spec in ({"base_model": recipe.base_model} | recipe.frozen_models()).items():
        if not os.path.isabs(folder := Path(spec.name)):
            continue
        if (folder / "adapter_config.json").is_file():
            fix = "Name its base model here, and the adapter in adapter.path."
            yield Conflict(key, f"{folder} holds an adapter", fix if key == "base_model" else "Name a whole model.")
        else:
            yield from _holds(key, folder, "config.json", "Give a model folder, or a Hub id such as owner/name.")
        if spec.revision:
            yield Conflict(f"{key}.revision", "has no effect on a local folder", "Remove it.")
    if isinstance(recipe.adapter, Lora) and recipe.adapter.experts:
        for name in (name for name in ("dropout", "dora") if getattr(recipe.adapter, name)):
            yield Conflict(f"adapter.{name}", "does not work on experts", "Remove it, or adapter.experts.")
    if recipe.trainer.router_balancing and recipe.adapter:
        yield Conflict(
            "trainer.router_balancing", "is for routers, which an adapter leaves frozen", "Remove it, or adapter."
        )
    if isinstance(recipe.adapter, ContinuedLora):
        fix = "Give an adapter's folder. A whole model goes in base_model."
        yield from _holds("adapter.path", recipe.adapter.path, "adapter_config.json", fix)


def _holds(key: str, folder: Path, name: str, fix: str) -> Iterator[Conflict]:
    if not (folder / name).is_file():
        cause = f"{folder} " + (f"has no {name}" if folder.exists() else "does not exist")
        yield Conflict(key, cause, f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else fix)


def _trainer(recipe: Recipe) -> Iterator[Conflict]:
    trainer = recipe.trainer
    on_type = ("trainer.type",)
    unused: dict[str, object] = {
        "adapter.dropout": recipe.adapter and recipe.adapter.dropout and not trainer.has_dropout,
        "preprocessing.train_on": recipe.preprocessing.train_on != TrainOn.ANSWERS and trainer.task != Task.ANSWERS,
    }
    for key, columns in [("data", recipe.data), *recipe.data.sources()]:
        unused |= {f"{key}.{name}": getattr(columns, name) and trainer.task not in READ_BY[name] for name in READ_BY}
    if isinstance(trainer, Gkd) and trainer.on_policy:  # a sample needs a prompt
        unused["preprocessing.train_on"] = (
            unused["preprocessing.train_on"] or recipe.preprocessing.train_on == TrainOn.EVERYTHING
        )
    for key in filter(unused.get, unused):
        yield Conflict(key, f"has no effect on {trainer.type}", "Remove it, or change trainer.type.", on_type)
    if not isinstance(trainer, Dpo):
        return
    unused = {
        "label_smoothing": trainer.label_smoothing and trainer.loss not in ("sigmoid", "robust", "simpo"),
        "target_margin": trainer.target_margin is not None and trainer.loss != "simpo",
        "reference": trainer.reference and not trainer.needs_reference,
    }
    for name in filter(unused.get, unused):
        cause = f"has no effect on the {trainer.loss} loss"
        yield Conflict(f"trainer.{name}", cause, "Remove it, or change trainer.loss.", ("trainer.loss",))
    if trainer.loss == "robust" and not trainer.label_smoothing:
        fix = "Set trainer.label_smoothing to the share of wrong labels, such as 0.1."
        yield Conflict("trainer.loss", "robust is sigmoid unless labels are noisy", fix, ("trainer.label_smoothing",))


def _data(recipe: Recipe) -> Iterator[Conflict]:
    data = recipe.data
    sources = list(recipe.data.sources())
    for key, columns in [("data", data), *sources]:
        varies = template.columns(columns.system or data.system or "") or _has_images(recipe, columns)
        yield from _columns(key, columns, bool(varies))
        if columns.system and recipe.preprocessing.chat_template == "none":
            yield Conflict(f"{key}.system", "has no place without a chat template", "Put the text in data.prompt.")
    for name in Columns.model_fields:
        if getattr(data, name) and not any(name in data.inherited(source) for _, source in sources):
            cause = "has no effect: every source has keys of its own instead"
            yield Conflict(f"data.{name}", cause, "Remove it.", ("data.train", "data.eval"))
    if data.on_overlap == "keep" and data.eval is None:
        yield Conflict("data.on_overlap", "has no effect without data.eval", "Remove it.", ("data.eval",))
    for key, source in sources:
        if source.match == "exact" and not source.where:
            yield Conflict(f"{key}.match", "has no effect without where", "Remove it.", (f"{key}.where",))
    for key, source in data.sources("eval"):
        if source.weight != 1:
            yield Conflict(f"{key}.weight", "has no effect on evaluation", "Remove it, or set limit.")


def _has_images(recipe: Recipe, columns: Columns) -> bool:
    sources = [columns] if isinstance(columns, Source) else [source for _, source in recipe.data.sources()]
    return any(recipe.data.completed(source).images for source in sources)


def _columns(section: str, columns: Columns, has_other_input: bool) -> Iterator[Conflict]:
    """With `has_other_input`, rows differ by their system message or their images."""
    given = [names[0] for way in WAYS if (names := [name for name in way if getattr(columns, name)])]
    given += [name for name in ("system", "tools", "images", "roles") if columns.text and getattr(columns, name)]
    if len(given) > 1:
        yield Conflict(f"{section}.{given[1]}", f"cannot be used with {section}.{given[0]}", "Keep one of them.")
    optional = {*template.columns(columns.prompt or "")} - {*template.columns(columns.fallback_prompt or "")}
    if columns.fallback_prompt and not optional:
        cause = "is never used: there is no prompt beside it that has more columns"
        yield Conflict(f"{section}.fallback_prompt", cause, "Remove it, or set prompt.", (f"{section}.prompt",))
    for name in TEMPLATES:
        if (text := getattr(columns, name)) is None:
            continue
        key = f"{section}.{name}"
        constant_is_fine = name in ("system", "rejected") or (name == "prompt" and has_other_input)
        if jinja := re.search(r"\{\{\s*([\w.]+)\s*\}\}", text):
            yield Conflict(key, f"{jinja[0]} is not a column", f"Write {{{jinja[1]}}}, with single braces.")
        elif not template.columns(text) and not constant_is_fine:
            word = re.sub(r"[^\w.]+", "_", text).strip("_") if re.fullmatch(r"[\w.]+|\{.{1,40}\}", text) else "column"
            word = next((meant for _, meant in template.near_misses(text)), word)
            cause = "names no column, so every row would get the same text"
            yield Conflict(key, cause, f'Put the column in braces: "{{{word}}}".')
