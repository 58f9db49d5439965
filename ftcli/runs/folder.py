"""Reads and writes a run's folder. It removes or replaces only the files that its manifests list as ftcli's."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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
        """Returns the manifest of the files that lie directly in the folder."""
        return manifest_of(self.path, Kind.RUN)

    def model_manifest(self) -> Manifest:
        return manifest_of(self.model, Kind.MODEL)

    def contender(self, rate: float) -> "RunFolder":
        """Returns the folder in which the run trains at this rate, during a race of learning rates."""
        return RunFolder(self.checkpoints.folder / f"rate-{rate:g}", self.warn)

    def keep_contenders(self, rates: Iterable[float]) -> None:
        """Deletes the folder of every other contender, but for any file that is not as ftcli wrote it."""
        kept = {self.contender(rate).path for rate in rates}
        for path in set(self.checkpoints.folder.glob("rate-*/")) - kept:
            folder = RunFolder(path, self.warn)
            if folder.manifest().files:
                folder._remove_results()
                folder.manifest().remove_folder()

    def remove_race(self) -> None:
        """Deletes what a race of learning rates has saved."""
        self.keep_contenders([])
        self.checkpoints.remove(0)

    def has_model(self) -> bool:
        return any(MODEL_FILE.fullmatch(path.name) for path in self.model.glob("*.safetensors"))

    def state(self) -> RunState | None:
        """Returns the contents of run.json, or None if that is missing, damaged or not ftcli's."""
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
        """Returns whether this is a run, or looks like one, whose run.json cannot be read."""
        is_run = (self.path / MANIFEST).is_file() or all((self.path / name).is_file() for name in (RECIPE, METRICS))
        return is_run and (self.path / STATE).is_file() and self.state() is None

    def metrics(self) -> list[dict[str, Any]]:
        return json_lines(self.path / METRICS)

    def samples(self) -> list[dict[str, Any]]:
        """Returns the lines of samples.jsonl, unless that is a file of the user's."""
        if SAMPLES not in self.manifest().files:
            return []
        return json_lines(self.path / SAMPLES)

    def evaluation_numbers(self) -> list[int]:
        """Returns the numbers of the folders in evaluations/, oldest first."""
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
        """Returns whether `path` is one of the entries that a run writes, or is within one."""
        return any(path.resolve().is_relative_to((self.path / name).resolve()) for name in ENTRIES)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs. The system releases the lock however the process ends."""
        made = not self.path.exists()
        refusal = f"output_dir: another run is using {self.path}.\n  Stop it, or choose another."
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = staging.acquire_lock(self.path / ".lock", 1, refusal)
        with lock:
            try:
                yield
            finally:
                if made and os.listdir(self.path) == [".lock"]:
                    shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write, such as a full disk, into a RunError that says what to do."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            fix = "Free some space and run the same command; it resumes from the last checkpoint, if there is one."
            raise RunError(f"Cannot write to {self.path}: {cause}.\n  {fix}") from error

    def begin(self, recipe_yaml: str, state: RunState, history: list[dict[str, Any]], replace: bool) -> None:
        """Writes run.json and recipe.yaml for a run that starts or resumes, and cuts the logs back to `history`.

        With `replace`, the old run's results are deleted first, so that a kill cannot leave them under the new run.
        """
        for name in ENTRIES:
            staging.remove_leftovers(self.path, name)
        self.manifest().save()  # in case it was only implied by the folder's contents
        if replace:
            self._remove_results()
        self.save_state(state)
        if self.manifest().is_free(RECIPE):
            self.put(RECIPE, recipe_yaml)
        else:
            self.warn(f"{self.path / RECIPE} has been edited, so it is left as it is. run.json has this run's recipe")
        self._open_log(METRICS, history)
        if SAMPLES in self.manifest().files:  # those after the checkpoint will be drawn again
            done = {(line["split"], line["step"]) for line in history}
            self._open_log(SAMPLES, _lines_of_steps(self.path / SAMPLES, done))

    def _remove_results(self) -> None:
        manifests = [self.model_manifest(), manifest_of(self.export, Kind.EXPORT)]
        manifests += [
            manifest_of(self.evaluations / str(number), Kind.EVALUATION) for number in self.evaluation_numbers()
        ]
        manifests += [manifest_of(path, Kind.TRACKER) for path in self.trackers.glob("*/")]
        for manifest in manifests:
            if not manifest.files:
                continue
            kept = manifest.remove_folder()
            if kept:
                self.warn(
                    f"These files in {manifest.folder} were not written by ftcli or have changed since, so they are "
                    f"kept: {listing(kept, 4)}"
                )
        self.remove_race()
        self.checkpoints.keep_only([])
        for emptied in (self.evaluations, self.trackers, self.checkpoints.folder):
            with suppress(OSError):
                emptied.rmdir()
        if is_our_page(self.report):
            self.report.unlink()
        for name in {SAMPLES, REFERENCE} & self.manifest().files.keys():
            self._make_way(name).remove(name)

    def put(self, name: str, content: str | bytes) -> None:
        """Writes a file directly in the run's folder. An edited file of that name is kept under another."""
        self._make_way(name).write(name, content)

    def _make_way(self, name: str) -> Manifest:
        """Sets aside a file of this name that is not as ftcli wrote it, and returns the folder's manifest."""
        manifest = self.manifest()
        if not manifest.is_free(name):
            aside = manifest.set_aside(name)
            self.warn(f"{self.path / name} has changed since ftcli wrote it, so it is kept as {aside}")
        return manifest

    def _open_log(self, name: str, lines: list[dict[str, Any]]) -> None:
        """Writes a log's first lines, and lists it without a checksum, since it will grow."""
        self.put(name, "".join(map(_json_line, lines)))
        self.manifest().claim(name)

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        """Appends a line to metrics.jsonl, and the samples of its step to samples.jsonl."""
        if samples:
            if SAMPLES not in self.manifest().files:
                self._open_log(SAMPLES, [])
            with (self.path / SAMPLES).open("a", encoding="utf-8") as file:
                for sample in samples:
                    file.write(_json_line({"split": line["split"], "step": line["step"]} | sample))
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(_json_line(line))

    def save_state(self, state: RunState) -> None:
        """Writes run.json. The logs get their checksums once the run has ended."""
        if state.status != "running":
            self.manifest().seal(METRICS, SAMPLES)
        opening = {"format_version": state.format_version, "status": state.status}
        self.put(STATE, json.dumps(opening | state.model_dump(exclude_unset=True), indent=2) + "\n")


