"""Turns what the harness found for each model into scores with paired intervals, and a row for each item."""

import hashlib
import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.metrics import mean

from ftcli.commands.benchmarks.contamination import Contamination
from ftcli.commands.benchmarks.harness import Outcome
from ftcli.commands.benchmarks.resampling import Resampled, resample_group, resample_task
from ftcli.commands.benchmarks.suite import Suite
from ftcli.commands.benchmarks.types import Benchmarked, BenchmarkRequest, BenchmarkScores, Item, MetricScores
from ftcli.errors import listing
from ftcli.observer import Observer

Key = tuple[str, str]  # a metric, and the filter that the answers went through
Metrics = dict[Key, Resampled]
_NO_FILTER = "none"
_NO_VERSION = (None, "Yaml", "N/A")  # as the harness writes that


def summarise(
    request: BenchmarkRequest,
    suite: Suite,
    outcomes: Mapping[str, Outcome],
    contamination: Contamination,
    observer: Observer,
) -> Benchmarked:
    """Returns the scores of every task and group. `outcomes` has the models by name, with the subject first."""
    by_model = {model: _resample(suite, outcome, model, observer) for model, outcome in outcomes.items()}
    benchmarks = {}
    for name in suite.in_order():
        benchmarks[name] = _described(suite, name, next(iter(outcomes.values())), contamination)
        benchmarks[name]["metrics"] = _compared(suite, name, {model: found[name] for model, found in by_model.items()})
    return {
        "harness_version": lm_eval.__version__,
        "models": list(outcomes),
        "chat_template": request.chat_template,
        "limit": request.limit,
        "benchmarks": benchmarks,
    }


def _resample(suite: Suite, outcome: Outcome, model: str, observer: Observer) -> dict[str, Metrics]:
    """Returns a model's metrics by task and group. It warns of any that is not a number, or has no interval."""
    found: dict[str, Metrics] = {}
    not_numbers = []
    names = [*suite.tasks, *suite.groups]
    for number, name in enumerate(names):
        observer.progress(f"Resampling the scores of {model}", 0, number / len(names))
        found[name] = {}
        for key, value in _aggregates(outcome, name).items():
            if not (isinstance(value, Real) and math.isfinite(value)):
                not_numbers.append(f"{_label(key)} of {name}")
            elif name in suite.groups:
                found[name][key] = _of_group(suite, outcome, name, key, float(value), found)
            else:
                metric, filter_name = key
                units = [_entries(item).get(metric) for item in outcome.items[name][filter_name]]
                aggregate = suite.tasks[name].aggregation().get(metric, mean)
                found[name][key] = resample_task(name, float(value), units, aggregate)
    observer.progress_done()
    if not_numbers:
        observer.warn(f"For {model}, {listing(not_numbers, 3)} is not a finite number, and is left out")
    alone = [f"{_label(key)} of {name}" for name in found for key in found[name] if found[name][key].resamples is None]
    if alone:
        observer.warn(f"For {model}, {listing(alone, 3)} has no interval: it is too slow to resample, or cannot be")
    return found


def _aggregates(outcome: Outcome, name: str) -> dict[Key, Any]:
    """Returns the harness's value of each metric of a task or group, without its other entries."""
    parted = {tuple(key.split(",", 1)): value for key, value in outcome.aggregates[name].items() if "," in key}
    return {(key[0], key[1]): value for key, value in parted.items() if not key[0].endswith("_stderr")}


def _entries(item: Item) -> dict[str, Any]:
    """Returns what an item gives to each metric: a number, or what an aggregate such as BLEU is computed from."""
    return {metric: item[metric] for metric in item["metrics"]}


def _of_group(
    suite: Suite, outcome: Outcome, name: str, key: Key, value: float, by_task: Mapping[str, Metrics]
) -> Resampled:
    """Resamples a group's metric. The group's file says whether its tasks count equally, or by their sizes."""
    metric, filter_name = key
    is_by_size = True
    for entry in suite.groups[name].aggregate_metric_list:
        if entry.metric == metric and filter_name in (entry.filter_list or [filter_name]):
            is_by_size = entry.weight_by_size
    tasks = [task for task in suite.tasks_in(name) if key in by_task[task]]
    weights = [outcome.aggregates[task]["sample_len"] if is_by_size else 1 for task in tasks]
    return resample_group(value, [by_task[task][key] for task in tasks], weights)


def _label(key: Key) -> str:
    metric, filter_name = key
    return metric if filter_name == _NO_FILTER else f"{metric}/{filter_name}"


