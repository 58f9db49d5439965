"""Reads command-line flags with the checks and messages that a recipe's keys get."""

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from ftcli.errors import InputError
from ftcli.recipe.conflicts import evaluation_keys_without_effect
from ftcli.recipe.data import Source
from ftcli.recipe.document import RecipeError, parse
from ftcli.recipe.evaluation import Evaluation
from ftcli.recipe.explain import explain
from ftcli.recipe.models import BaseModel
from ftcli.recipe.requirements import unusable_metrics
from ftcli.recipe.rewards import WrittenReward
from ftcli.recipe.sampling import Sampling
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Grpo
from ftcli.recipe.values import Section

S = TypeVar("S", bound=Section)


def source_of(data: str | os.PathLike[str], flag: str) -> Source:
    """Reads a flag that names data: a path, or a YAML mapping such as {path: a.csv, separator: ";"}."""
    text = os.fspath(data)
    written = _parsed(text, flag) if text.startswith("{") else {"path": text}
    source = _validated(Source, written, ("data", "train"), flag)
    if source.streaming:
        raise InputError(f"{flag}: only a recipe's data.train can stream.\n  Remove streaming, and set limit.")
    return source


def model_of(model: str | os.PathLike[str] | Mapping[str, Any]) -> BaseModel:
    """Reads a command's MODEL: a folder, a Hub id, or a mapping such as {name: owner/model, quantization: nf4}."""
    if isinstance(model, Mapping):
        written = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in model.items()}
    else:
        text = os.fspath(model)
        written = _parsed(text, "MODEL") if text.startswith("{") else {"name": text}
    return _validated(BaseModel, written, ("base_model",), "MODEL")


def rewards_of(rewards: Sequence[str | Mapping[str, Any]] | str) -> list[WrittenReward]:
    """Reads --reward, whose items are written as those of trainer.rewards are."""
    if isinstance(rewards, str):
        rewards = [rewards]
    items = [item for written in rewards for item in _items(written, "--reward")]
    return _validated(Grpo, {"type": "grpo", "rewards": items}, ("trainer",), "--reward").rewards


def sampling_of(default: Sampling, given: Mapping[str, float | None]) -> Sampling:
    """Returns the default sampling options, changed by the flags in `given` that are not None."""
    values = default.model_dump()
    if given.get("temperature") == 0:  # greedy decoding drops the default's filters
        values |= {"top_p": 1, "top_k": None}
    values |= {name: value for name, value in given.items() if value is not None}
    sampling = _validated(Sampling, values, ("trainer", "sampling"))
    if sampling.filters_greedy_choice:
        raise InputError("--top-k and --top-p have no effect at temperature 0.\n  Give --temperature too.")
    return sampling


def choices_of(choices: str | Sequence[str] | None) -> Literal["auto"] | list[str] | None:
    """Reads --choices, which is auto, a list of labels, or text with commas between the labels."""
    return _validated(Evaluation, {"choices": _labels(choices)}, ("evaluation",)).choices


def _labels(choices: str | Sequence[str] | None) -> Any:
    if not isinstance(choices, str):
        return choices and list(choices)
    if choices == "auto":
        return choices
    return next(csv.reader([choices], skipinitialspace=True), [])


def evaluation_of(
    recipe: Recipe,
    metrics: Sequence[str | Mapping[str, Any]] | str,
    choices: str | Sequence[str] | None,
    turns: str | None,
    general: Source | None,
    corpus: Source | None = None,
) -> Evaluation:
    """Returns the recipe's evaluation section, changed by the flags of `evaluate`.

    Named metrics replace the recipe's. If none is named, auto is added to the recipe's.
    """
    usual = recipe.evaluation_in_training()
    if isinstance(metrics, str):
        metrics = [metrics]
    chosen = [metric for written in metrics for metric in _items(written, "--metrics")]
    if not chosen:
        chosen = [{"type": "auto"}]
        chosen += [metric for metric in usual.metrics if not (general and metric.type == "general_loss")]
    if general:
        chosen.append({"type": "general_loss", "data": general})
    values = dict(usual) | {"metrics": chosen}
    if choices:
        values |= {"choices": _labels(choices), "max_new_tokens": None}
    if turns:
        values["turns"] = turns
    if corpus:
        values["corpus"] = corpus
    options = _validated(Evaluation, values, ("evaluation",))
    for check in (evaluation_keys_without_effect, unusable_metrics):
        for conflict in check(options, recipe.trainer):
            name = conflict.key.removeprefix("evaluation.")
            flag = name if name in ("choices", "turns", "corpus") else "metrics"
            raise InputError(f"--{flag}: {conflict.cause}.\n  {conflict.fix}")
    return options


def _items(written: str | Mapping[str, Any], flag: str) -> list[Any]:
    """Returns the metrics or rewards in one flag. Text is read as the inside of a YAML list."""
    if not isinstance(written, str):
        return [dict(written)]
    return list(_parsed(f"[{written}]", flag))


def _parsed(text: str, flag: str) -> Any:
    document = parse(text, flag, Path.cwd())
    if document.problems:
        raise RecipeError(*document.problems)
    return document.data


def _validated(kind: type[S], values: Any, key: tuple[str, ...], flag: str | None = None) -> S:
    """Validates values as the section that a recipe has at `key`, and raises InputError for the first mistake.

    `flag` is the flag that gave all the values. Without it, each value came from the flag that has its name.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        mistake = explain({**details, "loc": (*key, *details["loc"])})
        name = ".".join(mistake.key[len(key) :])
        place = f"{flag}: {name}" if flag else f"--{name.partition('.')[0].replace('_', '-')}"
        raise InputError(f"{place}: {mistake.cause}\n  {mistake.fix}") from error
