"""A term's loss and metrics, summed over groups of rows so that they can be resampled."""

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
    """The same for every model."""
    return [group.tolist() for group in np.array_split(np.random.RandomState(0).permutation(rows), min(_GROUPS, rows))]


def tally_of(term: Term, runner: ModelRunner, what: str, observer: Observer) -> Tally:
    """The term's sums for each of `random_groups`. `what` is shown as progress."""

    def report(means: dict[str, float]) -> dict[str, float]:
        return {k: v for k, v in term.objective.report(means, training=False).items() if k not in _NOT_OF_ROWS}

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
