"""Loads the benchmarks' tasks with their data, and sets their shots. What cannot be run is refused here."""

import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from ftcli.commands.benchmarks.answering import answer_settings
from ftcli.commands.benchmarks.catalogue import Catalogue, require_runnable
from ftcli.commands.benchmarks.types import BenchmarkRequest
from ftcli.data.sources.hub import explain_hub_error
from ftcli.errors import FtcliError, InputError, causes, did_you_mean, first_line, listing
from ftcli.observer import Observer
from ftcli.recipe.data import Source

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")  # as a `dataset_path`, for the files in `data_files`


class Suite(NamedTuple):
    """Holds the harness's Task and Group objects, by name."""

    tasks: dict[str, Any]
    groups: dict[str, Any]
    roots: list[str]  # those that are in no group, in the order in which they were asked for

    def members(self, name: str) -> list[str]:
        """Returns the tasks and groups that are directly in a group. A task has none."""
        return list(self.groups[name].child_names) if name in self.groups else []

    def tasks_in(self, name: str) -> list[str]:
        """Returns a group's tasks at any depth, or the task of that name alone."""
        if name in self.groups:
            return [task.task_name for task in self.groups[name].get_all_tasks()]
        return [name]

    def in_order(self) -> list[str]:
        """Returns every name, with each group before its members."""

        def walk(name: str) -> Iterator[str]:
            yield name
            for member in self.members(name):
                yield from walk(member)

        return list(dict.fromkeys(name for root in self.roots for name in walk(root)))


def load_suite(request: BenchmarkRequest, observer: Observer) -> Suite:
    """Returns the request's tasks, ready to be run. It downloads any data that is not in the cache."""
    catalogue = Catalogue(observer)
    suite = Suite({}, {}, [])
    asked_by: dict[str, str] = {}
    for name in catalogue.find(request.names):
        try:
            loaded = catalogue.manager.load([name])
        except Exception as error:  # a task is a program, and can fail in any way
            raise _explain(name, error) from error
        if not loaded["tasks"]:
            raise InputError(f"--benchmark: the group {name} has no task.\n  List some under its `task` key.")
        for task in loaded["tasks"]:
            if asked_by.setdefault(task, name) != name:
                raise InputError(f"--benchmark: both {asked_by[task]} and {name} run {task}.\n  Give one of them.")
        suite.tasks.update(loaded["tasks"])
        suite.groups.update(loaded["groups"])
        suite.roots.extend([name] if name in suite.groups else loaded["tasks"])
    for name, task in suite.tasks.items():
        # A task that is written as a class says these only now.
        require_runnable(name, getattr(task, "UNSAFE_CODE", False), getattr(task, "MULTIMODAL", False))
        if task.OUTPUT_TYPE == "generate_until":
            answer_settings(name, task.get_config("generation_kwargs") or {})
        if name in catalogue.local:
            _require_right_answers(name, task)
    _set_shots(suite, request.shots, observer)
    return suite


def _require_right_answers(name: str, task: Any) -> None:
    """Raises if a task of the user's has no right answer for an item, which the harness would score as wrong."""
    target = task.get_config("doc_to_target")
    columns = list(task.eval_docs[0])
    if isinstance(target, str) and target.isidentifier() and target not in columns:
        fix = did_you_mean(target, columns) or f"It has {listing(columns)}."
        cause = f"--benchmark: the doc_to_target of {name} is {target}, and its data has no such column."
        raise InputError(f"{cause}\n  {fix} For that text itself, write \"{{{{'{target}'}}}}\".")
    if task.OUTPUT_TYPE != "multiple_choice" or task.multiple_input or task.multiple_target:
        return
    for number, doc in enumerate(task.eval_docs):
        right, choices = task.doc_to_target(doc), task.doc_to_choice(doc)
        if right not in (range(len(choices)) if isinstance(right, int) else choices):
            cause = f"--benchmark: the right answer of item {number} of {name} is {right!r}, which is not a choice."
            raise InputError(f"{cause}\n  Give its text, or its number among the {len(choices)}, counted from 0.")


def _set_shots(suite: Suite, shots: int | None, observer: Observer) -> None:
    """Gives each task its number of shots. As in the harness, one whose file says 0 keeps that."""
    without_shots = []
    for name, task in suite.tasks.items():
        own = task.get_config("num_fewshot")
        count = (own or 0) if shots is None else shots
        if count and (own == 0 or task.OUTPUT_TYPE == "loglikelihood_rolling"):
            without_shots.append(name)
            count = 0
        if count and hasattr(task, "sampler") and count > len(task.sampler.df):
            cause = f"--shots: {name} has only {len(task.sampler.df):,} examples to show, and not {count:,}."
            raise InputError(f"{cause}\n  Ask for fewer.")
        if count and _draws_from_its_items(task):
            observer.warn(f"{name} draws its shots from the items that it scores, so an item may see its own answer")
        task.set_config("num_fewshot", count)
    if without_shots:
        observer.warn(f"--shots does not apply to {listing(without_shots, 3)}, which the harness always runs zero-shot")


def _draws_from_its_items(task: Any) -> bool:
    """Returns whether the harness takes a task's shots from the scored split, without leaving out the item itself."""
    options = getattr(task, "fewshot_cfg", None)
    if options is None or options.samples is not None:
        return False
    config = task.config
    scored = config.test_split or config.validation_split
    drawn_from = options.split or config.training_split or config.validation_split or config.test_split
    return bool(drawn_from == scored and options.split != config.test_split)


def _explain(name: str, error: Exception) -> FtcliError:
    """Returns the short error for a task that failed to load."""
    missing = next((link for link in causes(error) if isinstance(link, ImportError)), None)
    if missing:
        fix = "Install it. The harness has an extra for some tasks, as in pip install 'lm_eval[ifeval]'."
        return InputError(f"--benchmark: {name} needs a module that is missing: {first_line(missing)}\n  {fix}")
    dataset = _dataset_behind(error)
    if dataset in _FILE_READERS:
        fix = "Check its data_files. A relative path starts at the current folder, and not at the task's file."
        return InputError(f"--benchmark: the data of {name} cannot be read: {first_line(causes(error)[-1])}\n  {fix}")
    if dataset:
        explained = explain_hub_error(Source.model_construct(path=dataset), error)
        kind = InputError if isinstance(explained, InputError) else type(explained)
        return kind(f"--benchmark: the data of {name} cannot be fetched: {explained}")
    cause = f"--benchmark: {name} cannot be loaded: {type(error).__name__}: {first_line(error)}"
    return InputError(f"{cause}\n  Check the task's file. Run with --debug to see where.")


def _dataset_behind(error: Exception) -> str | None:
    """Returns the data set that `datasets` was loading when it raised, or None if the error came from elsewhere."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "load_dataset" and frame.f_globals["__name__"] == "datasets.load":
            return str(frame.f_locals["path"] or "") or None
    return None
