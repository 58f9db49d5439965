"""`truncate_prompt`: make a turn fit by shortening the text before its answer, never the tokens.

The result goes through the template again, so its markers are whole. Whole exchanges go first, the oldest first, and
then the longest values in the user's text are cut. The system message and a column template's own words stay, and so
does every exchange up to the last that has an image.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from ftcli.data.formats.conversation import Message, Part
from ftcli.recipe.data import KeepPrompt

Chat = Sequence[Message]
_GAP = " ... "  # stands where a text has lost its middle


def shorten(chat: Chat, fits: Callable[[Chat], bool], keep: KeepPrompt) -> Chat | None:
    """The longest form of `chat` that fits and keeps some of the user's text, if there is one."""
    if fits(chat):
        return chat
    exchanges = [i for i, m in enumerate(chat) if m.role == "user" and (i == 0 or chat[i - 1].role != "user")]
    if not exchanges:
        return None

    last_image = max((i for i, message in enumerate(chat) if message.images), default=None)
    with_images = 0 if last_image is None else next((i for i in exchanges if i > last_image), len(chat))

    def since(start: int, opening: int = 0) -> Chat:
        opening = max(opening, with_images)
        return [message for i, message in enumerate(chat) if i >= start or i < opening or message.role == "system"]

    later = exchanges[2:] if keep != KeepPrompt.END else []  # the first exchange often states the task
    if with_first := _first_that_fits(later, lambda start: since(start, opening=exchanges[1]), fits):
        return with_first
    if recent := _first_that_fits(exchanges, since, fits):
        return recent
    last = since(exchanges[-1])
    longest = max(len(part.text) for message in last for part in message.parts)
    return _first_that_fits(range(longest, 0, -1), lambda size: [_cut(message, size, keep) for message in last], fits)


def _first_that_fits(options: Sequence[int], form: Callable[[int], Chat], fits: Callable[[Chat], bool]) -> Chat | None:
    """Bisection ends on an option that it has seen to fit, even where a shorter text takes more tokens."""
    index = bisect_left(options, True, key=lambda option: fits(form(option)))
    return form(options[index]) if index < len(options) else None


def _cut(message: Message, size: int, keep: KeepPrompt) -> Message:
    if message.role != "user":
        return message
    return message._replace(parts=tuple(p if p.fixed else Part(_kept(p.text, size, keep)) for p in message.parts))


def _kept(text: str, size: int, keep: KeepPrompt) -> str:
    """`size` of the text's characters."""
    if keep == KeepPrompt.END or len(text) <= size:
        return text[-size:]
    if keep == KeepPrompt.START:
        return text[:size]
    return text[: size - size // 2] + _GAP + text[len(text) - size // 2 :]
