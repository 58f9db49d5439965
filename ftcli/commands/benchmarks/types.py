"""Defines what is asked of the benchmarks, and what they return. It needs neither torch nor the harness."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

Item = dict[str, Any]  # as the harness logs it under one filter: its `doc`, `arguments`, `resps` and metrics


class BenchmarkRequest(NamedTuple):
    """Says which benchmarks to run, and how. Every model is asked in the same way."""

    names: Sequence[str]  # the harness's tasks, groups or tags; task files; or folders of them. Commas part several
    shots: int | None = None  # None for each task's own number
    limit: int | None = None  # the first items of each task
    chat_template: bool = False


class Estimate(TypedDict):
    """Holds a value and its 95% confidence interval. The ends are None if the metric cannot be resampled."""

    value: float
    low: float | None
    high: float | None


class MetricScores(TypedDict):
    """Holds one metric of a benchmark, by the models' names. A model for which it is not a number is left out."""

    higher_is_better: bool | None
    values: dict[str, Estimate]
    changes: dict[str, Estimate]  # the first model's value, minus that of each other model


class BenchmarkScores(TypedDict):
    """Holds the scores of one task, or of a group of tasks."""

    version: str | None
    shots: int | None  # None for a group whose tasks differ
    members: list[str]  # of a group: its tasks and groups
    items: int
    all_items: int  # without a limit
    items_digest: str  # of the items' contents and right answers
    metrics: dict[str, MetricScores]  # named `metric`, or `metric/filter` where the task filters the answers
    trained_items: dict[str, int | None]  # by tuned model: the items in its training data; None if that is not checked
    unchecked_items: int  # too short to be looked for there


class Benchmarked(TypedDict):
    """Holds the result of the benchmarks."""

    harness_version: str
    models: list[str]  # the first is compared with each of the others
    chat_template: bool
    limit: int | None
    benchmarks: dict[str, BenchmarkScores]  # each group comes before its members
    predictions: NotRequired[str | None]  # the file with a row for each item
