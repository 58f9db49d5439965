"""Ranks a sweep's finished trials on the same rows, and says which differences from the best are within the noise."""

from contextlib import ExitStack
from pathlib import Path

from ftcli.commands.evaluate.eval_set import build_eval_sets
from ftcli.commands.evaluate.evaluation import records_of
from ftcli.commands.evaluate.measuring import build_measurers, comparable
from ftcli.commands.trained import open_model, open_stored
from ftcli.errors import InputError
from ftcli.metrics.intervals import compare_scores
from ftcli.observer import Observer
from ftcli.recipe.evaluation import FAMILY_OF, LOWER_IS_BETTER, BuiltIn, Evaluation, metric_name
from ftcli.results import TrialResult


def rank(trials: list[TrialResult], metric: str, observer: Observer) -> None:
    """Gives each trial its value of the metric, and its paired difference from the best."""
    models = [open_model(open_stored(Path(trial["run"]), warn=observer.warn)) for trial in trials]
    sets = build_eval_sets(models, None, None, observer)
    with ExitStack() as closing:
        measurers, _ = build_measurers(sets, _only(models[0].recipe.evaluation, metric), {}, closing, observer)
        scores = []
        for trial, measurer, own in zip(trials, measurers, sets, strict=True):
            measurement = measurer.measure(own.model, f"trial {trial['number']}")
            measured = measurement.scores | measurer.task.judged(measurement.responses)
            scores.append(comparable(measured, own, sets[0], lambda text: None))
    values = [found[metric] for one in scores if metric in (found := one.values())]
    if len(values) < len(scores):
        cause = f"--metric: {metric} does not mean the same in every trial, as their tokens or their losses differ."
        raise InputError(f"{cause}\n  Run the same command with a metric of the answers, such as exact_match.")
    best = scores[values.index((min if metric in LOWER_IS_BETTER else max)(values))]
    for trial, own_scores in zip(trials, scores, strict=True):
        compared = compare_scores(best, own_scores, records_of(measurers[0].task))[metric]
        change = compared["change"]
        trial["value"] = compared["tuned"]
        trial["from_best"] = change
        trial["within_noise"] = change["low"] <= 0 <= change["high"]


def _only(options: Evaluation, metric: str) -> Evaluation:
    """So that nothing is generated for a ranking by loss."""
    own = [BuiltIn(type=metric)] if metric in FAMILY_OF else [m for m in options.metrics if metric_name(m) == metric]
    return options.model_copy(update={"metrics": own} | ({} if own else {"choices": None}))
