"""Implements `truncate_prompt`, which makes a turn fit by shortening the text before its answer, never the tokens.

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
    """Returns the longest form of `chat` that `fits` and keeps some of the user's text, or None if there is none."""
    if fits(chat):
        return chat
    # An exchange starts where the user takes over.
    roles = [message.role for message in chat]
    exchanges = [i for i, role in enumerate(roles) if role == "user" and (i == 0 or roles[i - 1] != "user")]
    if not exchanges:
        return None
    images_end = _end_of_images(chat, exchanges)

    def since(start: int, opening: int = 0) -> Chat:
        """Returns the messages from `start` on, after the first `opening` messages and those that always stay."""
        opening = max(opening, images_end)
        return [message for i, message in enumerate(chat) if i >= start or i < opening or message.role == "system"]

    if keep != KeepPrompt.END:  # the first exchange often states the task
        with_first = _first_that_fits(exchanges[2:], lambda start: since(start, opening=exchanges[1]), fits)
        if with_first:
            return with_first
    recent = _first_that_fits(exchanges, since, fits)
    if recent:
        return recent
    last = since(exchanges[-1])
    longest = max(len(part.text) for message in last for part in message.parts)
    return _first_that_fits(range(longest, 0, -1), lambda size: [_cut(message, size, keep) for message in last], fits)


def _end_of_images(chat: Chat, exchanges: list[int]) -> int:
    """Returns the index that follows the last exchange with an image, or 0 if there is no image."""
    with_images = [i for i, message in enumerate(chat) if message.images]
    if not with_images:
        return 0
    return next((start for start in exchanges if start > with_images[-1]), len(chat))


def _first_that_fits(options: Sequence[int], form: Callable[[int], Chat], fits: Callable[[Chat], bool]) -> Chat | None:
    """Returns the chat that `form` makes of the first option that fits. Later options make shorter chats.

    Bisection ends on an option that it has seen to fit, even where a shorter text takes more tokens.
    """
    index = bisect_left(options, True, key=lambda option: fits(form(option)))
    if index < len(options):
        return form(options[index])
    return None


def _cut(message: Message, size: int, keep: KeepPrompt) -> Message:
    """Returns a user's message with each of the record's values cut to `size` characters."""
    if message.role != "user":
        return message
    parts = tuple(part if part.fixed else Part(_kept(part.text, size, keep)) for part in message.parts)
    return message._replace(parts=parts)


def _kept(text: str, size: int, keep: KeepPrompt) -> str:
    """Returns `size` characters of a text: its end, its start, or both, as `keep` says."""
    if keep == KeepPrompt.END or len(text) <= size:
        return text[-size:]
    if keep == KeepPrompt.START:
        return text[:size]
    return text[: size - size // 2] + _GAP + text[len(text) - size // 2 :]
