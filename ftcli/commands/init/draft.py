"""A short, commented recipe for a data source."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftcli.commands.init.from_run import EarlierRun, open_earlier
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
    survey,
)
from ftcli.commands.init.writing import check_free, write_recipe
from ftcli.data.checks import checked_recipe
from ftcli.data.inputs import is_among, source_files
from ftcli.data.records import DataError
from ftcli.errors import InputError
from ftcli.masking import masked
from ftcli.observer import Observer
from ftcli.recipe.data import Columns, Source, Task
from ftcli.recipe.document import RecipeError
from ftcli.recipe.machine import nvidia_gpus

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MOST_EVALUATED = 500  # rows; more would slow a first run, and narrow the intervals little


@dataclass(frozen=True)
class Wishes:
    """What the flags of `init` have decided. The rest is chosen from the data."""

    trainer: str | None = None
    base_model: str | None = None
    teacher: str | None = None
    rewards: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    from_run: Path | None = None


def draft(source: Source, wishes: Wishes, path: Path | None, overwrite: bool, ask: Ask | None, to: Observer) -> Path:
    """Writes a recipe for the data, and returns its path. Nothing is written unless the recipe is valid."""
    _check(wishes)
    path = path or Path(f"{_name(source)}.yaml")
    check_free(path, overwrite)
    if is_among(path, source_files([source])):
        raise InputError(f"--output: {path} is the data itself.\n  Choose another name.")
    if wishes.base_model:
        require_trainable("--base-model", wishes.base_model)
    earlier = open_earlier(wishes.from_run) if wishes.from_run else None
    given = source.model_dump(include=set(Columns.model_fields) - {"map", "roles"}, exclude_none=True) | wishes.columns
    seen = survey(source, given)
    columns = {name: as_key(name, value, seen) for name, value in given.items()}
    if not columns.keys() & {"images", "text"}:
        images = images_column(seen.records)
        if images and _may_take_images(wishes, earlier):
            columns["images"] = images
    if earlier:
        columns = earlier.shared_columns(seen, wishes.trainer, columns)
    trainer = wishes.trainer or choose_trainer(seen, columns)
    columns = choose_columns(seen, trainer, columns, ask, to.warn)
    if earlier:
        columns = earlier.columns(seen, trainer, columns)
    text = "".join(f"{line}\n" for line in _lines(seen, trainer, columns, wishes, earlier, path))
    _require_valid(text, path)
    write_recipe(path, text, {})
    if masked(source.path) != source.path:
        to.warn(f"{path} holds the URL's password or token, so do not share it. Runs keep neither")
    for fault in seen.faults[:3]:
        to.warn(f"{fault.cause}. Mend it, or set data.on_error to skip")
    return path


def _lines(
    seen: Survey, trainer: str, columns: dict[str, str], wishes: Wishes, earlier: EarlierRun | None, path: Path
) -> Iterator[str]:
    """Yields the lines of the recipe that will be at `path`."""
    has_images = seen.has_images(columns, TASKS[trainer]) or "images" in columns
    if earlier:
        yield from _continued_model_lines(earlier, path)
    else:
        yield from _model_lines(wishes.base_model, has_images, path)
    yield from _data_lines(seen, trainer, columns, path)
    if earlier:
        yield from earlier.preprocessing(has_images)
    elif has_images and not wishes.base_model:
        yield "preprocessing:"
        yield _commented("  max_image_pixels: 262144", "512 x 512; raise it for small print")
    yield "trainer:"
    yield f"  type: {trainer}"
    if wishes.teacher:
        yield f"  teacher: {_place(wishes.teacher, path)}"
        if not seen.data_format(columns, Task.ANSWERS):
            yield _commented("  on_policy: 1", "the rows have no answers")
    if trainer == "grpo":
        rewards = wishes.rewards or [_reward(seen, columns)]
        yield f"  rewards: [{', '.join(_place(reward, path) if '.py' in reward else reward for reward in rewards)}]"
    yield _commented(f"  epochs: {3 if seen.count < 1000 else 1}", "passes over the data")
    yield _commented("  batch_size: 16", "rows in a step; it does not set memory use")
    if nvidia_gpus():
        yield _commented("engine: {device: cuda}", "an error, not a slow run, if the GPU cannot be used")


def _check(wishes: Wishes) -> None:
    if wishes.trainer not in (None, *TASKS):
        raise InputError(f"--trainer: {wishes.trainer} is not a trainer.\n  Write one of {', '.join(TASKS)}.")
    for name in wishes.columns.keys() - Columns.model_fields.keys():
        raise InputError(f"columns: {name} is not a column key.\n  They are {', '.join(Columns.model_fields)}.")
    if bool(wishes.teacher) != (wishes.trainer == "gkd"):
        raise InputError("--teacher and --trainer gkd go together.\n  Give both, or neither.")
    if wishes.base_model and wishes.from_run:
        raise InputError("--from-run brings its own base model.\n  Leave out --base-model.")
    if wishes.rewards and wishes.trainer != "grpo":
        raise InputError("--reward is for grpo.\n  Add --trainer grpo.")


def _name(source: Source) -> str:
    """tickets for tickets.csv, and for tickets/train.csv."""
    *_, folder, name = ["", *Path(source.path if source.is_local else source.name).parts]
    stem = name.partition(".")[0]
    return re.sub(r"[^\w-]+", "_", folder if stem in ("train", "") or "*" in stem else stem).strip("_") or "recipe"


def _may_take_images(wishes: Wishes, earlier: EarlierRun | None) -> bool:
    """Or a column of images is just one that the recipe does not use."""
    if wishes.trainer in ("reward", "gkd"):
        return False
    if earlier:
        return earlier.has_images
    config = open_config(wishes.base_model) if wishes.base_model else None
    return config is None or "vision_config" in config.sub_configs


def _model_lines(name: str | None, has_images: bool, path: Path) -> Iterator[str]:
    """Yields the base_model and adapter lines. Without a `name`, the model is a small default."""
    has_experts, quantization = _traits(name) if name else (False, None)
    if not name:
        default = SMALL_VISION_MODEL if has_images else SMALL_MODEL
        yield _commented(f"base_model: {_place(default, path)}", "small, for a laptop")
    elif quantization:
        line = f"base_model: {{name: {_place(name, path)}, quantization: {quantization}}}"
        yield _commented(line, "as it is stored")
    else:
        yield f"base_model: {_place(name, path)}"
    experts = ", experts: true" if has_experts else ""
    yield _commented(f"adapter: {{type: lora, r: 16{experts}}}", "leave this out to train every weight")


def _continued_model_lines(earlier: EarlierRun, path: Path) -> Iterator[str]:
    """Yields the base_model and adapter lines that go on training an earlier run's model."""
    model = _place(str(earlier.model), path)
    if not earlier.recipe.adapter:
        yield _commented(f"base_model: {model}", "every weight goes on training")
        return
    spec = earlier.recipe.base_model
    options = spec.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    yield f"base_model: {_mapping('name', _place(spec.name, path), options)}"
    yield _commented(f"adapter: {{path: {model}}}", "with its rank, layers and chat template")


