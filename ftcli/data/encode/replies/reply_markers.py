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
    opener, closer = _around_reasoning(opening, plain, [written(one | THOUGHT) for one in (ASSISTANT, CALLING)])
    if not closer and (THINK in template.text or END_THINK in template.text):  # it leaves them to the model
        opener = THINK
        closer = END_THINK

    before, _, after = plain.partition(ANSWER)
    before = before[shared_length(opening, before) :]
    before = before.rpartition(closer)[2] if closer else before
    after = after.partition(template.stop)[0]
    return ReplyReader(opener, closer, before.strip() or before, after.strip() or after)


def _around_reasoning(opening: str, plain: str, reasoned: list[str]) -> tuple[str, str]:
    """Some templates write reasoning only before a call."""
    before, found, after = next((text for text in reasoned if REASONING in text), "").partition(REASONING)
    if not found:
        return "", ""
    between = re.split(f"{ANSWER}|{FUNCTION}", after)[0].strip()
    named = re.match(rf"(?:{MARKER.pattern})(\w+(?:{MARKER.pattern}))", between)  # as in <|close|>think<|sep|>
    if named and (opens := re.search(rf"(?:{MARKER.pattern}){re.escape(named[1])}\Z", before)):
        return opens[0], named[0]
    marker = MARKER.match(between)
    opener = before[shared_length(opening, before, plain) :].strip()
    if marker and not opener:  # every reply has it; or only the prompt does, in words
        last = re.search(rf"({MARKER.pattern})\w*\s*\Z", before)
        in_prompt = opening[shared_length(opening, before) :].strip()
        is_ruled_out = marker[0] in in_prompt  # thinking is off, and the prompt has a closed block
        opener = in_prompt if in_prompt and not is_ruled_out else last[0].strip() if last else ""
    return opener, marker[0] if marker else between


def shared_length(*texts: str) -> int:
    """Of what the texts begin with alike, less any marker or word that some of them go on with."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (by character is what is meant)
    if all(re.match(r"\w", text[len(shared) :]) for text in texts):
        shared = re.sub(r"\w+\Z", "", shared)
    return len(re.sub(r"<[^<>\s]*\Z|\[/?[A-Z_ ]*\Z", "", shared))
