"""A job's side of the scheduler: it names the stage that it has reached, and waits until it may go on.

Both sides signal with empty files in the job's folder, which is the job's working directory.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Any

FIGURES = "figures.json"
SKIPPED = 77  # the exit status of a job that cannot run here
POLL_SECONDS = 0.02


class Stage(StrEnum):
    """The points at which a job's needs change."""

    START = "start"
    LOAD = "load"  # it is about to put weights on the GPU
    TRAIN = "train"  # it is about to take steps
    FIRST_STEP = "first_step"  # it has taken a step
    ALONE = "alone"  # it is about to be timed, so every other job is suspended
    SHARED = "shared"  # it has been timed

    def request(self, folder: Path) -> Path:
        return folder / f"{self}.requested"

    def grant(self, folder: Path) -> Path:
        return folder / f"{self}.granted"


def enter(stage: Stage) -> None:
    """Waits until the scheduler lets this job enter a stage."""
    folder = Path.cwd()
    stage.request(folder).touch()
    while not stage.grant(folder).exists():
        time.sleep(POLL_SECONDS)


@contextmanager
def alone() -> Iterator[None]:
    """Has every other job suspended meanwhile. If this job fails, its exit resumes them."""
    enter(Stage.ALONE)
    yield
    enter(Stage.SHARED)


def save_figures(figures: dict[str, Any]) -> None:
    """Leaves this job's measurements for the scheduler, which keeps them even if the job fails later."""
    Path(FIGURES).write_text(json.dumps(figures))


def skip_without(module: str) -> None:
    """Ends this job as skipped if a module is not installed."""
    if find_spec(module) is None:
        print(f"{module} is not installed")
        sys.exit(SKIPPED)
