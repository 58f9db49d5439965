"""Calls the harness as its own command would, with the same seeds, and passes what it says on to the Observer.

The harness builds the prompts, filters the answers and computes the metrics. Only the model is ours.
"""

import gc
import logging
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import lru_cache
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from lm_eval import utils
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate

from ftcli.commands.benchmarks.harness_model import HarnessModel
from ftcli.commands.benchmarks.suite import Suite, load_suite
from ftcli.commands.benchmarks.types import BenchmarkRequest, Item
from ftcli.commands.model_source import Model
from ftcli.errors import FtcliError, RunError, first_line, full_disk, is_out_of_memory, listing
from ftcli.observer import Observer

_MAX_WARNINGS = 5  # of the harness's; it may have one for every item
_HARMLESS = ("is defined, but", "Custom kwargs can be passed")  # it says these of its own tasks too


class Outcome(NamedTuple):
    """Holds what the harness found for one model."""

    aggregates: dict[str, dict[str, Any]]  # by task or group, and then by "metric,filter"
    items: dict[str, dict[str, list[Item]]]  # by task, and then by filter
    sizes: dict[str, int]  # how many items each task has without a limit

    def items_of(self, task: str) -> list[Item]:
        """Returns a task's items under its first filter. All but the answers and metrics is the same under each."""
        return next(iter(self.items[task].values()))


class _Warnings(logging.Handler):
    """Passes the harness's first few different warnings on to the Observer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(logging.WARNING)
        self._observer = observer
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().strip().partition("\n")[0][:300]
        if text in self._seen or any(words in text for words in _HARMLESS):
            return
        self._seen.add(text)
        if len(self._seen) <= _MAX_WARNINGS:
            self._observer.warn(f"The harness says: {text}")
        elif len(self._seen) == _MAX_WARNINGS + 1:
            self._observer.warn("The harness has more warnings, which are not shown")


class Harness(ExitStack):
    """Sets the harness up for one command, as a context manager. It leaves the process as it found it."""

    def __init__(self, request: BenchmarkRequest, observer: Observer) -> None:
        super().__init__()
        self._request = request
        self._observer = observer
        self._after_loading = _random_states()
        self._digests: dict[str, list[str]] = {}  # of the items that the first model got, by task

    def __enter__(self) -> "Harness":
        self.callback(_set_random_states, _random_states())
        self.enter_context(redirect_stdout(sys.stderr))  # tasks print, and stdout is for the result
        logger = logging.getLogger("lm_eval")
        self.enter_context(patch.object(logger, "handlers", [_Warnings(self._observer)]))
        self.enter_context(patch.object(logger, "propagate", False))
        self.enter_context(patch("lm_eval.api.task.tqdm", self._with_progress))
        self.enter_context(patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False))  # it reports even local files
        # The harness compiles a template each time that it fills one in, for every shot of every item.
        self.enter_context(patch.object(utils.env, "from_string", lru_cache(1024)(utils.env.from_string)))
        return self

    def _with_progress(self, items: Iterable[Any], total: int) -> Iterator[Any]:
        try:
            for number, item in enumerate(items):
                self._observer.progress("Making the prompts", number, number / total)
                yield item
        finally:
            self._observer.progress_done()

    def load_suite(self) -> Suite:
        """Loads the request's tasks with their data."""
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        suite = load_suite(self._request, self._observer)
        self._after_loading = _random_states()
        return suite

    def evaluate(self, suite: Suite, name: str, model: Model) -> Outcome:
        """Loads a model, and runs every task on it. Each model gets the same items, with the same shots."""
        gc.collect()
        harness_model = HarnessModel(model, name, self._observer)
        _set_random_states(self._after_loading)  # some tasks shuffle their choices
        for task in suite.tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        with _explained(list(suite.tasks)):
            found = evaluate(
                lm=harness_model,
                task_dict={"tasks": suite.tasks, "groups": suite.groups},
                limit=self._request.limit,
                bootstrap_iters=0,
                apply_chat_template=self._request.chat_template,
                fewshot_as_multiturn=True,
            )
        items = {task: _by_filter(logged) for task, logged in found["samples"].items()}
        sizes = {task: counts["original"] for task, counts in found["n-samples"].items()}
        outcome = Outcome(found["results"], items, sizes)
        self._require_same_items(outcome)
        return outcome

    def _require_same_items(self, outcome: Outcome) -> None:
        for task in outcome.items:
            digests = [item["doc_hash"] for item in outcome.items_of(task)]
            if self._digests.setdefault(task, digests) != digests:
                cause = f"{task} gave the models different items, so their scores cannot be compared."
                raise RunError(f"{cause}\n  Seed whatever the task draws at random.")


def _by_filter(items: Sequence[Item]) -> dict[str, list[Item]]:
    by_filter: dict[str, list[Item]] = {}
    for item in items:
        by_filter.setdefault(item["filter"], []).append(item)
    return by_filter


def _random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_random_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextmanager
def _explained(tasks: Sequence[str]) -> Iterator[None]:
    """Turns a failure in a task's templates, filters or metrics into an error that names the tasks."""
    try:
        yield
    except FtcliError:
        raise
    except Exception as error:  # a task is a program, and can fail in any way
        if is_out_of_memory(error) or full_disk(error):
            raise
        cause = f"Running {listing(tasks, 3)} failed: {type(error).__name__}: {first_line(error)}"
        raise RunError(f"{cause}\n  Check the task's file. Run with --debug to see where.") from error
