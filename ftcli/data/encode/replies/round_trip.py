"""Checks a reader on the run's chat template: the template writes varied messages, and they must read back.

The messages have other names, keys and types than those that the reader was learnt from.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ftcli.data.encode.chat_template import REASONING, calling, functions_in
from ftcli.data.encode.rendering import OTHER_TEMPLATE
from ftcli.data.encode.replies.argument_types import Calls, are_equal
from ftcli.data.encode.replies.call_markers import Write, call_syntaxes
from ftcli.data.encode.replies.reader import MARKER, Reply, ReplyReader, ResponseTemplate
from ftcli.data.encode.tokens import UnfitError
from ftcli.errors import InputError

_THOUGHT = 'First find_city(place), then "clock".\n\nThat is all.'
_WORDS = "I will look."
_INDENTED = "  x = 1\n"
_SCALARS = {"place": 'Os, lo: "x" & <y>\nnext', "code": "007", "digits": "123", "nights": -3, "rate": 0.5, "on": True}
_NESTED = {"tags": ["a b", "c"], "sizes": [1, 2], "filter": {"near": {"km": 2}, "open": False, "kinds": ["inn"]}}
_CALLS: tuple[Calls, ...] = (
    [("find_city", _SCALARS)],
    [("hotel-search", _NESTED)],
    [("clock", {})],
    [("save", {"code": _INDENTED})],
    [("find_city", {"place": "Oslo"}), ("clock", {"zone": "Rome"})],
)


def proven_reader(markers: ReplyReader, write: Write, tokenizer: Any | None) -> ReplyReader:
    """Returns the first reader that reads back what the template writes. Raises if none reads an answer.

    `markers` knows all of a reply but its calls. `tokenizer` is given if it has a response template, which is tried
    first. If no reader passes on calls, the result reads none.
    """
    answers = list(_written(write, _answers(markers)))
    calls = list(_written(write, _calling_messages()))
    learnt = markers
    if calls:
        readers = (replace(markers, call_syntax=syntax) for syntax in call_syntaxes(write, markers))
        learnt = next((reader for reader in readers if not _first_misread(reader, answers + calls)), markers)
    if tokenizer:
        for is_untyped in (False, True):
            response_template = ResponseTemplate(tokenizer, is_untyped, reads_calls=bool(calls))
            described = replace(learnt, response_template=response_template)
            if not _first_misread(described, answers + calls) and not _reads_a_cut_call(described, calls):
                return described
    misread = _first_misread(learnt, answers)
    if misread:
        cause = f"An answer cannot be read back from the chat template, which writes {misread[:200]!r}."
        raise InputError(f"{cause}\n  {OTHER_TEMPLATE}")
    return learnt


def what_is_lost(reply: Reply, message: dict[str, Any]) -> str:
    """Names the first of a message's calls or arguments that the reply lacks or has otherwise, if any."""
    given = functions_in(message)
    for index, call in enumerate(given):
        if index >= len(reply.calls) or reply.calls[index][0] != call["name"]:
            return f"the call of {call['name']}"
        read = reply.calls[index][1]
        for key in (*call["arguments"], *read):
            if key not in read or key not in call["arguments"] or not are_equal(read[key], call["arguments"][key]):
                return f"the argument {key} of {call['name']}"
    if len(reply.calls) > len(given):
        return "the number of calls"
    return ""


def _answers(markers: ReplyReader) -> Iterator[dict[str, Any]]:
    """Yields answers. One has the plain words of the template's own frame, which must not be taken for it."""
    frame = " ".join((markers.reasoning_opener, markers.answer_opener, markers.answer_closer))
    frame_words = " ".join(re.findall(r"\w+", MARKER.sub(" ", frame)))
    for content in (f'Yes: {frame_words} "two" & f(x).\n\n- Done', '{"label": [1, "a"]}'):
        yield {"role": "assistant", "content": content}
        yield {"role": "assistant", "content": content, "reasoning_content": _THOUGHT}


def _calling_messages() -> Iterator[dict[str, Any]]:
    for calls in _CALLS:
        yield calling(calls)
    yield calling(_CALLS[-1][:1]) | {"content": _WORDS}
    yield calling(_CALLS[-1]) | {"reasoning_content": _THOUGHT}
    yield calling(_CALLS[-1][:1]) | {"reasoning_content": _THOUGHT}


def _written(write: Write, messages: Iterator[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yields each message that the template writes in full, with its prompt and its text.

    The others need no check here, because a row like them is refused.
    """
    for message in messages:
        with suppress(UnfitError):
            prompt, text = write(message)
            calls = functions_in(message)
            is_trimmed = _INDENTED.strip() in text and _INDENTED[:-1] not in text
            if not is_trimmed and all(key in text for call in calls[-1:] for key in (*call["arguments"], call["name"])):
                yield message, prompt, text


def _reads_a_cut_call(reader: ReplyReader, written: list[tuple[dict[str, Any], str, str]]) -> bool:
    """Returns whether the reader takes a call that breaks off within its arguments for a whole call."""
    return any(reader.read(prompt, text[: text.index("007")]).calls for _, prompt, text in written if "007" in text)


def _first_misread(reader: ReplyReader, written: list[tuple[dict[str, Any], str, str]]) -> str:
    """Returns the first text that does not read back as its message."""
    for message, prompt, text in written:
        reply = reader.read(prompt, text)
        reasoning = next((thought for thought in (_THOUGHT, REASONING) if thought[:20] in text), "")
        read = (reply.reasoning.split(), (reply.answer or "").split())
        words = message["content"].split()
        are_words_reasoning = "tool_calls" in message and not reasoning and read == (words, [])  # as in gpt-oss
        if what_is_lost(reply, message) or not (read == (reasoning.split(), words) or are_words_reasoning):
            return text
    return ""
