"""Parses a record as a conversation, a document, a preference pair or a prompt, by its data format."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ftcli.data.formats.columns import as_text, column, column_json, column_text, fill, parsed
from ftcli.data.formats.content import text_of_parts
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.detect import DataFormat, detect_format, template_warnings, wanted_columns
from ftcli.data.formats.images import listed_images, with_images
from ftcli.data.formats.messages import holds_messages, is_answer, read_messages, with_usual_roles
from ftcli.data.formats.shaping import ValueMapper, value_of
from ftcli.data.formats.tool_use import read_tools, with_results_in_order
from ftcli.data.records import DataError, Record
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Task

_LABELS = dict.fromkeys(("true", "1", "1.0", "good", "yes", "desirable"), 1.0)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "bad", "no", "undesirable"), 0.0)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class RecordParser:
    """Makes a conversation, document, pair or prompt of each record of one source."""

    def __init__(self, columns: Columns, task: Task = Task.ANSWERS) -> None:
        self.columns = columns
        self.task = task
        self.wanted = wanted_columns(columns, task)
        self.mapped = ValueMapper(columns.map or {})
        self._formats: dict[tuple[str, ...], DataFormat] = {}

    def data_format(self, record: Record) -> DataFormat:
        names = tuple(record.fields)
        if names not in self._formats:
            if len(self._formats) > 1000:
                self._formats.clear()
            with _blaming_a_short_line(record):
                data_format = detect_format(record, self.columns, self.task)
            self._formats[names] = replace(data_format, warnings=tuple(template_warnings(data_format, record)))
        return self._formats[names]

    def parse(self, record: Record) -> Row:
        data_format = self.data_format(record)
        record = self.mapped(record)
        if self.columns.roles:
            record = with_usual_roles(record, self.columns.roles.by_name())
        if data_format.fallback_prompt and _lacks_a_column(record, data_format):
            data_format = replace(data_format, prompt=data_format.fallback_prompt)
        with _blaming_a_short_line(record):
            return self._parse(record, data_format)

    def _parse(self, record: Record, data_format: DataFormat) -> Row:
        if data_format.text:
            text = Message("", fill(data_format.text, record))
            return Document(record.source, "" if text.blank else text.content, ends=not record.continues)
        named = bool(self.columns.prompt or self.columns.messages)
        if self.task in (Task.PROMPTS, Task.REWARDED):
            return _prompted(record, data_format, self.task == Task.REWARDED)
        if data_format.chosen and data_format.rejected:
            sides = _sides(record, data_format, [data_format.chosen, data_format.rejected], named)
            return _judged(
                record, sides, _shared(*sides), _margin(record, data_format.margin) if data_format.margin else 0.0
            )
        if not data_format.completion:
            row = _conversation(record, data_format, read_messages(record, data_format.messages or "", True, []))
        elif data_format.label:
            (row,) = _sides(record, data_format, [data_format.completion], named)
        else:
            row = _conversation(record, data_format, _answered(record, data_format))
        if data_format.label:  # it judges what follows the user's last message
            asked = _after_last_question(row.messages)
            return _judged(record, (row,), asked, _label(record, data_format.label))
        return row


def unused_columns(data_format: DataFormat, record: Record) -> tuple[str, ...]:
    """Of a record that has been parsed. Among them is a column of images that it had no place for."""
    name = data_format.unnamed_images
    is_unused = name and not record.images and listed_images(record, name)
    return (*data_format.unused, name) if name and is_unused else data_format.unused


def _lacks_a_column(record: Record, data_format: DataFormat) -> bool:
    """Whether a column of the prompt's template that the fallback does without is blank, or is not there."""
    optional = {*template.columns(data_format.prompt or "")} - {*template.columns(data_format.fallback_prompt or "")}
    return any(not value_of(record, name) for name in optional if not name.startswith(template.LITERAL))


@contextmanager
def _blaming_a_short_line(record: Record) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if not record.lacks:
            raise
        cause = f"ends after {len(record.fields)} cells, before the column {record.lacks[0]}"
        raise DataError(record.source, cause, "Complete the row, or remove it. The file may be cut short.") from error


