"""Defines how a turn becomes text: the prompt exactly as inference builds it, and the answer up to its stop token."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ftcli.data.encode.replies.reader import ReplyReader
from ftcli.data.encode.tokens import Ids, Tokens, UnfitError
from ftcli.errors import InputError

OTHER_TEMPLATE = "Give a .jinja file in preprocessing.chat_template."


class Chat(NamedTuple):
    """The messages, tools and arguments that `apply_chat_template` is given."""

    messages: Sequence[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None

    def having(self, *messages: dict[str, Any]) -> "Chat":
        """Returns a chat with these messages, and the same tools and arguments."""
        return Chat(messages, self.tools, self.template_args)


class Rendered(NamedTuple):
    """A turn as two texts. The answer ends with its stop token."""

    prompt: str
    answer: str
    stop_id: int
    warning: str = ""  # about the row, in words that follow "3 rows"


class Renderer(Protocol):
    """Turns messages into the text of a prompt and an answer."""

    template: str | None
    templates: tuple[str, ...]  # every one that it uses
    stop_ids: list[int]  # the usual one first
    leading_ids: Ids  # put before the prompt's tokens
    marker_ids: list[int]  # the special tokens that rendering adds
    sample: str  # a made-up conversation, rendered
    fields: set[str]  # every name that the template could read of a message
    needs_reasoning: bool  # the template refuses an answer that has none

    @property
    def replies(self) -> ReplyReader:
        """Returns the reader of what the model writes."""

    def turn(self, chat: Chat) -> Rendered:
        """Renders the chat's last message as the answer, and all before it as the prompt."""

    def whole(self, chat: Chat) -> str:
        """Renders the finished conversation, with whatever follows the last stop token."""


def end_of_text(tokens: Tokens) -> int:
    """Returns the id of the tokenizer's end-of-text token. Raises an InputError if it has none."""
    if tokens.tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no end-of-text token to stop with.\n  Set eos_token in its config.")
    return int(tokens.tokenizer.eos_token_id)


class PlainRenderer:
    """Renders without a template: the prompt, the answer and the end-of-text token, with nothing between."""

    template: str | None = None
    templates: tuple[str, ...] = ()
    replies = ReplyReader()
    needs_reasoning = False

    def __init__(self, tokens: Tokens, stops: bool = True) -> None:
        """Without `stops`, it is for a model that writes no text, and may have no end-of-text token."""
        self.stop_ids = self.marker_ids = [end_of_text(tokens)] if stops else []
        self.stop = "".join(map(tokens.spelling, self.stop_ids))
        self.leading_ids = tokens.leading_ids
        self.fields: set[str] = set()
        self.sample = f" A question?\n{self.stop} An answer. {self.stop}"

    def turn(self, chat: Chat) -> Rendered:
        """Renders a single exchange. Raises an UnfitError for a chat with anything more."""
        *context, answer = chat.messages
        if chat.tools or chat.template_args or answer.keys() & {"tool_calls", "reasoning_content"}:
            cause = "has tools, reasoning or template arguments, and there is no chat template"
            raise UnfitError(cause, OTHER_TEMPLATE)
        if [message["role"] for message in context] != ["user"]:
            raise UnfitError("has a system message or several turns, and there is no chat template", OTHER_TEMPLATE)
        prompt = context[0]["content"]
        text = answer["content"].removesuffix(self.stop) + self.stop
        joined = prompt.isascii() and not prompt[-1:].isspace() and prompt[-1:] != ">" and text[0].isalnum()
        warning = ""
        if joined:
            warning = "have no space between prompt and answer, as there is no chat template"
        return Rendered(prompt, text, self.stop_ids[0], warning)

    def whole(self, chat: Chat) -> str:
        turn = self.turn(chat)
        return turn.prompt + turn.answer
