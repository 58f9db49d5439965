"""Makes the paths of a stored recipe follow its project, when that has been moved or copied."""

import glob
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ftcli.recipe.document import Key
from ftcli.recipe.marks import Mark, Setting, with_settings
from ftcli.recipe.pinning import run_in
from ftcli.recipe.schema import Recipe


@dataclass(frozen=True)
class Move:
    """Records where a run's or a sweep's folder was written, and where it lies now."""

    before: Path
    now: Path

    def follow(self, path: Path) -> Path:
        """Returns where a file is now if it has moved along with the folder, and otherwise its old path."""
        moved = Path(os.path.abspath(self.now / os.path.relpath(path, self.before)))
        if path == self.before:
            return moved
        # A file outside the project may have a namesake at the same distance, which counts only once the file is gone.
        may_have_moved = path.is_relative_to(self._project) or not _exists(path)
        if may_have_moved and _exists(moved):
            return moved
        return path

    @property
    def _project(self) -> Path:
        """Returns the old place of what has moved: for a/runs/x that is now b/runs/x or b/runs/y, it is a."""
        before = self.before.parent
        now = self.now.parent
        while before.name and before.name == now.name:
            before = before.parent
            now = now.parent
        return before


def _exists(path: Path) -> bool:
    return os.path.exists(path) or any(glob.iglob(str(path), recursive=True))


def _moves_of(folder: Path) -> list[Move]:
    """Returns a move from each other place that a run or a sweep has been written in. Any other folder has none."""
    now = Path(os.path.abspath(folder))
    found = run_in(now)
    if not found:
        return []
    run, state = found
    places = map(Path, [*state.get("earlier_folders", ()), state["recipe"]["output_dir"]])
    moves = [Move(place if run == now else place.parent, now) for place in places]
    return [move for move in moves if move.before != now]


def relocated(recipe: Recipe, folder: Path, stays: Callable[[Key], bool] = lambda key: False) -> Recipe:
    """Returns a recipe that is stored in `folder`, with its paths corrected if that folder has been moved.

    The keys for which `stays` is true are left alone.
    """

    def change(move: Move, setting: Setting) -> Any:
        if Mark.PLACE not in setting.marks or stays(setting.key):
            return setting.value
        if setting.key == ("output_dir",) and setting.value != move.before:  # the user has chosen another
            return setting.value
        return _followed(setting.value, move)

    for move in _moves_of(folder):
        recipe = with_settings(recipe, partial(change, move))
    return recipe


def _followed(place: Any, move: Move) -> Any:
    """Follows a path, the file in file.py:name, or a list of those. A URL, a Hub id or null stays."""
    if isinstance(place, list):
        return [_followed(item, move) for item in place]
    if place is None or not os.path.isabs(place):
        return place
    if isinstance(place, Path):
        return move.follow(place)
    file, mark, name = place.rpartition(".py:")
    if mark:
        return f"{move.follow(Path(f'{file}.py'))}:{name}"
    return str(move.follow(Path(place)))