def _conversation(record: Record, data_format: DataFormat, messages: list[Message]) -> Conversation:
    if data_format.system and (system := _system(record, data_format.system)).content.strip():
        if not messages or messages[0].role != "system":
            messages.insert(0, system)
        elif messages[0].content != system.content:
            cause = "has its own system message, as well as one from data.system or a column"
            raise DataError(record.source, cause, "Remove one of them.")
    images = data_format.images or data_format.unnamed_images
    messages = with_images(messages, record, images, is_named=bool(data_format.images))
    messages = with_results_in_order(messages, record.source)  # each result has its images by now
    tools = read_tools(record, data_format.tools) if data_format.tools else None
    arguments = None
    if data_format.template_args and (arguments := column_json(record, data_format.template_args) or None):
        if not isinstance(arguments, dict):
            raise DataError(record.source, f"{data_format.template_args} is not an object", "Correct the row.")
        as_text(arguments, record, data_format.template_args)
    return Conversation(record.source, tuple(messages), tools, arguments)


def _prompted(record: Record, data_format: DataFormat, with_columns: bool) -> PromptRow:
    messages = (
        read_messages(record, data_format.messages, True, []) if data_format.messages else _prompt(record, data_format)
    )
    answers: list[Message] = []
    if data_format.messages and messages and messages[-1].role == "assistant":  # all since the user spoke is the answer
        asked = _after_last_question(messages) or len(messages) - 1
        messages, answers = messages[:asked], messages[asked:]
    _require_unanswered(record, messages)
    answers = _extended(record, data_format.completion, "assistant", []) if data_format.completion else answers
    prompt = _conversation(record, data_format, _untrained(messages))
    listed = bool(data_format.messages) or _listed(record, data_format.prompt or "")
    gold = answers[-1].content if answers and not answers[-1].blank else None
    return PromptRow(record.source, prompt, listed, gold, record.fields if with_columns else None)


def _after_last_question(messages: Sequence[Message]) -> int:
    """Returns the index that follows the user's last message, or 0 if the user has none."""
    return max((i + 1 for i, message in enumerate(messages) if message.role == "user"), default=0)


def _require_unanswered(record: Record, prompt: list[Message]) -> None:
    if prompt and prompt[-1].role == "assistant":
        raise DataError(record.source, "has a prompt that ends with an answer", "End it with the user's message.")


def _untrained(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(weight=None) for message in messages]


def _answered(record: Record, data_format: DataFormat) -> list[Message]:
    messages = _extended(record, data_format.completion or "", "assistant", _prompt(record, data_format))
    name = _only_column(data_format.completion or "")
    if name and column(record, name) == [] and _listed(record, data_format.prompt or ""):
        messages.pop()  # an empty list of messages. The text "[]" is an answer
    return messages


def _system(record: Record, text: str) -> Message:
    in_parts = text_of_parts(column(record, name)) if (name := _only_column(text)) else None
    return Message("system", fill(text, record) if in_parts is None else (Part(as_text(in_parts, record, "system")),))


def _prompt(record: Record, data_format: DataFormat) -> list[Message]:
    messages = []
    for pair in (parsed(column(record, data_format.history)) or []) if data_format.history else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(
                record.source, f"{data_format.history} is not a list of pairs", 'Write [["ask", "answer"], ...].'
            )
        asked, answer = ((Part(as_text(text, record, "history")),) for text in pair)
        messages += [Message("user", asked), Message("assistant", answer, 1.0)]
    messages = _extended(record, data_format.prompt or "", "user", messages)
    if data_format.material and (material := column_text(record, data_format.material)).strip():
        last = messages.pop()
        before = () if last.blank else (*last.parts, Part("\n\n", fixed=True))
        messages.append(last._replace(parts=(*before, Part(material))))
    return messages


def _extended(record: Record, text: str, role: str, before: list[Message]) -> list[Message]:
    trained = role == "assistant"
    if (name := _only_column(text)) and (_listed(record, text) or (not trained and column(record, name) == [])):
        return read_messages(record, name, trained, before)
    return [*before, Message(role, fill(text, record), 1.0 if trained else None)]


def _listed(record: Record, text: str) -> bool:
    """Whether the template is one bare column, and that holds messages."""
    return bool((name := _only_column(text)) and holds_messages(column(record, name)))


@lru_cache(maxsize=256)
def _only_column(text: str) -> str | None:
    pieces = template.split(text)
    return pieces[1] if len(pieces) == 3 and not pieces[0] + pieces[2] else None


