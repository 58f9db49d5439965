"""This module answers a call: it turns the messages into a prompt, has a sample drawn, and reads that as the answer.

Token in, token out. If a call's messages continue an earlier call and its answer, the prompt continues the very tokens
of that call. Any other prompt is what the chat template makes of the messages.
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.encode.merging import Merger
from ftcli.data.encode.next_turn import next_turn
from ftcli.data.encode.replies.argument_types import with_types
from ftcli.data.encode.tokens import MARK, UnfitError
from ftcli.data.formats.conversation import Call, Conversation, Message, Part
from ftcli.data.records import DataError
from ftcli.errors import InputError, first_line
from ftcli.generation.server.calls import ModelCall
from ftcli.generation.server.protocol import ApiError, ChatRequest, Choice, Piece, refusal
from ftcli.generation.turns import Turn, TurnReader
from ftcli.generation.types import Episode, Ids, Prompt, Sample, SamplingParams, Seed
from ftcli.recipe.sampling import Sampling

_HELD_BACK = 24  # characters at the end of a streamed text, which may yet turn out to begin a marker


class Exchange(NamedTuple):
    """An exchange is a call that has been answered."""

    chat: Conversation  # with the answer as its last message
    turn: Turn
    hit_our_limit: bool  # it was cut off, and not at a length that the call asked for
    earlier: "Exchange | None"  # the exchange whose conversation it continues


class Drawing(NamedTuple):
    """Says how a call's answer is drawn."""

    sampling: Sampling
    seed: Seed


