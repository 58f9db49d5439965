"""How near a generated answer is to the right one, and how two models' metrics compare on the same rows.

Confidence intervals are 95%, from a paired bootstrap.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF

from ftcli.results import Comparison, Interval

_RESAMPLES = 2000
_Z = 1.959964


class _Words:
    """rouge-score's own tokenizer drops all but a to z and digits, so Russian or Chinese would always score 0."""

    def tokenize(self, text: str) -> list[str]:
        spaced = "".join(f" {c} " if unicodedata.east_asian_width(c) == "W" else c for c in text.lower())
        runs = groupby(spaced, lambda character: unicodedata.category(character)[0] in "LMN")
        return ["".join(run) for is_word, run in runs if is_word]


_ROUGE = RougeScorer(["rougeL"], tokenizer=_Words())
_CHRF = CHRF()


def text_metrics(generated: str | None, right: str) -> dict[str, float]:
    """Space at the ends is not compared. `generated` is None if the sample ended while it was reasoning."""
    if generated is None:
        return {"exact_match": 0.0, "rouge_l": 0.0, "chrf": 0.0}
    generated = generated.strip()
    right = right.strip()
    if generated == right:  # even with no word in it
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    rouge = _ROUGE.score(right, generated)["rougeL"].fmeasure
    chrf = _CHRF.sentence_score(generated, [right]).score
    return {"exact_match": 0.0, "rouge_l": float(rouge), "chrf": chrf / 100}


class Tally(NamedTuple):
    """Sums for each unit that is resampled, which is a row or a random group of rows."""

    sums: Sequence[Mapping[str, float]]
    counts: Sequence[float]  # what they are divided by
    report: Callable[[dict[str, float]], dict[str, float]] = dict  # means to metrics


def compare(base: Tally, tuned: Tally) -> dict[str, Comparison]:
    """Each metric for both models and its change, from the same resamples of the groups of rows."""
    before = _resampled(base)
    after = _resampled(tuned)
    return {
        name: {"base": _interval(before[name]), "tuned": _interval(values), "change": _interval(values - before[name])}
        for name, values in after.items()
        if name in before
    }


def compare_rows(name: str, base: Sequence[float | None], tuned: Sequence[float | None]) -> dict[str, Comparison]:
    """The mean of a value that each row has, unless it is None. A share of rows gets Wilson's interval."""
    sides = {"base": base, "tuned": tuned}
    found = compare(*(Tally([{name: v or 0} for v in side], [v is not None for v in side]) for side in sides.values()))
    if found and {*base, *tuned} <= {0, 1, None}:  # the bootstrap would be sure of a share of 0, or of 1
        wilsons = [_wilson([value for value in side if value is not None]) for side in sides.values()]
        found[name]["base"], found[name]["tuned"] = wilsons
    return found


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


def _wilson(values: Sequence[float]) -> Interval:
    count = len(values)
    share = sum(values) / len(values)
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
    low, high = ((centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    return {"value": share, "low": max(0.0, min(low, share)), "high": min(1.0, max(high, share))}
