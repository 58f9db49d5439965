"""Resamples the harness's metrics over their items, for paired intervals.

The harness's aggregate is always the value. A metric that is a function of sums, such as a mean, a perplexity or BLEU,
is resampled from those sums, once they have given that same value. Any other is aggregated afresh for each resample.
"""

import math
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api import metrics
from sacrebleu.metrics import BLEU, CHRF, TER

from ftcli.commands.benchmarks.types import Estimate
from ftcli.metrics.intervals import Tally, Values, interval, is_share, newcombe, resampled, resampled_units, wilson

Aggregate = Callable[[list[Any]], Any]
_SLOWEST_AGGREGATE = 0.03  # seconds for one resample, and so a minute for them all
_VALUE = "value"
_OF_CORPUS: dict[Aggregate, Callable[[], Any]] = {
    metrics.bleu: BLEU,
    metrics.chrf: CHRF,
    metrics.chrfpp: partial(CHRF, word_order=2),
    metrics.ter: TER,
}


class Resampled(NamedTuple):
    """Holds one model's value of a metric, with what its interval is made from."""

    value: float
    resamples: np.ndarray | None = None  # see `intervals.resampled`
    share_of: Values | None = None  # each item's 0 or 1, if the value is their mean

    def estimate(self) -> Estimate:
        """Returns the value with its interval. A share gets Wilson's, as in `compare_rows`."""
        if self.share_of is not None:
            low, high = wilson(self.share_of)
        elif self.resamples is not None:
            found = interval(self.resamples)
            low, high = found["low"], found["high"]
        else:
            return {"value": self.value, "low": None, "high": None}
        return {"value": self.value, "low": low, "high": high}

    def change_from(self, other: "Resampled") -> Estimate:
        """Returns the difference from another model's value, with its paired interval. A share's is Newcombe's."""
        change = self.value - other.value
        if self.share_of and other.share_of and len(self.share_of) == len(other.share_of):
            low, high = newcombe(other.share_of, self.share_of)
            return {"value": change, "low": low, "high": high}
        if self.resamples is None or other.resamples is None:
            return Resampled(change).estimate()
        return Resampled(change, self.resamples - other.resamples).estimate()


def resample_task(task: str, value: float, units: Sequence[Any], aggregate: Aggregate) -> Resampled:
    """Resamples a task's metric, whose aggregate is `value`. `units` has each item's entry, or None if it has none.

    The seed follows from the task's name. So all models get the same resamples, and a group's tasks independent ones.
    """
    seed = zlib.crc32(task.encode())
    is_mean = aggregate in (metrics.mean, metrics.nanmean)
    if is_mean:
        units = [None if isinstance(unit, Real) and math.isnan(unit) else unit for unit in units]
    for method in (_from_sums, _afresh):
        # An aggregate is a task's own code, and may take neither repeated items nor a resample with one class.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            resamples = method(units, aggregate, seed)
            if resamples is not None and _agrees(resamples, value):
                return Resampled(value, resamples, units if is_mean and is_share(units) else None)
    return Resampled(value)


def resample_group(value: float, tasks: Sequence[Resampled], weights: Sequence[int]) -> Resampled:
    """Resamples a group's metric, the weighted mean of its tasks'. Each task keeps its number of items."""
    arrays = [task.resamples for task in tasks if task.resamples is not None]
    if not arrays or len(arrays) < len(tasks):
        return Resampled(value)
    resamples = np.average(arrays, axis=0, weights=weights)
    if not _agrees(resamples, value):
        return Resampled(value)
    shares = [[unit for unit in task.share_of or () if unit is not None] for task in tasks]
    is_one_share = list(map(len, shares)) == list(weights)
    return Resampled(value, resamples, [unit for units in shares for unit in units] if is_one_share else None)


def _agrees(resamples: np.ndarray, value: float) -> bool:
    return math.isclose(resamples[0], value, rel_tol=1e-6, abs_tol=1e-9) and not np.isinf(resamples).any()


def _from_sums(units: Sequence[Any], aggregate: Aggregate, seed: int) -> np.ndarray | None:
    """Returns the resamples of one of the harness's aggregates that follow from sums, and None for any other."""
    present = [unit is not None for unit in units]
    if aggregate in (metrics.mean, metrics.nanmean, metrics.perplexity):
        sums = [{_VALUE: unit or 0} for unit in units]
        tally = Tally(sums, present, lambda means: {_VALUE: aggregate([means[_VALUE]])})
    elif aggregate in (metrics.weighted_perplexity, metrics.bits_per_byte):
        log_probs, lengths = zip(*(unit or (0, 0) for unit in units), strict=True)
        sums = [{_VALUE: log_prob} for log_prob in log_probs]
        tally = Tally(sums, lengths, lambda means: {_VALUE: aggregate([(means[_VALUE], 1)])})
    elif aggregate in _OF_CORPUS and all(present):
        tally = _corpus_tally(units, _OF_CORPUS[aggregate]())
    else:
        return None
    return resampled(tally, seed)[_VALUE]


def _corpus_tally(units: Sequence[Any], scorer: Any) -> Tally:
    """Returns each answer's counts for one of sacrebleu's metrics. A unit has the references and the answer."""
    references, answers = metrics._sacreformat([unit[0] for unit in units], [unit[1] for unit in units])
    counts = scorer._extract_corpus_statistics(answers, references)

    def report(means: dict[str, float]) -> dict[str, float]:
        sums = [round(mean * len(units), 6) for mean in means.values()]
        return {_VALUE: scorer._compute_score_from_stats(sums).score}

    return Tally([{str(place): count for place, count in enumerate(row)} for row in counts], [1] * len(units), report)


def _afresh(units: Sequence[Any], aggregate: Aggregate, seed: int) -> np.ndarray | None:
    """Returns the resamples of any aggregate, or None if it is too slow, as one that calls a model would be."""
    started = time.perf_counter()
    aggregate([unit for unit in units if unit is not None])
    if time.perf_counter() - started > _SLOWEST_AGGREGATE:
        return None
    return resampled_units(units, aggregate, seed)
