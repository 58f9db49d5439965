"""A sweep's folder: sweep.json, which says what is swept and how each trial has ended, and a run for each trial."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from ftcli.disk.kinds import Fingerprint, Kind
from ftcli.disk.manifest import Manifest, in_the_way, manifest_of, read_manifest
from ftcli.disk.migrate import require_readable
from ftcli.errors import InputError
from ftcli.results import TrialResult

FORMAT_VERSION = 1
STATE = "sweep.json"
BEST = "best.yaml"


class SweepState(BaseModel):
    """The fields of sweep.json."""

    format_version: int = FORMAT_VERSION
    varied: dict[str, Any]
    searched_by: str | None  # the metric that Optuna's trials were chosen by; None for a grid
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
        return self.path / f"trial-{number}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other sweeps."""
        if (manifest := read_manifest(self.path)) and manifest.kind != Kind.SWEEP:
            raise InputError(f"--output: {self.path} holds a {manifest.kind} of ftcli's.\n  Choose another folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=1).acquire()
        except Timeout as error:
            raise InputError(f"Another sweep is using {self.path}.\n  Stop it, or give another --output.") from error
        except OSError as error:
            raise InputError(f"--output: cannot write in {self.path}: {error.strerror}.\n  Choose another.") from error
        with lock:
            yield

    def resumed(self, new: SweepState) -> SweepState:
        """The sweep that is here, if it is the same one; or else `new`."""
        if not (self.state).exists():
            return new
        try:
            old = SweepState.model_validate_json((self.state).read_bytes())
        except ValidationError as error:
            raise InputError(f"{self.state} is not a sweep's, or is damaged.\n  Give another --output.") from error
        require_readable(self.path, old.format_version, FORMAT_VERSION)
        is_grid = old.searched_by is None
        if old.searched_by != new.searched_by or (
            list(old.varied) != list(new.varied) if is_grid else old.varied != new.varied
        ):
            cause = f"{self.path} holds another sweep, of {', '.join(old.varied)}."
            raise InputError(f"{cause}\n  Give the same keys to resume it, or another folder with --output.")
        return old.model_copy(update={"varied": new.varied})

    def save(self, state: SweepState, trials: list[TrialResult]) -> None:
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