def _mapping(key: str, place: str, options: dict[str, Any]) -> str:
    """As YAML: the place alone, or under `key` with the options."""
    pairs = [
        f"{key}: {place}",
        *(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in options.items()),
    ]
    return f"{{{', '.join(pairs)}}}" if options else place


def _traits(name: str) -> tuple[bool, str | None]:
    """Whether it has routed experts, and any quantisation that it can train in."""
    from ftcli.model.quantised import SETTINGS, stored_as
    from ftcli.model.structure import expert_count

    if (config := open_config(name)) is None:
        return False, None
    return bool(expert_count(config)), stored if (stored := stored_as(config)) in SETTINGS else None


def _data_lines(seen: Survey, trainer: str, columns: dict[str, str], path: Path) -> Iterator[str]:
    """Yields the data section."""
    data_format = seen.data_format(columns, TASKS[trainer]) or seen.data_format(columns, Task.PROMPTS)
    about = f"{seen.count:,} rows" if seen.count < 100_000 else "100,000 rows or more"
    if data_format not in ("templates", None):
        about += f", read as {data_format}"
    yield "data:"
    yield _commented(f"  train: {_source(seen, path)}", about)
    split = _own_evaluation(seen, columns, TASKS[trainer])
    if split:
        limit = {"limit": _MOST_EVALUATED} if split.count > _MOST_EVALUATED else {}
        yield f"  eval: {_source(split, path, **limit)}"
    elif seen.count >= 10:
        share = 0.1 if seen.count < 1000 else 0.05 if seen.count <= 20 * _MOST_EVALUATED else _MOST_EVALUATED
        yield _commented(f"  eval: {share}", "held out, to compare before and after")
    if repeats_images(seen.records):
        yield _commented("  shuffle: by_image", "so that an image is computed once for all its rows")
    for name in Columns.model_fields:
        if name in columns:
            line = f"  {name}: {json.dumps(columns[name], ensure_ascii=False)}"
            yield _commented(line, "a template: text, with columns in braces") if name == "prompt" else line


