"""Writes a kept sample, or a pair, as a row that `train` reads.

A made row has its conversation in `messages`, so it needs no templates. It also has the input row's columns, with the
new answer in the answer's column, so the templates of the input's recipe read it too.
"""

import base64
import re
from collections.abc import Sequence
from typing import Any

from ftcli.commands.generate.drawing import Drawn
from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.commands.generate.tables import input_name
from ftcli.data.cache.overlap import given_texts
from ftcli.data.formats.conversation import Message, Part, Preference, conversations_in
from ftcli.data.formats.detect import ANSWERS, CHATS, CHOSEN, LABELS, MADE_BY, REJECTED, SYSTEMS, TEMPLATE_ARGS
from ftcli.data.images.file import ImageFile
from ftcli.data.records import loose
from ftcli.disk.cache import cache_root
from ftcli.recipe import template
from ftcli.recipe.data import Source
from ftcli.rewards.transcript import as_written


def training_row(
    prompt: EncodedPrompt, samples: Sequence[Drawn], source: Source, tools: Any, made_by: dict[str, Any]
) -> dict[str, Any]:
    """Returns the row for a sample, or for a pair. `source` has the input's templates, and `tools` are an agent's."""
    chat = prompt.chat
    assert chat is not None
    answers = [sample.messages or [] for sample in samples]
    asked = samples[0].prompt or list(map(_message, chat.messages))
    made: dict[str, Any]
    if len(samples) == 1:
        made = _as_read_by(source.completion, source, answers[0]) or {_answer_column(source, prompt): _cell(answers[0])}
        made["messages"] = [*asked, *answers[0]]
    else:
        made = {"messages": asked}
        for key, messages in zip(("chosen", "rejected"), answers, strict=True):
            made |= {key: _cell(messages)} | _as_read_by(getattr(source, key), source, messages)
    images = list(map(_image, chat.images))
    extras = {"images": images, source.images or "images": images, TEMPLATE_ARGS: chat.template_args}
    made |= {name: value for name, value in (extras | {"tools": chat.tools or tools}).items() if value}
    facts = {"source": prompt.record.source, "given": _given(prompt), **made_by}
    for name, sample in zip(("reward", "rejected_reward"), samples, strict=False):
        if "generated_reward" in sample.answer:
            facts[name] = sample.answer["generated_reward"]
    made[MADE_BY] = facts
    return _input_columns(prompt, source, made) | made


def _given(prompt: EncodedPrompt) -> list[str] | None:
    """Returns what the input row gave to its prompt, by which an evaluation row is known under any other template.

    It is None if the messages have nothing else.
    """
    chat = prompt.row.prompt if isinstance(prompt.row, Preference) else conversations_in(prompt.row)[0]
    assert prompt.chat is not None
    given = chat.given or [text for message in chat.messages for text in given_texts(message)]
    return None if given == [message.content for message in prompt.chat.messages] else given


def _input_columns(prompt: EncodedPrompt, source: Source, made: dict[str, Any]) -> dict[str, Any]:
    """Returns the input row's columns. An old answer and its rating get `input_` before their names."""
    assert prompt.chat is not None
    in_prompt = _columns_of(source.system, source.prompt)
    old = {*_columns_of(source.completion, source.chosen, source.rejected), *ANSWERS, *CHOSEN, *REJECTED, *LABELS}
    old |= {"margin", *map(_top, filter(None, (source.label, source.margin)))}
    first = prompt.chat.messages[0]
    fields = prompt.record.fields
    # A system message that --system has replaced would be put back.
    old |= {loose(name) for name in fields if loose(name) in SYSTEMS and first.content != fields[name]}
    taken = (old - in_prompt) | {*map(loose, made), *CHATS, _top(source.messages or "messages")}
    return {
        name if input_name(loose(name), taken) == loose(name) else f"input_{name}": value
        for name, value in fields.items()
    }


def _columns_of(*templates: str | None) -> set[str]:
    return {_top(name) for text in templates for name in template.columns(text)}


def _top(name: str) -> str:
    """Returns the column that a template's dotted name starts with, as a loose name."""
    return loose(name.partition(".")[0])


def _answer_column(source: Source, prompt: EncodedPrompt) -> str:
    """Returns the column in which a recipe without a template for the answer would look for it."""
    present = {loose(name): name for name in prompt.record.fields}
    free = present.keys() - _columns_of(source.prompt, source.completion)
    return next((present[name] for name in ANSWERS if name in free), "completion")


def _as_read_by(text: str | None, source: Source, messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the column and the value of which a template, after data.map, makes this answer.

    The value is blank if there is none, so the row is dropped under that template. The result is empty unless the
    template has exactly one column.
    """
    pieces = template.split(text or "")
    if len(pieces) != 3 or "." in pieces[1]:
        return {}
    before, name, after = pieces
    mapping = next((values for column, values in (source.map or {}).items() if loose(column) == loose(name)), None)
    answer = _cell(messages)
    if not (before or after or mapping):
        return {name: answer}
    match = re.fullmatch(f"{re.escape(before.strip())}(.*){re.escape(after.strip())}", str(answer).strip(), re.DOTALL)
    value = match[1].strip() if match and isinstance(answer, str) else ""
    if mapping:
        value = next((old for old, new in mapping.items() if new == value), "")
    return {name: value}


def _cell(messages: list[dict[str, Any]]) -> Any:
    """Returns an answer for a column: as text, unless it has reasoning, calls or several turns."""
    if len(messages) == 1 and messages[0].keys() == {"role", "content"}:
        return messages[0]["content"]
    return messages


def _message(message: Message) -> dict[str, Any]:
    """Returns a message of the prompt. An earlier answer is the data's and not the model's, so it is not trained."""
    written = as_written(message) | (message.others or {})
    if message.images:
        written["content"] = list(map(_part, message.parts))
    if message.calls:
        written["tool_calls"] = [call.as_written() for call in message.calls]
    if message.call_id:
        written["tool_call_id"] = message.call_id
    if message.role == "assistant":
        written["weight"] = 0
    return written


def _part(part: Part) -> dict[str, str]:
    """Returns a part of a message. An image's part waits for the next value of the images column."""
    return {"type": "image"} if part.image else {"type": "text", "text": part.text}


def _image(image: ImageFile) -> str:
    """Returns an image's whole path. An image that has only the cache's copy goes into the row itself."""
    if image.path.is_relative_to(cache_root()):
        return f"data:;base64,{base64.b64encode(image.read()).decode()}"
    return str(image.path.absolute())
