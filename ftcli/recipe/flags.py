"""Flags that are read as a recipe's keys are."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ftcli.errors import InputError
from ftcli.recipe.data import Source
from ftcli.recipe.document import RecipeError, parse
from ftcli.recipe.explain import explain
from ftcli.recipe.trainers import Sampling
from ftcli.recipe.values import Section

S = TypeVar("S", bound=Section)


def source_of(data: str | os.PathLike[str], flag: str) -> Source:
    """A path, or a mapping such as {path: a.csv, separator: ";"}."""
    if not (text := os.fspath(data)).startswith("{"):
        return _validated(Source, {"path": text}, ("data", "train"), f"{flag}: ")
    document = parse(text, flag, Path.cwd())
    if document.problems:
        raise RecipeError(*document.problems)
    return _validated(Source, document.data, ("data", "train"), f"{flag}: ")


def sampling_of(default: Sampling, given: Mapping[str, float | None]) -> Sampling:
    """The default with the flags that were given, checked as trainer.sampling is."""
    values = {name: value for name, value in given.items() if value is not None}
    greedy = {"top_p": 1, "top_k": None} if given.get("temperature") == 0 else {}
    sampling = _validated(Sampling, default.model_dump() | greedy | values, ("trainer", "sampling"), "")
    if not sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        raise InputError("--top-k and --top-p have no effect at temperature 0.\n  Give --temperature too.")
    return sampling


def _validated(kind: type[S], values: Any, key: tuple[str, ...], flag: str) -> S:
    """`key` is where a recipe has such a section."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        mistake = explain({**details, "loc": (*key, *details["loc"])})
        name = ".".join(mistake.key[len(key) :])
        place = flag + name if flag else f"--{name.replace('_', '-')}"
        raise InputError(f"{place}: {mistake.cause}\n  {mistake.fix}") from error
