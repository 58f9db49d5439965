"""Tool calls: whether the model calls when it should, and then the right tools with the right arguments.

Most chat templates write a call as JSON, which is parsed. Where one does not, the names are looked for in the text,
and the arguments are right only if the text is the right one apart from white space.
"""

import re
from collections.abc import Sequence

from ftcli.data.encode.call_syntax import Calls, json_calls
from ftcli.data.encode.replies import Reply, ReplyFormat
from ftcli.metrics.intervals import Scores
from ftcli.metrics.json_answers import are_equal
from ftcli.metrics.questions import Question, Response, Right
from ftcli.recipe.evaluation import FAMILIES


def _are_the_same(made: Calls, right: Calls) -> bool:
    """In any order, since calls in one turn do not wait for one another."""
    left = list(made)
    for name, arguments in right:
        same = next((i for i, one in enumerate(left) if one[0] == name and are_equal(one[1], arguments)), None)
        if same is None:
            return False
        del left[same]
    return not left


def _names_in(text: str, names: Sequence[str]) -> list[str]:
    return sorted(found for name in set(names) for found in re.findall(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _call_text(reply: Reply, replies: ReplyFormat) -> str:
    """Where a template has no marker for a call, an answer that holds one as JSON is a call."""
    if reply.calls or replies.call_opener:
        return reply.calls
    return reply.answer if reply.answer and json_calls(reply.answer) else ""


def _against(reply: Reply, right: Right, tools: Sequence[str], replies: ReplyFormat) -> dict[str, float]:
    text = _call_text(reply, replies)
    wanted = [(call.name, call.arguments) for call in right.calls]
    right_text = _call_text(right.reply, replies)
    names = [*tools, *(name for name, _ in wanted)]
    if wanted and not right_text:  # the template marks a call in no way that is known, so a tool's name does
        right_text = right.output
        text = reply.output if reply.output and _names_in(reply.output, names) else ""
    row = {"tool_decision": float(bool(text) == bool(wanted))}
    if not wanted:
        return row
    if _are_the_same(json_calls(right_text), wanted):
        made = json_calls(text)
        has_names = sorted(name for name, _ in made) == sorted(name for name, _ in wanted)
        has_arguments = _are_the_same(made, wanted)
    else:
        has_names = _names_in(text, names) == _names_in(right_text, names)
        has_arguments = "".join(text.split()) == "".join(right_text.split())
    return row | {"tool_name": float(has_names), "tool_arguments": float(has_arguments)}


def tool_scores(questions: Sequence[Question], responses: Sequence[Response], replies: ReplyFormat) -> Scores:
    """The decision counts at every turn; the name and the arguments at those that should call."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        rows.append(_against(response.reply, question.rights[0], question.tools, replies) if question.rights else {})
    return Scores({name: [row.get(name) for row in rows] for name in FAMILIES["tools"]})
