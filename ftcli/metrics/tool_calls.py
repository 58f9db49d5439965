"""Scores tool calls: whether the model calls when it should, and then the right tools with the right arguments."""

from collections.abc import Sequence

from ftcli.data.encode.replies.argument_types import Calls, Schema, are_equal, with_types
from ftcli.data.encode.replies.reader import Reply
from ftcli.metrics.intervals import Scores
from ftcli.metrics.questions import Question, Response
from ftcli.recipe.evaluation import FAMILIES


def _are_the_same(made: Calls, expected: Calls) -> bool:
    """Compares the calls in any order, since calls in one turn do not wait for one another."""
    unmatched = list(made)
    for name, arguments in expected:
        for index, (made_name, made_arguments) in enumerate(unmatched):
            if made_name == name and are_equal(made_arguments, arguments):
                del unmatched[index]
                break
        else:
            return False
    return not unmatched


def _tool_metrics(reply: Reply, reference: Reply, tools: Sequence[Schema]) -> dict[str, float]:
    """Scores a reply's calls. The reference was written by the same template and read by the same reader."""
    row = {"tool_decision": float(bool(reply.call_text) == bool(reference.calls))}
    if not reference.calls:
        return row
    made = with_types(reply.calls, tools)
    expected = with_types(reference.calls, tools)
    has_names = sorted(name for name, _ in made) == sorted(name for name, _ in expected)
    return row | {"tool_name": float(has_names), "tool_arguments": float(_are_the_same(made, expected))}


def tool_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Scores the decision at every turn, and the names and the arguments at the turns that should call."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        if question.references:
            rows.append(_tool_metrics(response.reply, question.references[0].reply, question.tools))
        else:
            rows.append({})
    return Scores.of_rows(rows, FAMILIES["tools"])
