"""The run folder. Only the first rank writes it, and removes or replaces only what its manifests say is ftcli's."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError
from safetensors import SafetensorError

from ftcli.disk import migrate, staging
from ftcli.disk.kinds import MANIFEST, MODEL_FILE, Kind
from ftcli.disk.manifest import Manifest, is_our_page, manifest_of
from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.runs.checkpoints import Checkpoints
from ftcli.runs.state import FORMAT_VERSION, RunState

STATE = "run.json"
RECIPE = "recipe.yaml"
REFERENCE = "reference.safetensors"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
FOLDERS = ("checkpoints", "evaluations", "export", "model", "trackers")
ENTRIES = tuple(sorted((*FOLDERS, STATE, RECIPE, REFERENCE, METRICS, SAMPLES)))


class RunFolder:
    """A run's output_dir: where each of its files is, and how each is written."""

    def __init__(self, path: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.path = path
        self.warn = warn
        self.model = path / "model"
        self.export = path / "export"
        self.evaluations = path / "evaluations"
        self.trackers = path / "trackers"
        self.reference = path / REFERENCE
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path / "checkpoints", warn)

    def manifest(self) -> Manifest:
        """Of the files that lie directly in the folder."""
        return manifest_of(self.path, Kind.RUN)

    def model_manifest(self) -> Manifest:
        return manifest_of(self.model, Kind.MODEL)

    def has_model(self) -> bool:
        return any(MODEL_FILE.fullmatch(path.name) for path in self.model.glob("*.safetensors"))

    def state(self) -> RunState | None:
        """run.json, if it is one of ours and is whole."""
        document = staging.json_object(self.path / STATE)
        match document:
            case {"format_version": int(version), "fingerprints": _}:
                fix = "Upgrade ftcli, or choose another output_dir."
                migrate.require_readable(self.path, version, FORMAT_VERSION, fix)
        try:
            return RunState.model_validate(migrate.run_state(document))
        except (ValidationError, LookupError, TypeError, AttributeError):  # it is damaged, or another program's
            return None

    def has_damaged_state(self) -> bool:
        """Whether this is a run, or looks like one, whose run.json cannot be read."""
        is_run = (self.path / MANIFEST).is_file() or all((self.path / name).is_file() for name in (RECIPE, METRICS))
        return is_run and (self.path / STATE).is_file() and self.state() is None

    def metrics(self) -> list[dict[str, Any]]:
        return json_lines(self.path / METRICS)

    def samples(self) -> list[dict[str, Any]]:
        return json_lines(self.path / SAMPLES) if SAMPLES in self.manifest().files else []

    def evaluation_numbers(self) -> list[int]:
        """Of `ftcli evaluate`'s results, oldest first."""
        return sorted(int(path.name) for path in self.evaluations.glob("*") if path.name.isdecimal())

    def new_evaluation(self) -> Path:
        """Makes the folder for the next evaluation. Commands that finish together get different numbers."""
        number = max(self.evaluation_numbers(), default=0)
        while True:
            number += 1
            with suppress(FileExistsError):
                (self.evaluations / str(number)).mkdir(parents=True)
                return self.evaluations / str(number)

    def reserves(self, path: Path) -> bool:
        """Whether `path` is one of the entries that a run writes, or is within one."""
        return any(path.resolve().is_relative_to((self.path / name).resolve()) for name in ENTRIES)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs. The system releases the lock however the process ends."""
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

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            fix = "Free some space and run the same command; it resumes from the last checkpoint, if there is one."
            raise RunError(f"Cannot write to {self.path}: {cause}.\n  {fix}") from error

    def begin(self, recipe_yaml: str, state: RunState, history: list[dict[str, Any]], replace: bool) -> None:
        """Old results go before run.json names the new run, so a kill cannot leave them under its name."""
        for name in ENTRIES:
            staging.remove_leftovers(self.path, name)
        self.manifest().save()
        if replace:
            self._remove_results()
        self.save_state(state)
        if self.manifest().is_free(RECIPE):
            self.put(RECIPE, recipe_yaml)
        else:
            self.warn(f"{self.path / RECIPE} has been edited, so it is left as it is. run.json has this run's recipe")
        self._open_log(METRICS, history)
        if SAMPLES in self.manifest().files:  # those after the checkpoint will be drawn again
            done = [(line["split"], line["step"]) for line in history]
            self._open_log(SAMPLES, _lines_of_steps(self.path / SAMPLES, set(done)))

    def _remove_results(self) -> None:
        parts = [self.model_manifest(), manifest_of(self.export, Kind.EXPORT)]
        parts += [manifest_of(self.evaluations / str(number), Kind.EVALUATION) for number in self.evaluation_numbers()]
        parts += [manifest_of(path, Kind.TRACKER) for path in self.trackers.glob("*/")]
        for part in (part for part in parts if part.files):
            if kept := part.remove_folder():
                self.warn(f"These files in {part.folder} are not ftcli's own, and stay: {listing(kept, 4)}")
        self.checkpoints.keep_only([])
        for emptied in (self.evaluations, self.trackers, self.checkpoints.folder):
            with suppress(OSError):
                emptied.rmdir()
        if is_our_page(self.report):
            self.report.unlink()
        for name in {SAMPLES, REFERENCE} & self.manifest().files.keys():
            self._make_way(name).remove(name)

    def put(self, name: str, content: str | bytes) -> None:
        """Writes one of the run's own files."""
        self._make_way(name).write(name, content)

    def _make_way(self, name: str) -> Manifest:
        if not (manifest := self.manifest()).is_free(name):
            aside = manifest.set_aside(name)
            self.warn(f"{self.path / name} is not as ftcli wrote it, and is kept as {aside}")
        return manifest

    def _open_log(self, name: str, lines: list[dict[str, Any]]) -> None:
        self.put(name, "".join(map(_json_line, lines)))
        self.manifest().claim(name)

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if samples:
            if SAMPLES not in self.manifest().files:
                self._open_log(SAMPLES, [])
            with (self.path / SAMPLES).open("a", encoding="utf-8") as file:
                file.writelines(_json_line({"split": line["split"], "step": line["step"]} | one) for one in samples)
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(_json_line(line))

    def save_state(self, state: RunState) -> None:
        """Writes run.json. The logs get their checksums once the run has ended."""
        if state.status != "running":
            self.manifest().seal(METRICS, SAMPLES)
        self.put(STATE, json.dumps(state.model_dump(exclude_unset=True), indent=2) + "\n")


