"""Tool calls: whether the model calls when it should, and then the right tools with the right arguments."""

from collections.abc import Sequence

from ftcli.data.encode.replies.argument_types import Calls, Schema, with_types
from ftcli.data.encode.replies.reader import Reply
from ftcli.metrics.intervals import Scores
from ftcli.metrics.json_answers import are_equal
from ftcli.metrics.questions import Question, Response
from ftcli.recipe.evaluation import FAMILIES


def _are_the_same(made: Calls, right: Calls) -> bool:
    """Compares the calls in any order, since calls in one turn do not wait for one another."""
    left = list(made)
    for name, arguments in right:
        same = next((i for i, one in enumerate(left) if one[0] == name and are_equal(one[1], arguments)), None)
        if same is None:
            return False
        del left[same]
    return not left


def _against(reply: Reply, right: Reply, tools: Sequence[Schema]) -> dict[str, float]:
    """Scores a reply. The right answer was written by the same template and read by the same reader."""
    row = {"tool_decision": float(bool(reply.call_text) == bool(right.calls))}
    if not right.calls:
        return row
    made = with_types(reply.calls, tools)
    wanted = with_types(right.calls, tools)
    has_names = sorted(name for name, _ in made) == sorted(name for name, _ in wanted)
    return row | {"tool_name": float(has_names), "tool_arguments": float(_are_the_same(made, wanted))}


def tool_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Scores the decision at every turn, and the names and the arguments at the turns that should call."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        rows.append(_against(response.reply, question.rights[0].reply, question.tools) if question.rights else {})
    return Scores.of_rows(rows, FAMILIES["tools"])
