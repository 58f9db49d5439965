"""Scores answers that are JSON: whether they are valid, whether they are right, and which fields are right."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ftcli.data.encode.replies.argument_types import are_equal
from ftcli.metrics.intervals import Scores
from ftcli.metrics.questions import Question, Response
from ftcli.recipe.evaluation import FAMILIES
from ftcli.rewards.functions import as_json

_FIELDS_SHOWN = 30  # the commonest


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a nested object's values with their dotted names. A list counts as one value."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}" if name else key)
    elif name:
        yield name, value


def _json_metrics(answer: Any, reference: Any) -> dict[str, float]:
    """Returns whether the values are equal, the share of the reference's fields that match, and whether each does."""
    given = dict(_fields(answer))
    fields = {}
    for name, value in _fields(reference):
        fields[f"field/{name}"] = float(name in given and are_equal(given[name], value))
    is_equal = float(are_equal(answer, reference))
    share = sum(fields.values()) / len(fields) if fields else is_equal
    return {"json_match": is_equal, "json_fields": share} | fields


def json_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Scores whether each answer is valid JSON, and how it matches the row's reference, whole and by field."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        answer = as_json(response.output)
        reference = as_json(question.expected)
        row = {"json_valid": float(answer is not None)}
        if reference is not None:
            row |= _json_metrics(answer, reference)
        rows.append(row)
    commonest = Counter(name for row in rows for name in row if name.startswith("field/")).most_common(_FIELDS_SHOWN)
    return Scores.of_rows(rows, [*FAMILIES["json"], *dict(commonest)])
