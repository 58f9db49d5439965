"""Reads a recipe file and command-line overrides into a Recipe, or reports every mistake in them at once.

pydantic stops at a bad `type` and never reaches checks across keys while a field is wrong. So each mistake is noted
and then taken out, and validation runs again on what is left.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ftcli.masking import without_secrets
from ftcli.recipe import keys
from ftcli.recipe.compatibility import incompatibilities
from ftcli.recipe.conflicts import Conflict, keys_without_effect
from ftcli.recipe.document import Document, Key, Problem, RecipeError, parse, read, scalar
from ftcli.recipe.explain import Mistake, explain
from ftcli.recipe.locations import relocated
from ftcli.recipe.marks import Mark, settings_of
from ftcli.recipe.pinning import with_defaults_in
from ftcli.recipe.privacy import without_credentials
from ftcli.recipe.requirements import unmet_requirements
from ftcli.recipe.rewards import reward_in_full
from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import KEYED_BY_COLUMN
from ftcli.recipe.values import long_form

COMMAND_LINE = "command line"
_STORED_RECIPES = ("recipe.yaml", "best.yaml")  # in the folder of a run, or of a sweep
Check = Callable[[Recipe], Iterable[Conflict]]
# Stand-ins for required keys, so that a mistake in one does not hide the mistakes elsewhere.
_STAND_INS: dict[Key, Any] = dict.fromkeys([("base_model",), ("data", "train"), ("trainer", "teacher")], "stand-in")
_STAND_INS["trainer", "rewards"] = ("json",)
_TYPED_LISTS = [("trainer", "rewards"), ("evaluation", "metrics")]  # json is an item of either


def load_recipe(
    path: Path, overrides: Sequence[str] = (), checks: Sequence[Check] = (), text: str | None = None
) -> Recipe:
    """Reads a recipe, applies the KEY=VALUE overrides, and raises RecipeError with every mistake that it finds.

    `checks` run after the usual ones. `text`, if it is given, is read in place of the file's contents.
    """
    document = read(path) if text is None else parse(text, str(path), path.absolute().parent)
    if not isinstance(document.data, dict):
        raise RecipeError(document.problem((), "is not a recipe", "Write keys such as base_model: and data:."))
    for override in overrides:
        try:
            _apply(override, document)
        except RecipeError as error:
            document.problems += [replace(problem, line=None) for problem in error.problems]
    recipe, mistakes = _validate(document.data)
    problems = list(document.problems)
    for mistake in mistakes:
        problems.append(document.problem(_as_written(mistake.key, document), mistake.cause, mistake.fix))
    if recipe:
        if text is None:
            recipe = relocated(recipe, path.parent, stays=partial(_is_overridden, document))
            if path.name in _STORED_RECIPES:
                recipe = with_defaults_in(path.parent, recipe)
        if not recipe.output_dir:
            recipe = recipe.model_copy(update={"output_dir": _default_output_dir(path)})
        for conflict in _conflicts(recipe, checks, mistakes):
            problems.append(document.problem(tuple(conflict.key.split(".")), conflict.cause, conflict.fix))
    if problems or recipe is None:
        raise RecipeError(*sorted(problems, key=lambda problem: (problem.line is None, problem.line or 0)))
    return recipe


def _default_output_dir(path: Path) -> Path:
    if path.name == "recipe.yaml" and (path.parent / "run.json").is_file():  # the copy in a run's folder
        return Path(os.path.abspath(path.parent))
    return Path.cwd() / "runs" / path.stem


def _conflicts(recipe: Recipe, checks: Sequence[Check], mistakes: list[Mistake]) -> Iterator[Conflict]:
    """Yields what the checks find, except conflicts that an earlier mistake or conflict may have caused."""
    doubtful = [key for mistake in mistakes for key in (mistake.key, mistake.meant_key) if key]
    for check in (unmet_requirements, keys_without_effect, incompatibilities, *checks):
        for conflict in check(recipe):
            involved = [tuple(name.split(".")) for name in (conflict.key, *conflict.depends_on)]
            if not any(_overlap(key, other) for key in involved for other in doubtful):
                yield conflict
                doubtful.append(involved[0])


def _is_overridden(document: Document, key: Key) -> bool:
    """Returns whether the key's value, or the section that it is in, came from the command line."""
    return document.problem(key, "", "").file == COMMAND_LINE


def dump_recipe(recipe: Recipe, with_defaults: bool = True) -> str:
    """Returns YAML that `load_recipe` reads back as the same recipe."""
    return yaml.safe_dump(recipe.model_dump(mode="json", exclude_unset=not with_defaults), sort_keys=False, width=120)


def flattened(recipe: Recipe) -> dict[str, Any]:
    """Returns each recipe value under its dotted key. A URL that can hold a secret loses its login and query."""
    secret = {".".join(setting.key) for setting in settings_of(recipe) if Mark.SECRET in setting.marks}

    def walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and key.rpartition(".")[2] not in KEYED_BY_COLUMN:
            for name, inner in value.items():
                yield from walk(f"{key}.{name}" if key else name, inner)
        elif key in secret and isinstance(value, str) and "://" in value:
            yield key, without_secrets(value)
        else:
            yield key, value

    return dict(walk("", without_credentials(recipe).model_dump(mode="json")))


def _overlap(a: Key, b: Key) -> bool:
    """Returns whether two keys are the same, or one lies inside the other."""
    return a[: len(b)] == b[: len(a)]


