"""Parses a record as a conversation, a document, a preference pair or a prompt, by its data format."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ftcli.data.formats.columns import as_text, column, column_json, column_text, fill, only_column, parsed
from ftcli.data.formats.content import text_of_parts
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.detect import MADE_BY, DataFormat, detect_format, template_warnings, wanted_columns
from ftcli.data.formats.head_rows import labelled_text, query_with_passages
from ftcli.data.formats.images import listed_images, with_images
from ftcli.data.formats.messages import holds_messages, is_answer, read_messages, with_usual_roles
from ftcli.data.formats.shaping import ValueMapper, value_of
from ftcli.data.formats.tool_use import read_tools, with_results_in_order
from ftcli.data.labels import number_in
from ftcli.data.records import DataError, Record
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.data import PASSAGE_TASKS, Columns, Task

_LABELS = dict.fromkeys(("true", "1", "1.0", "good", "yes", "desirable"), 1.0)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "bad", "no", "undesirable"), 0.0)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class RecordParser:
    """Makes a conversation, document, pair or prompt of each record of one source."""

    def __init__(self, columns: Columns, task: Task = Task.ANSWERS, needs_targets: bool = True) -> None:
        """Without `needs_targets`, a row for a head may lack its labels or its relevance."""
        self.needs_targets = needs_targets
        self.columns = columns
        self.task = task
        self.wanted = wanted_columns(columns, task)
        self.mapped = ValueMapper(columns.map or {})
        self._formats: dict[tuple[str, ...], DataFormat] = {}

    def data_format(self, record: Record) -> DataFormat:
        """Returns a record's data format, which is detected once for each set of columns."""
        names = tuple(record.fields)
        if names not in self._formats:
            if len(self._formats) > 1000:
                self._formats.clear()
            with _blaming_a_short_line(record):
                data_format = detect_format(record, self.columns, self.task, self.needs_targets)
            self._formats[names] = replace(data_format, warnings=tuple(template_warnings(data_format, record)))
        return self._formats[names]

    def parse(self, record: Record) -> Row:
        """Returns the row that a record stands for. Raises a DataError if it is a bad row."""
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
        if self.task == Task.CLASSES:
            return labelled_text(record, data_format)
        if self.task in PASSAGE_TASKS:
            return query_with_passages(record, data_format)
        is_prompt_named = bool(self.columns.prompt or self.columns.messages)
        if self.task in (Task.PROMPTS, Task.REWARDED):
            return _prompt_row(record, data_format, self.task == Task.REWARDED)
        if data_format.chosen and data_format.rejected:
            sides = _sides(record, data_format, [data_format.chosen, data_format.rejected], is_prompt_named)
            margin = _margin(record, data_format.margin) if data_format.margin else 0.0
            return _preference(record, sides, _shared_messages(*sides), margin)
        if not data_format.completion:
            messages = read_messages(record, data_format.messages or "", trained=True, before=[])
            row = _conversation(record, data_format, messages)
        elif data_format.label:
            (row,) = _sides(record, data_format, [data_format.completion], is_prompt_named)
        else:
            row = _conversation(record, data_format, _answered(record, data_format))
        if data_format.label:  # it judges what follows the user's last message
            return _preference(record, (row,), _after_last_question(row.messages), _label(record, data_format.label))
        return row


def unused_columns(data_format: DataFormat, record: Record) -> tuple[str, ...]:
    """Returns the columns that a parsed record left unused, with any column of images that it had no place for."""
    name = data_format.unnamed_images
    if name and not record.images and listed_images(record, name):
        return (*data_format.unused, name)
    return data_format.unused


def _lacks_a_column(record: Record, data_format: DataFormat) -> bool:
    """Returns whether the prompt needs a column that is blank or missing, and that the fallback does not."""
    optional = {*template.columns(data_format.prompt or "")} - {*template.columns(data_format.fallback_prompt or "")}
    return any(not value_of(record, name) for name in optional if not name.startswith(template.LITERAL))