def _own_evaluation(seen: Survey, columns: dict[str, str], task: Task) -> Survey | None:
    """The validation or test split of a folder or a Hub data set, if it has the same columns."""
    with suppress(DataError):
        if seen.found.split and not seen.source.split:
            other = survey(seen.source, columns, evaluation=True)
            return other if other.found.split != seen.found.split and other.data_format(columns, task) else None
    return None


def _reward(seen: Survey, columns: dict[str, str]) -> str:
    if not (answers := seen.right_answers(columns)):
        raise InputError(
            "The rows have no right answer to reward.\n  Give --completion COLUMN, or --reward file.py:name."
        )
    return (
        "math"
        if all(re.search(r"####|\\boxed|\A\s*-?[\d,]*\.?\d+(/\d+)?\s*\Z", one) for one in answers)
        else "exact_match"
    )


def _source(seen: Survey, recipe: Path, **more: int) -> str:
    source = seen.source
    files = seen.found.files
    is_one_file = os.path.isdir(source.path) and len(files) == 1 and files[0].format != "arrow"
    if not is_one_file and any(one.resolve().is_relative_to(Path(source.path).resolve()) for one in (recipe, Path())):
        cause = f"The recipe and its runs would be inside {source.path}, and be read as data."
        raise InputError(f"{cause}\n  Run init from outside that folder, or give a file or a glob.")
    left_out = {"path", *Columns.model_fields, *["split"] * bool(is_one_file)} - {"map", "roles"}
    options = source.model_dump(mode="json", exclude_defaults=True, exclude=left_out) | more
    where = _place(str(files[0].path) if is_one_file else source.path, recipe)
    return _mapping("path", where, options)


def relative_place(name: str, recipe: Path) -> str:
    """Paths in a recipe start from its folder. One that is far from there is absolute."""
    relative = os.path.relpath(name, recipe.absolute().parent)
    return os.path.abspath(name) if relative.startswith("../../") else relative


def _place(name: str, recipe: Path) -> str:
    """As YAML."""
    if os.path.isabs(name) or ".py:" in name or os.path.exists(name):
        name = relative_place(name, recipe)
    is_plain = re.fullmatch(r"[\w./][\w./-]*", name) and re.search(r"[a-zA-Z]", name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=False)


def _commented(line: str, comment: str) -> str:
    return f"{line:<31}  # {' '.join(comment.split())}"


def _require_valid(text: str, path: Path) -> None:
    try:
        checked_recipe(path, (), machine=False, text=text)
    except RecipeError as error:
        problems = (f"{'.'.join(one.key)}: {one.message}\n  {one.suggestion}" for one in error.problems)
        raise InputError("\n".join(problems)) from error
