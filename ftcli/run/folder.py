"""The run folder. Only the entries named here are ever written or removed."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.load import dump_recipe
from ftcli.recipe.schema import Recipe, Source

FORMAT_VERSION = 1
_ENTRIES = ("recipe.yaml", "metrics.jsonl", "checkpoints", "model", "model.partial", "run.json")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"

    def state(self) -> dict[str, Any] | None:
        """run.json, if it is one of ours."""
        try:
            state = json.loads((self.path / "run.json").read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None
        return state if isinstance(state, dict) and "format_version" in state else None

    def check(self, recipe: Recipe, overwrite: bool) -> None:
        """Refuses early, before anything is loaded or removed."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"output_dir: {existing} is not a folder that can be written.\n  Choose another.")
        taken = [name for name in _ENTRIES if os.path.lexists(self.path / name)]
        if taken and self.state() is None:
            cause = f"output_dir: {self.path} is not a run, and holds {listing(taken)}."
            raise InputError(f"{cause}\n  Choose another folder, or move those away.")
        if taken and not overwrite:
            raise InputError(f"output_dir: {self.path} holds another run.\n  Choose another, or pass --overwrite.")
        sources = [source.path for source in (recipe.data.train, recipe.data.eval) if isinstance(source, Source)]
        for needed in (Path(recipe.base_model.name), Path(recipe.preprocessing.chat_template), *sources):
            if needed.is_absolute() and any(needed.resolve().is_relative_to((self.path / n).resolve()) for n in taken):
                raise InputError(f"output_dir: overwriting it would delete {needed}.\n  Choose another folder.")

    @contextmanager
    def running(self, recipe: Recipe, facts: dict[str, Any]) -> Iterator[None]:
        """Replaces whatever run was here, and records how this one ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_state("running", facts)
            for name in _ENTRIES[:-1]:
                _remove(self.path / name)
            (self.path / "recipe.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
            yield
            self._write_state("finished", facts)
        except BaseException as error:
            with suppress(OSError):
                self._write_state("failed" if isinstance(error, Exception) else "stopped", facts)
            if isinstance(error, OSError):
                fix = "Free some space, or choose another output_dir."
                raise RunError(f"Cannot write to {self.path}: {error.strerror or error}.\n  {fix}") from error
            raise

    def log(self, line: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    @contextmanager
    def writing_model(self) -> Iterator[Path]:
        """model/ is whole or absent."""
        partial = self.path / "model.partial"
        partial.mkdir()
        try:
            yield partial
            partial.rename(self.model)
        finally:
            _remove(partial)

    def _write_state(self, status: str, facts: dict[str, Any]) -> None:
        partial = self.path / "run.json.partial"
        state = {"format_version": FORMAT_VERSION, "status": status, **facts}
        partial.write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")
        partial.replace(self.path / "run.json")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
