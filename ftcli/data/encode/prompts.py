"""A prompt to an Example with nothing to train: the tokens that sampling starts from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ftcli.data.encode.merging import TOO_LONG, Merged, Merger, has_prompt
from ftcli.data.encode.tokens import Ids
from ftcli.data.encode.truncation import shorten
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Message, Part, PromptRow, Row
from ftcli.recipe.data import Overflow

_STAND_IN = Message("assistant", (Part("."),), 1.0)


@dataclass(frozen=True)
class PromptMerger(Merger):
    """For the length limit, the answer counts as the longest sample."""

    longest_sample: int = 0

    def _merge(self, row: Row) -> Merged:
        assert isinstance(row, PromptRow)
        messages: Sequence[Message] | None = row.prompt.messages
        if not messages or not has_prompt(messages):
            return Merged(dropped="no prompt")

        def tokens(context: Sequence[Message]) -> Ids:
            return self._turn(self._chat(row.prompt, [*context, _STAND_IN]), _STAND_IN).prompt

        ids = tokens(messages)
        cap = self.cap
        length = len(ids) + self.longest_sample
        if cap and length > cap:
            if self.options.overflow in (Overflow.DROP, Overflow.ERROR):
                return Merged(dropped=TOO_LONG, length=length)
            if self.options.overflow == Overflow.TRUNCATE_PROMPT:
                messages = shorten(messages, lambda short: len(tokens(short)) + self.longest_sample <= cap)
            if not messages or len(ids := tokens(messages)) >= cap:
                return Merged(dropped="prompt fills the length limit", length=length)
        example = Example(row.source, (TokenSequence.of(ids, [0.0] * len(ids)),))
        chat = [{"role": message.role, "content": message.content} for message in messages]
        note = json.dumps(
            {"messages": chat, "listed": row.listed, "answer": row.answer, "columns": row.columns or {}},
            default=lambda _: None,
        )
        return Merged([example], truncated=bool(cap and length > cap), length=length, note=note.encode())
