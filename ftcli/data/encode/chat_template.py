"""Renders messages with a chat template, which is used unmodified.

What a template can express, and where its answers stop, are found by rendering made-up messages. So there is no table
of model families.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from jinja2.sandbox import SandboxedEnvironment
from transformers.utils import chat_template_utils

from ftcli.data.encode.image_processor import IMAGE_IN_TEXT
from ftcli.data.encode.rendering import OTHER_TEMPLATE, Chat, end_of_text
from ftcli.data.encode.replies.argument_types import Calls, Schema
from ftcli.data.encode.tokens import MARK, Tokens, UnfitError
from ftcli.data.formats.conversation import Call, made_up_call_id
from ftcli.errors import InputError, first_line

CHATML_TOOLS = Path(__file__).with_name("chatml_tools.jinja")
# The texts of the made-up messages. No template has them among its own words.
QUESTION = "Qzq7 question"
ANSWER = "Azq7 answer"
REASONING = "Tzq7 thought"
FUNCTION = "look_zq7"
_SYSTEM = "Szq7 system"
_ABOUT = "Dzq7"
_VALUE = "Vzq7"
_SECOND_VALUE = "Wzq7"
_RESULT_TEXT = "Rzq7"
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": ANSWER}
THOUGHT = {"reasoning_content": REASONING}


def calling(calls: Calls) -> dict[str, Any]:
    """Returns a message of the assistant's that makes these calls."""
    made = [Call(made_up_call_id(number), *call).as_written() for number, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def functions_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the name and the arguments of each call that a message makes."""
    return [call["function"] for call in message.get("tool_calls", ())]


def tools_for(message: dict[str, Any]) -> list[Schema]:
    """Returns a made-up tool for each name that a message calls."""
    properties = {"key": {"type": "string", "description": "a"}}
    described = {"description": _ABOUT, "parameters": {"type": "object", "properties": properties, "required": ["key"]}}
    names = dict.fromkeys(function["name"] for function in functions_in(message))
    return [{"type": "function", "function": {"name": name, **described}} for name in names]


CALLING = calling([(FUNCTION, {"key": _VALUE})])
TOOLS = tools_for(CALLING)
RESULT = {"role": "tool", "content": _RESULT_TEXT, "name": FUNCTION, "tool_call_id": made_up_call_id(0)}
_AS_PART = "a part of the content"
_DUMPED_PART = ("'type': 'thinking'", '"type": "thinking"')  # by a template that does not know such parts
_REASONING_FORMS = ("reasoning_content", "reasoning", "thinking", "thought", _AS_PART)
_CHANGES_A_LIST = re.compile(r"\.(append|extend|insert|pop|update)\(")


@cache
def arguments(template: str) -> set[str]:
    """Returns every word in a template's code, and so every name that it could take as an argument."""
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))
    return set(re.findall(r"\w+", code)) - {"messages", "tools", "add_generation_prompt"}


