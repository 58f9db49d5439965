"""Drafts a short, commented recipe for a data source."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ftcli.commands.init.from_run import EarlierRun, open_earlier
from ftcli.commands.init.heads import (
    HEAD_RATE,
    SMALL_MODELS,
    classify_settings,
    has_grades,
    head_trainer,
    hints,
    is_encoder,
)
from ftcli.commands.init.models import open_config, require_trainable
from ftcli.commands.init.survey import (
    TASKS,
    Ask,
    Survey,
    as_key,
    choose_columns,
    choose_trainer,
    images_column,
    repeats_images,
    survey_source,
)
from ftcli.commands.init.writing import check_free, write_recipe
from ftcli.data.checks import checked_recipe
from ftcli.data.inputs import is_among, source_files
from ftcli.data.records import DataError
from ftcli.errors import InputError
from ftcli.masking import masked
from ftcli.observer import Observer
from ftcli.optim.rate_race import rounds_of
from ftcli.optim.schedules import in_steps
from ftcli.recipe.data import Columns, Source, Task
from ftcli.recipe.document import RecipeError
from ftcli.recipe.machine import nvidia_gpus
from ftcli.recipe.optimizers import AdamW

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FOR_CLASSIFY = {"text": "prompt", "completion": "label"}
_FEWEST_TO_HOLD_OUT = 10  # rows
_MAX_EVAL_ROWS = 500  # more would slow a first run, and narrow the intervals little


@dataclass(frozen=True)
class InitFlags:
    """This holds what the flags of `init` have decided. The rest is chosen from the data."""

    trainer: str | None = None
    base_model: str | None = None
    teacher: str | None = None
    rewards: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    from_run: Path | None = None


def draft(
    source: Source, flags: InitFlags, path: Path | None, overwrite: bool, ask: Ask | None, observer: Observer
) -> Path:
    """Writes a recipe for the data, and returns its path. Nothing is written unless the recipe is valid."""
    _check(flags)
    path = path or Path(f"{_name(source)}.yaml")
    check_free(path, overwrite)
    if is_among(path, source_files([source])):
        raise InputError(f"--output: {path} is the data itself.\n  Choose another name.")
    if flags.base_model:
        require_trainable("--base-model", flags.base_model)
    earlier = open_earlier(flags.from_run) if flags.from_run else None
    given = source.model_dump(include=set(Columns.model_fields) - {"map", "roles"}, exclude_none=True) | flags.columns
    survey = survey_source(source, given)
    columns = {name: as_key(name, value, survey) for name, value in given.items()}
    config = open_config(flags.base_model) if flags.base_model else None
    head = None if flags.trainer or earlier else head_trainer(survey, columns, config)
    flags = replace(flags, trainer=flags.trainer or head)
    if flags.trainer == "classify":  # its text and its label may have been named as sft's are
        columns = {
            _FOR_CLASSIFY.get(name, name): as_key(_FOR_CLASSIFY.get(name, name), given[name], survey) for name in given
        }
    elif flags.trainer not in (None, "reward", *SMALL_MODELS) and is_encoder(config):
        fix = "Give a causal language model; or give --trainer classify, rerank, embed or reward."
        raise InputError(f"--base-model: {flags.base_model} is an encoder, which writes no text.\n  {fix}")
    if not columns.keys() & {"images", "text"}:
        images = images_column(survey.records)
        if images and _may_take_images(flags, earlier):
            columns["images"] = images
    if earlier:
        columns = earlier.shared_columns(survey, flags.trainer, columns)
    trainer = flags.trainer or choose_trainer(survey, columns)
    columns = choose_columns(survey, trainer, columns, ask, observer.warn)
    if earlier:
        columns = earlier.columns(survey, trainer, columns)
    text = "".join(f"{line}\n" for line in _lines(survey, trainer, columns, flags, earlier, path))
    _require_valid(text, path)
    write_recipe(path, text, {})
    for hint in hints(survey, trainer, columns):
        observer.note(hint)
    if masked(source.path) != source.path:
        observer.warn(f"{path} holds the URL's password or token, so do not share it. Run folders do not store it")
    for fault in survey.faults[:3]:
        observer.warn(f"{fault.cause}. Correct the row, or set data.on_error to skip")
    return path


def _lines(
    survey: Survey, trainer: str, columns: dict[str, str], flags: InitFlags, earlier: EarlierRun | None, path: Path
) -> Iterator[str]:
    """Yields the lines of the recipe that will be at `path`."""
    has_images = survey.has_images(columns, TASKS[trainer]) or "images" in columns
    if earlier:
        model_lines = list(_continued_model_lines(earlier, path))
    else:
        model_lines = list(_model_lines(flags.base_model, trainer, has_images, path))
    has_adapter = any(line.startswith("adapter:") for line in model_lines)
    yield from model_lines
    yield from _data_lines(survey, trainer, columns, path)
    if earlier:
        yield from earlier.preprocessing(has_images)
    elif has_images and not flags.base_model:
        yield "preprocessing:"
        yield _commented("  max_image_pixels: 262144", "shrinks images to 512 x 512; raise it for small text")
    elif not flags.base_model and survey.has_tools(columns, TASKS[trainer]):
        yield "preprocessing:"
        yield _commented("  chat_template: chatml_tools", "this model's template has no tools; others may")
    yield "trainer:"
    yield f"  type: {trainer}"
    if trainer == "rerank" and has_grades(survey, columns):
        yield _commented("  loss: listwise", "only this loss accepts relevance grades above 1")
    if flags.teacher:
        yield f"  teacher: {_place(flags.teacher, path)}"
        if not survey.data_format(columns, Task.ANSWERS):
            yield _commented("  on_policy: 1", "the rows have no answers, so the student samples them")
    if trainer == "grpo":
        rewards = flags.rewards or [_reward(survey, columns)]
        written = [_place(reward, path) if ".py" in reward else reward for reward in rewards]
        yield f"  rewards: [{', '.join(written)}]"
    epochs = 3 if survey.count < 1000 else 1
    batch_size = 32 if trainer == "embed" and not earlier else 16
    learning_rate = None
    if trainer == "classify" and not earlier:
        config = open_config(flags.base_model or SMALL_MODELS[trainer])
        epochs, batch_size, learning_rate = classify_settings(survey.count, config)
    yield _commented(f"  epochs: {epochs}", "passes over the data")
    yield _commented(f"  batch_size: {batch_size}", "rows per optimizer step; it does not set memory use")
    if epochs > 1 and survey.count >= _FEWEST_TO_HOLD_OUT and trainer != "grpo":
        yield _commented("  eval_every: 1 epoch", "evaluate after each epoch, to see any overfitting")
    if earlier and earlier.recipe.trainer.quantize_for and trainer != "reward":
        yield _commented(f"  quantize_for: {earlier.recipe.trainer.quantize_for}", "as in the earlier run")
    if learning_rate:
        yield "optimizer:"
        yield _commented(f"  learning_rate: {learning_rate:g}", "suits this model's width; wider models need less")
        yield _commented(f"  head_learning_rate: {HEAD_RATE:g}", "the head is untrained, so it needs a higher rate")
    elif has_adapter and trainer not in ("gkd", "grpo") and _repays_a_race(survey.count, epochs, batch_size):
        yield "optimizer:"
        yield _commented("  learning_rate: auto", "tries several rates first; a number skips that")
    if nvidia_gpus():
        yield _commented("engine: {device: cuda}", "stops with an error if the GPU cannot be used")


def _repays_a_race(rows: int, epochs: int, batch_size: int) -> bool:
    """Returns whether the run is long enough for `learning_rate: auto`, even if some rows are held out or dropped."""
    epoch = int(0.9 * rows / batch_size)
    steps = epochs * epoch
    return bool(rounds_of(steps, epoch, in_steps(AdamW().warmup, steps)))


def _check(flags: InitFlags) -> None:
    """Raises for flags that are unknown or do not go together."""
    if flags.trainer not in (None, *TASKS):
        raise InputError(f"--trainer: {flags.trainer} is not a trainer.\n  Write one of {', '.join(TASKS)}.")
    for name in flags.columns.keys() - Columns.model_fields.keys():
        raise InputError(f"columns: {name} is not a column key.\n  They are {', '.join(Columns.model_fields)}.")
    if bool(flags.teacher) != (flags.trainer == "gkd"):
        raise InputError("--teacher and --trainer gkd go together.\n  Give both, or neither.")
    if flags.base_model and flags.from_run:
        raise InputError("--from-run uses the earlier run's base model.\n  Leave out --base-model.")
    if flags.rewards and flags.trainer != "grpo":
        raise InputError("--reward is for grpo.\n  Add --trainer grpo.")


def _name(source: Source) -> str:
    """Returns a name for the recipe: tickets for tickets.csv, and also for tickets/train.csv."""
    path = Path(source.path if source.is_local else source.name)
    *_, folder, name = ["", *path.parts]
    stem = name.partition(".")[0]
    if stem in ("train", "") or "*" in stem:
        stem = folder
    return re.sub(r"[^\w-]+", "_", stem).strip("_") or "recipe"


def _may_take_images(flags: InitFlags, earlier: EarlierRun | None) -> bool:
    """Returns whether the trainer and the model may take images. If not, a column of images goes unused."""
    if flags.trainer in ("reward", "gkd", *SMALL_MODELS):
        return False
    if earlier:
        return earlier.has_images
    if not flags.base_model:  # the default will be one that does
        return True
    config = open_config(flags.base_model)
    return config is None or "vision_config" in config.sub_configs


def _model_lines(name: str | None, trainer: str, has_images: bool, path: Path) -> Iterator[str]:
    """Yields the base_model and adapter lines. Without a `name`, the model is a small default."""
    has_experts, quantization = _traits(name)
    if not name:
        default = SMALL_MODELS.get(trainer, SMALL_VISION_MODEL if has_images else SMALL_MODEL)
        yield _commented(f"base_model: {_place(default, path)}", "small enough to train on a laptop")
    elif quantization:
        line = f"base_model: {{name: {_place(name, path)}, quantization: {quantization}}}"
        yield _commented(line, "the checkpoint is already quantised in this format")
    else:
        yield f"base_model: {_place(name, path)}"
    if is_encoder(open_config(name)) if name else trainer in SMALL_MODELS:  # small enough to train every weight
        return
    experts = ", experts: true" if has_experts else ""
    yield _commented(f"adapter: {{type: lora, r: 16{experts}}}", "leave this out to train every weight")


def _continued_model_lines(earlier: EarlierRun, path: Path) -> Iterator[str]:
    """Yields the base_model and adapter lines that go on training an earlier run's model."""
    model = _place(str(earlier.model), path)
    if not earlier.recipe.adapter:
        yield _commented(f"base_model: {model}", "continues training every weight")
        return
    spec = earlier.recipe.base_model
    options = spec.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    yield f"base_model: {_mapping('name', _place(spec.name, path), options)}"
    yield _commented(f"adapter: {{path: {model}}}", "keeps its rank, layers and chat template")


