"""Parses a record for a head: as a text with its labels, or as a query with its passages."""

import ast
import re
from contextlib import suppress
from typing import Any

from ftcli.data.formats.columns import as_list, as_text, column, fill, only_column, parsed
from ftcli.data.formats.conversation import Conversation, LabelledText, Message, Query
from ftcli.data.formats.detect import DataFormat
from ftcli.data.formats.messages import holds_messages
from ftcli.data.labels import LONGEST_LABEL, number_in
from ftcli.data.records import DataError, Record

_WHOLE_NUMBER = re.compile(r"\A(-?\d+)\.0\Z")  # a table with a blank cell writes the class 5 as 5.0


def labelled_text(record: Record, data_format: DataFormat) -> LabelledText:
    """Returns a record as a text, or a pair of texts, with its labels."""
    prompt = _texts(record, *filter(None, (data_format.prompt, data_format.second_text)))
    name = data_format.label
    if not name:
        return LabelledText(record.source, prompt, (), is_list=False)
    value = _with_list_parsed(column(record, name))
    if data_format.label_separator and not isinstance(value, list):
        value = as_text(value, record, name).split(data_format.label_separator)
    written = (as_text(item, record, name).strip() for item in as_list(value))
    labels = tuple(_WHOLE_NUMBER.sub(r"\1", label) for label in written if label)
    if len(set(labels)) < len(labels):
        fix = "List each of the row's labels once, by its name. A 0 or 1 for every label is not read."
        raise DataError(record.source, f"{name} lists a label twice", fix)
    if any(len(label) > LONGEST_LABEL for label in labels):
        cause = f"{name} has over {LONGEST_LABEL} characters, which is too long for a label"
        raise DataError(record.source, cause, "Name another column in data.label.")
    return LabelledText(record.source, prompt, labels, isinstance(value, list))


def query_with_passages(record: Record, data_format: DataFormat) -> Query:
    """Returns a record as a query with its passages. Blank passages are left out, since they only fill columns."""
    prompt = _texts(record, data_format.query or "")
    if data_format.passages and data_format.label:
        passages = _passages(record, data_format.passages)
        relevance = _relevance(record, data_format.label, len(passages))
    else:
        positives = _passages(record, data_format.positive) if data_format.positive else []
        negatives = [passage for text in data_format.negatives for passage in _passages(record, text)]
        passages = positives + negatives
        relevance = [1.0] * len(positives) + [0.0] * len(negatives)
    kept = [index for index, passage in enumerate(passages) if passage.strip()]
    is_graded = bool(data_format.label)
    return Query(record.source, prompt, tuple(passages[i] for i in kept), tuple(relevance[i] for i in kept), is_graded)


def _texts(record: Record, *templates: str) -> Conversation:
    """Returns what the templates give, each as a message. So rows are compared and held out as prompts are."""
    for name in filter(None, map(only_column, templates)):
        if holds_messages(column(record, name)):
            fix = f'This trainer takes plain text. Choose one message, as in "{{{name}.0.content}}".'
            raise DataError(record.source, f"{name} is a list of messages", fix)
    return Conversation(record.source, tuple(Message("user", fill(text, record)) for text in templates))


def _with_list_parsed(value: Any) -> Any:
    """Returns the list that a text holds, as JSON or as Python prints it. Any other value is returned as it is."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = parsed(value)
            if isinstance(items, str):
                items = ast.literal_eval(value)
            if isinstance(items, list):
                return items
    return value


def _passages(record: Record, text: str) -> list[str]:
    """Returns the passage that a template gives, or all the passages in its bare column."""
    name = only_column(text)
    if not name:
        message = Message("", fill(text, record))
        return ["" if message.blank else message.content]
    value = column(record, name)
    items = _with_list_parsed(value)
    if isinstance(value, str) and not all(isinstance(item, str | dict) for item in as_list(items)):
        return [value]  # a passage that only looks like a list, such as [1, 2]
    return [_passage(item, record, name) for item in as_list(items)]


def _passage(item: Any, record: Record, name: str) -> str:
    """Returns a passage's text. An object gives its text, after any title."""
    if not isinstance(item, dict):
        return as_text(item, record, name)
    if "text" not in item:
        raise DataError(record.source, f"{name} has an object with no text", "Give each passage as text.")
    parts = (as_text(item.get(key), record, name) for key in ("title", "text"))
    return " ".join(filter(None, parts))


def _relevance(record: Record, name: str, passages: int) -> list[float]:
    texts = [as_text(item, record, name) for item in as_list(_with_list_parsed(column(record, name)))]
    if len(texts) != passages:
        cause = f"has {passages} passages, and {name} has {len(texts)} values"
        raise DataError(record.source, cause, "Give each passage its relevance.")
    grades = []
    for text in texts:
        grade = {"true": 1.0, "false": 0.0}.get(text.strip().lower(), number_in(text))
        if grade is None or grade < 0:
            fix = "Write 0 for a passage that does not answer the query, and more for one that does; or use data.map."
            raise DataError(record.source, f"{name} has {text[:40] or 'a blank'}", fix)
        grades.append(grade)
    return grades
