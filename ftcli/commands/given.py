"""What the Python API is given in place of files: a recipe as a mapping, and rows that are in memory."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ftcli.data.checks import checked_recipe
from ftcli.data.in_memory import are_rows, plain, with_files, written
from ftcli.errors import InputError
from ftcli.recipe.data import Source
from ftcli.recipe.document import RecipeError
from ftcli.recipe.flags import source_of
from ftcli.recipe.schema import Recipe


def words_of(overrides: Mapping[str, Any] | Sequence[str], folder: Path | None = None) -> list[str]:
    """Overrides as the command line has them. Any rows among them are written under `folder`, or in the cache."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    return [f"{key}={_json(with_files(value, key, folder))}" for key, value in overrides.items()]


def sweep_words(varied: Mapping[str, Sequence[Any] | str] | Sequence[str]) -> list[str]:
    """A sweep's keys and their values, as the command line has them."""
    if not isinstance(varied, Mapping):
        return words_of(varied)
    words = []
    for key, values in varied.items():
        text = values if isinstance(values, str) else ",".join(map(_json, values))
        words.append(f"{key}={text}")
    return words


def text_of(recipe: Mapping[str, Any], folder: Path | None = None) -> str:
    """A recipe's mapping as YAML."""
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
    """A mapping's paths start from the working directory, as those of a recipe's file there would."""
    words = words_of(overrides, folder)
    if not isinstance(recipe, Mapping):
        return checked_recipe(Path(recipe), words, machine, every_row, data=data)
    try:
        return checked_recipe(Path("recipe"), words, machine, every_row, text_of(recipe, folder), data)
    except RecipeError as error:
        raise RecipeError(*(replace(problem, line=None) for problem in error.problems)) from None


def needs_a_file(recipe: Any, overrides: Any) -> bool:
    """Whether the command line could not be given these as they are."""
    has_rows = isinstance(overrides, Mapping) and any(
        _holds_rows(value)
        for key, value in overrides.items()
        if key.startswith(("data", "trainer.chord", "evaluation"))
    )
    return isinstance(recipe, Mapping) or has_rows


def _holds_rows(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return are_rows(value) or any(map(_holds_rows, inner))


def given_source(data: Any, flag: str) -> Source | None:
    """From a path, a mapping with a path and options, or rows."""
    if data is None:
        return None
    if isinstance(data, Mapping):
        return source_of(_json(with_files(data, "data.eval", None)), flag)
    if isinstance(data, str | os.PathLike):
        return source_of(data, flag)
    if not (are_rows(data) or (isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data))):
        raise InputError(f"{flag}: these are not rows.\n  Give a path, a DataFrame, a Dataset or a list of mappings.")
    return source_of(written(data, "rows"), flag)
