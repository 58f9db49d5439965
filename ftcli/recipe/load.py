"""A recipe file and command-line overrides to a Recipe, or to every mistake in them at once.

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
    """Reads and checks a recipe. `text` stands for the file's contents."""
    document = read(path) if text is None else parse(text, str(path), path.absolute().parent)
    if not isinstance(document.data, dict):
        raise RecipeError(document.problem((), "is not a recipe", "Write keys such as base_model: and data:."))
    for override in overrides:
        try:
            _apply(override, document)
        except RecipeError as error:
            document.problems += [replace(problem, line=None) for problem in error.problems]
    recipe, mistakes = _validate(document.data)
    if recipe and text is None:
        recipe = relocated(recipe, path.parent, stays=partial(_is_overridden, document))
        recipe = with_defaults_in(path.parent, recipe) if path.name in _STORED_RECIPES else recipe
    if recipe and not recipe.output_dir:
        is_a_runs = path.name == "recipe.yaml" and (path.parent / "run.json").is_file()
        folder = Path(os.path.abspath(path.parent)) if is_a_runs else Path.cwd() / "runs" / path.stem
        recipe = recipe.model_copy(update={"output_dir": folder})
    problems = document.problems + [document.problem(_written(m.key, document), m.cause, m.fix) for m in mistakes]
    doubtful = [key for mistake in mistakes for key in (mistake.key, mistake.meant_key) if key]
    for check in (unmet_requirements, keys_without_effect, incompatibilities, *checks):
        for conflict in list(check(recipe)) if recipe else []:
            involved = [tuple(name.split(".")) for name in (conflict.key, *conflict.depends_on)]
            if not any(_overlap(key, other) for key in involved for other in doubtful):
                problems.append(document.problem(involved[0], conflict.cause, conflict.fix))
                doubtful.append(involved[0])
    if problems or recipe is None:
        raise RecipeError(*sorted(problems, key=lambda problem: (problem.line is None, problem.line or 0)))
    return recipe


def _is_overridden(document: Document, key: Key) -> bool:
    """Returns whether the key's value, or the section that it is in, came from the command line."""
    return document.problem(key, "", "").file == COMMAND_LINE


def dump_recipe(recipe: Recipe, with_defaults: bool = True) -> str:
    """Returns YAML that `load_recipe` reads back as the same recipe."""
    return yaml.safe_dump(recipe.model_dump(mode="json", exclude_unset=not with_defaults), sort_keys=False, width=120)


def flattened(recipe: Recipe) -> dict[str, Any]:
    """Returns each value under its dotted key. A URL that can hold a secret is without its login and its query."""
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
    return a[: len(b)] == b[: len(a)]


def _written(key: Key, document: Document) -> Key:
    """`data.eval`, not `data.eval.hold_out`, where the user wrote the short form."""
    short = key[-1] in ("name", "path", "hold_out", "function", "type") and key not in document.places
    has_keys = any(place[:-1] == key[:-1] for place in document.places)
    return key[:-1] if short and not has_keys else key


def _apply(override: str, document: Document) -> None:
    name, equals, text = override.partition("=")
    key = tuple(name.split("."))
    if not equals or not all(key):
        fix = "Write key=value, as in optimizer.learning_rate=1e-4."
        raise RecipeError(Problem((), f"{override} is not an override", fix, COMMAND_LINE))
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
    """To change one of a list of plain values, such as optimizer.betas, the others must be there."""
    if key[-1].isdecimal() and _is_plain_list(key[:-1]):
        section = _section(data, key[:-2])
        if not isinstance(section.get(key[-2]), list):
            section[key[-2]] = list(keys.default(key[:-1], section.get("type")) or ())


def _is_plain_list(key: Key) -> bool:
    return any(form["type"] == "array" for form in keys.forms(key)) and not keys.forms((*key, "0"))


def _section(data: Any, key: Key) -> Any:
    """The mapping or list at `key`, made or written out in full if need be."""
    for index, name in enumerate(key):
        slot = _slot(data, name)
        value = data[int(slot)] if isinstance(data, list) else data.get(slot)
        value = value if value or (value == [] and _is_plain_list(key[: index + 1])) else {}
        value = reward_in_full(value) if key[:index] in _TYPED_LISTS else long_form(name, value)
        is_list = name in ("train", "eval", "rewards", "metrics") or _is_plain_list(key[: index + 1])
        if not isinstance(value, dict) and not (isinstance(value, list) and is_list):
            value = {"type": value} if "type" in keys.fields((name,)) else {}
        data[slot] = value
        data = value
    return data


def _slot(section: Any, name: str) -> int | str:
    if isinstance(section, list) and not name.isdecimal():
        raise KeyError(name)
    return int(name) if isinstance(section, list) else name


def _validate(data: dict[str, Any]) -> tuple[Recipe | None, list[Mistake]]:
    """The recipe that is left once every mistake is taken out, and the mistakes."""
    mistakes: list[Mistake] = []
    for _ in range(4):
        try:
            return Recipe.model_validate(data), mistakes
        except ValidationError as error:
            found = [(explain(details), details["type"] == "missing") for details in error.errors()]
        for mistake, missing in sorted(found, key=lambda pair: pair[1]):
            known = [key for m in mistakes for key in (m.key, m.meant_key if missing else None) if key]
            if not any(_overlap(mistake.key, key) if missing else mistake.key == key for key in known):
                mistakes.append(mistake)
            _take_out(data, mistake, missing)
    return None, mistakes


def _take_out(data: dict[str, Any], mistake: Mistake, missing: bool) -> None:
    key = mistake.key[:-1] if missing and mistake.key not in _STAND_INS and mistake.key[1:] else mistake.key
    key = key[:3] if key[:2] in _TYPED_LISTS and not mistake.meant_value else key
    key = key[:-1] if key[-1] == "hold_out" else key  # without it, the section would be taken for a file
    section = _section(data, key[:-1])
    if isinstance(section, list):  # the later items keep their numbers
        section[int(key[-1])] = "json" if key[:2] in _TYPED_LISTS else "stand-in"
        return
    section.pop(key[-1], None)
    if stand_in := _STAND_INS.get(key) or mistake.meant_value:
        section[key[-1]] = stand_in