@dataclass
class Responder:
    """This answers one caller's calls."""

    merger: Merger
    params: SamplingParams
    max_length: int | None  # of a prompt with its answer
    drawing_for: Callable[[ModelCall, Ids], Drawing]  # given the prompt. It may raise an ApiError
    rewrite: Callable[[Conversation], Conversation] = lambda chat: chat
    exchanges: list[Exchange] | None = None  # where they are recorded, if they are

    def answer(self, call: ModelCall) -> Episode[None]:
        """Sends the call its answer, or an error."""
        request = call.request
        try:
            chat = self._conversation(request)
            earlier = self._longest_start_of(chat)
            ids, begun = self._prompt(request, chat, earlier)
            sampling, seed = self.drawing_for(call, ids)
        except ApiError as error:
            call.send(error)
            return
        asked_for = request.max_completion_tokens or request.max_tokens
        max_tokens = min(asked_for or 2**31, sampling.max_new_tokens, (self.max_length or 2**31) - len(ids))
        reply = _GrowingReply(call, chat, TurnReader.of(self.merger), self.params, ids, begun)
        call.send(Piece())

        own_params = self.params._replace(sampling=sampling, stops_after=reply.stops_after, on_token=reply.stream)
        turn = reply.finish((yield Prompt(ids, [seed], max_tokens, [own_params])))
        if call.is_abandoned:  # the caller will not see this answer, so it is no part of what the caller does
            return
        choice = reply.choice(turn, seed)
        if self.exchanges is not None:
            message = Message("assistant", (Part(choice.content),), None, choice.reasoning, choice.calls)
            hit_our_limit = choice.is_cut_off and max_tokens != asked_for
            answered = chat._replace(messages=(*chat.messages, message))
            self.exchanges.append(Exchange(answered, turn, hit_our_limit, earlier))
        reply.send(choice)

    def _conversation(self, request: ChatRequest) -> Conversation:
        chat = request.conversation()
        for name in (chat.template_args or {}).keys() - self.merger.renderer.fields:
            raise ApiError(f"The chat template does not take {name}. Leave it out.", "unsupported_parameter", name)
        characters = sum(len(message.content) for message in chat.messages)
        if self.max_length and characters > self.max_length * self.merger.tokens.longest_token:
            raise self._too_long(f"{characters:,} characters")  # tokenising them would hold up every other call
        try:
            return self.rewrite(chat)
        except InputError as error:
            raise ApiError(first_line(error), "invalid_value", "messages") from None

    def _longest_start_of(self, chat: Conversation) -> Exchange | None:
        """Returns the exchange that has most of this conversation, up to an answer that was given here."""
        messages = list(map(_as_compared, chat.messages))
        starts = [
            exchange
            for exchange in self.exchanges or ()
            if (exchange.chat.tools, exchange.chat.template_args) == (chat.tools, chat.template_args)
            and list(map(_as_compared, exchange.chat.messages)) == messages[: len(exchange.chat.messages)]
        ]
        return max(reversed(starts), key=lambda exchange: len(exchange.chat.messages), default=None)

    def _prompt(self, request: ChatRequest, chat: Conversation, earlier: Exchange | None) -> tuple[Ids, int]:
        """Returns the prompt's tokens, and how many at their end already belong to the answer."""
        try:
            ids = self._continued(chat, earlier) or list(self.merger.prompt_for(chat, chat.messages))
            begun = self._opening_of_a_call(ids) if request.must_call else []
        except UnfitError as error:
            raise refusal(DataError("", *error.args), "messages") from None
        if self.max_length and len(ids) + len(begun) >= self.max_length:
            raise self._too_long(f"{len(ids):,} tokens")
        if max(ids) >= (self.params.vocabulary or 2**31):
            raise ApiError("The messages have a token that the model lacks.", "invalid_value", "messages")
        return np.array([*ids, *begun], np.int32), len(begun)

    def _continued(self, chat: Conversation, earlier: Exchange | None) -> list[int] | None:
        """Returns the earlier exchange's tokens and then the new messages', unless the template rewrites history."""
        if earlier is None or earlier.turn.sample.ids[-1] not in self.params.stop_ids:
            return None
        prompt, sample, _, _ = earlier.turn
        count = len(earlier.chat.messages)
        with suppress(UnfitError):
            so_far = chat._replace(messages=chat.messages[:count])
            added, continues = next_turn(self.merger, so_far, chat.messages[count:], sample.ids[-1])
            return [*prompt.tolist(), *sample.ids, *added] if continues else added
        return None

    def _opening_of_a_call(self, prompt: list[int]) -> list[int]:
        """Returns the tokens after which the model can only go on with a tool call."""
        reader = TurnReader.of(self.merger)
        syntax = reader.replies.call_syntax
        if not (syntax and syntax.trigger) or reader.replies.opened_by(reader.opening(np.array(prompt, np.int32))):
            message = "This model's chat template gives no way to force a tool call. Set tool_choice to auto."
            raise ApiError(message, "unsupported_value", "tool_choice")
        return list(reader.tokens.encode_pair(reader.tokens.decode(prompt[-1:]), syntax.trigger)[1])

    def _too_long(self, size: str) -> ApiError:
        message = f"This model's maximum context length is {self.max_length:,} tokens, and the prompt has {size}."
        return ApiError(message, "context_length_exceeded", "messages")


def _as_compared(message: Message) -> tuple[Any, ...]:
    """Returns what must be equal for two messages to be the same. Clients trim answers, and may renumber calls."""
    content = message.content.strip() if message.role == "assistant" else message.content
    calls = [(call.name, call.arguments) for call in message.calls]
    return message.role, content, message.reasoning.strip(), calls, message.name


