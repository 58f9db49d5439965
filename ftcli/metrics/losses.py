"""Sums a term's loss and metrics over groups of rows, so that they can be resampled."""

from dataclasses import replace

import numpy as np

from ftcli.errors import RunError
from ftcli.metrics.intervals import Tally
from ftcli.observer import Observer
from ftcli.training.runner import ModelRunner
from ftcli.training.terms import evaluate_term
from ftcli.training.trainer import Term

_GROUPS = 100  # a group's rows share forward passes
_NOT_OF_ROWS = ("kl", "sample_length", "cut_off", "entropy")  # one value for the whole evaluation


def random_groups(rows: int) -> list[list[int]]:
    """Splits the numbers below `rows` into at most 100 random groups, which are the same on every call."""
    return [group.tolist() for group in np.array_split(np.random.RandomState(0).permutation(rows), min(_GROUPS, rows))]


def tally_of(term: Term, runner: ModelRunner, what: str, observer: Observer) -> Tally:
    """Evaluates a loss term on each of `random_groups`, and returns the groups' sums. `what` labels the progress."""

    def report(means: dict[str, float]) -> dict[str, float]:
        metrics = term.objective.report(means, training=False)
        return {name: value for name, value in metrics.items() if name not in _NOT_OF_ROWS}

    grouped = [[term.examples[row] for row in group] for group in random_groups(len(term.examples))]
    sums = []
    for number, examples in enumerate(grouped):
        observer.progress(what, sum(map(len, grouped[:number])), number / len(grouped))
        totals = evaluate_term(runner, replace(term, examples=examples))
        if totals.non_finite:
            raise RunError(f"The loss is not finite on {totals.non_finite[0]}, or a row near it.\n  Look at the row.")
        sums.append({name: value for (_, name), value in totals.sums.items()})
    observer.progress_done()
    return Tally(sums, list(map(term.objective.count, grouped)), report)
