"""Chooses what the page shows of an evaluation: some answers with their images, and the confusion matrix."""

from functools import lru_cache
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.data.images.file import ImageError, ImageFile
from ftcli.disk import migrate
from ftcli.rewards.transcript import as_text

Row = dict[str, Any]  # of predictions.jsonl
_THUMBNAIL_PIXELS = 240 * 240
_SAMPLED = 8
_LISTED = 200
_LAST_MESSAGES = 3
_MATRIX_LABELS = 100  # with more, the matrix has those that are confused most
# A row is judged by the first of these that it has.
_JUDGING_METRICS = (
    *("reward", "tool_arguments", "tool_decision", "json_match", "judge_wins", "exact_match"),
    *("accuracy", "ndcg_at_10"),  # of a head
)


class Listing(NamedTuple):
    """A listing is some of an evaluation's rows, under a heading."""

    title: str
    rows: list[Row]
    total: int  # of all such rows


def listings(predictions: list[Row], evaluation: dict[str, Any]) -> list[Listing]:
    """Returns three lists of answers: some from all over the data, those still wrong, and those that got worse.

    In the last two, the worst come first.
    """
    rows = [row for row in predictions if "prompt" in row]  # a reward model has only scores
    if not rows:
        return []
    rows = _with_prompts(rows)
    for side in ("base", "tuned"):
        rows = [with_whole_rollout(row, side, f"{side}_") for row in rows]
    scored = _scored(rows, evaluation)
    best = 1.0
    if "reward" in evaluation["metrics"]:  # which has no fixed top
        best = max((entry.score for entry in scored), default=1)
    wrong = [entry.row for entry in sorted(scored, key=attrgetter("score")) if entry.score < best]
    worse = [entry.row for entry in sorted(scored, key=attrgetter("change")) if entry.change < 0]
    some = rows[:: max(1, len(rows) // _SAMPLED)][:_SAMPLED]
    return [
        Listing("Some answers", some, len(some)),
        Listing("Still wrong", wrong[:_LISTED], len(wrong)),
        Listing("Got worse", worse[:_LISTED], len(worse)),
    ]


class _Scored(NamedTuple):
    row: Row
    score: float  # of the tuned model
    change: float  # from the base model's


def _scored(rows: list[Row], evaluation: dict[str, Any]) -> list[_Scored]:
    """Scores each row by the first of the judging metrics that it has for both models."""
    names = [*_JUDGING_METRICS, "rouge_l"]
    if "bleu" in evaluation["metrics"]:  # the answers are free text, which seldom matches exactly
        names.remove("exact_match")
    scored = []
    for row in rows:
        for name in names:
            base = row.get(f"base_{name}")
            tuned = row.get(f"tuned_{name}")
            if base is not None and tuned is not None:
                scored.append(_Scored(row, tuned, tuned - base))
                break
    return scored


def with_whole_rollout(row: Row, text: str, prefix: str = "") -> Row:
    """Returns an agent's row with all its turns in its field `text`, followed by the cause if the agent failed.

    The names of the row's `messages` and `fault` begin with `prefix`. A row without messages is returned as it is.
    """
    if f"{prefix}messages" not in row:
        return row
    lines = [as_text(row[f"{prefix}messages"])]
    if row.get(f"{prefix}fault"):
        lines.append(f"The agent failed. {row[f'{prefix}fault']}")
    return row | {text: "\n".join(filter(None, lines))}


def _with_prompts(rows: list[Row]) -> list[Row]:
    """Gives each row `asked`: its last messages as they were written, without a system message that all rows have."""
    rows = migrate.predictions(rows)
    first = rows[0]["messages"][0]
    if len(rows) > 1 and all(row["messages"][0] == first for row in rows) and first["role"] == "system":
        return [row | {"asked": _conversation(row["messages"][1:])} for row in rows]
    return [row | {"asked": _conversation(row["messages"])} for row in rows]


def _conversation(messages: list[dict[str, str]]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    earlier = len(messages[:-_LAST_MESSAGES])
    lines = [f"{message['role']}: {message['content']}" for message in messages[earlier:]]
    if earlier:
        lines.insert(0, f"({earlier} earlier)")
    return "\n\n".join(lines)


class Matrix(NamedTuple):
    """This confusion matrix counts how often each right label (a row) was answered with each label (a column).

    The last column is for answers that are no label.
    """

    labels: list[str]
    counts: list[list[int]]
    totals: list[int]  # of each row


def confusion_matrix(evaluation: dict[str, Any]) -> Matrix | None:
    """Returns an evaluation's confusion matrix, or None unless its answers are labels."""
    classes = evaluation.get("classes")
    if not classes or "confusions" not in evaluation:  # a row with several labels confuses no two
        return None
    cells = {(pair["reference"], pair["answer"]): pair["rows"] for pair in evaluation["confusions"]}
    cells |= {(entry["label"], entry["label"]): round(entry["recall"] * entry["rows"]) for entry in classes}
    totals = {entry["label"]: entry["rows"] for entry in classes}
    most_confused_first = dict.fromkeys(label for pair in cells for label in pair if label is not None)
    labels = sorted(list(most_confused_first)[:_MATRIX_LABELS])
    counts = [[cells.get((right, given), 0) for given in (*labels, None)] for right in labels]
    return Matrix(labels, counts, [totals[label] for label in labels])


@lru_cache(maxsize=1024)
def thumbnail(path: str) -> str | None:
    """Returns a small copy of an image as a data URL, or None if the file is gone or Pillow is not installed."""
    if find_spec("PIL") is None:
        return None
    from ftcli.data.images.pixels import data_url, decoded, shrunk

    try:
        return data_url(shrunk(decoded(ImageFile(Path(path), path)), _THUMBNAIL_PIXELS), "JPEG")
    except ImageError:
        return None
