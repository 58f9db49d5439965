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
_ROWS_OF_A_LABEL = 4  # on average; with fewer, short answers are taken to be free text


class Labelled(NamedTuple):
    """Pairs a question's right label with the model's, which is None for an answer that is no label."""

    right: str
    given: str | None


def labels_of(splits: Iterable[Split]) -> list[str]:
    """Returns the rows' different answers. There are none if they are too many or too long to be labels."""
    summaries = [share.origin.store.summary for split in splits for share in split.shares]
    return labels_among(text for summary in summaries for text in summary.answers) or []


def are_classes(labels: Sequence[str], rows: int) -> bool:
    """Says whether data with these distinct answers and this number of rows looks like a classification task."""
    return 1 < len(labels) <= rows / _ROWS_OF_A_LABEL


def labelled(question: Question, response: Response, labels: Collection[str]) -> Labelled | None:
    """Returns the row's label and the answer's. None if the row has no right answer."""
    right = question.expected
    if right is None:
        return None
    is_label = response.output in labels or response.output == right
    return Labelled(right, response.output if is_label else None)


def label_scores(pairs: Sequence[Labelled | None]) -> Scores:
    """Scores macro F1, and the share of answers that are no label. A pair of None is left out.

    Macro F1 is the mean over the labels that are right or given somewhere. A label's F1 is
    2 hits / (times right + times given), so those counts are all that a resample needs.
    """

    def counts(pair: Labelled | None) -> dict[str, float]:
        if pair is None:
            return {}
        if pair.given == pair.right:
            return {f"seen {pair.right}": 2, f"hit {pair.right}": 1}
        return {f"seen {label}": 1 for label in pair if label is not None}

    def report(means: dict[str, float]) -> dict[str, float]:
        seen = {name.removeprefix("seen "): mean for name, mean in means.items() if name.startswith("seen ") and mean}
        return {"macro_f1": fmean(2 * means.get(f"hit {label}", 0) / mean for label, mean in seen.items())}

    tally = Tally(list(map(counts, pairs)), list(map(bool, pairs)), report)
    no_label = [float(pair.given is None) if pair else None for pair in pairs]
    given = [pair and pair.given for pair in pairs]
    return Scores({"not_a_label": no_label}, {"labels": tally}, columns={"label": given})


def by_class(pairs: Sequence[Labelled]) -> tuple[list[ClassFigures], list[Confusion]]:
    """Returns each label's precision, recall and F1, and the confusions between labels, the commonest first."""
    from sklearn.metrics import precision_recall_fscore_support

    names = sorted({label for pair in pairs for label in pair if label is not None})
    number = {name: index for index, name in enumerate([*names, None])}
    rights = [number[pair.right] for pair in pairs]
    givens = [number[pair.given] for pair in pairs]
    figures = precision_recall_fscore_support(rights, givens, labels=range(len(names)), zero_division=0)
    classes: list[ClassFigures] = [
        {"label": name, "rows": int(rows), "precision": float(precision), "recall": float(recall), "f1": float(f1)}
        for name, precision, recall, f1, rows in zip(names, *figures, strict=True)
    ]
    mistakes = Counter(pair for pair in pairs if pair.given != pair.right)
    order = sorted(mistakes, key=lambda pair: (-mistakes[pair], number[pair.right], number[pair.given]))
    return classes, [{"reference": pair.right, "answer": pair.given, "rows": mistakes[pair]} for pair in order]


def calibration_scores(pairs: Sequence[Labelled | None], responses: Sequence[Response]) -> Scores:
    """Scores the log loss and the calibration error of answers that were chosen among labels.

    The calibration error is the gap between confidence and accuracy, averaged over ten bins of confidence.
    """
    gaps: list[dict[str, float]] = []
    log_losses: list[float | None] = []
    for pair, response in zip(pairs, responses, strict=True):
        if pair is None:
            gaps.append({})
            log_losses.append(None)
            continue
        confidence = _confidence(response)
        gaps.append({f"bin {_bin(confidence)}": confidence - float(pair.given == pair.right)})
        probability = (response.probabilities or {}).get(pair.right)
        log_losses.append(None if probability is None else -math.log(max(probability, 1e-300)))
    tally = Tally(gaps, list(map(bool, gaps)), lambda means: {"calibration_error": sum(map(abs, means.values()))})
    return Scores(
        {"log_loss": log_losses}, {"calibration": tally}, columns={"probability": list(map(_confidence, responses))}
    )


def calibration_bins(pairs: Sequence[Labelled | None], responses: Sequence[Response]) -> list[CalibrationBin]:
    """Returns each bin of confidence that has answers, with their number, mean confidence and accuracy."""
    bins = defaultdict[int, list[tuple[float, bool]]](list)
    for pair, response in zip(pairs, responses, strict=True):
        if pair:
            confidence = _confidence(response)
            bins[_bin(confidence)].append((confidence, pair.given == pair.right))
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
