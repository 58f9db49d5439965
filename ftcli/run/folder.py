"""The run folder. Only the entries named here are ever written or removed, and only by the first rank."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.recipe.load import dump_recipe
from ftcli.recipe.machine import nearest_existing
from ftcli.recipe.schema import Recipe
from ftcli.run import files
from ftcli.run.checkpoints import Checkpoints

FORMAT_VERSION = 1
_ENTRIES = (
    "checkpoints",
    "evaluations",
    "export",
    "model",
    "metrics.jsonl",
    "recipe.yaml",
    "reference.safetensors",
    "run.json",
    "samples.jsonl",
    "trackers",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.export, self.evaluations, self.trackers = path / "export", path / "evaluations", path / "trackers"
        self.reference = path / "reference.safetensors"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def state(self) -> dict[str, Any] | None:
        """run.json, if it is one of ours."""
        try:
            state = json.loads((self.path / "run.json").read_bytes())
        except (OSError, ValueError):
            return None
        if not isinstance(state, dict) or not {"format_version", "fingerprints"} <= state.keys():
            return None
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} was written by a newer ftcli.\n  Upgrade ftcli, or choose another output_dir."
            )
        return state

    def metrics(self) -> list[dict[str, Any]]:
        return json_lines(self.path / "metrics.jsonl")

    def samples(self) -> list[dict[str, Any]]:
        return json_lines(self.path / "samples.jsonl")

    def evaluation_numbers(self) -> list[int]:
        """Of `ftcli evaluate`'s results, oldest first."""
        return sorted(int(path.name) for path in self.evaluations.glob("*") if path.name.isdecimal())

    def owns(self, path: Path) -> bool:
        """Whether replacing the run would remove `path`."""
        return any(path.resolve().is_relative_to((self.path / name).resolve()) for name in _ENTRIES)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    @contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Holds the folder against other runs. The system releases the lock however the process ends."""
        self._check(recipe)
        made = not self.path.exists()
        lock = FileLock(self.path / ".lock", timeout=1)
        try:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
        except RunError as error:
            if not isinstance(error.__cause__, Timeout):
                raise
            raise InputError(f"output_dir: another run is using {self.path}.\n  Stop it, or choose another.") from error
        try:
            yield
        finally:
            if made and os.listdir(self.path) == [".lock"]:
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def _check(self, recipe: Recipe) -> None:
        existing = nearest_existing(self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"output_dir: {existing} is not a folder that can be written.\n  Choose another.")
        taken = [name for name in _ENTRIES if os.path.lexists(self.path / name)]
        if taken and self.state() is None:
            cause = f"output_dir: {self.path} is not a run, and holds {listing(taken)}."
            raise InputError(f"{cause}\n  Choose another folder, or move those away.")
        sources = [Path(source.path) for _, source in recipe.data.sources()]
        sources += [Path(source.path) for _, source in expert.sources()] if (expert := recipe.expert_data()) else []
        for needed in (*map(Path, recipe.models().values()), Path(recipe.preprocessing.chat_template), *sources):
            if needed.is_absolute() and self.owns(needed):
                raise InputError(f"output_dir: training there would delete {needed}.\n  Choose another folder.")
        for source in sources:
            if source.is_absolute() and self.path.resolve().is_relative_to(source.resolve()):
                cause = f"output_dir: {self.path} is inside {source}, so the run's files would be read as data."
                raise InputError(f"{cause}\n  Choose another folder.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            fix = "Free some space and run the same command; it resumes from the last checkpoint, if there is one."
            raise RunError(f"Cannot write to {self.path}: {cause}.\n  {fix}") from error

    def begin(self, recipe: Recipe, facts: dict[str, Any], history: list[dict[str, Any]], replace: bool) -> None:
        """Old results go before run.json names the new run, so a kill cannot leave them under its name."""
        for name in _ENTRIES:
            files.remove_leftovers(self.path / name)
            if replace and name != "run.json":
                files.remove(self.path / name)
        self.set_status("running", facts)
        files.write_text(self.path / "recipe.yaml", dump_recipe(recipe))
        files.write_text(self.path / "metrics.jsonl", "".join(map(_json_line, history)))
        if (samples := self.path / "samples.jsonl").exists():  # those after the checkpoint will be drawn again
            heads = {_json_line({"split": line["split"], "step": line["step"]})[:-2] for line in history}
            lines = samples.read_text(encoding="utf-8").splitlines(keepends=True)
            files.write_text(samples, "".join(one for one in lines if one.partition(', "source"')[0] in heads))

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if samples:
            with (self.path / "samples.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(_json_line({"split": line["split"], "step": line["step"]} | one) for one in samples)
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_json_line(line))

    def set_status(self, status: str, facts: dict[str, Any]) -> None:
        state = {"format_version": FORMAT_VERSION, "status": status, **facts}
        files.write_text(self.path / "run.json", json.dumps(state, indent=2) + "\n")

    def set_failed(self, facts: dict[str, Any]) -> None:
        with suppress(OSError):  # the disk may be what failed
            self.set_status("failed", facts)


def open_run(path: Path) -> tuple[RunFolder, dict[str, Any]]:
    """The run that `path` is, or is the model or a checkpoint of, with its run.json."""
    whole = Path(os.path.abspath(path))
    owner = (
        whole.parent if whole.name == "model" else whole.parent.parent if whole.parent.name == "checkpoints" else path
    )
    for folder in map(RunFolder, (path, owner) if path.is_dir() else ()):
        if state := folder.state():
            return folder, state
    near = next((found.parent for found in (*path.glob("*/run.json"), *Path("runs", path.stem).glob("run.json"))), None)
    fix = f"Did you mean {near}?" if near else "Give the output_dir of `ftcli train`, such as runs/tickets."
    cause = "is not a run: it has no run.json of ftcli's" if path.exists() else "does not exist"
    raise InputError(f"{path} {cause}.\n  {fix}")


def owner_of(path: Path) -> RunFolder | None:
    """The run, if any, among whose own files `path` is."""
    return next((run for run in map(RunFolder, path.resolve().parents) if run.state() and run.owns(path)), None)


def json_lines(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.\n  Restore it from a copy.") from error


def _json_line(line: dict[str, Any]) -> str:
    return json.dumps(line, allow_nan=False) + "\n"
