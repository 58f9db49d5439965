"""Gives a stored run the values under which it trained, for the keys whose default has changed since."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.disk.migrate import VALUE_BEFORE_THE_KEY
from ftcli.recipe.marks import Setting, settings_of, with_settings
from ftcli.recipe.schema import Recipe


def stored_recipe(stored: dict[str, Any]) -> Recipe:
    """Returns the recipe in a run.json or a checkpoint, with the values it trained under for keys that it lacks."""
    recipe = Recipe.model_validate(stored)
    recipe = recipe.updated("optimizer", compact=recipe.optimizer.compact is True)
    values = {setting.key: VALUE_BEFORE_THE_KEY.get(setting.key[-1]) for setting in settings_of(recipe)}
    return _with_values(recipe, values)


def with_defaults_of(earlier: Recipe, recipe: Recipe) -> Recipe:
    """Returns the recipe with the earlier run's value for each key that it leaves out and whose default has changed."""
    return _with_values(recipe, {setting.key: setting.value for setting in settings_of(earlier)})


def _with_values(recipe: Recipe, new: dict[tuple[str, ...], Any]) -> Recipe:
    """Sets each unwritten key whose default has changed to its value in `new`, where the key has an effect."""
    values = {setting.key: setting.value for setting in settings_of(recipe)}

    def has_effect(key: tuple[str, ...]) -> bool:
        """Returns whether the key matters in this recipe. Setting a key that has no effect is an error."""
        *section, name = key
        if name == "match":
            return bool(values[*section, "where"])
        if name == "quantize_experts":
            return bool(values[*section, "quantization"])
        if name == "beta":
            return recipe.trainer.type == "gkd"
        if name == "schedule":
            return recipe.trainer.type == "grpo"
        if name == "parser":
            path = values[*section, "path"]
            return not os.path.isabs(path) and "://" not in path
        return name in ("ignore_message_keys", "unused_tensors") or recipe.data.eval is not None

    def change(setting: Setting) -> Any:
        if setting.key[-1] in VALUE_BEFORE_THE_KEY and not setting.is_written and has_effect(setting.key):
            return new.get(setting.key, setting.value)
        return setting.value

    return with_settings(recipe, change)


def run_in(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Returns the run that a folder holds, or the first trial of a sweep's folder, with its run.json."""
    trials = sorted(folder.glob("trial-*/")) if (folder / "sweep.json").is_file() else []
    for run in (folder, *trials):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((run / "run.json").read_bytes())
            if state["recipe"]["output_dir"]:
                return run, state
    return None


def with_defaults_in(folder: Path, recipe: Recipe) -> Recipe:
    """Returns the recipe with the defaults of any run or sweep that is in the folder."""
    found = run_in(folder)
    if found:
        with suppress(ValueError):  # whatever opens that run says what is wrong with it
            return with_defaults_of(stored_recipe(found[1]["recipe"]), recipe)
    return recipe
