"""A record to a conversation: from `messages`, or from a prompt and a completion."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ftcli.data.columns import Part, as_text, column, fill, has_column
from ftcli.data.readers import DataError, Record, read_records
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.schema import Data, Source

ROLES = ("system", "user", "assistant")
# These carry meaning that would not reach the tokens, so a row that has one is refused.
_UNSUPPORTED = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    trained: bool = False

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def blank(self) -> bool:
        """Whether the row gave it nothing, whatever fixed words a template put around that."""
        given = [part for part in self.parts if not part.fixed] or self.parts
        return not any(part.text.strip() for part in given)


@dataclass(frozen=True)
class Conversation:
    source: str
    messages: tuple[Message, ...]

    def context(self, answer: int = 0) -> tuple[Message, ...]:
        """What comes before the first trained answer, or before the last for -1. An opening greeting is no answer."""
        asked = next((i for i, message in enumerate(self.messages) if message.role == "user"), 0)
        answers = [i for i, message in enumerate(self.messages) if message.trained and i > asked]
        return self.messages[: answers[answer]] if answers else self.messages


def read_conversations(source: Source, data: Data) -> Iterator[Conversation]:
    templates = (data.system or "", data.prompt or "{prompt}", data.completion or "{completion}")
    wanted = [name for text in templates for name in template.columns(text)] + [data.messages or "messages"]
    return (to_conversation(record, data) for record in read_records(source, wanted))


def to_conversation(record: Record, data: Data) -> Conversation:
    for name in ("tools", "functions"):
        if not (data.prompt and data.completion) and record.fields.get(name) not in (None, "", [], "[]"):
            raise DataError(record.source, f"has {name}, which ftcli cannot train on yet", "Remove the column.")
    templated = data.prompt or data.completion
    if data.messages or (not templated and has_column(record, "messages")):
        messages = _messages(record, data.messages or "messages", trained=True)
    elif templated or (has_column(record, "prompt") and has_column(record, "completion")):
        messages = _side(record, data.prompt, "prompt", "user") + _side(
            record, data.completion, "completion", "assistant"
        )
    else:
        cause = f"has no messages column, nor prompt and completion (found: {listing(list(record.fields))})"
        raise DataError(record.source, cause, 'Name the columns, as in data.prompt: "{a}" and data.completion: "{b}".')
    system = data.system or ("{system}" if not data.prompt and has_column(record, "system") else "")
    if (message := Message("system", fill(system, record))).content.strip():
        if messages and messages[0].role == "system":
            cause = f"has its own system message as well as {'data.system' if data.system else 'a system column'}"
            raise DataError(record.source, cause, "Remove one of them.")
        messages.insert(0, message)
    return Conversation(record.source, tuple(messages))


def _side(record: Record, text: str | None, name: str, role: str) -> list[Message]:
    trained = role == "assistant"
    text = text or f"{{{name}}}"
    pieces = template.split(text)
    if len(pieces) == 3 and not pieces[0] + pieces[2]:  # one bare column, which may hold messages
        value = _parsed(column(record, pieces[1]))
        if (
            isinstance(value, list)
            and value
            and all(isinstance(item, dict) and item.get("role") in (*ROLES, "tool") for item in value)
        ):
            return _messages(record, pieces[1], trained)
    return [Message(role, fill(text, record), trained)]


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list of messages as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _messages(record: Record, name: str, trained: bool) -> list[Message]:
    items = _parsed(column(record, name))
    if not isinstance(items, list):
        raise DataError(record.source, f"{name} is not a list", 'Write [{"role": "user", "content": "..."}, ...].')
    return [_message(record, f"{name}[{index}]", item, trained) for index, item in enumerate(items)]


def _message(record: Record, name: str, item: Any, trained: bool) -> Message:
    if not isinstance(item, dict) or "role" not in item:
        raise DataError(record.source, f"{name} has no role", 'Write {"role": "user", "content": "..."}.')
    if item["role"] not in ROLES:
        raise DataError(record.source, f"{name} has the role {item['role']}", f"Use one of {', '.join(ROLES)}.")
    for key in _UNSUPPORTED:
        if item.get(key):
            raise DataError(record.source, f"{name} has {key}, which ftcli cannot train on yet", "Put it in content.")
    if "content" not in item:
        raise DataError(record.source, f"{name} has no content (found: {listing(list(item))})", "Add it.")
    if item.get("weight") not in (None, 0, 1):
        raise DataError(record.source, f"{name} has the weight {item['weight']}", "Write 0 to skip an answer, or 1.")
    content = item["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if any(part["type"] != "text" or "text" not in part for part in content):
            raise DataError(record.source, f"{name} has a part that is not text", "Remove it: only text is trained.")
        content = "".join(as_text(part["text"], record, name) for part in content)
    trained = trained and item["role"] == "assistant" and item.get("weight") != 0
    return Message(item["role"], (Part(as_text(content, record, name)),), trained)
