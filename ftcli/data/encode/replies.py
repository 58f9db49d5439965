"""Splitting what a model says into its reasoning, its answer and its tool calls, by the model's own format.

A tokenizer may describe that format, as its `response_template`. Otherwise it is read from how the chat template
writes a made-up reply. `<think>` tags always count, since any model can be trained to use them.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

THINK = "<think>"
END_THINK = "</think>"
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")  # as templates spell their special tokens


class Reply(NamedTuple):
    """What a model said, in its parts."""

    reasoning: str
    answer: str | None  # None if the sample ended while it was reasoning
    calls: str  # as text
    whole: str  # with the opening marker, where it was the prompt that opened the reasoning

    @property
    def output(self) -> str | None:
        """What a reward or a metric looks at."""
        return None if self.answer is None else self.answer + self.calls


@dataclass(frozen=True)
class ReplyFormat:
    """The text around each part of a reply. What a model does not have is empty."""

    reasoning_opener: str = ""
    reasoning_closer: str = ""
    answer_opener: str = ""
    answer_closer: str = ""
    call_opener: str = ""
    tokenizer: Any = None  # if it has a response_template

    def split(self, prompt: str, text: str) -> Reply:
        """`text` is a sample without its stop token, and `prompt` at least the end of what it follows."""
        whole = (self.opened_by(prompt) or "") + text
        if self.tokenizer is not None and prompt:
            with suppress(ValueError):  # such as a call that is not valid JSON
                return self._parsed(prompt, text, whole)
        reasoning, said = self._without_reasoning(whole)
        if said is None:
            return Reply(reasoning, None, "", whole)
        said = said.rpartition(self.answer_opener)[2] if self.answer_opener else said
        answer, opener, calls = said.partition(self.call_opener) if self.call_opener else (said, "", "")
        if self.answer_closer and answer.rstrip().endswith(self.answer_closer):
            answer = answer.rstrip().removesuffix(self.answer_closer)
        return Reply(reasoning, answer if said == whole else answer.strip(), opener + calls, whole)

    def opened_by(self, prompt: str) -> str | None:
        """The end of the prompt, if that opens the reasoning."""
        for opener, _ in self._blocks():
            if opener and prompt[-200:].rstrip().endswith(opener):
                return prompt[prompt.rindex(opener) :]
        return None

    def is_named_in(self, pattern: str) -> bool:
        """Whether a regular expression has one of the markers, and so is about the whole reply."""
        parts = (self.reasoning_opener, self.reasoning_closer, self.answer_opener, self.call_opener, THINK)
        return any(marker.lstrip("<[/") in pattern.replace("\\", "") for marker in MARKER.findall(" ".join(parts)))

    def _blocks(self) -> list[tuple[str, str]]:
        own = [(self.reasoning_opener, self.reasoning_closer)] if self.reasoning_closer else []
        return list(dict.fromkeys([*own, (THINK, END_THINK)]))

    def _without_reasoning(self, text: str) -> tuple[str, str | None]:
        """The reasoning and the rest, which is None if a block is still open."""
        thoughts = []
        for opener, closer in self._blocks():
            kept, *blocks = text.split(opener) if opener else [text]
            for block in blocks:
                thought, closed, after = block.partition(closer)
                thoughts.append(thought.strip())
                kept += after
            if blocks and not closed:
                return "\n".join(thoughts), None
            text = kept
            if closer in text and (not opener or closer == END_THINK):  # it reasoned without saying so
                thought, _, text = text.rpartition(closer)
                thoughts.append(thought.strip())
        return "\n".join(thoughts), text

    def _parsed(self, prompt: str, text: str, whole: str) -> Reply:
        message = self.tokenizer.parse_response(text, prefix=prompt)
        reasoning = next(filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking"))), "")
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        answer = message.get("content") or ("" if calls or not reasoning else None)
        if not isinstance(answer, str | None) or not isinstance(reasoning, str):
            raise ValueError("The response template gives more than text.")
        return Reply(reasoning, answer, json.dumps(calls, ensure_ascii=False) if calls else "", whole)
