"""Flags that are read as a recipe's keys are."""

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
from ftcli.recipe.requirements import unusable_metrics
from ftcli.recipe.sampling import Sampling
from ftcli.recipe.schema import Recipe
from ftcli.recipe.values import Section

S = TypeVar("S", bound=Section)


def source_of(data: str | os.PathLike[str], flag: str) -> Source:
    """A path, or a mapping such as {path: a.csv, separator: ";"}."""
    if not (text := os.fspath(data)).startswith("{"):
        return _validated(Source, {"path": text}, ("data", "train"), f"{flag}: ")
    source = _validated(Source, _parsed(text, flag), ("data", "train"), f"{flag}: ")
    if source.streaming:
        raise InputError(f"{flag}: only a recipe's data.train can stream.\n  Remove streaming, and set limit.")
    return source


def sampling_of(default: Sampling, given: Mapping[str, float | None]) -> Sampling:
    """The default with the flags that were given, checked as trainer.sampling is."""
    values = {name: value for name, value in given.items() if value is not None}
    greedy = {"top_p": 1, "top_k": None} if given.get("temperature") == 0 else {}
    sampling = _validated(Sampling, default.model_dump() | greedy | values, ("trainer", "sampling"), "")
    if sampling.filters_greedy_choice:
        raise InputError("--top-k and --top-p have no effect at temperature 0.\n  Give --temperature too.")
    return sampling


def choices_of(choices: str | Sequence[str] | None) -> Literal["auto"] | list[str] | None:
    """auto, a list of labels, or text with commas between them."""
    return _validated(Evaluation, {"choices": _labels(choices)}, ("evaluation",), "").choices


def _labels(choices: str | Sequence[str] | None) -> Any:
    if not isinstance(choices, str):
        return choices and list(choices)
    return choices if choices == "auto" else next(csv.reader([choices], skipinitialspace=True), [])


def evaluation_of(
    recipe: Recipe,
    metrics: Sequence[str | Mapping[str, Any]] | str,
    choices: str | Sequence[str] | None,
    turns: str | None,
    general: Source | None,
) -> Evaluation:
    """The recipe's evaluation section under `evaluate`'s flags. Unless metrics are named, auto joins the recipe's."""
    usual = recipe.evaluation_in_training()
    named = [item for one in ([metrics] if isinstance(metrics, str) else metrics) for item in _metrics(one)]
    named = named or [{"type": "auto"}, *(one for one in usual.metrics if not (general and one.type == "general_loss"))]
    values: dict[str, Any] = {"metrics": named + [{"type": "general_loss", "data": general}] * bool(general)}
    values |= {"choices": _labels(choices), "max_new_tokens": None} if choices else {}
    values |= {"turns": turns} if turns else {}
    options = _validated(Evaluation, dict(usual) | values, ("evaluation",), "")
    for conflict in (
        *evaluation_keys_without_effect(options, recipe.trainer),
        *unusable_metrics(options, recipe.trainer),
    ):
        raise InputError(f"--metrics: {conflict.cause}.\n  {conflict.fix}")
    return options


def _metrics(written: str | Mapping[str, Any]) -> list[Any]:
    """Text is read as the inside of a list in a recipe."""
    if not isinstance(written, str):
        return [dict(written)]
    return list(_parsed(f"[{written}]", "--metrics"))


def _parsed(text: str, flag: str) -> Any:
    document = parse(text, flag, Path.cwd())
    if document.problems:
        raise RecipeError(*document.problems)
    return document.data


def _validated(kind: type[S], values: Any, key: tuple[str, ...], flag: str) -> S:
    """`key` is where a recipe has such a section."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        mistake = explain({**details, "loc": (*key, *details["loc"])})
        name = ".".join(mistake.key[len(key) :])
        place = flag + name if flag else f"--{name.partition('.')[0].replace('_', '-')}"
        raise InputError(f"{place}: {mistake.cause}\n  {mistake.fix}") from error
