"""A conversation to an Example: each answer in the context that inference will give it, within the length cap.

Every trained turn is tokenised as its own prompt and answer. A turn whose prompt begins with the sequence so far
extends it, which is the usual case; otherwise it starts a new sequence, and the prefix tree shares what is common.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ftcli.data.conversation import Conversation, Message
from ftcli.data.example import Example, TokenSequence
from ftcli.data.readers import DataError
from ftcli.data.rendering import Renderer
from ftcli.data.shortening import shorten
from ftcli.data.tokens import MARK, Tokens, UnfitError
from ftcli.recipe.schema import Overflow, Preprocessing

Turn = tuple[list[int], list[int]]  # prompt ids, answer ids
_CAP = "preprocessing.global_max_sequence_length"


@dataclass(frozen=True)
class Merged:
    example: Example
    truncated: bool


@dataclass(frozen=True)
class Dropped:
    reason: str


@dataclass(frozen=True)
class Merger:
    tokens: Tokens
    renderer: Renderer
    options: Preprocessing
    cap: int | None

    def merge(self, conversation: Conversation) -> Merged | Dropped:
        messages = conversation.messages
        answers = [i for i, message in enumerate(messages) if message.trained and not message.blank]
        if not answers:
            return Dropped("no answer")
        chats = [messages[: i + 1] for i in answers if _has_prompt(messages[:i])]
        if not chats:
            return Dropped("no prompt")
        try:
            return self._fit(conversation.source, chats)
        except UnfitError as error:
            raise DataError(conversation.source, *error.args) from error

    def _fit(self, source: str, chats: list[tuple[Message, ...]]) -> Merged | Dropped:
        turns = [self._turn(chat) for chat in chats]
        longest = max(map(_length, turns))
        if self.cap is None or longest <= self.cap:
            return Merged(Example(source, _join(turns)), truncated=False)
        match self.options.overflow:
            case Overflow.ERROR:
                fix = f"Raise {_CAP}, or set preprocessing.overflow to truncate, truncate_prompt or drop."
                raise UnfitError(f"has {longest:,} tokens, and the limit is {self.cap:,}", fix)
            case Overflow.DROP:
                return Dropped("too long")
            case Overflow.TRUNCATE:
                kept = [
                    (prompt, answer[: self.cap - len(prompt)]) for prompt, answer in turns if len(prompt) < self.cap
                ]
                reason = "prompt fills the length limit"
            case Overflow.TRUNCATE_PROMPT:
                kept = [self._turn(short) for chat in chats if (short := shorten(chat, self._fits))]
                reason = "too long even with a shortened prompt"
        return Merged(Example(source, _join(kept)), truncated=True) if kept else Dropped(reason)

    def _fits(self, chat: Sequence[Message]) -> bool:
        return self.cap is None or _length(self._turn(chat)) <= self.cap

    def _turn(self, chat: Sequence[Message]) -> Turn:
        *context, (_, content) = [(message.role, self._content(message)) for message in chat]
        prompt = self.renderer.prompt(context)
        prompt_ids, answer_ids = self.tokens.encode_pair(prompt, self.renderer.answer(context, prompt, content))
        leading = self.renderer.leading_ids
        if prompt_ids[: len(leading)] != leading:
            prompt_ids = leading + prompt_ids
        if not prompt_ids or answer_ids[-1:] != [self.renderer.stop_id]:
            raise UnfitError("the tokenizer loses the prompt or the stop token", "Check the row and the tokenizer.")
        return prompt_ids, answer_ids

    def _content(self, message: Message) -> str:
        text = message.content
        if MARK in text:
            raise UnfitError("holds U+FDD0, which is not a character", "Remove it.")
        spelt = self.tokens.special.search(text)
        if not spelt or self.options.special_tokens == "parse":
            return text
        if self.options.special_tokens == "auto" and self.renderer.template is None:
            fix = "Set preprocessing.special_tokens to parse if it stands for that token, or to text if it does not."
            raise UnfitError(f"spells out the special token {spelt[0]}", fix)
        return self.tokens.shield(text)


def _has_prompt(context: Sequence[Message]) -> bool:
    """Whether the latest user message says anything; with no user message, whether any message does."""
    users = [message for message in context if message.role == "user"]
    return not users[-1].blank if users else any(not message.blank for message in context)


def _length(turn: Turn) -> int:
    return len(turn[0]) + len(turn[1])


def _join(turns: list[Turn]) -> tuple[TokenSequence, ...]:
    sequences: list[tuple[list[int], list[float]]] = []
    for prompt, answer in turns:
        weights: list[float] = []
        if sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]:
            weights = sequences.pop()[1]
        sequences.append((prompt + answer, weights + [0.0] * (len(prompt) - len(weights)) + [1.0] * len(answer)))
    return tuple(TokenSequence.of(ids, weights) for ids, weights in sequences)
