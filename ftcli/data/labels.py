"""Decides whether a set of answers is small and short enough to be labels, and whether a label is a number."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

MOST_LABELS = 1000
LONGEST_LABEL = 200  # characters
_ROWS_OF_A_LABEL = 4  # on average; with fewer, short answers are taken to be free text


def labels_among(answers: Iterable[str]) -> list[str] | None:
    """Returns the different answers, as they are written. None if they are too many or too long to be labels."""
    distinct = set(answers)
    if len(distinct) > MOST_LABELS or any(len(text) > LONGEST_LABEL for text in distinct):
        return None
    return sorted({text.strip(): text for text in sorted(distinct)}.values())


def are_classes(labels: Sequence[str], rows: int) -> bool:
    """Says whether data with these distinct answers and this number of rows looks like a classification task."""
    return 1 < len(labels) <= rows / _ROWS_OF_A_LABEL


def number_in(text: str) -> float | None:
    """Returns the finite number that a text spells, or None if it spells none."""
    with suppress(ValueError):
        if math.isfinite(float(text)) and "_" not in text:
            return float(text)
    return None
