"""A prompt to an Example with nothing to train: the tokens that sampling starts from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ftcli.data.encode.merging import EVEN_SHORTENED, TOO_LONG, Merged, Merger, has_prompt
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Message, PromptRow, Row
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
        note = json.dumps(
            {"messages": chat, "listed": row.listed, "answer": row.answer, "columns": row.columns or {}},
            default=lambda _: None,
        )
        return Merged([example], truncated=bool(cap and length > cap), length=length, note=note.encode())
