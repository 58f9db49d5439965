"""Checks what a key needs and the schema cannot express, such as a file that exists or a size that divides another."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ftcli.errors import closest
from ftcli.recipe import template
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.data import FOR_CHATS, TEMPLATES, WAYS, Columns, Data
from ftcli.recipe.evaluation import FAMILY_OF, BuiltIn, Evaluation, Function, metric_name
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.rewards import Python, WrittenReward, file_of
from ftcli.recipe.sampling import TrainingSampling
from ftcli.recipe.schema import Fsdp, Recipe
from ftcli.recipe.trainers import Common, Gkd, Grpo


def unmet_requirements(recipe: Recipe) -> Iterator[Conflict]:
    """Yields a conflict for each key whose value cannot be used, such as a missing file or an unknown metric."""
    trainer = recipe.trainer
    yield from _model_folders(recipe)
    for key, file in recipe.code_files().items():
        yield from _file(key, file)
    if isinstance(recipe.preprocessing.chat_template, Path):
        yield from _file("preprocessing.chat_template", recipe.preprocessing.chat_template)
    if isinstance(trainer, Gkd):
        yield from _gkd(trainer)
    if isinstance(trainer, Grpo):
        yield from _grpo(trainer)
    if trainer.server_options:
        yield from _server(trainer.server_options)
    yield from _data(recipe.data)
    yield from _best_metric(recipe)
    yield from unusable_metrics(recipe.evaluation, trainer)
    if recipe.engine.processes != "auto":
        yield from group_conflicts(recipe, recipe.engine.processes)


def _file(key: str, file: Path) -> Iterator[Conflict]:
    if not file.is_file():
        yield Conflict(key, f"{file} does not exist", "Correct the path.")


def _model_folders(recipe: Recipe) -> Iterator[Conflict]:
    for key, spec in recipe.model_specs().items():
        if not spec.is_local:
            continue
        folder = Path(spec.name)
        if (folder / "adapter_config.json").is_file():
            fix = "Name its base model here, and the adapter in adapter.path."
            if key != "base_model":
                fix = "Name a whole model. `ftcli export` merges a run's adapter into a whole model."
            yield Conflict(key, f"{folder} holds an adapter", fix)
        else:
            yield from _folder_with(key, folder, "config.json", "Give a model folder, or a Hub id such as owner/name.")
    if isinstance(recipe.adapter, ContinuedLora):
        fix = "Give an adapter's folder. A whole model goes in base_model."
        yield from _folder_with("adapter.path", recipe.adapter.path, "adapter_config.json", fix)


def _folder_with(key: str, folder: Path, file_name: str, fix: str) -> Iterator[Conflict]:
    if (folder / "model").is_dir():  # a run's folder
        fix = f"Did you mean {folder / 'model'}?"
    if not folder.exists():
        yield Conflict(key, f"{folder} does not exist", fix)
    elif not (folder / file_name).is_file():
        yield Conflict(key, f"{folder} has no {file_name}", fix)


def _gkd(trainer: Gkd) -> Iterator[Conflict]:
    if not trainer.teacher and not trainer.has_context:
        fix = "Name the model to learn from. To learn from the student itself, give it trainer.teacher_context."
        depends_on = ("trainer.teacher_context", "trainer.teacher_context_file")
        yield Conflict("trainer.teacher", "is missing", fix, depends_on)
    if trainer.teacher_context:
        yield from _template("trainer.teacher_context", trainer.teacher_context, may_be_constant=True)
        if trainer.teacher_context.isspace():
            yield Conflict("trainer.teacher_context", "is blank", "Write the text that the teacher is to be given.")
        if re.fullmatch(r"\S+\.(txt|md)", trainer.teacher_context):
            yield Conflict("trainer.teacher_context", "is the name of a file", "Write it as teacher_context_file.")
    if trainer.teacher_context_file:
        yield from _file("trainer.teacher_context_file", trainer.teacher_context_file)


def _grpo(trainer: Grpo) -> Iterator[Conflict]:
    if not (trainer.rewards or trainer.environment or trainer.agent):
        fix = "List at least one reward, as in rewards: [math], or give an environment that has get_reward."
        yield Conflict("trainer.rewards", "is missing", fix, ("trainer.environment",))
    for name in ("max_steps", "eval_every", "save_every"):
        steps = getattr(trainer, name)
        if isinstance(steps, int) and steps % trainer.updates:
            cause = "would fall partway through the updates on one set of samples"
            yield Conflict(f"trainer.{name}", cause, f"Write a multiple of trainer.updates, {trainer.updates}.")
    yield from _math_rewards(trainer.rewards)


def unusable_rewards(rewards: list[WrittenReward]) -> Iterator[Conflict]:
    """Yields a conflict for each reward of the command line whose file or package is missing."""
    yield from _math_rewards(rewards)
    for reward in rewards:
        if isinstance(reward, Python):
            yield from _file("--reward", file_of(reward.function))


def _math_rewards(rewards: list[WrittenReward]) -> Iterator[Conflict]:
    for index, reward in enumerate(rewards):
        if reward.type == "math" and find_spec("math_verify") is None:
            fix = "Install ftcli with its math extra, as in pip install '.[math]'."
            yield Conflict(f"trainer.rewards.{index}", "needs math-verify, which is not installed", fix)


def _server(options: TrainingSampling) -> Iterator[Conflict]:
    key = "trainer.sampling"
    if bool(options.url) == bool(options.gpus):
        fix = "Give the url of a server that is running, or the gpus to start one on."
        cause = "vllm takes url or gpus, not both" if options.url else "vllm needs url or gpus"
        yield Conflict(f"{key}.engine", cause, fix, (f"{key}.url", f"{key}.gpus"))
    if len(set(options.gpus)) < len(options.gpus):
        yield Conflict(f"{key}.gpus", "names a GPU twice", "Name each once.")
    if options.shared_folder and not options.shared_folder.is_dir():
        yield Conflict(f"{key}.shared_folder", f"{options.shared_folder} is not a folder", "Correct the path.")


def _data(data: Data) -> Iterator[Conflict]:
    has_images = {key: bool(data.completed(source).images) for key, source in data.sources()}
    has_images["data"] = any(has_images.values())
    for section, columns in [("data", data), *data.sources()]:
        yield from _single_way(section, columns)
        constant_allowed = ["system", "rejected"]
        if has_images[section] or template.columns(columns.system or data.system):
            constant_allowed.append("prompt")  # the rows differ by their images or their system message
        for name in TEMPLATES:
            text = getattr(columns, name)
            if text is not None:
                yield from _template(f"{section}.{name}", text, may_be_constant=name in constant_allowed)


def _single_way(section: str, columns: Columns) -> Iterator[Conflict]:
    """Yields a conflict if the keys say in more than one way where a row's text is."""
    given = []
    for way in WAYS:
        given += [name for name in way if getattr(columns, name)][:1]
    if columns.text:
        given += [name for name in FOR_CHATS if getattr(columns, name)]
    if len(given) > 1:
        yield Conflict(f"{section}.{given[1]}", f"cannot be used with {section}.{given[0]}", "Keep one of them.")


