"""The places that a stored recipe names: URLs without their credentials, and paths that follow a moved project."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import KEYED_BY_COLUMN
from ftcli.recipe.urls import masked

PLACE_KEYS = ("path", "name", "chat_template", "function", "tools", "environment", "shared_folder", "url")


def without_credentials(recipe: Recipe) -> Recipe:
    """The recipe as a run stores it, with each URL's password and tokens masked."""
    return _with_places(recipe, masked)


def relocated(recipe: Recipe, run: Path) -> Recipe:
    """The run is now at `run`. A file that is no longer where it was is looked for as far from it as before."""
    before = recipe.output_dir

    def exists(path: str) -> bool:
        return os.path.exists(path) or bool(glob.glob(path, recursive=True))

    def follow(place: str) -> str:
        file = place.rpartition(".py:")[0]
        path = f"{file}.py" if file else place
        if not (before and os.path.isabs(path)) or exists(path):
            return place
        moved = os.path.abspath(run / os.path.relpath(path, before))
        return moved + place[len(path) :] if exists(moved) else place

    return _with_places(recipe, follow)


def _with_places(recipe: Recipe, change: Callable[[str], str]) -> Recipe:
    def walk(value: Any, key: str = "") -> Any:
        if isinstance(value, dict) and key not in ("chat_template_args", *KEYED_BY_COLUMN):
            return {name: walk(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [walk(item, key) for item in value]
        return change(value) if isinstance(value, str) and key in PLACE_KEYS else value

    plain = recipe.model_dump(mode="json")
    return recipe if (changed := walk(plain)) == plain else Recipe.model_validate(changed)
