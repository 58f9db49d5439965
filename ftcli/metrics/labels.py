"""Scores answers that are labels: macro F1, the figures of each class, the confusions, and calibration."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from ftcli.data.cache.splits import Split
from ftcli.data.labels import labels_among
from ftcli.metrics.intervals import Scores, Tally
from ftcli.metrics.questions import Question, Response
from ftcli.results import CalibrationBin, ClassFigures, Confusion

_BINS = 10
Claims = Sequence[tuple[float, float]]  # a row's probabilities, each with 1 if its label is right and otherwise 0


class Labelled(NamedTuple):
    """Pairs a question's right label with the model's, which is None for an answer that is no label."""

    right: str
    given: str | None


def labels_of(splits: Iterable[Split]) -> list[str]:
    """Returns the rows' different answers. There are none if they are too many or too long to be labels."""
    summaries = [share.origin.store.summary for split in splits for share in split.shares]
    return labels_among(text for summary in summaries for text in summary.answers) or []


def labelled(question: Question, response: Response, labels: Collection[str]) -> Labelled | None:
    """Returns the row's label and the answer's. None if the row has no right answer."""
    right = question.expected
    if right is None:
        return None
    is_label = response.output in labels or response.output == right
    return Labelled(right, response.output if is_label else None)


def label_scores(pairs: Sequence[Labelled | None]) -> Scores:
    """Scores macro F1, and the share of answers that are no label. A pair of None is left out."""
    tally = f1_tally([pair and ([pair.right], _as_list(pair.given)) for pair in pairs])
    no_label = [float(pair.given is None) if pair else None for pair in pairs]
    given = [pair and pair.given for pair in pairs]
    return Scores({"not_a_label": no_label}, {"labels": tally}, columns={"label": given})


def _as_list(label: str | None) -> list[str]:
    return [] if label is None else [label]


def f1_tally(rows: Sequence[tuple[list[str], list[str]] | None], with_micro: bool = False) -> Tally:
    """Returns the tally of macro F1, from each row's right labels and its given labels. A row of None is left out.

    Macro F1 is the mean over the labels that are right or given somewhere. A label's F1 is
    2 hits / (times right + times given), so those counts are all that a resample needs. Micro F1 sums them first.
    """

    def counts(rights: list[str], givens: list[str]) -> Counter[str]:
        hits = (f"hit {label}" for label in givens if label in rights)
        return Counter([*(f"seen {label}" for label in (*rights, *givens)), *hits])

    def report(means: dict[str, float]) -> dict[str, float]:
        seen = {name.removeprefix("seen "): mean for name, mean in means.items() if name.startswith("seen ") and mean}
        hits = {label: means.get(f"hit {label}", 0) for label in seen}
        metrics = {"macro_f1": fmean([2 * hits[label] / seen[label] for label in seen] or [0])}
        if with_micro:
            metrics["micro_f1"] = 2 * sum(hits.values()) / (sum(seen.values()) or 1)
        return metrics

    return Tally([counts(*row) if row else {} for row in rows], list(map(bool, rows)), report)


def class_figures(rights: Sequence[list[str]], givens: Sequence[list[str]]) -> list[ClassFigures]:
    """Returns each label's precision, recall and F1, from each row's right labels and its given labels."""
    times_right = Counter(label for labels in rights for label in labels)
    times_given = Counter(label for labels in givens for label in labels)
    hits = Counter(label for right, given in zip(rights, givens, strict=True) for label in given if label in right)
    return [
        {
            "label": label,
            "rows": times_right[label],
            "precision": hits[label] / (times_given[label] or 1),
            "recall": hits[label] / (times_right[label] or 1),
            "f1": 2 * hits[label] / (times_right[label] + times_given[label]),
        }
        for label in sorted(times_right | times_given)
    ]


def by_class(pairs: Sequence[Labelled]) -> tuple[list[ClassFigures], list[Confusion]]:
    """Returns each label's precision, recall and F1, and the confusions between labels, the commonest first."""
    classes = class_figures([[pair.right] for pair in pairs], [_as_list(pair.given) for pair in pairs])
    mistakes = Counter(pair for pair in pairs if pair.given != pair.right)
    order = sorted(mistakes, key=lambda pair: (-mistakes[pair], pair.right, pair.given is None, pair.given))
    return classes, [{"reference": pair.right, "answer": pair.given, "rows": mistakes[pair]} for pair in order]


def claims_of(pairs: Sequence[Labelled | None], responses: Sequence[Response]) -> list[Claims]:
    """Returns what each answer that was chosen among labels claims. It claims nothing if the right one is unknown."""
    return [
        [(_confidence(response), float(pair.given == pair.right))] if pair else []
        for pair, response in zip(pairs, responses, strict=True)
    ]


def calibration_scores(pairs: Sequence[Labelled | None], responses: Sequence[Response]) -> Scores:
    """Scores the log loss and the calibration error of answers that were chosen among labels."""
    log_losses: list[float | None] = []
    for pair, response in zip(pairs, responses, strict=True):
        probability = (response.probabilities or {}).get(pair.right) if pair else None
        log_losses.append(None if probability is None else -math.log(max(probability, 1e-300)))
    tally = calibration_tally(claims_of(pairs, responses))
    return Scores(
        {"log_loss": log_losses}, {"calibration": tally}, columns={"probability": list(map(_confidence, responses))}
    )


def calibration_tally(rows: Sequence[Claims]) -> Tally:
    """Returns the tally of the calibration error: the gap between confidence and accuracy, averaged over ten bins."""
    gaps = [defaultdict[str, float](float) for _ in rows]
    for by_bin, claims in zip(gaps, rows, strict=True):
        for confidence, is_true in claims:
            by_bin[f"bin {_bin(confidence)}"] += float(confidence - is_true)
    return Tally(gaps, list(map(len, rows)), lambda means: {"calibration_error": sum(map(abs, means.values()))})


def calibration_bins(rows: Sequence[Claims]) -> list[CalibrationBin]:
    """Returns each bin of confidence that has claims, with their number, mean confidence and accuracy."""
    bins = defaultdict[int, list[tuple[float, float]]](list)
    for claims in rows:
        for claim in claims:
            bins[_bin(claim[0])].append(claim)
    return [
        {
            "low": number / _BINS,
            "high": (number + 1) / _BINS,
            "rows": len(answers),
            "confidence": fmean(confidence for confidence, _ in answers),
            "accuracy": fmean(is_right for _, is_right in answers),
        }
        for number, answers in sorted(bins.items())
    ]


def _confidence(response: Response) -> float:
    assert response.probabilities is not None
    return max(response.probabilities.values())


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