def arguments_taken(template: str, given: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the arguments for another model's template that this template takes."""
    return {name: value for name, value in given.items() if name in arguments(template)}


class ChatTemplate:
    """Renders messages with a Jinja chat template, in the form that the template takes them."""

    def __init__(
        self, tokens: Tokens, text: str, known_stops: Collection[int], args: dict[str, Any], for_tools: str
    ) -> None:
        """Learns the habits of the template `text`. Raises an InputError if it cannot render a plain exchange.

        `for_tools` is the template for rows with tools, which a few tokenizers keep apart.
        """
        self.tokens = tokens
        self.text = text
        self.args = args
        self.for_tools = for_tools
        self._variables = tokens.tokenizer.special_tokens_map | {"tools": None, "documents": None} | args
        self._is_direct = False
        self._changes_lists = bool(_CHANGES_A_LIST.search(text + for_tools))

        # The form in which it takes messages. Each _try method sets some of these in turn, until a trial renders well.
        self.as_parts = False  # content is a list of parts
        self.arguments_as_text = False  # a call's arguments are JSON text
        self.null_content = False  # a message with only calls has null content
        self.needs_tools = False
        self.needs_reasoning = False
        self.needs_reasoning_key = False  # every answer has the key, if only with an empty text
        self.reasoning_as = _REASONING_FORMS[0]

        self._try_a_plain_exchange()
        try:
            alone = self.render(self.probe(USER, ASSISTANT))
            self.sample = self.render(self.probe(USER, ASSISTANT, USER), opened=True)
        except UnfitError as error:
            cause = f"The chat template fails on a plain exchange: {error.args[0]}"
            raise InputError(f"{cause}\n  {OTHER_TEMPLATE}") from error
        if QUESTION not in alone or ANSWER not in alone:
            raise InputError(f"The chat template leaves out the messages' text.\n  {OTHER_TEMPLATE}")
        self.keeps_system = self._shows(self.probe({"role": "system", "content": _SYSTEM}, USER, ASSISTANT), _SYSTEM)

        closing, opening = self._around(ANSWER, alone, self.sample, QUESTION)
        # The token that closes an answer; or that opens the next turn, if the model stops on it; or end-of-text.
        stops = [i for i in closing if i in known_stops] or closing or [i for i in opening if i in known_stops]
        self.stop_id = stops[0] if stops else end_of_text(tokens)
        self.stop = tokens.spelling(self.stop_id)
        self.call_stop_id = self.stop_id
        self._try_tools(known_stops)
        self._try_reasoning()
        if not self.needs_tools:
            self._speed_up()

    def probe(self, *messages: dict[str, Any], with_tools: bool = False) -> Chat:
        """Returns made-up messages as a chat, with the tools or the reasoning that this template demands."""
        if self.needs_reasoning:
            messages = tuple(THOUGHT | message if message["role"] == "assistant" else message for message in messages)
        return Chat(messages, TOOLS if with_tools or self.needs_tools else None)

    def _try_a_plain_exchange(self) -> None:
        """Finds the least that the template needs: tools, content in parts, an empty reasoning key, or reasoning."""
        # Each is: whether it needs the key, whether it needs reasoning, and the form that it takes reasoning in.
        reasonings = [(False, False, _REASONING_FORMS[0])]
        reasonings += [(True, False, form) for form in _REASONING_FORMS]
        reasonings += [(False, True, form) for form in _REASONING_FORMS]
        for reasoning, needs_tools, as_parts in product(reasonings, (False, True), (False, True)):
            self.needs_reasoning_key, self.needs_reasoning, self.reasoning_as = reasoning
            self.needs_tools = needs_tools
            self.as_parts = as_parts
            if self._shows(self.probe(USER, ASSISTANT), QUESTION, ANSWER):
                return
        # Nothing works. Go back to the plain form, so that the error that is reported is the template's first.
        self.needs_reasoning_key, self.needs_reasoning, self.reasoning_as = reasonings[0]
        self.needs_tools = self.as_parts = False

    def _try_reasoning(self) -> None:
        """Finds the field in which the template takes reasoning."""
        needed = self.reasoning_as
        chats = [self.probe(USER, ASSISTANT | THOUGHT), self.probe(USER, CALLING | THOUGHT, with_tools=True)]
        for form in _REASONING_FORMS:
            self.reasoning_as = form
            for text in map(self.try_render, chats):
                if REASONING in text and not any(dump in text for dump in _DUMPED_PART):
                    return
        self.reasoning_as = needed

    def _speed_up(self) -> None:
        """Makes plain chats call the compiled template directly, if that gives the same text.

        `apply_chat_template` spends most of its time checking its input.
        """
        plain = [(self.probe(USER, ASSISTANT), False), (self.probe(USER, ASSISTANT, USER), True)]
        expected = [self.render(*case) for case in plain]
        self._is_direct = True
        with suppress(UnfitError):
            if [self.render(*case) for case in plain] == expected:
                return
        self._is_direct = False

    def _try_tools(self, known_stops: Collection[int]) -> None:
        """Finds in which form the template takes a call, what it keeps of tools, and where a call stops."""
        with_call = self.probe(USER, CALLING, with_tools=True)
        answered = self.probe(USER, CALLING, RESULT, with_tools=True)
        self.keeps_tools = self._shows(self.probe(USER, ASSISTANT, with_tools=True), _ABOUT)
        for null_content, arguments_as_text in product((False, True), repeat=2):
            self.null_content = null_content
            self.arguments_as_text = arguments_as_text
            # A template that expects JSON text prints an object as Python does.
            if self._shows(with_call, _VALUE) and not self._shows(with_call, f"{{'key': '{_VALUE}'}}"):
                break
        else:
            self.null_content = self.arguments_as_text = False  # or else an error would be about these
        self.keeps_calls = self._shows(with_call, _VALUE)
        self.keeps_results = self._shows(answered, _RESULT_TEXT)
        twice = calling([(FUNCTION, {"key": _VALUE}), (FUNCTION, {"key": _SECOND_VALUE})])
        with_two = self.probe(USER, twice, with_tools=True)
        self.drops_second_call = self._shows(with_two, _VALUE) and not self._shows(with_two, _SECOND_VALUE)
        self.tool_sample = ""
        if self.keeps_calls:
            alone = self.render(with_call)
            self.tool_sample = alone
            if self.keeps_results:
                self.tool_sample = self.render(answered)
            closing, opening = self._around(_VALUE, alone, self.tool_sample, _RESULT_TEXT)
            self.call_stop_id = self._stop_of_a_call(closing, opening, known_stops)

    def _stop_of_a_call(self, closing: list[int], opening: list[int], known_stops: Collection[int]) -> int:
        """Chooses the token that ends a call, among the markers that close its turn or open the next."""
        if self.stop_id in closing:
            return self.stop_id
        for marker in closing + opening:
            if marker in known_stops:
                return marker
        # A base model knows no stop. Where answers are closed by a token, calls are too.
        after_an_answer = self.render(self.probe(USER, ASSISTANT)).rpartition(ANSWER)[2]
        if closing and self.stop_id in self.markers(after_an_answer):
            return closing[-1]
        return self.stop_id

    def _around(self, word: str, alone: str, followed: str, next_word: str) -> tuple[list[int], list[int]]:
        """Returns the markers that close the turn with `word`, and the first that opens the next turn.

        `alone` is a chat that ends with that turn. In `followed`, a turn with `next_word` comes after it.
        """
        closing = self.markers(alone.rpartition(word)[2])
        between = self.markers(followed.rpartition(word)[2].partition(next_word)[0])
        return closing, [i for i in between if i not in closing][:1]

    def markers(self, text: str) -> list[int]:
        """Returns the ids of the special and added tokens in a text, apart from white space and the unknown token."""
        tokenizer = self.tokens.tokenizer
        usable = self.tokens.special_ids | set(self.tokens.added)
        if tokenizer.unk_token_id != tokenizer.eos_token_id:
            usable.discard(tokenizer.unk_token_id)
        return [i for i in self.tokens.encode(text) if i in usable and self.tokens.decode([i]).strip()]

    def _shows(self, chat: Chat, *words: str) -> bool:
        """Returns whether the template takes the chat, and writes all of these words."""
        text = self.try_render(chat)
        return all(word in text for word in words)

    def try_render(self, chat: Chat, opened: bool = False) -> str:
        """Returns what `render` does, or an empty text if the template refuses the chat."""
        try:
            return self.render(chat, opened)
        except UnfitError:
            return ""

    def render(self, chat: Chat, opened: bool = False) -> str:
        """Returns a chat as text. Raises an UnfitError if the template refuses it.

        `opened` adds the generation prompt, which starts the assistant's turn.
        """
        adapts = self._adapts or any(MARK in message["content"] for message in chat.messages)
        messages = list(chat.messages)
        if adapts:
            messages = list(map(self.adapted, messages))
        template = self.for_tools if chat.tools else self.text
        try:
            if self._changes_lists or self.null_content:  # apply_chat_template removes a content that is null
                given = {"messages": messages, "tools": chat.tools, "add_generation_prompt": opened}
                variables = deepcopy(self._variables | (chat.template_args or {}) | given)
                return str(_allowed_to_change(template).render(variables))
            # A chat is plain if its messages have two keys, a role and content.
            if self._is_direct and not (chat.tools or chat.template_args) and max(map(len, messages)) == 2:
                compiled, built_in = _compiled(self.text)
                variables = built_in | self._variables | {"messages": messages, "add_generation_prompt": opened}
                return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True)))
            text: str = self.tokens.tokenizer.apply_chat_template(
                messages,
                tools=chat.tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=opened,
                **(self.args | (chat.template_args or {})),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UnfitError(f"the chat template refuses it ({first_line(error)})", "Correct the row.") from error
        return text

    @property
    def _adapts(self) -> bool:
        """Returns whether this template takes messages in any other form than the usual."""
        habits = (self.as_parts, self.arguments_as_text, self.null_content, self.needs_reasoning_key)
        return any(habits) or self.reasoning_as != _REASONING_FORMS[0]

    def adapted(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns the message in the form that this template takes."""
        thoughts = []
        is_only_calls = "tool_calls" in message and not message["content"]
        if self.needs_reasoning_key and message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
        if "reasoning_content" in message and self.reasoning_as != _REASONING_FORMS[0]:
            message = dict(message)
            if self.reasoning_as == _AS_PART:
                thoughts = [{"type": "thinking", "thinking": message.pop("reasoning_content")}]
            else:
                message[self.reasoning_as] = message.pop("reasoning_content")
        if self.as_parts or thoughts or IMAGE_IN_TEXT.search(message["content"]):
            message = message | {"content": [*thoughts, *_parts(message["content"])]}
        if self.arguments_as_text:
            message = with_text_arguments(message)
        if self.null_content and is_only_calls and not thoughts:
            message = message | {"content": None}
        return message


def _parts(content: str) -> list[dict[str, str]]:
    """Returns a content as a list of text and image parts."""
    pieces = IMAGE_IN_TEXT.split(content)
    parts = []
    for index, piece in enumerate(pieces):
        if index % 2:  # the images are at the odd indices
            parts.append({"type": "image"})
        elif piece or len(pieces) == 1:
            parts.append({"type": "text", "text": piece})
    return parts


@cache
def _compiled(text: str) -> tuple[Any, dict[str, Any]]:
    compiled = chat_template_utils._compile_jinja_template(text)  # not public: if it goes, `_speed_up` finds out
    return compiled, dict(compiled.globals)


@cache
def _allowed_to_change(text: str) -> Any:
    """Compiles a template that appends to a list, which transformers' sandbox forbids and llama.cpp allows.

    The template stays in Jinja's sandbox, and is given copies.
    """
    environment = _compiled(text)[0].environment.overlay()
    environment.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, environment)
    return environment.from_string(text)


def with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with the arguments of any tool calls as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}