def _template(key: str, text: str, may_be_constant: bool) -> Iterator[Conflict]:
    jinja = re.search(r"\{\{\s*([\w.]+)\s*\}\}", text)
    if jinja:
        yield Conflict(key, f"{jinja[0]} is not a column", f"Write {{{jinja[1]}}}, with single braces.")
    elif not template.columns(text) and not may_be_constant:
        cause = "names no column, so every row would get the same text"
        yield Conflict(key, cause, f'Put the column in braces: "{{{_column_meant_by(text)}}}".')


def _column_meant_by(text: str) -> str:
    """Guesses which column a template that names none was meant to name."""
    for _, column in template.near_misses(text):
        return column
    if re.fullmatch(r"[\w.]+|\{.{1,40}\}", text):
        return re.sub(r"[^\w.]+", "_", text).strip("_")
    return "column"


def _best_metric(recipe: Recipe) -> Iterator[Conflict]:
    trainer = recipe.trainer
    known = recipe.metric_names()
    if trainer.keep_best is None or trainer.keep_best in known:
        return
    fix = f"Write {' or '.join(trainer.own_metrics)}, or a metric of the answers such as macro_f1."
    if trainer.trains_head:
        fix = f"Write one of {', '.join(known)}."
    meant = closest(trainer.keep_best, known, cutoff=0.8)
    if meant:
        fix = f"Did you mean {meant}?"
    yield Conflict("trainer.keep_best", f"cannot be {trainer.keep_best}", fix, ("trainer.type", "evaluation"))


def unusable_metrics(options: Evaluation, trainer: Common) -> Iterator[Conflict]:
    """Yields a conflict for each metric whose file is missing, or whose name something else is logged under."""
    taken = [*trainer.own_metrics, *FAMILY_OF, "split", "step", "stopped", "label", "probability"]
    if trainer.agent_options:
        taken += ["turns", "tool_calls", "tool_failures", "failed_rollouts"]
    for index, metric in enumerate(options.metrics):
        if isinstance(metric, BuiltIn):
            continue
        key = f"evaluation.metrics.{index}"
        if isinstance(metric, Function):
            yield from _file(key, metric.file)
        name = metric_name(metric)
        if name in taken:
            yield Conflict(key, f"is a second metric named {name}", "Keep one, or rename the function.")
        taken.append(name)


def group_conflicts(recipe: Recipe, processes: int) -> Iterator[Conflict]:
    """Yields a conflict for each engine key whose group size does not divide the number of processes."""
    engine = recipe.engine
    sizes = {"sequence_parallel": engine.sequence_parallel}
    if isinstance(engine, Fsdp):
        sizes["shard_over"] = engine.shards(processes)
    for name, size in sizes.items():
        if processes % size:
            cause = f"is {size}, which does not divide the number of processes, {processes}"
            yield Conflict(f"engine.{name}", cause, "Change it, or engine.processes.", ("engine.processes",))
