"""`truncate_prompt`: make a turn fit by shortening the text before its answer, never the tokens.

The result goes through the template again, so its markers are whole. The oldest exchanges go first. Then the longest
values in the user's text lose their beginnings; the system message and a column template's own words stay.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from ftcli.data.formats.conversation import Message, Part

Chat = Sequence[Message]


def shorten(chat: Chat, fits: Callable[[Chat], bool]) -> Chat | None:
    """The longest form of `chat` that fits and keeps some of the user's text, if there is one."""
    if fits(chat):
        return chat
    exchanges = [i for i, m in enumerate(chat) if m.role == "user" and (i == 0 or chat[i - 1].role != "user")]
    if not exchanges:
        return None

    def since(start: int) -> Chat:
        return [message for i, message in enumerate(chat) if i >= start or message.role == "system"]

    if recent := _first_that_fits(exchanges, since, fits):
        return recent
    last = since(exchanges[-1])
    longest = max(len(part.text) for message in last for part in message.parts)
    return _first_that_fits(range(longest, 0, -1), lambda keep: [_cut(message, keep) for message in last], fits)


def _first_that_fits(options: Sequence[int], form: Callable[[int], Chat], fits: Callable[[Chat], bool]) -> Chat | None:
    """Bisection ends on an option that it has seen to fit, even where a shorter text takes more tokens."""
    index = bisect_left(options, True, key=lambda option: fits(form(option)))
    return form(options[index]) if index < len(options) else None


def _cut(message: Message, keep: int) -> Message:
    if message.role != "user":
        return message
    return message._replace(parts=tuple(p if p.fixed else Part(p.text[-keep:]) for p in message.parts))
