"""Finds a record's data format: as the recipe's column keys say, or a known one such as ShareGPT or Alpaca.

It also warns of column templates that are valid, and probably not what was meant.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftcli.data.formats.columns import column, parsed
from ftcli.data.formats.images import IMAGE_COLUMNS
from ftcli.data.records import DataError, Record, loose
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.data import HEAD_TASKS, PASSAGE_TASKS, TEMPLATES, Columns, Source, Task

RAW_TEXT = "raw text"
TEXT_PAIRS = "labelled pairs of texts"
PAIR_TASKS = (Task.PAIRS, Task.SCORED_PAIRS)
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer", "solution")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages")
LABELS = ("label", "kto_tag")
SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
TEMPLATE_ARGS = "chat_template_kwargs"
MADE_BY = "made_by"  # a column of the rows that `generate --keep` writes, beside those of the rows that it read
# Beside `text`, these suggest that the rows are examples of a task, and not documents.
TARGETS = ("label", "labels", "category", "class", "intent", "target", "summary", "sentiment", "translation")
TEXTS = ("text", "sentence", "sentence1", "premise", "content", "review", *PROMPTS)  # to classify
_SECOND_TEXTS = {"sentence1": "sentence2", "premise": "hypothesis"}
CLASSES = ("label", "labels", "category", "class", "intent", "target", "sentiment", "score")
QUERIES = ("query", "anchor", "question", "prompt")
POSITIVES = ("positive", "positives", "pos", "positive_passages")
NEGATIVES = ("negative", "negatives", "neg", "negative_passages", "hard_negatives")
PASSAGES = ("passages", "passage", "documents", "document", "docs", "answer", "context", "text")
_RELEVANCE = ("label", "labels", "relevance", "score", "scores")
_NAME_THEM = (
    'Name the columns, as in data.prompt: "{a}" and data.completion: "{b}"; data.messages: a is a conversation, '
    'and data.text: "{a}" is raw text.'
)


@dataclass(frozen=True)
class DataFormat:
    """A data format says where each part of a row is. Some of its fields are templates, and some name a column."""

    name: str
    unused: tuple[str, ...] = ()  # columns that might have been expected to count
    system: str | None = None
    prompt: str | None = None
    fallback_prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    tools: str | None = None
    images: str | None = None
    unnamed_images: str | None = None  # a column that the recipe does not name, for rows with places for images
    material: str | None = None  # Alpaca's input or Dolly's context, which follows the instruction
    history: str | None = None  # Alpaca's earlier exchanges
    template_args: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    margin: str | None = None
    label_separator: str | None = None
    second_text: str | None = None
    query: str | None = None
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    passages: str | None = None
    warnings: tuple[str, ...] = ()  # about its templates


def wanted_columns(columns: Columns, task: Task) -> frozenset[str]:
    """Returns the loose names of the columns that may be read. They show a table's reader the header."""
    names = _named(columns) | {loose(name) for name in (*(columns.map or ()), *_filtered_by(columns))}
    if task == Task.CLASSES:
        return frozenset(names.union(TEXTS, _SECOND_TEXTS.values(), CLASSES))
    if task in PASSAGE_TASKS:
        return frozenset(names.union(QUERIES, POSITIVES, NEGATIVES, PASSAGES, _RELEVANCE))
    if task in PAIR_TASKS:
        names.update(CHOSEN, REJECTED)
    if task == Task.LABELLED:
        names.update(LABELS)
    if not (columns.text or columns.messages or (columns.prompt and (columns.completion or columns.chosen))):
        names |= {*CHATS, *PROMPTS, *ANSWERS, *SYSTEMS, *_TOOLS, "context", "text"}
    return frozenset(names)


def _filtered_by(columns: Columns) -> list[str]:
    if isinstance(columns, Source):
        return list(columns.where or ())
    return []


def _named(columns: Columns) -> set[str]:
    """Returns the loose names of the columns that the recipe's keys name."""
    names = [name for key in TEMPLATES for name in template.columns(getattr(columns, key) or "")]
    names += filter(None, (columns.messages, columns.history, columns.tools, columns.images))
    names += filter(None, (columns.label, columns.margin))
    return {loose(form) for name in names for form in (name, name.partition(".")[0])}


