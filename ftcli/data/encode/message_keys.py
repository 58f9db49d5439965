"""Refuses a row in which a message has a key that neither ftcli nor the chat template reads.

Such a key may be a mask, or text that was meant to be trained. Only bookkeeping is known to be neither.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ftcli.data.encode.rendering import Chat, Renderer
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.formats.conversation import Message
from ftcli.recipe.data import Preprocessing

_BOOKKEEPING = re.compile(
    r"(\w+_)?(id|uuid|identifier|time|timestamp|date|ms)|\w+ed_at|created"
    r"|meta|metadata|source|provider|model|model_name|lang|language|status|state|country|hashed_ip|header|toxic|redacted"
    r"|usage|token_count|token_counter|num_tokens|latency|duration|cost|temperature|top_p|logprobs"
    r"|finish_reason|stop_reason|annotations|signature|cache_control|detail|mime_type|media_type"
    r"|index"
)
_MASK = re.compile("loss|mask|train|weight")


def require_keys_read(
    messages: Sequence[Message], options: Preprocessing, renderer: Renderer, make_chat: Callable[[], Chat]
) -> None:
    """Raises an UnfitError for the first key of a message that neither ftcli nor the template reads.

    `make_chat` returns the messages as the template gets them.
    """
    if options.ignore_message_keys == "all":
        return
    for index, message in enumerate(messages):
        for path, value in (message.others or {}).items():
            key = path.rpartition(".")[2]
            if key in options.ignore_message_keys or _is_bookkeeping(path, value):
                continue
            if path in renderer.fields and (not value or _changes_the_text(renderer, make_chat(), index, path)):
                continue
            cause = (
                f"has {path[:60]} in a message of the {message.role}'s, which neither ftcli nor the chat template reads"
            )
            fix = "If it should affect training, move it to content, reasoning, tool_calls or weight."
            raise UnfitError(cause, f"{fix} If not, set preprocessing.ignore_message_keys to [{key[:60]}].")


def _is_bookkeeping(path: str, value: Any) -> bool:
    """Returns whether a key is known to be only about the message, such as its id or its time."""
    if path == "content.index":  # it names another image than the next
        return False
    if isinstance(value, dict) and any(map(_MASK.search, value)):
        return False
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.rpartition(".")[2]).lower()
    return bool(_BOOKKEEPING.fullmatch(snake_case))


def _changes_the_text(renderer: Renderer, chat: Chat, index: int, key: str) -> bool:
    """Returns whether the template writes another text without the key, when its message is the last or later."""
    without = list(chat.messages)
    without[index] = {name: value for name, value in without[index].items() if name != key}

    def written(messages: Sequence[dict[str, Any]]) -> str | None:
        try:
            return renderer.whole(chat.having(*messages))
        except UnfitError:
            return None

    return any(written(chat.messages[:end]) != written(without[:end]) for end in (index + 1, len(without)))
