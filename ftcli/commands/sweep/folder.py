"""Keeps a sweep's folder: sweep.json, which says what is swept and how each trial ended, and a run for each trial."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ftcli.disk.kinds import Fingerprint, Kind
from ftcli.disk.manifest import Manifest, in_the_way, manifest_of, read_manifest
from ftcli.disk.migrate import require_readable
from ftcli.disk.staging import acquire_lock
from ftcli.errors import InputError
from ftcli.results import TrialResult

FORMAT_VERSION = 1
STATE = "sweep.json"
BEST = "best.yaml"


class SweepState(BaseModel):
    """These are the fields of sweep.json."""

    format_version: int = FORMAT_VERSION
    varied: dict[str, Any]
    searched_by: str | None  # the metric that Optuna's trials were chosen by; None for a grid
    has_constant_default_rates: bool = True  # as the releases before this field had; see migrate.default_rate
    trials: list[dict[str, Any]] = []
    ranked_by: str | None = None  # the metric of the trials' values
    ranked_from: Fingerprint = {}  # what those values were computed from


class SweepFolder:
    """Reads and writes the sweep's own files. Each trial's run looks after itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / STATE
        self.best = path / BEST
        self.report = path / "report.html"

    def run(self, number: int) -> Path:
        """Returns the run folder of the trial with this number."""
        return self.path / f"trial-{number}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, and raises if another sweep is using it or it holds something else of ftcli's."""
        manifest = read_manifest(self.path)
        if manifest and manifest.kind != Kind.SWEEP:
            raise InputError(f"--output: {self.path} holds a {manifest.kind} of ftcli's.\n  Choose another folder.")
        refusal = f"Another sweep is using {self.path}.\n  Stop it, or give another --output."
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = acquire_lock(self.path / ".lock", 1, refusal)
        except OSError as error:
            raise InputError(f"--output: cannot write in {self.path}: {error.strerror}.\n  Choose another.") from error
        with lock:
            yield

    def resumed(self, new: SweepState) -> SweepState:
        """Returns the state of the sweep in this folder, or `new` if there is none. Raises if it is another sweep."""
        if not self.state.exists():
            return new
        try:
            old = SweepState.model_validate_json(self.state.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{self.state} is not a sweep's state file, or is damaged.\n  Give another --output."
            ) from error
        require_readable(self.path, old.format_version, FORMAT_VERSION)
        is_same_space = old.varied == new.varied
        if old.searched_by is None:  # a grid may get other values for its keys
            is_same_space = list(old.varied) == list(new.varied)
        if old.searched_by != new.searched_by or not is_same_space:
            cause = f"{self.path} holds another sweep, of {', '.join(old.varied)}."
            raise InputError(f"{cause}\n  Give the same keys to resume it, or another folder with --output.")
        return old.model_copy(update={"varied": new.varied})

    def save(self, state: SweepState, trials: list[TrialResult]) -> None:
        """Puts the trials in `state`, and writes that to sweep.json."""
        state.trials = list(map(dict, trials))
        self.write(STATE, json.dumps(state.model_dump(), indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        """Writes one of the sweep's files, and lists it in the manifest."""
        self._make_way(name).write(name, text)

    def log(self, number: int) -> Path:
        """Returns the file for what a trial prints, and lists it in the manifest."""
        name = f"trial-{number}.log"
        self._make_way(name).claim(name)
        return self.path / name

    def _make_way(self, name: str) -> Manifest:
        """Sets aside a file of this name that is not as ftcli wrote it, and returns the manifest."""
        manifest = manifest_of(self.path, Kind.SWEEP)
        if not manifest.is_free(name):
            if name == STATE:
                raise in_the_way(self.path, [name])
            manifest.set_aside(name)
        return manifest
