"""Finds the tokens that carry a conversation on after a sampled turn, which is never tokenised again."""

from collections.abc import Sequence
from typing import NamedTuple

from ftcli.data.encode.merging import Merger
from ftcli.data.formats.conversation import Conversation, Message


class NextTurn(NamedTuple):
    """The tokens that the model is given before it next speaks."""

    ids: list[int]
    continues: bool  # they follow the sampled turn. Otherwise the template rewrites history, and they are the whole


def next_turn(merger: Merger, chat: Conversation, new: Sequence[Message], stop_id: int) -> NextTurn:
    """Returns the tokens that add the `new` messages to a chat, and ask for the next answer.

    The chat ends with the sampled turn as it was understood, and that turn stopped on `stop_id`. A template keeps
    history if the next prompt begins with this turn as the template itself would write it. The model may have spelt it
    otherwise, and its own spelling then stays.
    """
    tokens = merger.tokens
    sampled = merger.renderer.turn(merger.chat(chat, chat.messages))
    prompt = merger.renderer.turn(merger.chat(chat, [*chat.messages, *new, merger.stand_in])).prompt
    so_far = sampled.prompt + sampled.answer
    if stop_id == sampled.stop_id and prompt.startswith(so_far):
        _, added = tokens.encode_pair(tokens.spelling(stop_id), prompt[len(so_far) :])
        return NextTurn(list(added), continues=True)
    return NextTurn(list(merger.prompt_for(chat, [*chat.messages, *new])), continues=False)