def _mapping(key: str, place: str, options: dict[str, Any]) -> str:
    """Returns YAML for the place alone or, if there are options, for a mapping with the place under `key`."""
    if not options:
        return place
    pairs = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in options.items()]
    return f"{{{key}: {place}, {', '.join(pairs)}}}"


def _traits(name: str | None) -> tuple[bool, str | None]:
    """Returns whether the model has routed experts, and its stored quantisation if ftcli can train in that."""
    from ftcli.model.quantised import SETTINGS, stored_as
    from ftcli.model.structure import expert_count

    config = open_config(name) if name else None
    if config is None:
        return False, None
    stored = stored_as(config)
    quantization = stored if stored in SETTINGS else None
    return bool(expert_count(config)), quantization


def _data_lines(survey: Survey, trainer: str, columns: dict[str, str], path: Path) -> Iterator[str]:
    """Yields the data section."""
    data_format = survey.data_format(columns, TASKS[trainer]) or survey.data_format(columns, Task.PROMPTS)
    about = f"{survey.count:,} rows" if survey.count < 100_000 else "100,000 rows or more"
    if data_format not in ("templates", None):
        about += f", read as {data_format}"
    yield "data:"
    yield _commented(f"  train: {_source(survey, path)}", about)
    split = _evaluation_split(survey, columns, TASKS[trainer])
    if split and split.count > _MAX_EVAL_ROWS:
        yield f"  eval: {_source(split, path, limit=_MAX_EVAL_ROWS)}"
    elif split:
        yield f"  eval: {_source(split, path)}"
    elif survey.count >= _FEWEST_TO_HOLD_OUT:
        yield _commented(f"  eval: {_hold_out(survey.count)}", "held-out rows, scored before and after training")
    if repeats_images(survey.records):
        yield _commented("  shuffle: by_image", "groups rows by image, so each image is computed once")
    for name in Columns.model_fields:
        if name in columns:
            line = f"  {name}: {json.dumps(columns[name], ensure_ascii=False)}"
            if name == "prompt":
                line = _commented(line, "a template; {name} inserts the column of that name")
            yield line


