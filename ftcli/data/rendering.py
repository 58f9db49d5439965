"""One turn as text: the prompt exactly as inference will build it, and the answer up to its stop token.

A chat template is used unmodified. What it puts around an answer is found by rendering made-up messages, so there is
no table of model families.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from jinja2 import TemplateError

from ftcli.data.tokens import Tokens, UnfitError
from ftcli.errors import InputError, first_line

Chat = Sequence[tuple[str, str]]  # role and content
_QUESTION, _ANSWER, _SYSTEM = "Qzq7 question", "Azq7 answer", "Szq7 system"
_OTHER_TEMPLATE = "Give a .jinja file in preprocessing.chat_template."


class Renderer(Protocol):
    template: str | None
    stop_id: int
    leading_ids: list[int]  # put before the prompt's tokens
    marker_ids: list[int]  # the special tokens that rendering adds

    def prompt(self, context: Chat) -> str: ...

    def answer(self, context: Chat, prompt: str, content: str) -> str: ...


def _eos(tokens: Tokens) -> int:
    if tokens.tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no end-of-text token to stop with.\n  Set eos_token in its config.")
    return int(tokens.tokenizer.eos_token_id)


class PlainRenderer:
    """No template: the prompt, the answer and the end-of-text token, with nothing between them."""

    template: str | None = None

    def __init__(self, tokens: Tokens) -> None:
        self.stop_id = _eos(tokens)
        self.stop = tokens.spelling(self.stop_id)
        self.leading_ids = tokens.leading_ids()
        self.marker_ids = [self.stop_id]

    def prompt(self, context: Chat) -> str:
        if [role for role, _ in context] != ["user"]:
            raise UnfitError("has a system message or several turns, and there is no chat template", _OTHER_TEMPLATE)
        return context[0][1]

    def answer(self, context: Chat, prompt: str, content: str) -> str:
        return content.removesuffix(self.stop) + self.stop


class ChatRenderer:
    def __init__(self, tokens: Tokens, template: str, known_stops: Collection[int]) -> None:
        self.tokens = tokens
        self.template: str | None = template
        self.leading_ids: list[int] = []  # a template writes its own BOS
        exchange = [("user", _QUESTION), ("assistant", _ANSWER)]
        self.as_parts = False
        if not self._shows(exchange):
            self.as_parts = True  # multimodal templates may want a list of parts
        try:
            alone, followed = self._render(exchange), self._render([*exchange, ("user", _QUESTION)])
        except UnfitError as error:
            raise InputError(
                f"The chat template fails on a plain exchange: {error.args[0]}\n  {_OTHER_TEMPLATE}"
            ) from error
        if not self._shows(exchange):
            raise InputError(f"The chat template leaves out the messages' text.\n  {_OTHER_TEMPLATE}")
        self.keeps_system = self._shows([("system", _SYSTEM), *exchange])
        self.stop_id = self._find_stop(alone, followed, known_stops)
        self.stop = tokens.spelling(self.stop_id)
        self.marker_ids = sorted({self.stop_id, *self._markers(followed)})

    def prompt(self, context: Chat) -> str:
        text = self._render(context, generation_prompt=True)
        for index, (role, content) in enumerate(context):
            if role == "system" and (index or not self.keeps_system) and _squeezed(content) not in _squeezed(text):
                raise UnfitError("the chat template leaves out the system message", "Put it in the user's message.")
        return text

    def answer(self, context: Chat, prompt: str, content: str) -> str:
        whole = self._render([*context, ("assistant", content)])
        start = len(prompt)
        if not whole.startswith(prompt):  # the template writes a finished turn differently from an open one
            before = self._render([*context, ("assistant", _ANSWER)]).rpartition(_ANSWER)[0]
            start = len(before if prompt.endswith(" ") else before.rstrip(" "))
        text = whole[start:]
        if _squeezed(content) not in _squeezed(prompt[-64:] + text):
            raise UnfitError("the chat template leaves out part of the answer", _OTHER_TEMPLATE)
        end = text.rfind(self.stop)
        return (text if end < 0 else text[:end]) + self.stop

    def _find_stop(self, alone: str, followed: str, known: Collection[int]) -> int:
        """The token that closes an answer; or that opens the next turn, if the model stops on it; or end-of-text."""
        closing = self._markers(alone.partition(_ANSWER)[2])
        opening = self._markers(followed.partition(_ANSWER)[2].partition(_QUESTION)[0])[:1]
        found = [i for i in closing if i in known] or closing or [i for i in opening if i in known]
        return found[0] if found else _eos(self.tokens)

    def _markers(self, text: str) -> list[int]:
        added = self.tokens.special_ids | set(self.tokens.tokenizer.added_tokens_decoder)
        usable = added - ({self.tokens.tokenizer.unk_token_id} - {self.tokens.tokenizer.eos_token_id})
        return [i for i in self.tokens.encode(text) if i in usable and self.tokens.decode([i]).strip()]

    def _shows(self, chat: Chat) -> bool:
        try:
            text = self._render(chat)
        except UnfitError:
            return False
        return all(content in text for _, content in chat)

    def _render(self, chat: Chat, generation_prompt: bool = False) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.as_parts else text}
            for role, text in chat
        ]
        try:
            return str(
                self.tokens.tokenizer.apply_chat_template(
                    messages, chat_template=self.template, tokenize=False, add_generation_prompt=generation_prompt
                )
            )
        except (TemplateError, TypeError, LookupError) as error:
            raise UnfitError(f"the chat template refuses it ({first_line(error)})", "Correct the row.") from error


def _squeezed(text: str) -> str:
    return "".join(text.split())
