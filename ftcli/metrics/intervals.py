"""How two models' metrics compare on the same rows. Confidence intervals are 95%, from a paired bootstrap."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ftcli.results import Comparison, Interval

_RESAMPLES = 2000
_Z = 1.959964
Values = Sequence[float | None]  # one for each question; None where the metric does not apply


class Tally(NamedTuple):
    """Sums for each unit that is resampled, which is a row or a random group of rows."""

    sums: Sequence[Mapping[str, float]]
    counts: Sequence[float]  # what they are divided by
    report: Callable[[dict[str, float]], dict[str, float]] = dict  # means to metrics

    def values(self) -> dict[str, float]:
        """The metrics over all the units."""
        whole = self.grouped([0] * len(self.counts))
        count = sum(whole.counts)
        return self.report({name: value / count for name, value in whole.sums[0].items()}) if count else {}

    def grouped(self, groups: Sequence[Hashable]) -> "Tally":
        """With the units of each group as one."""
        sums = defaultdict[Hashable, Counter[str]](Counter)
        counts = defaultdict[Hashable, float](float)
        for group, own, count in zip(groups, self.sums, self.counts, strict=True):
            sums[group].update(own)
            counts[group] += count
        return Tally(list(sums.values()), list(counts.values()), self.report)


@dataclass
class Scores:
    """One model's metrics, in a form that can be resampled."""

    by_question: dict[str, Values] = field(default_factory=dict)  # metrics that are means
    over_questions: dict[str, Tally] = field(default_factory=dict)  # those that are not, such as BLEU; by family
    losses: dict[str, Tally] = field(default_factory=dict)  # whose units are rows, or windows of text
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)  # what else the predictions show of each answer

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> "Scores":
        """Returns the named metrics from each question's values. A metric does not apply where a row lacks it."""
        return cls({name: [row.get(name) for row in rows] for name in names})

    def __or__(self, other: "Scores") -> "Scores":
        return Scores(*(own | vars(other)[name] for name, own in vars(self).items()))

    def values(self) -> dict[str, float]:
        """Each metric, without an interval."""
        means = [_tally_of(name, values) for name, values in self.by_question.items()]
        tallies = [*self.losses.values(), *self.over_questions.values(), *means]
        return {name: value for tally in tallies for name, value in tally.values().items()}


def compare_scores(base: Scores, tuned: Scores, records: Sequence[Hashable]) -> dict[str, Comparison]:
    """The metrics that both have. `records` has each question's: the turns of a conversation are resampled together."""
    metrics: dict[str, Comparison] = {}
    for name in tuned.losses:
        if name in base.losses:
            metrics |= compare(base.losses[name], tuned.losses[name])
    for name in tuned.over_questions:
        if name in base.over_questions:
            metrics |= compare(base.over_questions[name].grouped(records), tuned.over_questions[name].grouped(records))
    for name in tuned.by_question:
        if name in base.by_question:
            metrics |= compare_rows(name, base.by_question[name], tuned.by_question[name], records)
    return metrics


def compare(base: Tally, tuned: Tally) -> dict[str, Comparison]:
    """Each metric for both models and its change, from the same resamples of the groups of rows."""
    before = _resampled(base)
    after = _resampled(tuned)
    return {
        name: {"base": _interval(before[name]), "tuned": _interval(values), "change": _interval(values - before[name])}
        for name, values in after.items()
        if name in before
    }


def compare_rows(name: str, base: Values, tuned: Values, records: Sequence[Hashable] = ()) -> dict[str, Comparison]:
    """The mean of a value that each question has, unless it is None.

    A share gets Wilson's interval, since the bootstrap would be sure of one that is 0 or 1. That takes the questions
    to be independent, so where some are of one record, the wider of the two intervals stands.
    """
    records = records or range(len(base))
    found = compare(_tally_of(name, base).grouped(records), _tally_of(name, tuned).grouped(records))
    if not (found and {*base, *tuned} <= {0, 1, None}):
        return found
    for interval, values in ((found[name]["base"], base), (found[name]["tuned"], tuned)):
        low, high = _wilson([value for value in values if value is not None])
        if len(set(records)) == len(records):
            interval["low"], interval["high"] = low, high
        else:
            interval["low"], interval["high"] = min(low, interval["low"]), max(high, interval["high"])
    return found


def _tally_of(name: str, values: Values) -> Tally:
    return Tally([{name: value or 0} for value in values], [value is not None for value in values])


def _resampled(tally: Tally) -> dict[str, np.ndarray]:
    """Each metric as it is, and then in each resample, where it may be NaN. Equal sizes get the same resamples."""
    names = list({name: None for sums in tally.sums for name in sums})
    size = len(tally.counts)
    table = np.array([[sums.get(name, 0) for name in names] for sums in tally.sums], np.float64)
    rng = np.random.RandomState(0)
    found = defaultdict[str, np.ndarray](lambda: np.full(1 + _RESAMPLES, np.nan))
    counts = np.array(tally.counts, np.float64)
    for turn in range(1 + _RESAMPLES):
        times = np.bincount(rng.randint(size, size=size), minlength=size) if turn else np.ones(size)
        if count := times @ counts:
            for name, value in tally.report(dict(zip(names, (times @ table / count).tolist(), strict=True))).items():
                found[name][turn] = value
    return dict(found)


def _interval(values: np.ndarray) -> Interval:
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return {"value": float(values[0]), "low": low, "high": high}


def _wilson(values: Sequence[float]) -> tuple[float, float]:
    count = len(values)
    share = sum(values) / count
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
    low, high = ((centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))