class _UnusedColumns:
    """Holds the row's columns that neither the recipe nor the data format has used yet."""

    def __init__(self, record: Record, columns: Columns) -> None:
        self.record = record
        named = _named(columns)
        self.names = {loose(name): name for name in record.fields if loose(name) and loose(name) not in named}

    def take(self, names: tuple[str, ...], key: str = "") -> str | None:
        """Marks the first of `names` that the row has as used, and returns it as the row spells it.

        `key` is the recipe's key that would settle a doubt. With it, several candidates are an error, unless the row
        has the very first of `names`.
        """
        present = [name for name in names if name in self.names]
        if key and len(present) > 1 and present[0] != names[0]:
            cause = f"has several columns that could be the {key}: {listing([self.names[name] for name in present])}"
            value = present[0] if key == "label" else f'"{{{present[0]}}}"'
            raise DataError(self.record.source, cause, f"Choose, as in data.{key}: {value}.")
        if not present:
            return None
        alike = [name for name in self.record.fields if loose(name) == present[0]]
        if len(alike) > 1:
            fix = "Name one in a template, or rename one."
            raise DataError(self.record.source, f"has the columns {listing(alike)}", fix)
        return self.names.pop(present[0])

    def lacking(self, cause: str, fix: str) -> DataError:
        """Returns the error for a row that lacks a column, with a list of those that it has."""
        found = listing([name for name in self.record.fields if name], 20)
        return DataError(self.record.source, f"{cause} (columns: {found})", fix)


def detect_format(record: Record, columns: Columns, task: Task, needs_targets: bool = True) -> DataFormat:
    """Finds which column holds each part of a record, going by the recipe's keys and then by the columns' names.

    Without `needs_targets`, a row for a head may lack its labels or its relevance.
    """
    if columns.text:
        return DataFormat(RAW_TEXT, text=columns.text)
    unused = _UnusedColumns(record, columns)
    parts: dict[str, Any] = {key: getattr(columns, key) for key in Columns.model_fields if getattr(columns, key)}
    parts.pop("map", None)
    parts.pop("roles", None)
    if task in HEAD_TASKS:
        is_named = bool(columns.prompt or columns.query)
        name = (_find_labelled_text if task == Task.CLASSES else _find_passages)(unused, parts, needs_targets)
        return DataFormat(name, () if is_named else _left_over(unused, columns), **parts)
    name = _find_pair(unused, parts) if task in PAIR_TASKS else _find_answer(unused, parts, task)
    if task == Task.SCORED_PAIRS:
        parts["margin"] = columns.margin or unused.take(("margin",))
    if task == Task.LABELLED:
        parts["label"] = columns.label or unused.take(LABELS)
        if not parts["label"]:
            raise unused.lacking("has no label, which kto needs", "Name its column in data.label. Pairs are for dpo.")
    if name != RAW_TEXT and not columns.images:
        parts["unnamed_images"] = unused.take(IMAGE_COLUMNS)
    if name == "templates":  # the user has chosen the columns, so only those that are easily forgotten are reported
        forgotten = tuple(unused.names[key] for key in (*SYSTEMS, *_TOOLS) if key in unused.names)
        return DataFormat(name, forgotten, **parts)
    if name != RAW_TEXT:
        if not columns.system and not columns.prompt:
            parts["system"] = as_template(unused.take(SYSTEMS))
        parts["tools"] = parts.get("tools") or unused.take(_TOOLS)
        parts["template_args"] = unused.take((TEMPLATE_ARGS,))
    if task == Task.REWARDED or MADE_BY in record.fields:  # rewards get all the columns
        return DataFormat(name, **parts)
    return DataFormat(name, _left_over(unused, columns), **parts)


def _left_over(unused: _UnusedColumns, columns: Columns) -> tuple[str, ...]:
    filtered = set(map(loose, _filtered_by(columns)))
    return tuple(spelling for key, spelling in unused.names.items() if key not in filtered)


