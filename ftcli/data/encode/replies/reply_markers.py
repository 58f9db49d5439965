"""Finds the markers around a model's reasoning and answers, from how its chat template writes made-up replies."""

import os
import re
from typing import Any

from ftcli.data.encode.chat_template import (
    ANSWER,
    ASSISTANT,
    CALLING,
    FUNCTION,
    QUESTION,
    REASONING,
    THOUGHT,
    USER,
    ChatTemplate,
)
from ftcli.data.encode.replies.reader import END_THINK, MARKER, THINK, ReplyReader


def reply_markers(template: ChatTemplate) -> ReplyReader:
    """Returns a reader that knows this template's reasoning and answers, but not yet its calls."""

    def written(*reply: dict[str, Any]) -> str:
        """Returns what follows the question."""
        chat = template.probe(USER, *reply, with_tools=any("tool_calls" in message for message in reply))
        return template.try_render(chat, opened=not reply).rpartition(QUESTION)[2]

    opening = written()
    plain = written(ASSISTANT)
    opener, closer = _around_reasoning(opening, plain, [written(reply | THOUGHT) for reply in (ASSISTANT, CALLING)])
    if not closer and (THINK in template.text or END_THINK in template.text):  # it leaves them to the model
        opener = THINK
        closer = END_THINK

    before, _, after = plain.partition(ANSWER)
    before = before[shared_length(opening, before) :]
    if closer:
        before = before.rpartition(closer)[2]
    after = after.partition(template.stop)[0]
    return ReplyReader(opener, closer, before.strip() or before, after.strip() or after)


def _around_reasoning(opening: str, plain: str, reasoned: list[str]) -> tuple[str, str]:
    """Returns the texts that open and close reasoning. Both are empty if the template writes none.

    `opening` is the generation prompt, and `plain` a reply without reasoning. `reasoned` has a reply with reasoning,
    and a call with it, because some templates write reasoning only before a call.
    """
    before, found, after = next((text for text in reasoned if REASONING in text), "").partition(REASONING)
    if not found:
        return "", ""
    between = re.split(f"{ANSWER}|{FUNCTION}", after)[0].strip()
    named = re.match(rf"(?:{MARKER.pattern})(\w+(?:{MARKER.pattern}))", between)  # as in <|close|>think<|sep|>
    if named:
        opens = re.search(rf"(?:{MARKER.pattern}){re.escape(named[1])}\Z", before)
        if opens:
            return opens[0], named[0]
    opener = before[shared_length(opening, before, plain) :].strip()
    marker = MARKER.match(between)
    if not marker:
        return opener, between
    closer = marker[0]
    if opener:
        return opener, closer

    # No opener is peculiar to a reply with reasoning. So only the prompt has one, in words, or every reply has it.
    in_prompt = opening[shared_length(opening, before) :].strip()
    if in_prompt and closer not in in_prompt:  # with the closer, it is an empty block that turns thinking off
        return in_prompt, closer
    last = re.search(rf"({MARKER.pattern})\w*\s*\Z", before)
    if last:
        return last[0].strip(), closer
    return "", closer


def shared_length(*texts: str) -> int:
    """Returns the length of the texts' common start, which never ends within a word or a marker."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (by character is what is meant)
    if all(re.match(r"\w", text[len(shared) :]) for text in texts):
        shared = re.sub(r"\w+\Z", "", shared)
    return len(re.sub(r"<[^<>\s]*\Z|\[/?[A-Z_ ]*\Z", "", shared))
