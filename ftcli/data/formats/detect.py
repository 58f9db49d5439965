"""Finds a record's data format: as the recipe's column keys say, or a known one such as ShareGPT or Alpaca."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftcli.data.formats.columns import column, parsed
from ftcli.data.formats.images import IMAGE_COLUMNS
from ftcli.data.records import DataError, Record, loose
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.data import TEMPLATES, Columns, Source, Task

RAW_TEXT = "raw text"
PAIR_TASKS = (Task.PAIRS, Task.SCORED_PAIRS)
_CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer", "solution")
_CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages")
_LABELS = ("label", "kto_tag")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_TEMPLATE_ARGS = "chat_template_kwargs"
# Beside `text`, these suggest that the rows are examples of a task, and not documents.
TARGETS = ("label", "labels", "category", "class", "intent", "target", "summary", "sentiment", "translation")
_NAME_THEM = (
    'Name the columns, as in data.prompt: "{a}" and data.completion: "{b}"; data.messages: a is a conversation, '
    'and data.text: "{a}" is raw text.'
)


@dataclass(frozen=True)
class DataFormat:
    """Where the parts of a row are. Some are templates, and some name a column."""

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
    warnings: tuple[str, ...] = ()  # about its templates


def wanted_columns(columns: Columns, task: Task) -> frozenset[str]:
    """The names of the columns that may be read. They show a table's reader which row is the header."""
    names = _named(columns) | {loose(name) for name in (*(columns.map or ()), *_filtered_by(columns))}
    if task in PAIR_TASKS:
        names.update(_CHOSEN, _REJECTED)
    if task == Task.LABELLED:
        names.update(_LABELS)
    if not (columns.text or columns.messages or (columns.prompt and (columns.completion or columns.chosen))):
        names |= {*_CHATS, *PROMPTS, *ANSWERS, *_SYSTEMS, *_TOOLS, "context", "text"}
    return frozenset(names)


def _filtered_by(columns: Columns) -> list[str]:
    return list(columns.where or ()) if isinstance(columns, Source) else []


def _named(columns: Columns) -> set[str]:
    names = [name for key in TEMPLATES for name in template.columns(getattr(columns, key) or "")]
    names += filter(None, (columns.messages, columns.history, columns.tools, columns.images))
    names += filter(None, (columns.label, columns.margin))
    return {loose(form) for name in names for form in (name, name.partition(".")[0])}


class _Free:
    """The row's columns that neither the recipe nor the data format has used yet."""

    def __init__(self, record: Record, columns: Columns) -> None:
        self.record = record
        named = _named(columns)
        self.names = {loose(name): name for name in record.fields if loose(name) and loose(name) not in named}

    def take(self, names: tuple[str, ...], key: str = "") -> str | None:
        """The first of `names` that the row has. If `key` would settle it, several are an error."""
        present = [name for name in names if name in self.names]
        if key and len(present) > 1 and present[0] != names[0]:
            cause = f"has several columns that could be the {key}: {listing([self.names[name] for name in present])}"
            raise DataError(self.record.source, cause, f'Choose, as in data.{key}: "{{{present[0]}}}".')
        if len(alike := [name for name in self.record.fields if loose(name) in present[:1]]) > 1:
            fix = "Name one in a template, or rename one."
            raise DataError(self.record.source, f"has the columns {listing(alike)}", fix)
        return self.names.pop(present[0]) if present else None

    def lacking(self, cause: str, fix: str) -> DataError:
        found = listing([name for name in self.record.fields if name], 20)
        return DataError(self.record.source, f"{cause} (columns: {found})", fix)


def detect_format(record: Record, columns: Columns, task: Task) -> DataFormat:
    """Which column holds each part of a record, going by the recipe's keys and then by the columns' names."""
    if columns.text:
        return DataFormat(RAW_TEXT, text=columns.text)
    free = _Free(record, columns)
    parts: dict[str, Any] = {key: value for key in Columns.model_fields if (value := getattr(columns, key))}
    parts.pop("map", None)
    parts.pop("roles", None)
    name = _find_pair(free, parts) if task in PAIR_TASKS else _find_answer(free, parts, task)
    if task == Task.SCORED_PAIRS:
        parts["margin"] = columns.margin or free.take(("margin",))
    if task == Task.LABELLED:
        parts["label"] = columns.label or free.take(_LABELS)
        if not parts["label"]:
            raise free.lacking("has no label, which kto needs", "Name its column in data.label. Pairs are for dpo.")
    if name != RAW_TEXT and not columns.images:
        parts["unnamed_images"] = free.take(IMAGE_COLUMNS)
    if name == "templates":
        return DataFormat(name, tuple(free.names[key] for key in (*_SYSTEMS, *_TOOLS) if key in free.names), **parts)
    if name != RAW_TEXT:
        parts["system"] = columns.system or (None if columns.prompt else as_template(free.take(_SYSTEMS)))
        parts |= {"tools": parts.get("tools") or free.take(_TOOLS), "template_args": free.take((_TEMPLATE_ARGS,))}
    unused = tuple(name for key, name in free.names.items() if key not in map(loose, _filtered_by(columns)))
    return DataFormat(name, () if task == Task.REWARDED else unused, **parts)  # rewards get them all