def _as_written(key: Key, document: Document) -> Key:
    """Returns the key as the user wrote it: `data.eval` for `data.eval.hold_out`, if the short form was used."""
    has_short_form = key[-1] in ("name", "path", "hold_out", "function", "type")
    section_has_keys = any(place[:-1] == key[:-1] for place in document.places)
    if has_short_form and not section_has_keys:
        return key[:-1]
    return key


def _apply(override: str, document: Document) -> None:
    """Writes a KEY=VALUE override into the document, and notes that the key came from the command line."""
    name, equals, text = override.partition("=")
    key = tuple(name.split("."))
    if not equals or not all(key):
        fix = "Write key=value, as in optimizer.learning_rate=1e-4."
        raise RecipeError(Problem((), f"{override} is not an override", fix, COMMAND_LINE))
    # Text that starts with a bracket is YAML only where the key takes a list or mapping. Elsewhere it is a template.
    structured = any(form["type"] in ("object", "array") for form in keys.forms(key))
    structured |= any(section in KEYED_BY_COLUMN for section in key[:-1])
    value = scalar(text, Path.cwd())
    places = [key]
    if text in ("null", "~") or text.startswith(('"', "'")) or (structured and text.startswith(("[", "{"))):
        parsed = parse(text, COMMAND_LINE, Path.cwd())
        value = parsed.data
        places = [key, *((*key, *inner) for inner in parsed.places)]
        document.problems += [replace(problem, key=(*key, *problem.key), line=None) for problem in parsed.problems]
    try:
        _write_out_list(document.data, key)
        section = _section(document.data, key[:-1])
        section[_slot(section, key[-1])] = value
    except LookupError as error:
        fix = "Name an item of a list by its number, counting from 0, as in data.train.0.limit=100."
        raise RecipeError(Problem(key, "is not an item of the list", fix, COMMAND_LINE)) from error
    document.places = {place: at for place, at in document.places.items() if place[: len(key)] != key}
    for place in places:
        document.places[place] = (COMMAND_LINE, None)
    for n in range(1, len(key)):
        document.places.setdefault(key[:n], (COMMAND_LINE, None))


def _write_out_list(data: Any, key: Key) -> None:
    """Writes out the default of a list such as optimizer.betas, so that an override can change one item of it."""
    if key[-1].isdecimal() and _is_plain_list(key[:-1]):
        section = _section(data, key[:-2])
        if not isinstance(section.get(key[-2]), list):
            section[key[-2]] = list(keys.default(key[:-1], section.get("type")) or ())


def _is_plain_list(key: Key) -> bool:
    return any(form["type"] == "array" for form in keys.forms(key)) and not keys.forms((*key, "0"))


def _section(data: Any, key: Key) -> Any:
    """Returns the mapping or list at `key`. On the way it adds missing sections, and expands short forms."""
    for depth, name in enumerate(key):
        slot = _slot(data, name)
        value = data[int(slot)] if isinstance(data, list) else data.get(slot)
        is_plain_list = _is_plain_list(key[: depth + 1])
        if not value and not (value == [] and is_plain_list):
            value = {}
        value = reward_in_full(value) if key[:depth] in _TYPED_LISTS else long_form(name, value)
        may_be_list = is_plain_list or name in ("train", "eval", "rewards", "metrics")
        if not isinstance(value, dict) and not (isinstance(value, list) and may_be_list):
            value = {"type": value} if "type" in keys.fields((name,)) else {}
        data[slot] = value
        data = value
    return data


def _slot(section: Any, name: str) -> int | str:
    """Returns what indexes the section: a number for a list, and the name itself for a mapping."""
    if not isinstance(section, list):
        return name
    if not name.isdecimal():
        raise KeyError(name)
    return int(name)


def _validate(data: dict[str, Any]) -> tuple[Recipe | None, list[Mistake]]:
    """Returns the recipe that is left once every mistake is taken out of `data`, and the mistakes.

    The recipe is None if four rounds of that do not make it valid.
    """
    mistakes: list[Mistake] = []
    for _ in range(4):
        try:
            return Recipe.model_validate(data), mistakes
        except ValidationError as error:
            errors = error.errors()
        # Missing keys come last, since another mistake, such as a misspelling, may explain them.
        for details in sorted(errors, key=lambda details: details["type"] == "missing"):
            mistake = explain(details)
            is_missing = details["type"] == "missing"
            if not _is_reported(mistake.key, is_missing, mistakes):
                mistakes.append(mistake)
            _take_out(data, mistake, is_missing)
    return None, mistakes


def _is_reported(key: Key, is_missing: bool, mistakes: list[Mistake]) -> bool:
    if not is_missing:
        return any(mistake.key == key for mistake in mistakes)
    return any(_overlap(key, other) for mistake in mistakes for other in (mistake.key, mistake.meant_key) if other)


def _take_out(data: dict[str, Any], mistake: Mistake, is_missing: bool) -> None:
    """Removes a mistake from the data, or replaces it by a stand-in, so that validation can get past it."""
    key = mistake.key
    if is_missing and key not in _STAND_INS and len(key) > 1:  # the section that lacks it goes
        key = key[:-1]
    if key[:2] in _TYPED_LISTS and not mistake.meant_value:  # the whole item goes
        key = key[:3]
    if key[-1] == "hold_out":  # without it, the section would be taken for a file
        key = key[:-1]
    section = _section(data, key[:-1])
    if isinstance(section, list):  # the later items keep their numbers
        section[int(key[-1])] = "json" if key[:2] in _TYPED_LISTS else "stand-in"
        return
    section.pop(key[-1], None)
    stand_in = _STAND_INS.get(key) or mistake.meant_value
    if stand_in:
        section[key[-1]] = stand_in