def open_run(path: Path) -> tuple[RunFolder, RunState]:
    """The run that `path` is, or is the model or a checkpoint of, with its run.json."""
    whole = Path(os.path.abspath(path))
    owner = (
        whole.parent if whole.name == "model" else whole.parent.parent if whole.parent.name == "checkpoints" else path
    )
    for folder in map(RunFolder, (path, owner) if path.is_dir() else ()):
        if state := folder.state():
            return folder, state
        if folder.has_damaged_state():
            raise InputError(f"{folder.path / STATE} is empty or damaged.\n  Restore it from a copy.")
    near = next((found.parent for found in (*path.glob("*/run.json"), *Path("runs", path.stem).glob("run.json"))), None)
    fix = f"Did you mean {near}?" if near else "Give the output_dir of `ftcli train`, such as runs/tickets."
    cause = "is not a run: it has no run.json of ftcli's" if path.exists() else "does not exist"
    raise InputError(f"{path} {cause}.\n  {fix}")


def owner_of(path: Path) -> RunFolder | None:
    """The run, if any, among whose own files `path` is."""
    return next((run for run in map(RunFolder, path.resolve().parents) if run.state() and run.reserves(path)), None)


def json_lines(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.\n  Restore it from a copy.") from error


def _lines_of_steps(path: Path, steps: set[tuple[str, int]]) -> list[dict[str, Any]]:
    """A kill may have cut a line short."""
    kept = []
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            kept += [line] if (line["split"], line["step"]) in steps else []
    return kept


def _json_line(line: dict[str, Any]) -> str:
    return json.dumps(line, allow_nan=False) + "\n"
