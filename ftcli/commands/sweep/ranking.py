"""Ranks a sweep's finished trials on the same rows, and says which differences from the best are within the noise."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.build.data import prepare
from ftcli.commands.evaluate.eval_set import EvalSet, build_eval_sets
from ftcli.commands.evaluate.evaluation import records_of
from ftcli.commands.evaluate.heads import assess
from ftcli.commands.evaluate.measuring import build_measurers, comparable
from ftcli.commands.model_source import open_model
from ftcli.commands.saved_run import open_saved_run
from ftcli.data.inputs import scoring_files
from ftcli.disk.fingerprint import files_fingerprint, value_digest, weights_digest
from ftcli.disk.kinds import Fingerprint
from ftcli.errors import InputError
from ftcli.metrics.intervals import Scores, compare_scores
from ftcli.observer import Observer
from ftcli.recipe.evaluation import FAMILY_OF, LOWER_IS_BETTER, BuiltIn, Evaluation, metric_name
from ftcli.recipe.locations import relocated
from ftcli.recipe.schema import Recipe
from ftcli.results import TrialResult
from ftcli.runs.folder import open_run

# Their files count by contents, so that a sweep can move.
_PLACES_OF_METRICS: Any = {"metrics": {"__all__": {"function": True, "data": {"path"}}}, "corpus": {"path"}}


def require_rows_to_rank_on(recipes: Sequence[Recipe], observer: Observer) -> None:
    """Raises, before anything trains, if other trials would train on half of the first trial's evaluation rows."""
    first, *others = {recipe.data.model_dump_json(): recipe for recipe in recipes}.values()
    if not others:
        return
    try:
        _, data = prepare(first, observer)
    except InputError:  # that trial will fail, and say why
        return
    rows = data.eval
    assert rows is not None
    trained = np.zeros_like(rows.used)
    for other in others:
        with suppress(InputError):
            _, data = prepare(other, observer)
            trained |= rows.overlap(data.preview)
    if trained.sum() >= len(rows) / 2:
        cause = f"Other trials would train on {trained.sum():,} of the first trial's {len(rows):,} evaluation rows."
        raise InputError(f"{cause}\n  Give data.eval a file, so that every trial keeps the same rows out.")


def ranking_fingerprint(trials: list[TrialResult], metric: str, options: Evaluation, home: Path) -> Fingerprint:
    """Returns what a ranking depends on: the metric with its options and files, and each trial's model and data."""
    options = _only(options, metric)
    fingerprint = {"metric": value_digest([metric, options.model_dump(mode="json", exclude=_PLACES_OF_METRICS)])}
    for trial in trials:
        folder, state = open_run(Path(trial["run"]))
        recipe = relocated(state.identity.recipe, folder.path).model_copy(update={"evaluation": options})
        fingerprint[f"trial {trial['number']}"] = value_digest([weights_digest(folder.model), state.fingerprints])
        fingerprint |= files_fingerprint(filter(Path.is_file, scoring_files(recipe)), home)
    return fingerprint


def rank(trials: list[TrialResult], metric: str, options: Evaluation, observer: Observer) -> None:
    """Scores every trial on the same rows, and writes into it its value and its paired difference from the best."""
    models = [open_model(open_saved_run(Path(trial["run"]), warn=observer.warn)) for trial in trials]
    options = _only(options, metric)
    sets = build_eval_sets(models, None, options, None, observer)
    if len(sets) > 1 and any(eval_set.trained_rows is None for eval_set in sets):
        cause = "A trial streamed its data, and did not keep the first trial's evaluation rows out of it."
        raise InputError(f"{cause}\n  Give every trial the same data.eval and templates, in another --output.")
    measure = _measure_heads if models[0].stored.has_head else _measure_answers
    measured, records = measure(sets, [f"trial {trial['number']}" for trial in trials], options, observer)
    scores = [comparable(*of_trial, sets[0], lambda text: None) for of_trial in zip(measured, sets, strict=True)]
    by_trial = [trial_scores.values() for trial_scores in scores]
    if not all(metric in metrics for metrics in by_trial):
        cause = f"--metric: {metric} does not mean the same in every trial, as their tokens or their losses differ."
        raise InputError(f"{cause}\n  Run the same command with a metric of the answers, such as exact_match.")
    values = [metrics[metric] for metrics in by_trial]
    best_value = min(values) if metric in LOWER_IS_BETTER else max(values)
    best = scores[values.index(best_value)]
    for trial, trial_scores in zip(trials, scores, strict=True):
        compared = compare_scores(best, trial_scores, records)[metric]
        change = compared["change"]
        trial["value"] = compared["tuned"]
        trial["from_best"] = change
        trial["within_noise"] = change["low"] <= 0 <= change["high"]


def _measure_answers(
    sets: list[EvalSet], names: list[str], options: Evaluation, observer: Observer
) -> tuple[list[Scores], Sequence[Hashable]]:
    """Returns each trial's scores, and the units that they are resampled by."""
    with ExitStack() as closing:
        measurers, _ = build_measurers(sets, options, {}, closing, observer)
        scores = []
        for name, measurer in zip(names, measurers, strict=True):
            measurement = measurer.measure(measurer.eval_set.model, name)
            scores.append(measurement.scores | measurer.task.judged(measurement.responses))
    return scores, records_of(measurers[0].task)


def _measure_heads(
    sets: list[EvalSet], names: list[str], options: Evaluation, observer: Observer
) -> tuple[list[Scores], Sequence[Hashable]]:
    """Does what `_measure_answers` does, for trials that write no text."""
    named = zip(sets, names, strict=True)
    found = [assess(eval_set, eval_set.model, name, options.corpus, observer) for eval_set, name in named]
    return [assessment.scores for assessment in found], range(len(found[0].items))


def _only(options: Evaluation, metric: str) -> Evaluation:
    """Returns the options without any other metric, so that nothing is generated for a ranking by loss."""
    if metric in FAMILY_OF:
        return options.model_copy(update={"metrics": [BuiltIn(type=metric)]})
    kept = [spec for spec in options.metrics if metric_name(spec) == metric]
    if kept:
        return options.model_copy(update={"metrics": kept})
    return options.model_copy(update={"metrics": [], "choices": None})
