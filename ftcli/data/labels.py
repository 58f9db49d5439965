"""Decides whether a set of answers is small and short enough to be labels."""

from collections.abc import Iterable

MOST_LABELS = 1000
LONGEST_LABEL = 200  # characters


def labels_among(answers: Iterable[str]) -> list[str] | None:
    """Returns the different answers, as they are written. None if they are too many or too long to be labels."""
    distinct = set(answers)
    if len(distinct) > MOST_LABELS or any(len(text) > LONGEST_LABEL for text in distinct):
        return None
    return sorted({text.strip(): text for text in sorted(distinct)}.values())
