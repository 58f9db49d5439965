"""Compares two models' metrics on the same rows. Confidence intervals are 95%, from a paired bootstrap."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ftcli.results import Comparison, Interval

T = TypeVar("T")
_RESAMPLES = 2000
_Z = 1.959964  # standard deviations on each side of a 95% interval
Values = Sequence[float | None]  # one for each question; None where the metric does not apply


class Tally(NamedTuple):
    """Holds named sums for each unit that is resampled: a row, or a random group of rows."""

    sums: Sequence[Mapping[str, float]]
    counts: Sequence[float]  # what they are divided by
    report: Callable[[dict[str, float]], dict[str, float]] = dict  # turns the sums' means into metrics

    def values(self) -> dict[str, float]:
        """Returns the metrics over all the units, or nothing if their counts are all zero."""
        whole = self.grouped([0] * len(self.counts))
        count = sum(whole.counts)
        if not count:
            return {}
        return self.report({name: value / count for name, value in whole.sums[0].items()})

    def grouped(self, groups: Sequence[Hashable]) -> "Tally":
        """Returns a tally in which the units of each group are added into one. `groups` has each unit's group."""
        sums = defaultdict[Hashable, Counter[str]](Counter)
        counts = defaultdict[Hashable, float](float)
        for group, unit_sums, count in zip(groups, self.sums, self.counts, strict=True):
            sums[group].update(unit_sums)
            counts[group] += count
        return Tally(list(sums.values()), list(counts.values()), self.report)


@dataclass
class Scores:
    """Holds one model's metrics, in a form that can be resampled."""

    by_question: dict[str, Values] = field(default_factory=dict)  # metrics that are means
    over_questions: dict[str, Tally] = field(default_factory=dict)  # those that are not, such as BLEU; by family
    losses: dict[str, Tally] = field(default_factory=dict)  # whose units are rows, or windows of text
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)  # what else the predictions show of each answer

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> "Scores":
        """Returns the named metrics from each question's values. A metric does not apply where a row lacks it."""
        return cls({name: [row.get(name) for row in rows] for name in names})

    def __or__(self, other: "Scores") -> "Scores":
        return Scores(**{name: metrics | vars(other)[name] for name, metrics in vars(self).items()})

    def values(self) -> dict[str, float]:
        """Returns each metric's value, without an interval."""
        means = [_tally_of(name, values) for name, values in self.by_question.items()]
        tallies = [*self.losses.values(), *self.over_questions.values(), *means]
        return {name: value for tally in tallies for name, value in tally.values().items()}


def compare_scores(base: Scores, tuned: Scores, records: Sequence[Hashable]) -> dict[str, Comparison]:
    """Returns each metric that both models have: its two values and its change, with confidence intervals.

    `records` has each question's record, since the turns of a conversation are resampled together.
    """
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
    """Returns each metric's value for both models and its change, with intervals from the same resamples."""
    before = resampled(base)
    after = resampled(tuned)
    return {
        name: {"base": interval(before[name]), "tuned": interval(values), "change": interval(values - before[name])}
        for name, values in after.items()
        if name in before
    }


def compare_rows(name: str, base: Values, tuned: Values, records: Sequence[Hashable] = ()) -> dict[str, Comparison]:
    """Compares two models on the mean of a value that each question has. A value of None is left out.

    A share gets Wilson's interval and its change gets Newcombe's, since the bootstrap is too sure of a share near 0 or
    1. Both take the questions to be independent. So if some questions are of one record, the wider interval stands.
    """
    records = records or range(len(base))
    found = compare(_tally_of(name, base).grouped(records), _tally_of(name, tuned).grouped(records))
    if not found or not is_share([*base, *tuned]):
        return found
    sides = found[name]["base"], found[name]["tuned"], found[name]["change"]
    for side, (low, high) in zip(sides, (wilson(base), wilson(tuned), newcombe(base, tuned)), strict=True):
        if len(set(records)) == len(records):
            side["low"], side["high"] = low, high
        else:
            side["low"], side["high"] = min(low, side["low"]), max(high, side["high"])
    return found