def _sides(record: Record, data_format: DataFormat, texts: list[str], named: bool) -> tuple[Conversation, ...]:
    """The judged answers, each after the prompt. `named` says that the recipe itself says where that is."""
    sides = [_judged_answer(record, text) for text in texts]
    before = read_messages(record, data_format.messages, False, []) if data_format.messages else []
    before = _prompt(record, data_format) if data_format.prompt else before
    if all(len(side) == 1 and _transcript(side[0].content) for side in sides):
        if not before or all(before[-1].content.strip() in side[0].content for side in sides):
            sides = [_transcript(side[0].content) for side in sides]
            before = []
    elif len(before) == 1 and (transcript := _transcript(before[0].content)) and transcript[-1].blank:
        before = transcript[:-1]
        sides = [[side[0]._replace(parts=(Part(side[0].content.strip()),)), *side[1:]] for side in sides]
    if before and before[-1].role == "assistant" and before[-1].content in [side[-1].content for side in sides]:
        before.pop()  # a column of messages that ends in one of the answers
    before = _untrained(before)
    return tuple(_conversation(record, data_format, _after(record, before, side, named)) for side in sides)


def _judged_answer(record: Record, text: str) -> list[Message]:
    value = column(record, name) if (name := _only_column(text)) else None
    if name and is_answer(parsed(value)):
        return read_messages(record, name, True, [])
    if value == []:
        return [Message("assistant", (Part(""),), 1.0)]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        raise DataError(record.source, f"{name} is a list of texts", f'Choose one, as in "{{{name}.0}}".')
    return _extended(record, text, "assistant", [])


def _after(record: Record, before: list[Message], side: list[Message], named: bool) -> list[Message]:
    """A side that starts with the user's turn holds its own prompt, or the end of it."""
    if side[0].role in ("system", "user"):
        said, own = ([(message.role, message.content.strip()) for message in some] for some in (before, side))
        if own[0] in said:
            return before[: said.index(own[0])] + side
        if named and not set(said) <= set(own):
            cause = "has a whole conversation as an answer, and the prompt that the recipe names is not in it"
            raise DataError(record.source, cause, "Remove data.prompt and data.messages.")
        return side
    if not before:
        fix = 'Name its column, as in data.prompt: "{a}"; or give whole conversations as the answers.'
        raise DataError(record.source, f"has no prompt (columns: {listing(list(record.fields))})", fix)
    _require_unanswered(record, before)
    return before + side


def _transcript(text: str) -> list[Message]:
    """Turns that begin with `Human:` and `Assistant:`, as in hh-rlhf."""
    start, *pieces = _SPEAKER.split(text)
    if start or pieces[:1] != ["Human"] or "Assistant" not in pieces[::2]:
        return []
    turns = zip(pieces[::2], ((Part(said.strip()),) for said in pieces[1::2]), strict=True)
    return [Message("user", parts) if who == "Human" else Message("assistant", parts, 1.0) for who, parts in turns]


def _shared(chosen: Conversation, rejected: Conversation) -> int:
    """How many messages the two begin with alike. Each keeps at least its last."""
    pairs = list(zip(chosen.messages, rejected.messages, strict=False))
    said = [
        [(m.role, m.content, _paths(m), m.reasoning, [call[1:] for call in m.calls]) for m in pair] for pair in pairs
    ]
    return next((index for index, (a, b) in enumerate(said) if a != b), len(pairs) - 1)


def _paths(message: Message) -> list[Path]:
    return [image.path for image in message.images]


def _judged(record: Record, sides: tuple[Conversation, ...], shared: int, rating: float) -> Preference:
    if any(message.weight not in (None, 1) for side in sides for message in side.messages[shared:]):
        raise DataError(record.source, "has a weight on an answer that is judged", "Remove it: only sft takes weights.")
    context = tuple(_untrained(sides[0].messages[:shared]))
    sides = tuple(side._replace(messages=context + side.messages[shared:]) for side in sides)
    return Preference(record.source, sides, shared, rating)


def _label(record: Record, name: str) -> float:
    text = column_text(record, name)
    if (label := _LABELS.get(text.strip().lower())) is None:
        raise DataError(record.source, f"{name} is {text[:40] or 'blank'}", "Write true or false, 1 or 0, good or bad.")
    return label


def _margin(record: Record, name: str) -> float:
    text = column_text(record, name)
    with suppress(ValueError):
        if math.isfinite(margin := float(text.strip() or 0)):
            return margin
    raise DataError(record.source, f"{name} is {text[:40]}", "Write a number, such as 0.5.")
