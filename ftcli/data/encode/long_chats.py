"""Tokenises the turns of a long conversation, in time that grows with its length and not with the square of it.

Most templates write a turn alike however many came before. So each is rendered with the middle of the conversation
left out, and what it adds to the turn before is appended. Some turns, among them the last, are also rendered in full.
If any differs, the template does depend on what was left out, and the caller renders every turn in full.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ftcli.data.encode.tokens import Ids, UnfitError

MANY_ANSWERS = 32
_AT_ONCE = 8  # answers that share one shortened context


class Turn(NamedTuple):
    """One answer's tokens, and those of all that comes before it."""

    prompt: Ids
    answer: Ids
    weight: float
    warning: str

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def turns_of_long_chat(
    roles: Sequence[str], answers: list[int], turn: Callable[[int, range], Turn]
) -> list[Turn] | None:
    """Returns a Turn for each index in `answers`, or None if the shortcut does not give the exact tokens.

    `turn(index, skipped)` tokenises the answer at an index, with a range of earlier messages left out.
    """
    try:
        turns = _pieced_together(roles, answers, turn)
    except UnfitError:  # it is raised again in full, if it is the row's fault
        return None
    checked = (len(answers) // 3, 2 * len(answers) // 3, len(answers) - 1)
    if turns and all(turns[i] == turn(answers[i], range(0)) for i in checked):
        return turns
    return None


def _pieced_together(roles: Sequence[str], answers: list[int], turn: Callable[[int, range], Turn]) -> list[Turn]:
    """Builds each turn on the turn before. Returns no turns if a prompt does not go on from there."""
    questions = [index for index, role in enumerate(roles) if role == "user"]
    if len(questions) < 2:
        return []
    turns = [turn(answers[0], range(0))]
    for first in range(1, len(answers), _AT_ONCE):
        # The first exchange stays, and so does all from the question that the turn before answers.
        latest = questions[max(0, bisect_right(questions, answers[first - 1]) - 1)]
        skipped = range(0)
        if latest > questions[1]:
            skipped = range(questions[1], latest)
        before = turn(answers[first - 1], skipped)
        for index in answers[first : first + _AT_ONCE]:
            short = turn(index, skipped)
            if short.prompt[: before.length] != before.prompt + before.answer:
                return []
            turns.append(short._replace(prompt=turns[-1].prompt + turns[-1].answer + short.prompt[before.length :]))
            before = short
    return turns