def _find_answer(free: _Free, parts: dict[str, Any], task: Task) -> str:
    """Fills in `parts`, and returns the data format's name."""
    given = set(parts)
    if {"prompt", "completion"} <= given:
        return "templates"
    beside = {Task.LABELLED: ("completion",), Task.REWARDED: ANSWERS}.get(task, ())  # answers that messages may lack
    if "prompt" not in given and (beside or "completion" not in given) and (name := _find_chat(free, parts)):
        parts["completion"] = parts.get("completion") or as_template(free.take(beside, "completion"))
        return name
    asked = "a template" if "prompt" in given else _find_prompt(free, parts)
    if asked and task == Task.PROMPTS:
        return "prompts"
    answer = "a template" if "completion" in given else free.take(ANSWERS, "completion")
    if asked and not answer and task == Task.REWARDED:
        return "prompts"
    if asked and answer:
        parts.setdefault("completion", as_template(answer))
        name = f"{asked} and {answer if 'completion' in given else loose(answer)}"
        return {"instruction and output": "Alpaca", "instruction and response": "Dolly"}.get(name, name)
    if task == Task.ANSWERS and given and list(free.record.fields) == ["text"]:
        raise free.lacking("is raw text, which the column keys do not fit", 'Give its source text: "{text}".')
    if task != Task.ANSWERS or given or asked or answer or "text" not in free.names or free.names.keys() & TARGETS:
        is_pair = free.names.keys() & _CHOSEN and free.names.keys() & _REJECTED
        fix = "For pairs, set trainer.type to dpo or reward. " * bool(is_pair) + _NAME_THEM
        raise free.lacking("is in no data format that ftcli knows", fix)
    parts["text"] = as_template(free.take(("text",)))
    return RAW_TEXT


def _find_pair(free: _Free, parts: dict[str, Any]) -> str:
    if {"prompt", "chosen", "rejected"} <= parts.keys():
        return "templates"
    for key, names in (("chosen", _CHOSEN), ("rejected", _REJECTED)):
        parts[key] = parts.get(key) or as_template(free.take(names, key))
    if not (parts["chosen"] and parts["rejected"]):
        fix = 'Name them, as in data.chosen: "{a}" and data.rejected: "{b}".'
        raise free.lacking("has no chosen and rejected answers, which this trainer needs", fix)
    if "prompt" in parts:
        return "pairs"
    if (
        isinstance(request := parsed(free.record.fields.get("input")), dict)
        and "messages" in request
        and free.take(("input",))
    ):
        parts |= {"messages": "input.messages", "tools": parts.get("tools") or "input.tools"}
        return "OpenAI pairs"
    name = _find_chat(free, parts) or _find_prompt(free, parts)
    return {"instruction": "Alpaca pairs", "ShareGPT": "ShareGPT pairs", None: "whole conversations"}.get(name, "pairs")


def _find_chat(free: _Free, parts: dict[str, Any]) -> str | None:
    if "history" in parts or not (chat := parts.get("messages") or free.take(_CHATS)):
        return None
    parts["messages"], items = chat, parsed(column(free.record, chat))
    first = parsed(next(iter(items), None)) if isinstance(items, list) else None
    return "ShareGPT" if isinstance(first, dict) and "from" in first else "messages"


def _find_prompt(free: _Free, parts: dict[str, Any]) -> str | None:
    if not (asked := free.take(PROMPTS[:-1], "prompt") or free.take(PROMPTS[-1:])):
        return None
    parts["prompt"] = as_template(asked)
    if loose(asked) != "prompt":
        parts |= {
            "material": free.take(("input", "context")),
            "history": parts.get("history") or free.take(("history",)),
        }
    return loose(asked)


def as_template(name: str | None) -> str | None:
    """The template that is just this column."""
    exact = f"{{{name}}}"
    return name and (exact if template.columns(exact) == (name,) else f"{{{loose(name)}}}")


def template_warnings(data_format: DataFormat, record: Record) -> Iterator[str]:
    """Of a column that is spelt in another language's way, and of a prompt that shows the answer."""
    texts = {key: getattr(data_format, key) or "" for key in TEMPLATES}
    for key, text in texts.items():
        for written, meant in template.near_misses(text):
            if _has(record, meant):
                yield f"data.{key}: {written} is trained as it is written. For the column, write {{{meant}}}"
    answers = [name for key in ("completion", "chosen", "rejected") for name in template.columns(texts[key])]
    shown = [(key, name) for key in ("system", "prompt") for name in template.columns(texts[key])]
    for key, name in shown:
        is_answer = any(_overlap(name, answer) for answer in answers) if answers else loose(name) in ANSWERS
        if is_answer and _has(record, name):
            cause = f"data.{key} has {{{name}}}, the answer's own column, so the model is shown the answer"
            yield f"{cause}. For the text {{{name}}}, write {{{template.LITERAL}{name}}}"


def _has(record: Record, name: str) -> bool:
    try:
        column(record, name)
    except DataError:
        return False
    return True


def _overlap(one: str, other: str) -> bool:
    """Whether they name the same value, or one that is inside the other."""
    steps = (map(loose, name.split(".")) for name in (one, other))
    return all(a == b for a, b in zip(*steps, strict=False))
