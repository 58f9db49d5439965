"""What the page shows of an evaluation: some answers, those that are wrong or got worse, and the confusion matrix."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.data.images.file import ImageError, ImageFile
from ftcli.disk import migrate
from ftcli.rewards.transcript import as_text

Row = dict[str, Any]  # of predictions.jsonl
_PIXELS = 240 * 240
_SAMPLED = 8
_LISTED = 200
_LAST_MESSAGES = 3
_MATRIX_LABELS = 100  # with more, the matrix has those that are confused most
# A row is judged by the first of these that it has.
_TELLING = ("reward", "tool_arguments", "tool_decision", "json_match", "judge_wins", "exact_match")


class Listing(NamedTuple):
    """Some of the rows, under a heading."""

    title: str
    rows: list[Row]
    total: int  # of all such rows


def listings(predictions: list[Row], evaluation: dict[str, Any]) -> list[Listing]:
    """Answers from all over the data, and then the worst ones first."""
    rows = _with_prompts([row for row in predictions if "prompt" in row])  # a reward model has only scores
    for side in ("base", "tuned"):
        rows = [with_whole_rollout(row, side, f"{side}_messages") for row in rows]
    names = [name for name in _TELLING if name != "exact_match" or "bleu" not in evaluation["metrics"]] + ["rouge_l"]
    scored = []
    for row in rows:
        if name := next((n for n in names if None not in (row.get(f"base_{n}"), row.get(f"tuned_{n}"))), None):
            scored.append((row[f"tuned_{name}"], row[f"tuned_{name}"] - row[f"base_{name}"], row))
    best = 1 if "reward" not in evaluation["metrics"] else max((score for score, _, _ in scored), default=1)
    wrong = [row for score, _, row in sorted(scored, key=lambda one: one[0]) if score < best]
    worse = [row for _, change, row in sorted(scored, key=lambda one: one[1]) if change < 0]
    some = rows[:: max(1, len(rows) // _SAMPLED)][:_SAMPLED]
    found = [Listing("Some answers", some, len(some))]
    found += [Listing(title, own[:_LISTED], len(own)) for title, own in (("Still wrong", wrong), ("Got worse", worse))]
    return found if rows else []


def with_whole_rollout(row: Row, text: str, messages: str) -> Row:
    """An agent's row, with all its turns and its tools' results in place of its last turn. Any other, as it is."""
    return row | {text: as_text(row[messages])} if messages in row else row


def _with_prompts(rows: list[Row]) -> list[Row]:
    """Each gets `asked`: its last messages as they were written, without a system message that all the rows have."""
    rows = migrate.predictions(rows)
    first = rows[0]["messages"][0] if rows else None
    is_shared = len(rows) > 1 and all(row["messages"][0] == first and first["role"] == "system" for row in rows)
    return [row | {"asked": _conversation(row["messages"][is_shared:])} for row in rows]


def _conversation(messages: list[dict[str, str]]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    earlier = len(messages[:-_LAST_MESSAGES])
    lines = [f"{message['role']}: {message['content']}" for message in messages[earlier:]]
    return "\n\n".join([f"({earlier} earlier)"] * bool(earlier) + lines)


class Matrix(NamedTuple):
    """How often each right label, a row, was answered with each label, a column. The last column is for no label."""

    labels: list[str]
    counts: list[list[int]]
    totals: list[int]  # of each row


def confusion_matrix(evaluation: dict[str, Any]) -> Matrix | None:
    """None unless the answers are labels."""
    if not (classes := evaluation.get("classes")):
        return None
    cells = {(one["reference"], one["answer"]): one["rows"] for one in evaluation["confusions"]}
    cells |= {(one["label"], one["label"]): round(one["recall"] * one["rows"]) for one in classes}
    totals = {one["label"]: one["rows"] for one in classes}
    most_confused_first = dict.fromkeys(label for pair in cells for label in pair if label is not None)
    labels = sorted(list(most_confused_first)[:_MATRIX_LABELS])
    counts = [[cells.get((right, given), 0) for given in (*labels, None)] for right in labels]
    return Matrix(labels, counts, [totals[label] for label in labels])


@lru_cache(maxsize=1024)
def thumbnail(path: str) -> str | None:
    """As a data URL. None if the file is gone, or Pillow is not installed."""
    if find_spec("PIL") is None:
        return None
    from ftcli.data.images.pixels import data_url, decoded, shrunk

    try:
        return data_url(shrunk(decoded(ImageFile(Path(path), path)), _PIXELS), "JPEG")
    except ImageError:
        return None
