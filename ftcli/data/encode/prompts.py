"""Turns a prompt into an Example with nothing to train: the tokens that sampling starts from."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from ftcli.data.encode.merging import EVEN_SHORTENED, TOO_LONG, Merged, Merger, has_prompt
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Call, Conversation, Message, Part, PromptRow, Row
from ftcli.data.images.file import ImageFile
from ftcli.recipe.data import Overflow


@dataclass(frozen=True)
class PromptMerger(Merger):
    """Tokenises prompts to sample from. For the length limit, each has an answer of `longest_sample` tokens."""

    longest_sample: int = 0

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, PromptRow)
        messages: Sequence[Message] | None = row.prompt.messages
        if not messages or not has_prompt(messages):
            return Merged(dropped="no prompt")
        ids = self.prompt_for(row.prompt, messages)
        cap = self.cap
        length = len(ids) + self.longest_sample
        if cap and length > cap:
            if self.options.overflow in (Overflow.DROP, Overflow.ERROR):
                return Merged(dropped=TOO_LONG, length=length)
            messages = self.with_room(row.prompt, messages, self.longest_sample)
            if not messages:
                return Merged(dropped=EVEN_SHORTENED, length=length)
            ids = self.prompt_for(row.prompt, messages)
            if len(ids) >= cap:
                return Merged(dropped="prompt fills the length limit", length=length)
        example = Example.of_prompt(ids, row.source)
        return Merged([example], truncated=bool(cap and length > cap), length=length, note=self._note(row, messages))

    def _note(self, row: PromptRow, messages: Sequence[Message]) -> bytes:
        """Returns the JSON that is stored beside a prompt's tokens, for rewards and tools. `messages` may be cut."""
        chat = [{"role": message.role, "content": message.content} for message in messages]
        note = {"messages": chat, "listed": row.listed, "answer": row.answer, "columns": row.columns or {}}
        if row.prompt.images:
            note["columns"] = _with_paths(row.columns or {}, row.prompt.images)
        if self.tools is not None:
            self._require_runnable(row.prompt)
            note["conversation"] = row.prompt._replace(messages=tuple(messages))
        return json.dumps(note, default=lambda _: None).encode()

    def _require_runnable(self, chat: Conversation) -> None:
        """Raises an UnfitError if a row lists a tool that the agent lacks. It may list some, to be shown only those."""
        known = [tool["function"]["name"] for tool in self.tools or ()]
        for tool in chat.tools or ():
            name = tool["function"]["name"]
            if name not in known:
                raise UnfitError(
                    f"lists the tool {name}, which the recipe does not provide", "Add it to trainer.tools."
                )


def _with_paths(columns: dict[str, Any], images: list[ImageFile]) -> dict[str, Any]:
    """Returns a row's columns with its images' paths for a reward, and without data URLs to fill the cache."""
    text = re.sub(r"data:image/[\w+.-]+;base64,[\w+/=]*", "", json.dumps(columns, default=lambda _: None))
    return {**json.loads(text), "images": [str(image.path) for image in images]}


def conversation_of(prompt: Example) -> Conversation:
    """Returns the conversation that an agent's prompt was rendered from."""
    assert prompt.record is not None
    _, stored, tools, template_args, *_ = prompt.record.conversation
    messages = []
    for message in starmap(Message, stored):  # JSON has made a list of each named tuple
        parts = tuple(starmap(Part, message.parts))
        calls = tuple(starmap(Call, message.calls))
        messages.append(message._replace(parts=parts, calls=calls))
    return Conversation(prompt.source, tuple(messages), tools, template_args)