@dataclass
class _GrowingReply:
    """This follows one answer while its tokens are drawn: it looks for stop strings, and streams what is certain."""

    call: ModelCall
    chat: Conversation
    reader: TurnReader
    params: SamplingParams
    prompt: Ids
    begun: int  # tokens at the prompt's end that belong to the answer
    _sent: Piece = field(default_factory=Piece)

    def stops_after(self, sample: Sample) -> bool:
        """Returns whether the sample is to end, because it has a stop string or nobody waits for it."""
        return self.call.is_abandoned or self._has_stop(sample.ids)

    def stream(self, sample: Sample) -> None:
        """Sends a streaming call the text that no later token can change."""
        syntax = self.reader.replies.call_syntax
        trigger = syntax.trigger if syntax else ""
        if not self.call.request.stream or sample.stopped or (self.chat.tools and not trigger):
            return
        held_back = max(_HELD_BACK, len(trigger), *map(len, self.call.request.stops))
        reply = self.reader.replies.read(self._opening(), self._text(sample.ids))
        content = (reply.answer if self.chat.tools else reply.output) or ""
        self._send_beyond_sent(Piece(*(text[:-held_back].strip() for text in (content, reply.reasoning))))

    def finish(self, sample: Sample) -> Turn:
        """Reads the finished sample, cut after its first stop string. A sampler elsewhere goes on past those."""
        if self._has_stop(sample.ids):
            count = bisect_left(range(len(sample.ids)), True, key=lambda end: self._has_stop(sample.ids[:end]))
            sample = replace(
                sample,
                ids=sample.ids[:count],
                log_probs=sample.log_probs[:count],
                likeliest=sample.likeliest[:count],
                routes=None if sample.routes is None else sample.routes[: len(self.prompt) + count],
                entropy=sample.entropy * count / len(sample.ids),
                stopped=True,
            )
        text = self._text(sample.ids)
        text = text[: min((text.index(stop) for stop in self.call.request.stops if stop in text), default=None)]
        return Turn(self.prompt, sample, text, self.reader.replies.read(self._opening(), text))

    def choice(self, turn: Turn, seed: Seed) -> Choice:
        """Returns the turn as the API's answer. A call that is cut off, malformed or not asked for stays text."""
        reply = turn.reply
        content = reply.output
        calls: tuple[Call, ...] = ()
        if self.chat.tools and reply.calls and turn.sample.stopped:
            content = reply.answer
            typed = with_types(reply.calls, self.chat.tools)
            calls = tuple(Call(_call_id((*seed, number)), *call) for number, call in enumerate(typed))
        if self.call.request.parallel_tool_calls is False:
            calls = calls[:1]
        texts = (text.replace(MARK, "").lstrip() for text in (content or "", reply.reasoning))
        return Choice(next(texts), next(texts), calls, not turn.sample.stopped, len(self.prompt), len(turn.sample.ids))

    def send(self, choice: Choice) -> None:
        """Ends the call with its answer."""
        if self.call.request.stream:
            self._send_beyond_sent(Piece(choice.content, choice.reasoning), is_final=True)
        self.call.send(choice)

    def _send_beyond_sent(self, whole: Piece, is_final: bool = False) -> None:
        """Sends what the texts add to those that were sent.

        A model may end its reasoning without having opened it. What was sent as content cannot then be taken back.
        """
        if not is_final and not all(map(str.startswith, whole, self._sent)):
            return
        added = Piece(*map(str.removeprefix, whole, self._sent))
        self._sent = whole
        if any(added):
            self.call.send(added)

    def _has_stop(self, ids: Sequence[int]) -> bool:
        stops = self.call.request.stops
        text = self._text(ids) if stops else ""
        return any(stop in text for stop in stops)

    def _text(self, ids: Sequence[int]) -> str:
        """Returns the answer's text, without any stop token."""
        if ids and ids[-1] in self.params.stop_ids:
            ids = ids[:-1]
        start = len(self.prompt) - self.begun
        return self.reader.text_of(self.prompt[:start], [*self.prompt[start:].tolist(), *ids])

    def _opening(self) -> str:
        return self.reader.opening(self.prompt[: len(self.prompt) - self.begun])


def _call_id(numbers: Seed) -> str:
    """Returns a call's id, which follows from its seed. Mistral's templates need nine letters or digits."""
    return f"c{zlib.crc32(repr(numbers).encode()):08x}"
