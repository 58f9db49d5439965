"""Splits a model's reply into its reasoning, its answer and its tool calls. No other code reads what a model writes.

A tokenizer may describe its model's replies, in a `response_template`. Otherwise their form is learnt from how the
chat template writes made-up replies. `<think>` tags always count, since any model can be trained to use them.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ftcli.data.encode.replies.argument_types import Calls, Untyped, is_plain_json
from ftcli.data.encode.replies.call_syntax import CallSyntax, SplitReply, as_arguments

THINK = "<think>"
END_THINK = "</think>"
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")  # as templates spell their special tokens


class Reply(NamedTuple):
    """Holds the parts of what a model wrote."""

    reasoning: str
    answer: str | None  # None if the sample ended while it was reasoning
    call_text: str
    whole: str  # with the opening marker, where it was the prompt that opened the reasoning
    calls: Calls = ()  # their arguments still need `with_types`

    @property
    def output(self) -> str | None:
        """Returns the text that a reward or a metric judges: the answer and any calls. None if there is no answer."""
        if self.answer is None:
            return None
        return self.answer + self.call_text

    @property
    def is_malformed(self) -> bool:
        """Returns whether the model tried to call tools, and at least one call cannot be read."""
        return bool(self.call_text) and not self.calls


@dataclass(frozen=True)
class ResponseTemplate:
    """Reads replies by the description that a tokenizer has of them."""

    tokenizer: Any
    is_untyped: bool  # it gives every argument as text
    reads_calls: bool

    def read(self, prompt: str, text: str, whole: str) -> Reply:
        """Parses a reply. Raises a ValueError if it cannot, as for a call that is not valid JSON."""
        message = self.tokenizer.parse_response(text, prefix=prompt)
        reasoning = next(filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking"))), "")
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        calls = tuple(map(self._call, functions))
        answer = message.get("content") or ""
        if reasoning and not answer and not calls:  # it was cut off while it was reasoning
            answer = None
        if not isinstance(answer, str | None) or not isinstance(reasoning, str):
            raise ValueError("The response template gives more than text.")
        if answer and (THINK in answer or END_THINK in answer):
            raise ValueError("The response template does not know these tags.")
        if not calls:
            return Reply(reasoning, answer, "", whole)
        return Reply(reasoning, answer, json.dumps(functions, ensure_ascii=False), whole, calls)

    def _call(self, function: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        arguments = as_arguments(function.get("arguments"))
        if arguments is None or not isinstance(function.get("name"), str) or not is_plain_json(function):
            raise ValueError("A call lacks its name or its arguments, or cannot be logged.")
        if self.is_untyped:
            arguments = {key: Untyped(value) if isinstance(value, str) else value for key, value in arguments.items()}
        return function["name"], arguments


@dataclass(frozen=True)
class ReplyReader:
    """Reads a reply by the text around each of its parts. What a model does not have is empty."""

    reasoning_opener: str = ""
    reasoning_closer: str = ""
    answer_opener: str = ""
    answer_closer: str = ""
    call_syntax: CallSyntax | None = None
    response_template: ResponseTemplate | None = None

    @property
    def reads_calls(self) -> bool:
        """Returns whether this reader knows how the model writes tool calls."""
        return bool(self.call_syntax or (self.response_template and self.response_template.reads_calls))

    def read(self, prompt: str, text: str) -> Reply:
        """Splits a sample into its parts. `text` has no stop token. Of the prompt, its end is enough.

        With no prompt, the text is a row's answer or a server's, which the chat template has not written.
        """
        whole = (self.opened_by(prompt) or "") + text
        end = self._start_of_calls(whole)  # an argument may well hold the markers of reasoning
        if self.response_template and prompt:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                reply = self.response_template.read(prompt, text, whole)
                if reply.calls or (reply.answer and end == len(whole)):  # it drops what is not in its form
                    return reply
        reasoning, rest = self._without_reasoning(whole[:end])
        if rest is None:
            return Reply(reasoning, None, "", whole)
        rest = self._after_opener(rest, bool(prompt)) + whole[end:]
        words, call_text, calls = self.call_syntax.split(rest) if self.call_syntax else SplitReply(rest)
        if self.answer_closer and words.rstrip().endswith(self.answer_closer.strip()):
            words = words.rstrip().removesuffix(self.answer_closer)
        if words != whole:  # the space that set it off from the other parts is not the answer's
            words = words.strip()
        return Reply(reasoning, words, call_text, whole, calls)

    def opened_by(self, prompt: str) -> str | None:
        """Returns the prompt's end from the marker that opens reasoning, or None if it does not end so."""
        for opener, _ in self._blocks():
            if opener and prompt[-200:].rstrip().endswith(opener):
                return prompt[prompt.rindex(opener) :]
        return None

    def is_named_in(self, pattern: str) -> bool:
        """Returns whether a regular expression has one of the markers, and so is about the whole reply."""
        parts = (self.reasoning_opener, self.reasoning_closer, self.answer_opener, self._trigger, THINK)
        return any(marker.lstrip("<[/") in pattern.replace("\\", "") for marker in MARKER.findall(" ".join(parts)))

    @property
    def _trigger(self) -> str:
        return self.call_syntax.trigger if self.call_syntax else ""

    def _start_of_calls(self, text: str) -> int:
        """Returns where the first trigger outside the reasoning is, or the text's length."""
        for trigger in re.finditer(re.escape(self._trigger) or "(?!)", text):
            if self._without_reasoning(text[: trigger.start()])[1] is not None:
                return trigger.start()
        return len(text)

    def _after_opener(self, text: str, is_from_template: bool) -> str:
        """Returns the text after the answer's opener. An opener in plain words counts only at the start."""
        if MARKER.search(self.answer_opener):
            return text.rpartition(self.answer_opener)[2]
        if not (self.answer_opener and is_from_template):
            return text
        boundary = r"\b" if self.answer_opener[-1].isalnum() else ""
        return re.sub(rf"\A\s*{re.escape(self.answer_opener)}{boundary}", "", text)

    def _blocks(self) -> list[tuple[str, str]]:
        """Returns each pair of markers that may stand around reasoning: the model's, and the think tags."""
        learnt = (self.reasoning_opener, self.reasoning_closer)
        tags = (THINK, END_THINK)
        if self.reasoning_closer and learnt != tags:
            return [learnt, tags]
        return [tags]

    def _without_reasoning(self, text: str) -> tuple[str, str | None]:
        """Returns the reasoning and the rest, which is None if a block is still open."""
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
            if closer in text and (not opener or closer.startswith("</")):  # it reasoned without saying so
                thought, _, text = text.rpartition(closer)
                thoughts.append(thought.strip())
        return "\n".join(thoughts), text
