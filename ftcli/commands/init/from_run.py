"""Finds what `ftcli init --from-run` takes over from the run whose model the new recipe goes on training."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert.ledger import literal
from ftcli.commands.init.survey import TASKS, Survey, parser_for
from ftcli.data.records import DataError, loose
from ftcli.errors import InputError
from ftcli.recipe import template
from ftcli.recipe.data import READ_BY, TEMPLATES, Columns, Source, Task
from ftcli.recipe.locations import relocated
from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import holds_tools
from ftcli.runs.folder import open_run

_PROMPT_KEYS = ("prompt", "fallback_prompt", "history", "messages", "text")
_ANSWER_KEYS = ("completion", "chosen", "rejected", "label")


@dataclass(frozen=True)
class EarlierRun:
    """This is the finished run whose model a new recipe goes on training."""

    model: Path
    recipe: Recipe
    source: Source  # its first training source, with the column keys that it inherits
    has_images: bool
    systems: list[str]  # up to two of its rows' different system messages

    def shared_columns(self, survey: Survey, trainer: str | None, given: dict[str, str]) -> dict[str, Any]:
        """Adds to the flags' column keys those of the run that name columns which the new rows have too."""
        source = self.source
        shared = {
            name: getattr(source, name) for name in (*_PROMPT_KEYS, *_ANSWER_KEYS) if _has_columns(survey, source, name)
        }
        prompt_keys: dict[str, Any] = {}
        if not given.keys() & set(_PROMPT_KEYS) and shared.keys() & {"prompt", "messages"}:
            prompt_keys = {name: shared[name] for name in _PROMPT_KEYS if name in shared}
        if "messages" in prompt_keys or survey.chat_columns:
            prompt_keys |= source.model_dump(include={"roles"}, exclude_defaults=True)
        if not given and "text" in shared and trainer in (None, "sft", "gkd"):
            prompt_keys["text"] = shared["text"]
        candidates = [trainer] if trainer else ["dpo", "kto", "sft"]
        for candidate in candidates:
            task = TASKS[candidate]
            keys = prompt_keys | {name: shared[name] for name in _ANSWER_KEYS if name in shared} | given
            keys = {name: text for name, text in keys.items() if name in given or task in READ_BY.get(name, {task})}
            keys |= _mappings(source, keys)
            if survey.data_format(keys, task):
                return keys | _label(survey, keys, task)
        return prompt_keys | given

    def columns(self, survey: Survey, trainer: str, chosen: dict[str, str]) -> dict[str, str]:
        """Returns the `chosen` column keys, plus the run's system message, prompt and tools where they fit."""
        source = self.source
        system = source.system
        if not system and len(self.systems) == 1:
            system = literal(self.systems[0])
        carried = {"system": system}
        if holds_tools(source.tools or ""):  # and does not name a column
            carried["tools"] = source.tools
        carried |= self._prompts(survey, TASKS[trainer], chosen)
        columns = dict(chosen)
        for name, text in carried.items():
            is_given = name in chosen and name not in ("prompt", "fallback_prompt")
            if text and not is_given and survey.data_format(columns | {name: text}, TASKS[trainer]):
                columns[name] = text
        return columns

    def _prompts(self, survey: Survey, task: Task, chosen: dict[str, str]) -> dict[str, str | None]:
        """Returns the run's prompt templates for the new rows, if those have a bare column as their prompt.

        They stay as they were if the new rows have their columns. Otherwise a template with a single column gets the
        new rows' prompt in its place.
        """
        source = self.source
        names = template.columns(source.prompt or "")
        try:
            new_prompt = parser_for(chosen, task).data_format(survey.records[0]).prompt
        except DataError:
            return {}
        is_bare = new_prompt is not None and template.split(new_prompt)[::2] == ("", "")
        if not (names and is_bare) or survey.chat_columns:
            return {}
        if {*map(loose, names)} <= {*map(loose, survey.samples)}:
            return {"prompt": source.prompt, "fallback_prompt": source.fallback_prompt}
        if len(set(names)) == 1:
            return {"prompt": str(source.prompt).replace(f"{{{names[0]}}}", str(new_prompt))}
        return {}

    def preprocessing(self, has_images: bool) -> Iterator[str]:
        """Yields the lines of the new preprocessing section. The saved model brings its template and new tokens."""
        kept = {"global_max_sequence_length", "overflow", "keep_prompt", "chat_template_args", "special_tokens"}
        if has_images:
            kept.add("max_image_pixels")
        options = self.recipe.preprocessing
        values = options.model_dump(mode="json", exclude_defaults=True, include=kept)
        if options.chat_template == "none":
            values["chat_template"] = "none"
        if values:
            yield "preprocessing:"
        for name, value in values.items():
            yield f"  {name}: {json.dumps(value, ensure_ascii=False)}"


def _has_columns(survey: Survey, source: Columns, key: str) -> bool:
    """Returns whether the key is set, and the rows have the columns that it cannot do without."""
    text = getattr(source, key)
    if not text:
        return False
    if key == "prompt":
        text = source.fallback_prompt or text
    names = template.columns(text) if key in TEMPLATES else [text]
    needed = {loose(name.partition(".")[0]) for name in names if not name.startswith(template.LITERAL)}
    return bool(needed) and needed <= set(map(loose, survey.records[0].fields))


def _mappings(source: Columns, keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's `map`, for the columns that the new recipe's templates use."""
    used = {loose(name) for key in TEMPLATES for name in template.columns(keys.get(key, ""))}
    mappings = {name: values for name, values in (source.map or {}).items() if loose(name) in used}
    return {"map": mappings} if mappings else {}


def _label(survey: Survey, keys: dict[str, Any], task: Task) -> dict[str, Any]:
    """Returns the `label` key, if the task has labels. Without it, rows with a named answer look like sft's."""
    label = parser_for(keys, task).data_format(survey.records[0]).label
    return {"label": label} if label else {}


def open_earlier(path: Path) -> EarlierRun:
    """Opens the run at `path`, and raises unless it is finished and its model generates text."""
    folder, state = open_run(path)
    recipe = relocated(state.identity.recipe, folder.path.absolute())
    if not folder.has_model() or path.parent.name == "checkpoints":
        raise InputError(
            f"--from-run: {path} is not a finished run.\n  Let `ftcli train` finish it, and give its folder."
        )
    if recipe.trainer.task == Task.SCORED_PAIRS:
        raise InputError(f"--from-run: {path} is a reward model.\n  For grpo, list it in trainer.rewards instead.")
    if recipe.trainer.trains_head:
        raise InputError(
            f"--from-run: {path} is not a model that generates text.\n  "
            f"To go on training it, give --base-model {folder.model}."
        )
    _, source = next(recipe.data.sources("train"))
    return EarlierRun(folder.model.absolute(), recipe, recipe.data.completed(source), state.has_images, state.systems)