def _hold_out(rows: int) -> float:
    """Returns the share of the rows to hold out, or for a large source their number."""
    if rows < 1000:
        return 0.1
    if rows <= 20 * _MAX_EVAL_ROWS:
        return 0.05
    return _MAX_EVAL_ROWS


def _evaluation_split(survey: Survey, columns: dict[str, str], task: Task) -> Survey | None:
    """Surveys the validation or test split of a folder or a Hub data set, if it has the same columns."""
    with suppress(DataError):
        if survey.found.split and not survey.source.split:
            other = survey_source(survey.source, columns, evaluation=True)
            if other.found.split != survey.found.split and other.data_format(columns, task):
                return other
    return None


def _reward(survey: Survey, columns: dict[str, str]) -> str:
    """Returns the built-in reward that suits the rows' answers: math if they are numbers, or else exact_match."""
    answers = survey.right_answers(columns)
    if not answers:
        fix = "Give --completion COLUMN, or --reward file.py:name."
        raise InputError(f"The rows have no right answer to reward.\n  {fix}")
    if all(re.search(r"####|\\boxed|\A\s*-?[\d,]*\.?\d+(/\d+)?\s*\Z", answer) for answer in answers):
        return "math"
    return "exact_match"


def _source(survey: Survey, recipe: Path, **more: int) -> str:
    """Returns the surveyed source as YAML, with `more` keys. A folder that has a single file is named by that file."""
    source = survey.source
    files = survey.found.files
    path = source.path
    left_out = {"path", *Columns.model_fields} - {"map", "roles"}
    if os.path.isdir(path) and len(files) == 1 and files[0].format != "arrow":
        path = str(files[0].path)
        left_out.add("split")
    elif any(written.resolve().is_relative_to(Path(path).resolve()) for written in (recipe, Path())):
        cause = f"The recipe and its runs would be inside {path}, and be read as data."
        raise InputError(f"{cause}\n  Run init from outside that folder, or give a file or a glob.")
    options = source.model_dump(mode="json", exclude_defaults=True, exclude=left_out) | more
    return _mapping("path", _place(path, recipe), options)


def relative_place(name: str, recipe: Path) -> str:
    """Returns a path as the recipe writes it: relative to its folder, or absolute if it is far from there."""
    relative = os.path.relpath(name, recipe.absolute().parent)
    if relative.startswith("../../"):
        return os.path.abspath(name)
    return relative


def _place(name: str, recipe: Path) -> str:
    """Returns a path or a Hub id as a YAML scalar, with quotes only if it needs them."""
    if os.path.isabs(name) or ".py:" in name or os.path.exists(name):
        name = relative_place(name, recipe)
    is_plain = re.fullmatch(r"[\w./][\w./-]*", name) and re.search(r"[a-zA-Z]", name) and name.lower() != "null"
    if is_plain:
        return name
    return json.dumps(name, ensure_ascii=False)


def _commented(line: str, comment: str) -> str:
    return f"{line:<31}  # {' '.join(comment.split())}"


def _require_valid(text: str, path: Path) -> None:
    try:
        checked_recipe(path, (), machine=False, text=text)
    except RecipeError as error:
        problems = (f"{'.'.join(problem.key)}: {problem.message}\n  {problem.suggestion}" for problem in error.problems)
        raise InputError("\n".join(problems)) from error
