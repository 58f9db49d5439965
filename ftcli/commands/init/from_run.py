"""`ftcli init --from-run`: what a new recipe takes over from the run whose model it goes on training."""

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

_ASKING = ("prompt", "fallback_prompt", "history", "messages", "text")
_ANSWERING = ("completion", "chosen", "rejected", "label")


@dataclass(frozen=True)
class EarlierRun:
    """A finished run."""

    model: Path
    recipe: Recipe
    source: Source  # its first training source, with the column keys that it inherits
    has_images: bool
    systems: list[str]  # up to two of its rows' different system messages

    def shared_columns(self, seen: Survey, trainer: str | None, given: dict[str, str]) -> dict[str, Any]:
        """Adds to the flags' column keys those of the run that name columns which the new rows have too."""
        source = self.source
        shared = {name: getattr(source, name) for name in (*_ASKING, *_ANSWERING) if _has_columns(seen, source, name)}
        asking: dict[str, Any] = {}
        if not given.keys() & set(_ASKING) and shared.keys() & {"prompt", "messages"}:
            asking = {name: shared[name] for name in _ASKING if name in shared}
        if "messages" in asking or seen.chat_columns:
            asking |= source.model_dump(include={"roles"}, exclude_defaults=True)
        if not given and "text" in shared and trainer in (None, "sft", "gkd"):
            asking["text"] = shared["text"]
        for candidate in [trainer] if trainer else ["dpo", "kto", "sft"]:
            task = TASKS[candidate]
            keys = asking | {name: shared[name] for name in _ANSWERING if name in shared} | given
            keys = {name: text for name, text in keys.items() if name in given or task in READ_BY.get(name, {task})}
            keys |= _mappings(source, keys)
            if seen.data_format(keys, task):
                return keys | _label(seen, keys, task)
        return asking | given

    def columns(self, seen: Survey, trainer: str, chosen: dict[str, str]) -> dict[str, str]:
        """The new rows' column keys, with the run's system message, prompt template and tools where they fit."""
        source = self.source
        system = source.system or (literal(self.systems[0]) if len(self.systems) == 1 else "")
        carried = {"system": system, "tools": source.tools if holds_tools(source.tools or "") else None}
        carried |= self._prompts(seen, TASKS[trainer], chosen)
        columns = dict(chosen)
        for name, text in carried.items():
            is_given = name in chosen and name not in ("prompt", "fallback_prompt")
            if text and not is_given and seen.data_format(columns | {name: text}, TASKS[trainer]):
                columns[name] = text
        return columns

    def _prompts(self, seen: Survey, task: Task, chosen: dict[str, str]) -> dict[str, str | None]:
        """As they were, if the new rows have their columns. One with a single column gets the new rows' prompt."""
        source = self.source
        names = template.columns(source.prompt or "")
        try:
            own = parser_for(chosen, task).data_format(seen.records[0]).prompt
        except DataError:
            return {}
        is_bare = own is not None and template.split(own)[::2] == ("", "")
        if not (names and is_bare) or seen.chat_columns:
            return {}
        if {*map(loose, names)} <= {*map(loose, seen.samples)}:
            return {"prompt": source.prompt, "fallback_prompt": source.fallback_prompt}
        return {"prompt": str(source.prompt).replace(f"{{{names[0]}}}", str(own))} if len(set(names)) == 1 else {}

    def preprocessing(self, has_images: bool) -> Iterator[str]:
        """The lines of that section. The saved model brings its chat template and its new tokens."""
        kept = {"global_max_sequence_length", "overflow", "keep_prompt", "chat_template_args", "special_tokens"}
        kept |= {"max_image_pixels"} if has_images else set()
        options = self.recipe.preprocessing
        values = options.model_dump(mode="json", exclude_defaults=True, include=kept)
        values |= {"chat_template": "none"} if options.chat_template == "none" else {}
        yield from ["preprocessing:"] * bool(values)
        yield from (f"  {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def _has_columns(seen: Survey, source: Columns, key: str) -> bool:
    """Says whether the key is set, and the rows have the columns that it cannot do without."""
    if not (text := getattr(source, key)):
        return False
    if key == "prompt":
        text = source.fallback_prompt or text
    names = template.columns(text) if key in TEMPLATES else [text]
    needed = {loose(name.partition(".")[0]) for name in names if not name.startswith(template.LITERAL)}
    return bool(needed) and needed <= set(map(loose, seen.records[0].fields))


def _mappings(source: Columns, keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's `map`, for the columns that the new recipe's templates use."""
    used = {loose(name) for key in TEMPLATES for name in template.columns(keys.get(key, ""))}
    mappings = {name: values for name, values in (source.map or {}).items() if loose(name) in used}
    return {"map": mappings} if mappings else {}


def _label(seen: Survey, keys: dict[str, Any], task: Task) -> dict[str, Any]:
    """Names the column of labels, if the task has some. Rows with a named answer would be taken for sft's."""
    label = parser_for(keys, task).data_format(seen.records[0]).label
    return {"label": label} if label else {}


def open_earlier(path: Path) -> EarlierRun:
    """It must have a model that generates text."""
    folder, state = open_run(path)
    recipe = relocated(state.identity.recipe, folder.path.absolute())
    if not folder.has_model() or path.parent.name == "checkpoints":
        raise InputError(
            f"--from-run: {path} is not a finished run.\n  Let `ftcli train` finish it, and give its folder."
        )
    if recipe.trainer.task == Task.SCORED_PAIRS:
        raise InputError(f"--from-run: {path} is a reward model.\n  For grpo, list it in trainer.rewards instead.")
    _, source = next(recipe.data.sources("train"))
    return EarlierRun(folder.model.absolute(), recipe, recipe.data.completed(source), state.has_images, state.systems)