@contextmanager
def _blaming_a_short_line(record: Record) -> Iterator[None]:
    """Replaces any fault in a line that has too few cells with an error that says so."""
    try:
        yield
    except DataError as error:
        if not record.lacks:
            raise
        cause = f"ends after {len(record.fields)} cells, before the column {record.lacks[0]}"
        raise DataError(record.source, cause, "Complete the row, or remove it. The file may be cut short.") from error


def _conversation(record: Record, data_format: DataFormat, messages: list[Message]) -> Conversation:
    """Returns the messages as a conversation, with the record's system message, images, tools and arguments."""
    if data_format.system:
        _insert_system(record, _system(record, data_format.system), messages)
    images = data_format.images or data_format.unnamed_images
    messages = with_images(messages, record, images, is_named=bool(data_format.images))
    messages = with_results_in_order(messages, record.source)  # each result has its images by now
    tools = read_tools(record, data_format.tools) if data_format.tools else None
    template_args = _template_args(record, data_format.template_args)
    given = _given(record) if data_format.messages else None
    return Conversation(record.source, tuple(messages), tools, template_args, given)


def _given(record: Record) -> list[str] | None:
    """Returns the texts that a made row's prompt was built from. Its messages add a teacher's templates."""
    made_by = parsed(record.fields.get(MADE_BY))
    texts = made_by.get("given") if isinstance(made_by, dict) else None
    return list(map(str, texts)) if isinstance(texts, list) else None


def _insert_system(record: Record, system: Message, messages: list[Message]) -> None:
    if not system.content.strip():
        return
    if not messages or messages[0].role != "system":
        messages.insert(0, system)
    elif messages[0].content != system.content:
        cause = "has its own system message, as well as one from data.system or a column"
        raise DataError(record.source, cause, "Remove one of them.")


def _template_args(record: Record, name: str | None) -> dict[str, Any] | None:
    if not name:
        return None
    arguments = column_json(record, name)
    if not arguments:
        return None
    if not isinstance(arguments, dict):
        raise DataError(record.source, f"{name} is not an object", "Correct the row.")
    as_text(arguments, record, name)  # raises if a value cannot be text
    return arguments


def _prompt_row(record: Record, data_format: DataFormat, with_columns: bool) -> PromptRow:
    """Returns a record as a prompt to sample from, with the text of its right answer if it has one."""
    answers: list[Message] = []
    if data_format.messages:
        messages = read_messages(record, data_format.messages, trained=True, before=[])
        if messages and messages[-1].role == "assistant":  # all since the user spoke is the answer
            end = _after_last_question(messages) or len(messages) - 1
            messages, answers = messages[:end], messages[end:]
    else:
        messages = _prompt(record, data_format)
    _require_unanswered(record, messages)
    if data_format.completion:
        answers = _with_template(record, data_format.completion, "assistant", [])
    prompt = _conversation(record, data_format, _untrained(messages))
    listed = bool(data_format.messages) or _holds_messages(record, data_format.prompt or "")
    answer = None
    if answers and not answers[-1].blank:
        answer = answers[-1].content
    return PromptRow(record.source, prompt, listed, answer, record.fields if with_columns else None)


def _after_last_question(messages: Sequence[Message]) -> int:
    """Returns the index that follows the user's last message, or 0 if the user has none."""
    return max((i + 1 for i, message in enumerate(messages) if message.role == "user"), default=0)


def _require_unanswered(record: Record, prompt: list[Message]) -> None:
    if prompt and prompt[-1].role == "assistant":
        raise DataError(record.source, "has a prompt that ends with an answer", "End it with the user's message.")


def _untrained(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(weight=None) for message in messages]


