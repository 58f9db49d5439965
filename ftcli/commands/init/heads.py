"""Finds out whether the rows and the model call for a head, and drafts the lines of a recipe that trains one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ftcli.commands.init.survey import Survey, parser_for
from ftcli.data.formats.conversation import Conversation, LabelledText, Query, Row
from ftcli.data.formats.detect import NEGATIVES, POSITIVES
from ftcli.data.labels import number_in
from ftcli.data.records import DataError, loose
from ftcli.errors import listing
from ftcli.recipe.data import Task

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_MODELS = {"classify": _ENCODER, "embed": _ENCODER, "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
HEAD_RATE = 4e-3
_ROWS_OF_A_LABEL = 4
_LONGEST_LABEL = 60  # characters
_RATE_AT_WIDTH = (2e-4, 384)  # for a classifier on an encoder. It falls with the square of the width


def is_encoder(config: Any) -> bool:
    """Returns whether a model's config is known, and is an encoder's."""
    from ftcli.model.structure import is_bidirectional

    return config is not None and not config.is_encoder_decoder and is_bidirectional(config)


def head_trainer(survey: Survey, columns: dict[str, str], config: Any) -> str | None:
    """Returns the head's trainer that the rows and the model call for, or None if the model is to write text."""
    from ftcli.model.heads import is_classifier

    is_scorer = config is not None and is_classifier(config)
    needs_head = is_scorer or is_encoder(config)
    for_passages = "rerank" if is_scorer and config.num_labels == 1 else "embed"
    names = {loose(name).rstrip("_0123456789") for name in survey.samples}
    if columns.keys() & {"query", "positive", "negative", "passages"}:
        return for_passages
    may_be_passages = not columns and survey.data_format(columns, Task.EMBEDDED)
    if may_be_passages and not names.isdisjoint((*POSITIVES, *NEGATIVES, "passages")):
        return for_passages
    if not needs_head:
        return "classify" if "second_text" in columns else None
    if survey.data_format(columns, Task.SCORED_PAIRS):
        return "reward"
    if may_be_passages and not _answers_are_labels(survey, columns):
        return for_passages
    return "classify"


def _rows(survey: Survey, columns: dict[str, str], task: Task) -> Iterator[Row]:
    parser = parser_for(columns, task)
    for record in survey.records:
        with suppress(DataError):
            yield parser.parse(record)


def _answers_are_labels(survey: Survey, columns: dict[str, str]) -> bool:
    """Returns whether sft would be trained on a few short answers, each to a single message."""
    rows = [row for row in _rows(survey, columns, Task.ANSWERS) if isinstance(row, Conversation)]
    answers = Counter(row.messages[-1].content for row in rows)
    is_plain = all(len(row.messages) == 2 and not row.images and not row.messages[-1].calls for row in rows)
    are_short = all(len(answer) <= _LONGEST_LABEL for answer in answers)
    return is_plain and are_short and 1 < len(answers) <= len(rows) / _ROWS_OF_A_LABEL


def has_grades(survey: Survey, columns: dict[str, str]) -> bool:
    """Returns whether some passage has a relevance above 1, which only the listwise loss takes."""
    rows = _rows(survey, columns, Task.RANKED)
    return any(isinstance(row, Query) and max(row.relevance, default=0) > 1 for row in rows)


def hints(survey: Survey, trainer: str, columns: dict[str, str]) -> Iterator[str]:
    """Yields a line if a head may serve better than generation, and a line if the labels are bare numbers."""
    if trainer == "sft" and not survey.chat_columns and _answers_are_labels(survey, columns):
        yield (
            "The answers are labels. --trainer classify trains a classifier instead, which predicts a label and its "
            "probability in one pass"
        )
    if trainer != "classify":
        return
    rows = [row for row in _rows(survey, columns, Task.CLASSES) if isinstance(row, LabelledText)]
    labels = list(dict.fromkeys(label for row in rows for label in row.labels))
    numbers = list(map(number_in, labels))
    if labels and all(number is not None and number.is_integer() for number in numbers):
        name = parser_for(columns, Task.CLASSES).data_format(survey.records[0]).label
        example = f"{{{name}: {{{labels[0]}: NAME}}}}"
        cause = f"The labels are numbers ({listing(labels, 4)}), and each is taken as a class."
        yield f"{cause} Name them in data.map, as in {example}; or for a quantity, set trainer.problem to regression"


def classify_settings(rows: int, config: Any) -> tuple[int, int, float | None]:
    """Returns the epochs and the batch size for classify, and any learning rate that is not the default."""
    if not is_encoder(config):
        return (5 if rows < 1000 else 2), 16, None
    rate, width = _RATE_AT_WIDTH
    epochs = 10 if rows < 1000 else 5 if rows < 30_000 else 2
    return epochs, 32, float(f"{min(rate, rate * (width / config.hidden_size) ** 2):.1g}")