def _find_labelled_text(unused: _UnusedColumns, parts: dict[str, Any], needs_label: bool) -> str:
    """Adds the columns of a row to classify to `parts`, and returns the data format's name."""
    if "prompt" not in parts:
        text = unused.take(TEXTS, "prompt")
        if not text:
            raise unused.lacking("has no text to classify", 'Name its column, as in data.prompt: "{a}".')
        parts["prompt"] = as_template(text)
        if loose(text) in _SECOND_TEXTS and "second_text" not in parts:
            parts["second_text"] = as_template(unused.take((_SECOND_TEXTS[loose(text)],)))
    if not needs_label:
        parts["label"] = None
    elif "label" not in parts:
        parts["label"] = unused.take(CLASSES, "label")
        if not parts["label"]:
            raise unused.lacking("has no label, which classify needs", "Name its column in data.label.")
    return TEXT_PAIRS if parts.get("second_text") else "labelled texts"


def _find_passages(unused: _UnusedColumns, parts: dict[str, Any], needs_relevance: bool) -> str:
    """Adds the columns of a query with its passages to `parts`, and returns the data format's name."""
    parts["query"] = parts.get("query") or as_template(unused.take(QUERIES, "query"))
    if needs_relevance and not parts["query"]:
        raise unused.lacking("has no query", 'Name its column, as in data.query: "{a}".')
    negative = parts.pop("negative", None)
    if not parts.keys() & {"positive", "passages", "label"}:
        parts["positive"] = as_template(unused.take(POSITIVES, "positive"))
    if not parts.get("positive"):
        parts["passages"] = parts.get("passages") or as_template(unused.take(PASSAGES, "passages"))
        if not needs_relevance:
            parts["label"] = None
        elif not negative:
            parts["label"] = parts.get("label") or unused.take(_RELEVANCE, "label")
        if parts["passages"] and parts.get("label"):
            return "queries with graded passages"
        parts["positive"] = parts.pop("passages")
    if not parts["positive"] and (needs_relevance or not parts["query"]):
        fix = 'Name the columns, as in data.query: "{a}", data.positive: "{b}" and data.negative: "{c}".'
        raise unused.lacking("has no passages", fix)
    if negative:
        parts["negatives"] = (negative,)
    else:  # they may be numbered, as negative_1 and negative_2 are
        names = [name for name in unused.names if name.rstrip("_0123456789") in NEGATIVES]
        parts["negatives"] = tuple(as_template(unused.take((name,))) for name in names)
    return "queries with positives and negatives" if parts["negatives"] else "queries with positives"


def _find_answer(unused: _UnusedColumns, parts: dict[str, Any], task: Task) -> str:
    """Adds the columns of a row that is not a pair to `parts`, and returns the data format's name."""
    given = set(parts)
    if {"prompt", "completion"} <= given:
        return "templates"

    # These tasks take an answer from a column beside the messages.
    answer_columns = {Task.LABELLED: ("completion",), Task.REWARDED: ANSWERS}.get(task, ())
    if "prompt" not in given and (answer_columns or "completion" not in given):
        name = _find_chat(unused, parts)
        if name:
            parts["completion"] = parts.get("completion") or as_template(unused.take(answer_columns, "completion"))
            return name

    prompt = "a template" if "prompt" in given else _find_prompt(unused, parts)
    if prompt and task == Task.PROMPTS:
        return "prompts"
    answer = "a template" if "completion" in given else unused.take(ANSWERS, "completion")
    if prompt and not answer and task == Task.REWARDED:
        return "prompts"
    if prompt and answer:
        if "completion" not in given:
            parts["completion"] = as_template(answer)
            answer = loose(answer)
        name = f"{prompt} and {answer}"
        return {"instruction and output": "Alpaca", "instruction and response": "Dolly"}.get(name, name)

    if task == Task.ANSWERS and given and list(unused.record.fields) == ["text"]:
        raise unused.lacking(
            "is raw text, so the recipe's column keys do not apply to it", 'Give its source text: "{text}".'
        )
    is_document = "text" in unused.names and unused.names.keys().isdisjoint(TARGETS)
    if task == Task.ANSWERS and is_document and not (given or prompt or answer):
        parts["text"] = as_template(unused.take(("text",)))
        return RAW_TEXT
    fix = _NAME_THEM
    if unused.names.keys() & CHOSEN and unused.names.keys() & REJECTED:
        fix = f"For pairs, set trainer.type to dpo or reward. {fix}"
    elif unused.names.keys() & POSITIVES:
        fix = f"For passages, set trainer.type to embed or rerank. {fix}"
    raise unused.lacking("is in no data format that ftcli knows", fix)