def _answered(record: Record, data_format: DataFormat) -> list[Message]:
    """Returns the messages of the prompt, followed by those of the completion."""
    messages = _with_template(record, data_format.completion or "", "assistant", _prompt(record, data_format))
    name = only_column(data_format.completion or "")
    if name and column(record, name) == [] and _holds_messages(record, data_format.prompt or ""):
        messages.pop()  # an empty list of messages. The text "[]" is an answer
    return messages


def _system(record: Record, text: str) -> Message:
    """Returns the system message that a template gives. A bare column may hold it as a list of text parts."""
    name = only_column(text)
    in_parts = text_of_parts(column(record, name)) if name else None
    if in_parts is None:
        return Message("system", fill(text, record))
    return Message("system", (Part(as_text(in_parts, record, "system")),))


def _prompt(record: Record, data_format: DataFormat) -> list[Message]:
    """Returns the messages of any history and of the prompt, with any material after the prompt's text."""
    history = _history(record, data_format.history) if data_format.history else []
    messages = _with_template(record, data_format.prompt or "", "user", history)
    material = column_text(record, data_format.material) if data_format.material else ""
    if material.strip():
        last = messages.pop()
        before = () if last.blank else (*last.parts, Part("\n\n", fixed=True))
        messages.append(last._replace(parts=(*before, Part(material))))
    return messages


def _history(record: Record, name: str) -> list[Message]:
    messages = []
    for pair in parsed(column(record, name)) or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(record.source, f"{name} is not a list of pairs", 'Write [["ask", "answer"], ...].')
        question, answer = (Part(as_text(text, record, "history")) for text in pair)
        messages += [Message("user", (question,)), Message("assistant", (answer,), weight=1.0)]
    return messages


def _with_template(record: Record, text: str, role: str, before: list[Message]) -> list[Message]:
    """Returns `before` and then what a template gives: a message of this role, or the messages in its bare column."""
    trained = role == "assistant"
    name = only_column(text)
    if name and (_holds_messages(record, text) or (not trained and column(record, name) == [])):
        return read_messages(record, name, trained, before)
    return [*before, Message(role, fill(text, record), weight=1.0 if trained else None)]


def _holds_messages(record: Record, text: str) -> bool:
    """Returns whether a template is one bare column, and that column holds messages."""
    name = only_column(text)
    return bool(name and holds_messages(column(record, name)))


def _sides(
    record: Record, data_format: DataFormat, texts: list[str], is_prompt_named: bool
) -> tuple[Conversation, ...]:
    """Returns a conversation for each template of a judged answer: the prompt, and then that answer.

    `is_prompt_named` says that the recipe itself says where the prompt is.
    """
    sides = [_judged_answer(record, text) for text in texts]
    prompt = []
    if data_format.messages:
        prompt = read_messages(record, data_format.messages, trained=False, before=[])
    if data_format.prompt:
        prompt = _prompt(record, data_format)
    prompt, sides = _split_transcripts(prompt, sides)
    if prompt and prompt[-1].role == "assistant" and prompt[-1].content in [side[-1].content for side in sides]:
        prompt.pop()  # a column of messages that ends in one of the answers
    prompt = _untrained(prompt)
    return tuple(
        _conversation(record, data_format, _with_prompt(record, prompt, side, is_prompt_named)) for side in sides
    )


