"""Copies a run's metrics to TensorBoard, Weights & Biases and MLflow.

Each tracker works in a separate thread, so a failure or a hang costs a warning and nothing else. Servers, keys
and projects are set as each client expects, in its environment variables.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import Manifest, manifest_of
from ftcli.errors import first_line
from ftcli.recipe.load import flattened
from ftcli.recipe.privacy import without_row_values
from ftcli.recipe.schema import Recipe, Tracker
from ftcli.runs.folder import RunFolder

Line = dict[str, Any]
Log = Callable[[int, dict[str, float]], None]
PATIENCE = 30  # seconds to wait at the end for what has not been sent


@dataclass(frozen=True)
class _Target:
    """What a tracker needs to know of the run."""

    folder: Path  # the tracker's, within the run's
    name: str  # the run's
    recipe: dict[str, Any]

    def manifest(self) -> Manifest:
        self.folder.mkdir(parents=True, exist_ok=True)
        return manifest_of(self.folder, Kind.TRACKER)

    def run_id(self, new: Callable[[], str]) -> tuple[str, bool]:
        """Returns the tracker's id for this run, and whether it is new. `new` makes an id, which is then stored."""
        path = self.folder / "id"
        is_new = not path.is_file()
        if is_new:
            self.manifest().write("id", new())
        return path.read_text(encoding="utf-8"), is_new


# Yields the function that logs a step, and whether the tracker also needs the steps before a resume.
_Session = Iterator[tuple[Log, bool]]


@contextmanager
def _tensorboard(target: _Target) -> _Session:
    from torch.utils.tensorboard import SummaryWriter

    manifest = target.manifest()
    suffix = f".{secrets.token_hex(4)}"
    manifest.remove(*manifest.files)  # they may hold steps after the checkpoint
    with SummaryWriter(target.folder, flush_secs=10, filename_suffix=suffix) as writer:
        names = [path.name for path in target.folder.glob(f"events.*{suffix}")]
        manifest.claim(*names)

        def log(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log, True
    manifest.seal(*names)


@contextmanager
def _wandb(target: _Target) -> _Session:
    import wandb

    run_id, is_new = target.run_id(lambda: secrets.token_hex(8))
    settings = wandb.Settings(console="off", login_timeout=1)  # it must not take over the terminal, or ask for a key
    options: dict[str, Any] = {"name": target.name, "config": target.recipe, "id": run_id, "resume": "allow"}
    with wandb.init(dir=target.folder, settings=settings, reinit="create_new", **options) as run:
        run.define_metric("*", step_metric="step")  # its built-in step cannot go back to a checkpoint's
        yield lambda step, values: run.log({"step": step, **values}), is_new


@contextmanager
def _mlflow(target: _Target) -> _Session:
    import mlflow

    def create() -> str:
        with mlflow.start_run(run_name=target.name) as run:
            mlflow.log_params(target.recipe)
            return str(run.info.run_id)

    run_id, is_new = target.run_id(create)
    with mlflow.start_run(run_id):
        yield lambda step, values: mlflow.log_metrics(values, step), is_new


_SESSIONS: dict[Tracker, Callable[[_Target], AbstractContextManager[tuple[Log, bool]]]] = {
    Tracker.TENSORBOARD: _tensorboard,
    Tracker.WANDB: _wandb,
    Tracker.MLFLOW: _mlflow,
}


@dataclass
class Trackers:
    """Sends metrics to each tracker from a thread of its own, so that none can hold training up."""

    recipe: Recipe | None  # None on every rank but the first
    folder: RunFolder
    warn: Callable[[str], None]
    _workers: dict[threading.Thread, SimpleQueue[Line | None]] = field(default_factory=dict)

    def begin(self, history: list[Line]) -> None:
        """Starts each tracker's thread. `history` has the lines that were logged before the run was resumed."""
        if not self.recipe:
            return
        for name in dict.fromkeys(self.recipe.trackers):
            queue = SimpleQueue[Line | None]()
            worker = threading.Thread(target=self._serve, args=(name, list(history), queue), name=name, daemon=True)
            self._workers[worker] = queue
            worker.start()

    def log(self, line: Line | None) -> None:
        """Queues a line of metrics for each tracker. None tells them that the run has ended."""
        for worker, queue in self._workers.items():
            if worker.is_alive():
                queue.put(line)

    def _serve(self, name: Tracker, history: list[Line], queue: SimpleQueue[Line | None]) -> None:
        assert self.recipe is not None
        target = _Target(self.folder.trackers / name, self.folder.path.name, flattened(without_row_values(self.recipe)))
        try:
            with _SESSIONS[name](target) as (log, needs_history):
                backlog = history if needs_history else []
                for line in chain(backlog, iter(queue.get, None)):
                    values = {f"{line['split']}/{key}": line[key] for key in line if key not in ("split", "step")}
                    log(line["step"], values)
        except Exception as error:  # a client may fail in any way
            self.warn(f"The tracker {name} failed, and the run goes on without it: {first_line(error)}")

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, *_: object) -> None:
        self.log(None)
        deadline = time.monotonic() + PATIENCE
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))
            if worker.is_alive():
                self.warn(f"The tracker {worker.name} has not received every metric; metrics.jsonl has them all")
