"""Answers that are JSON: whether they are valid, whether they are the right value, and which fields are right."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ftcli.metrics.intervals import Scores
from ftcli.metrics.questions import Question, Response
from ftcli.recipe.evaluation import FAMILIES
from ftcli.rewards.functions import as_json

_FIELDS_SHOWN = 30  # the commonest


def are_equal(one: Any, other: Any) -> bool:
    """As JSON values: the order of keys does not count, and 1 is 1.0 but is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """An object's values by dotted name. A list counts as one value."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}" if name else key)
    elif name:
        yield name, value


def _against(made: Any, right: Any) -> dict[str, float]:
    given = dict(_fields(made))
    fields = {f"field/{name}": float(name in given and are_equal(given[name], value)) for name, value in _fields(right)}
    is_equal = float(are_equal(made, right))
    share = sum(fields.values()) / len(fields) if fields else is_equal
    return {"json_match": is_equal, "json_fields": share} | fields


def json_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Compares each answer with its row's."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        made = as_json(response.output)
        right = as_json(question.rights[0].output) if question.rights else None
        compared = {} if right is None else _against(made, right)
        rows.append(compared | {"json_valid": float(made is not None)})
    commonest = Counter(name for row in rows for name in row if name.startswith("field/")).most_common(_FIELDS_SHOWN)
    return Scores.of_rows(rows, [*FAMILIES["json"], *dict(commonest)])