def is_share(values: Values) -> bool:
    """Returns whether the mean of the values is a share: each that there is, is 0 or 1."""
    return set(values) <= {0, 1, None}


def _tally_of(name: str, values: Values) -> Tally:
    return Tally([{name: value or 0} for value in values], [value is not None for value in values])


def resampled(tally: Tally, seed: int = 0) -> dict[str, np.ndarray]:
    """Returns an array for each metric: its value, and then its value in each resample, which may be NaN.

    Tallies of equal size get the same resamples from the same seed, which makes the bootstrap a paired one.
    """
    names = list({name: None for sums in tally.sums for name in sums})
    table = np.array([[sums.get(name, 0) for name in names] for sums in tally.sums], np.float64)
    found = defaultdict[str, np.ndarray](lambda: np.full(1 + _RESAMPLES, np.nan))
    counts = np.array(tally.counts, np.float64)
    for index, times_drawn in enumerate(_resamples(len(counts), seed)):
        count = times_drawn @ counts
        if count:
            means = dict(zip(names, (times_drawn @ table / count).tolist(), strict=True))
            for name, value in tally.report(means).items():
                found[name][index] = value
    return dict(found)


def resampled_units(units: Sequence[T | None], metric: Callable[[list[T]], float], seed: int = 0) -> np.ndarray:
    """Returns what `resampled` does, from the same resamples, for a metric that is no function of sums.

    The metric is computed afresh for each resample, which is far slower. A unit that is None is left out.
    """
    found = np.full(1 + _RESAMPLES, np.nan)
    for index, times_drawn in enumerate(_resamples(len(units), seed)):
        drawn = (units[number] for number in np.repeat(np.arange(len(units)), times_drawn).tolist())
        present = [unit for unit in drawn if unit is not None]
        if present:
            found[index] = metric(present)
    return found


def _resamples(size: int, seed: int) -> Iterator[np.ndarray]:
    """Yields how many times each unit is drawn: first once each, and then in every resample."""
    yield np.ones(size, np.int64)
    rng = np.random.RandomState(seed)
    for _ in range(_RESAMPLES):
        yield np.bincount(rng.randint(size, size=size), minlength=size)


def interval(values: np.ndarray) -> Interval:
    """Returns the value and the interval of an array from `resampled`, or of a sum or difference of such arrays."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return {"value": float(values[0]), "low": low, "high": high}


def wilson(values: Values) -> tuple[float, float]:
    """Returns the ends of Wilson's interval for the share of ones among zeros and ones. A None is left out."""
    present = [value for value in values if value is not None]
    count = len(present)
    share = sum(present) / count
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
    low, high = ((centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def newcombe(base: Values, tuned: Values) -> tuple[float, float]:
    """Returns the ends of the interval for the change in a share, when both models answer the same questions.

    This is method 10 of Newcombe (1998), for paired proportions. It joins the two Wilson intervals as it would two
    correlated errors.
    """
    base_share, tuned_share = (fmean(value for value in values if value is not None) for values in (base, tuned))
    base_low, base_high = wilson(base)
    tuned_low, tuned_high = wilson(tuned)
    correlation = _correlation(base, tuned)

    def joined(first: float, second: float) -> float:
        return math.sqrt(max(0.0, first**2 - 2 * correlation * first * second + second**2))

    change = tuned_share - base_share
    below = joined(tuned_share - tuned_low, base_high - base_share)
    above = joined(tuned_high - tuned_share, base_share - base_low)
    return change - below, change + above


def _correlation(base: Values, tuned: Values) -> float:
    """Returns the phi coefficient of two models' zeros and ones, with Newcombe's correction for continuity."""
    pairs = Counter(zip(base, tuned, strict=True))
    both, lost, gained, neither = pairs[1, 1], pairs[1, 0], pairs[0, 1], pairs[0, 0]
    margins = (both + lost) * (gained + neither) * (both + gained) * (lost + neither)
    if not margins:
        return 0.0
    agreement: float = both * neither - lost * gained
    if agreement > 0:
        agreement = max(0.0, agreement - (both + lost + gained + neither) / 2)
    return agreement / math.sqrt(margins)