def _compared(suite: Suite, name: str, by_model: Mapping[str, Metrics]) -> dict[str, MetricScores]:
    """Returns each metric of a task or group for every model, with the first model's lead over each of the others."""
    subject = next(iter(by_model))
    compared: dict[str, MetricScores] = {}
    for key in dict.fromkeys(key for metrics in by_model.values() for key in metrics):
        found = {model: metrics[key] for model, metrics in by_model.items() if key in metrics}
        others = [model for model in found if model != subject and subject in found]
        directions = {suite.tasks[task].higher_is_better().get(key[0]) for task in suite.tasks_in(name)} - {None}
        compared[_label(key)] = {
            "higher_is_better": directions.pop() if len(directions) == 1 else None,
            "values": {model: resampled.estimate() for model, resampled in found.items()},
            "changes": {model: found[subject].change_from(found[model]) for model in others},
        }
    return compared


def _described(suite: Suite, name: str, outcome: Outcome, contamination: Contamination) -> BenchmarkScores:
    """Returns all of a task's or group's entry but its metrics."""
    tasks = suite.tasks_in(name)
    items = {(task, item["doc_id"]): item for task in tasks for item in outcome.items_of(task)}
    contents = "".join(item["doc_hash"] + item["target_hash"] for item in items.values())
    shots = {suite.tasks[task].get_config("num_fewshot") for task in tasks}
    version = suite.groups[name].version if name in suite.groups else suite.tasks[name].VERSION
    trained = contamination.trained
    return {
        "version": None if version in _NO_VERSION else str(version),
        "shots": shots.pop() if len(shots) == 1 else None,
        "members": suite.members(name),
        "items": len(items),
        "all_items": sum(outcome.sizes[task] for task in tasks),
        "items_digest": hashlib.sha256(contents.encode()).hexdigest(),
        "metrics": {},
        "trained_items": {
            model: None if found is None else len(found & items.keys()) for model, found in trained.items()
        },
        "unchecked_items": len(contamination.unchecked & items.keys()),
    }


def item_rows(outcomes: Mapping[str, Outcome], contamination: Contamination) -> list[dict[str, Any]]:
    """Returns a row for each item: what it asks, and each model's answer and scores under that model's name."""
    subject = next(iter(outcomes.values()))
    rows = []
    for task in subject.items:
        for index, item in enumerate(subject.items_of(task)):
            asked = _asked(item)
            row = {"benchmark": task, "item": item["doc_id"], **asked, "reference": item["target"]}
            for model, outcome in outcomes.items():
                by_filter = {name: items[index] for name, items in outcome.items[task].items()}
                own = _asked(outcome.items_of(task)[index])
                columns = {name: value for name, value in own.items() if value != asked.get(name)}
                columns |= _answered(by_filter)
                trained = contamination.trained.get(model)
                if trained is not None and (task, item["doc_id"]) not in contamination.unchecked:
                    columns["was_trained_on"] = (task, item["doc_id"]) in trained
                row |= {f"{model}_{name}": value for name, value in columns.items()}
            rows.append(json.loads(json.dumps(row, default=_plain, skipkeys=True), parse_constant=lambda _: None))
    return rows


def _asked(item: Item) -> dict[str, Any]:
    """Returns an item's prompt, or its prompts if they differ, and any continuations that are scored."""
    prompts = [arguments[0] for arguments in item["arguments"]]
    choices = [text for arguments in item["arguments"] for text in arguments[1:2] if isinstance(text, str)]
    asked: dict[str, Any] = {"prompt": prompts[0] if len(set(prompts)) == 1 else prompts}
    if choices:
        asked["choices"] = choices
    return asked


def _answered(by_filter: Mapping[str, Item]) -> dict[str, Any]:
    """Returns a model's answer or log-probabilities for an item, and its scores under each filter."""
    responses = [response for repeats in next(iter(by_filter.values()))["resps"] for response in repeats]
    is_text = isinstance(responses[0], str)
    columns: dict[str, Any] = {}
    if is_text:
        columns["answer"] = responses[0] if len(responses) == 1 else responses
    else:
        columns["log_probs"] = [response[0] if isinstance(response, tuple) else response for response in responses]
    for name, item in by_filter.items():
        if is_text and name != _NO_FILTER:
            columns[f"answer/{name}"] = item["filtered_resps"][0]
        columns |= {_label((metric, name)): entry for metric, entry in _entries(item).items()}
    return columns


def _plain(value: Any) -> Any:
    """Returns a value that JSON has no form for as one that it has."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