def open_run(path: Path) -> tuple[RunFolder, RunState]:
    """Returns the folder and the run.json of the run that `path` names. That may be its model or a checkpoint too."""
    found = find_run(path)
    if found is None:
        raise not_a_run(path)
    return found


def find_run(path: Path) -> tuple[RunFolder, RunState] | None:
    """Returns what `open_run` does, or None if `path` names no run."""
    for folder in map(RunFolder, _possible_runs(path)):
        state = folder.state()
        if state:
            return folder, state
        if folder.has_damaged_state():
            raise InputError(f"{folder.path / STATE} is empty or damaged.\n  Restore it from a copy.")
    return None


def not_a_run(path: Path, wanted: str = "a run: it has no run.json that ftcli wrote") -> InputError:
    """Returns the error for a path that names no run, with any run nearby that may be meant."""
    nearby = [*path.glob("*/run.json"), *Path("runs", path.stem).glob("run.json")]
    fix = "Give the output_dir of `ftcli train`, such as runs/tickets."
    if nearby:
        fix = f"Did you mean {nearby[0].parent}?"
    cause = f"is not {wanted}" if path.exists() else "does not exist"
    return InputError(f"{path} {cause}.\n  {fix}")


def _possible_runs(path: Path) -> list[Path]:
    if not path.is_dir():
        return []
    absolute = Path(os.path.abspath(path))
    if absolute.name == "model":
        return [path, absolute.parent]
    if absolute.parent.name == "checkpoints":
        return [path, absolute.parent.parent]
    return [path]


def owner_of(path: Path) -> RunFolder | None:
    """Returns the run that writes `path` or a folder above it, or None if no run does."""
    for run in map(RunFolder, path.resolve().parents):
        if run.state() and run.reserves(path):
            return run
    return None


def json_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the objects in a JSON Lines file, but for a last line that is unfinished. A missing file has none."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.\n  Restore it from a copy.") from error


def _lines_of_steps(path: Path, steps: set[tuple[str, int]]) -> list[dict[str, Any]]:
    """Returns the log's lines of the given splits and steps. It skips any line that a kill has cut short."""
    if not path.is_file():
        return []
    kept = []
    for text in path.read_bytes().splitlines():
        with suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            if (line["split"], line["step"]) in steps:
                kept.append(line)
    return kept


def _json_line(line: dict[str, Any]) -> str:
    return json.dumps(line, allow_nan=False) + "\n"