def _split_transcripts(prompt: list[Message], sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Returns the prompt and the sides, with any that is an hh-rlhf transcript split into its turns."""
    if all(len(side) == 1 and _transcript(side[0].content) for side in sides):
        if not prompt or all(prompt[-1].content.strip() in side[0].content for side in sides):
            return [], [_transcript(side[0].content) for side in sides]
    elif len(prompt) == 1:
        turns = _transcript(prompt[0].content)
        if turns and turns[-1].blank:  # it ends with "Assistant:", and each side goes on from there
            stripped = [[side[0]._replace(parts=(Part(side[0].content.strip()),)), *side[1:]] for side in sides]
            return turns[:-1], stripped
    return prompt, sides


def _judged_answer(record: Record, text: str) -> list[Message]:
    name = only_column(text)
    value = column(record, name) if name else None
    if name and is_answer(parsed(value)):
        return read_messages(record, name, trained=True, before=[])
    if value == []:
        return [Message("assistant", (Part(""),), 1.0)]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        raise DataError(record.source, f"{name} is a list of texts", f'Choose one, as in "{{{name}.0}}".')
    return _with_template(record, text, "assistant", [])


def _with_prompt(record: Record, prompt: list[Message], side: list[Message], is_prompt_named: bool) -> list[Message]:
    """Returns a side with the prompt before it. A side that starts with the user's turn holds some or all of that."""
    if side[0].role in ("system", "user"):
        in_prompt = [(message.role, message.content.strip()) for message in prompt]
        in_side = [(message.role, message.content.strip()) for message in side]
        if in_side[0] in in_prompt:
            return prompt[: in_prompt.index(in_side[0])] + side
        if is_prompt_named and not set(in_prompt) <= set(in_side):
            cause = "has a whole conversation as an answer, and the prompt that the recipe names is not in it"
            raise DataError(record.source, cause, "Remove data.prompt and data.messages.")
        return side
    if not prompt:
        fix = 'Name its column, as in data.prompt: "{a}"; or give whole conversations as the answers.'
        raise DataError(record.source, f"has no prompt (columns: {listing(list(record.fields))})", fix)
    _require_unanswered(record, prompt)
    return prompt + side


def _transcript(text: str) -> list[Message]:
    """Splits a text into turns that begin with `Human:` and `Assistant:`, as in hh-rlhf. Any other text gives none."""
    start, *pieces = _SPEAKER.split(text)
    speakers = pieces[::2]
    if start or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return []
    messages = []
    for speaker, words in zip(speakers, pieces[1::2], strict=True):
        parts = (Part(words.strip()),)
        if speaker == "Human":
            messages.append(Message("user", parts))
        else:
            messages.append(Message("assistant", parts, weight=1.0))
    return messages


def _shared_messages(chosen: Conversation, rejected: Conversation) -> int:
    """Returns how many messages the two begin with alike. Each keeps at least its last as an answer."""
    pairs = list(zip(chosen.messages, rejected.messages, strict=False))
    for index, (in_chosen, in_rejected) in enumerate(pairs):
        if _substance(in_chosen) != _substance(in_rejected):
            return index
    return len(pairs) - 1


def _substance(message: Message) -> tuple[Any, ...]:
    """Returns what counts in comparing two messages. Their weights and the ids of their calls do not."""
    images = [image.path for image in message.images]
    calls = [(call.name, call.arguments) for call in message.calls]
    return message.role, message.content, images, message.reasoning, calls


def _preference(record: Record, sides: tuple[Conversation, ...], shared: int, rating: float) -> Preference:
    """Returns the sides as a Preference in which the first `shared` messages are the untrained prompt."""
    if any(message.weight not in (None, 1) for side in sides for message in side.messages[shared:]):
        raise DataError(
            record.source,
            "has a weight on an answer that is chosen, rejected or labelled",
            "Remove it: only sft takes weights.",
        )
    context = tuple(_untrained(sides[0].messages[:shared]))
    sides = tuple(side._replace(messages=context + side.messages[shared:]) for side in sides)
    return Preference(record.source, sides, shared, rating)


def _label(record: Record, name: str) -> float:
    text = column_text(record, name)
    label = _LABELS.get(text.strip().lower())
    if label is None:
        raise DataError(record.source, f"{name} is {text[:40] or 'blank'}", "Write true or false, 1 or 0, good or bad.")
    return label


def _margin(record: Record, name: str) -> float:
    text = column_text(record, name)
    margin = number_in(text.strip() or "0")
    if margin is None:
        raise DataError(record.source, f"{name} is {text[:40]}", "Write a number, such as 0.5.")
    return margin