def _find_pair(unused: _UnusedColumns, parts: dict[str, Any]) -> str:
    """Adds the columns of a preference pair to `parts`, and returns the data format's name."""
    if {"prompt", "chosen", "rejected"} <= parts.keys():
        return "templates"
    for key, names in (("chosen", CHOSEN), ("rejected", REJECTED)):
        parts[key] = parts.get(key) or as_template(unused.take(names, key))
    if not (parts["chosen"] and parts["rejected"]):
        fix = 'Name them, as in data.chosen: "{a}" and data.rejected: "{b}".'
        raise unused.lacking("has no chosen and rejected answers, which this trainer needs", fix)
    if "prompt" in parts:
        return "pairs"
    request = parsed(unused.record.fields.get("input"))
    if isinstance(request, dict) and "messages" in request and unused.take(("input",)):
        parts |= {"messages": "input.messages", "tools": parts.get("tools") or "input.tools"}
        return "OpenAI pairs"
    name = _find_chat(unused, parts) or _find_prompt(unused, parts)
    return {"instruction": "Alpaca pairs", "ShareGPT": "ShareGPT pairs", None: "whole conversations"}.get(name, "pairs")


def _find_chat(unused: _UnusedColumns, parts: dict[str, Any]) -> str | None:
    """Adds the column of messages to `parts`, and returns the name of their form. Returns None if there is none."""
    if "history" in parts:
        return None
    name = parts.get("messages") or unused.take(CHATS)
    if not name:
        return None
    parts["messages"] = name
    items = parsed(column(unused.record, name))
    first = parsed(items[0]) if isinstance(items, list) and items else None
    if isinstance(first, dict) and "from" in first:
        return "ShareGPT"
    return "messages"


def _find_prompt(unused: _UnusedColumns, parts: dict[str, Any]) -> str | None:
    """Adds the prompt's columns to `parts`, and returns the main column's loose name. Returns None if there is none."""
    # `input`, the last of them, is the prompt only if no other is. In Alpaca it follows the instruction.
    name = unused.take(PROMPTS[:-1], "prompt") or unused.take(PROMPTS[-1:])
    if not name:
        return None
    parts["prompt"] = as_template(name)
    if loose(name) != "prompt":
        parts["material"] = unused.take(("input", "context"))
        parts["history"] = parts.get("history") or unused.take(("history",))
    return loose(name)


def as_template(name: str | None) -> str | None:
    """Returns the column template that gives just this column, such as `{name}`. With no name, it returns None."""
    if not name:
        return name
    exact = f"{{{name}}}"
    if template.columns(exact) == (name,):
        return exact
    return f"{{{loose(name)}}}"


def template_warnings(data_format: DataFormat, record: Record) -> Iterator[str]:
    """Yields a warning for a column in another template language's syntax, and a prompt with the answer."""
    texts = {key: getattr(data_format, key, None) or "" for key in TEMPLATES}
    texts["negative"] = " ".join(data_format.negatives)
    for key, text in texts.items():
        for written, meant in template.near_misses(text):
            if _has_column(record, meant):
                yield f"data.{key}: {written} is trained as it is written. For the column, write {{{meant}}}"
    answers = [name for key in ("completion", "chosen", "rejected") for name in template.columns(texts[key])]
    if data_format.label and not (answers or data_format.messages):
        answers = [data_format.label]
    shown = [(key, name) for key in ("system", "prompt", "second_text") for name in template.columns(texts[key])]
    for key, name in shown:
        is_answer = any(_name_the_same_value(name, answer) for answer in answers)
        if not answers:  # as for grpo, where only the column's name shows that it is the answer
            is_answer = loose(name) in ANSWERS
        if is_answer and _has_column(record, name):
            cause = f"data.{key} has {{{name}}}, the answer's own column, so the model is shown the answer"
            yield f"{cause}. For the text {{{name}}}, write {{{template.LITERAL}{name}}}"


def _has_column(record: Record, name: str) -> bool:
    try:
        column(record, name)
    except DataError:
        return False
    return True


def _name_the_same_value(name: str, other_name: str) -> bool:
    """Returns whether two dotted names lead to the same value, or one to a value within the other's."""
    steps = zip(name.split("."), other_name.split("."), strict=False)
    return all(loose(step) == loose(other_step) for step, other_step in steps)
