"""Turns what the Python API is given in place of files, a recipe's mapping or rows, into what commands take."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from ftcli.data.checks import checked_recipe
from ftcli.data.in_memory import are_rows, plain, with_files, written
from ftcli.errors import InputError
from ftcli.recipe.data import Source
from ftcli.recipe.document import RecipeError
from ftcli.recipe.flags import source_of
from ftcli.recipe.schema import Recipe

ModelLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def is_url(model: ModelLike) -> bool:
    """Returns whether a command's MODEL is a server."""
    return isinstance(model, str) and "://" in model and not model.startswith("{")


def is_recipe(model: ModelLike) -> bool:
    """Returns whether a command's MODEL is a recipe: a file other than weights, or a mapping with base_model."""
    if isinstance(model, Mapping):
        return "name" not in model
    path = Path(model)
    if is_url(model) or path.suffix in (".gguf", ".safetensors", ".bin"):
        return False
    return os.path.isfile(path) or (path.suffix in (".yaml", ".yml") and not os.path.isdir(path))


def words_of(overrides: Mapping[str, Any] | Sequence[str], folder: Path | None = None) -> list[str]:
    """Returns overrides as the command line's key=value words.

    Any rows among them are written to files under `folder`, or else in the cache.
    """
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [f"{key}={_json(with_files(value, key, folder))}" for key, value in overrides.items()]


def sweep_words(varied: Mapping[str, Sequence[Any] | str] | Sequence[str]) -> list[str]:
    """Returns a sweep's keys and their values as the command line's key=a,b,c words."""
    if not isinstance(varied, Mapping):
        return words_of(varied)
    words = []
    for key, values in varied.items():
        text = values if isinstance(values, str) else ",".join(map(_json, values))
        words.append(f"{key}={text}")
    return words


def _as_yaml(recipe: Mapping[str, Any], folder: Path | None = None) -> str:
    """Returns a recipe's mapping as YAML. Any rows in it are written to files under `folder`, or in the cache."""
    return yaml.safe_dump(json.loads(_json(with_files(recipe, "", folder))), sort_keys=False, allow_unicode=True)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except TypeError as error:
        raise InputError(f"A recipe holds plain values only: {error}.\n  Give text, numbers, lists or rows.") from error


def recipe_of(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str],
    machine: bool,
    every_row: bool = False,
    folder: Path | None = None,
    data: bool = True,
) -> Recipe:
    """Returns the checked recipe for a file or a mapping, with its overrides.

    A mapping's paths start from the working directory, as those of a recipe's file there would. Rows in memory are
    written under `folder`, or in the cache. `machine`, `every_row` and `data` say what is checked, as in
    `checked_recipe`.
    """
    words = words_of(overrides, folder)
    if not isinstance(recipe, Mapping):
        return checked_recipe(Path(recipe), words, machine, every_row, data=data)
    try:
        return checked_recipe(Path("recipe"), words, machine, every_row, _as_yaml(recipe, folder), data)
    except RecipeError as error:  # its lines are those of YAML that the user never saw
        raise RecipeError(*(replace(problem, line=None) for problem in error.problems)) from None


def needs_a_file(recipe: Any, overrides: Any) -> bool:
    """Returns whether a command line could not pass these on: the recipe is a mapping, or overrides hold rows."""
    if isinstance(recipe, Mapping):
        return True
    if not isinstance(overrides, Mapping):
        return False
    sections = ("data", "trainer.chord", "evaluation")
    return any(_holds_rows(value) for key, value in overrides.items() if key.startswith(sections))


def _holds_rows(value: Any) -> bool:
    if are_rows(value):
        return True
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list) and any(map(_holds_rows, value))


def given_source(data: Any, flag: str) -> Source | None:
    """Returns the data source for a path, a mapping with a path and options, or rows in memory.

    Returns None for None. `flag` is the argument's name, for messages.
    """
    if data is None:
        return None
    if isinstance(data, Mapping):
        return source_of(_json(with_files(data, "data.eval", None)), flag)
    if isinstance(data, str | os.PathLike):
        return source_of(data, flag)
    is_list_of_rows = isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data)
    if not (are_rows(data) or is_list_of_rows):
        raise InputError(f"{flag}: these are not rows.\n  Give a path, a DataFrame, a Dataset or a list of mappings.")
    return source_of(written(data, "rows"), flag)
