"""Puts a conversation in the form that a client sends to a server."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ftcli.data.encode.chat_template import with_text_arguments
from ftcli.data.formats.conversation import Conversation, Message, Part


class Request(NamedTuple):
    """A request is messages that wait for an answer, in the form that `apply_chat_template` takes."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]

    @classmethod
    def of(cls, chat: Conversation, template_args: Mapping[str, Any]) -> "Request":
        """Returns the request for a conversation. `template_args` are the recipe's, which the row's override."""
        return cls(list(map(_as_sent, chat.messages)), chat.tools, {**template_args, **(chat.template_args or {})})

    @property
    def text(self) -> str:
        """Returns the last message's text, which is all that a model without a chat template is given."""
        return str(self.messages[-1]["content"])

    @property
    def has_tools(self) -> bool:
        """Returns whether it offers tools, or has their calls or results."""
        uses_tools = any("tool_calls" in message or message["role"] == "tool" for message in self.messages)
        return bool(self.tools) or uses_tools

    def for_ollama(self) -> dict[str, Any]:
        """Returns the fields of a chat's body in Ollama's API."""
        names = {"reasoning_content": "thinking", "name": "tool_name"}
        messages = [{names.get(key, key): value for key, value in message.items()} for message in self.messages]
        return {"messages": messages, "tools": self.tools}

    def for_openai(self) -> dict[str, Any]:
        """Returns the fields of a chat completion's body in OpenAI's API."""
        body = {"messages": list(map(with_text_arguments, self.messages))}
        extras = {"tools": self.tools, "chat_template_kwargs": self.template_args}
        return body | {name: value for name, value in extras.items() if value}


class Answer(NamedTuple):
    """An answer is a server's reply, in the parts that the server split it into."""

    content: str
    reasoning: str
    has_stopped: bool
    prompt_tokens: int


def _as_sent(message: Message) -> dict[str, Any]:
    extras = {
        "tool_calls": [call.as_written() for call in message.calls],
        "reasoning_content": message.reasoning,
        "name": message.name,
        "tool_call_id": message.call_id,
    }
    content = [_part(part) for part in message.parts] if message.images else message.content
    return {"role": message.role, "content": content} | {name: value for name, value in extras.items() if value}


def _part(part: Part) -> dict[str, Any]:
    """Returns a part of a message. An image goes as training saw it: upright, and on white.

    A server may not do either.
    """
    if not part.image:
        return {"type": "text", "text": part.text}
    from ftcli.data.images.pixels import data_url, decoded

    return {"type": "image_url", "image_url": {"url": data_url(decoded(part.image))}}
