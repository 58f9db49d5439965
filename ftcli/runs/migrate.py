"""Gives a stored run the values under which it trained, for the keys whose default has changed since."""

import os
from typing import Any

from ftcli.recipe.marks import Setting, settings_of, with_settings
from ftcli.recipe.schema import Recipe

# What the releases that lacked a key did. The keys are named by their last part.
_BEFORE_THE_KEY = {"draw_from": "kept", "on_overlap": "keep", "match": "exact", "parser": "datasets"}


def stored_recipe(stored: dict[str, Any]) -> Recipe:
    """Reads the recipe in a run.json or a checkpoint."""
    recipe = Recipe.model_validate(stored)
    values = {setting.key: setting.value for setting in settings_of(recipe)}

    def has_effect(key: tuple[str, ...]) -> bool:
        *section, name = key
        if name == "match":
            return bool(values[*section, "where"])
        if name == "parser":
            path = values[*section, "path"]
            return not os.path.isabs(path) and "://" not in path
        return recipe.data.eval is not None

    def as_trained(setting: Setting) -> Any:
        if _is_left_to_default(setting) and has_effect(setting.key):
            return _BEFORE_THE_KEY[setting.key[-1]]
        return setting.value

    return with_settings(recipe, as_trained)


def with_defaults_of(earlier: Recipe, recipe: Recipe) -> Recipe:
    """Returns the recipe with the earlier run's values for those of these keys that it leaves out."""
    before = {setting.key: setting.value for setting in settings_of(earlier)}

    def as_before(setting: Setting) -> Any:
        return before.get(setting.key, setting.value) if _is_left_to_default(setting) else setting.value

    return with_settings(recipe, as_before)


def _is_left_to_default(setting: Setting) -> bool:
    return setting.key[-1] in _BEFORE_THE_KEY and not setting.is_written
