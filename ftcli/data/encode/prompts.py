"""A prompt to an Example with nothing to train: the tokens that sampling starts from."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from ftcli.data.encode.merging import EVEN_SHORTENED, TOO_LONG, Merged, Merger, has_prompt
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Call, Conversation, Message, Part, PromptRow, Row
from ftcli.data.images.file import ImageFile
from ftcli.recipe.data import Overflow


@dataclass(frozen=True)
class PromptMerger(Merger):
    """For the length limit, the answer counts as the longest sample."""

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
            if len(ids := self.prompt_for(row.prompt, messages)) >= cap:
                return Merged(dropped="prompt fills the length limit", length=length)
        example = Example(row.source, (TokenSequence.of(ids, [0.0] * len(ids)),))
        chat = [{"role": message.role, "content": message.content} for message in messages]
        note = {"messages": chat, "listed": row.listed, "answer": row.answer, "columns": row.columns or {}}
        if images := row.prompt.images:
            note["columns"] = _with_paths(row.columns or {}, images)
        if self.tools is not None:
            self._require_runnable(row.prompt)
            note["conversation"] = row.prompt._replace(messages=tuple(messages))
        written = json.dumps(note, default=lambda _: None).encode()
        return Merged([example], truncated=bool(cap and length > cap), length=length, note=written)

    def _require_runnable(self, chat: Conversation) -> None:
        """A row may list some of the agent's tools, to be shown only those."""
        known = [tool["function"]["name"] for tool in self.tools or ()]
        for name in (name for tool in chat.tools or () if (name := tool["function"]["name"]) not in known):
            raise UnfitError(f"lists the tool {name}, which nothing would run", "Add it to trainer.tools.")


def _with_paths(columns: dict[str, Any], images: list[ImageFile]) -> dict[str, Any]:
    """A reward gets the images' files, and the token cache gets no data URL."""
    text = re.sub(r"data:image/[\w+.-]+;base64,[\w+/=]*", "", json.dumps(columns, default=lambda _: None))
    return {**json.loads(text), "images": [str(image.path) for image in images]}


def conversation_of(prompt: Example) -> Conversation:
    """Returns the conversation that an agent's prompt was rendered from."""
    assert prompt.record is not None
    _, stored, tools, template_args = prompt.record.conversation
    messages = (Message(*fields) for fields in stored)
    rebuilt = tuple(
        one._replace(parts=tuple(starmap(Part, one.parts)), calls=tuple(starmap(Call, one.calls))) for one in messages
    )
    return Conversation(prompt.source, rebuilt, tools, template_args)
