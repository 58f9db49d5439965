"""Reading the tool calls in what a model says.

The syntax is found by having the chat template write made-up calls, so there is no table of model families. A parser
is used only if it reads those calls back exactly.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ftcli.data.encode.call_syntax import NAME, Around, Calls, Delimited, NameAndJson, Untyped, json_calls, literal
from ftcli.data.encode.chat_template import ASSISTANT, CALLING, FUNCTION, RESULT, TOOLS, USER
from ftcli.data.encode.rendering import Chat, Renderer
from ftcli.data.encode.replies import MARKER, Reply, ReplyFormat
from ftcli.data.encode.tokens import Tokens, UnfitError
from ftcli.errors import InputError

Parser = Callable[[str], Calls]
Schema = dict[str, Any]  # of a tool, as in OpenAI's API
_KEYS = ("key_a_zq7", "key_b_zq7")
_TEXTS = dict(zip(_KEYS, ("Vzq7", "Wzq7"), strict=True))
_NUMBERS = dict(zip(_KEYS, (73519, 91537), strict=True))
_AWKWARD = "a\"b'c\nd"  # which a template that escapes text would change
_ID = "call00000"


class Said(NamedTuple):
    """A reply, as words and calls."""

    words: str
    calls: Calls
    is_malformed: bool = False  # it tried to call, and at least one call cannot be read


@dataclass(frozen=True)
class CallFormat:
    """How a model writes its tool calls."""

    parse: Parser
    replies: ReplyFormat

    def read(self, reply: Reply, schemas: Sequence[Schema]) -> Said:
        """Where no marker opens a call, an answer that can be read as one is a call, and none is malformed."""
        opener = self.replies.call_opener
        words = reply.answer or ""
        if self.replies.tokenizer and reply.calls.startswith('[{"'):  # its response_template has read them
            calls, begun = json_calls(reply.calls), _length_of_list(reply.calls)
        else:
            calls, begun = self.parse(reply.calls if opener else words), reply.calls.count(opener) if opener else 0
        typed = [(name, _typed(name, given, schemas)) for name, given in calls if isinstance(given, dict)]
        if typed and len(typed) == len(calls) >= begun and _is_plain_json(typed):
            return Said(words if reply.calls else "", typed)
        return Said(words, [], is_malformed=bool(reply.calls))


def _length_of_list(text: str) -> int:
    try:
        return len(json.loads(text))
    except (ValueError, RecursionError):
        return 1


def _is_plain_json(calls: Calls) -> bool:
    """Python reads more than can be logged or tokenised: NaN, 1e999, and half of a surrogate pair."""
    try:
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return True


def _typed(name: str, arguments: dict[str, Any], schemas: Sequence[Schema]) -> dict[str, Any]:
    """A value that does not fit its type stays text, for the tool to complain of."""
    function: Schema = next((one["function"] for one in schemas if one["function"]["name"] == name), {})
    parameters = function.get("parameters", {}).get("properties", {})
    typed = dict(arguments)
    for key in (key for key, value in arguments.items() if isinstance(value, Untyped)):
        typed[key] = str(arguments[key])
        if "string" not in parameters.get(key, {"type": "string"}).get("type", ()):
            with suppress(ValueError):
                typed[key] = literal(typed[key])
    return typed


def call_format(renderer: Renderer, tokens: Tokens) -> CallFormat:
    """It raises an InputError if the template's calls cannot be read."""
    writer = _Writer(renderer, tokens)
    cause = "Tool calls cannot be read as the chat template writes them."
    try:
        renderer.turn(Chat([USER, CALLING, RESULT, ASSISTANT], TOOLS))
        for parser in writer.parsers():
            if writer.reads_back(found := CallFormat(parser, renderer.replies)):
                return found
    except UnfitError:
        cause = "The chat template cannot express tools, their calls or their results."
    raise InputError(f"{cause}\n  Set preprocessing.chat_template to chatml_tools, or to a .jinja file that can.")


@dataclass(frozen=True)
class _Writer:
    """Has the template write made-up calls, and works out their syntax."""

    renderer: Renderer
    tokens: Tokens

    def written(self, *arguments: dict[str, Any]) -> tuple[str, str]:
        """The prompt, and a reply with a call for each set of arguments, without its stop token."""
        calls = [{"id": _ID, "type": "function", "function": {"name": FUNCTION, "arguments": one}} for one in arguments]
        turn = self.renderer.turn(Chat([USER, CALLING | {"tool_calls": calls}], TOOLS))
        return turn.prompt, turn.answer.removesuffix(self.tokens.spelling(turn.stop_id))

    def reads_back(self, found: CallFormat) -> bool:
        cases: list[tuple[dict[str, Any], str]] = [(_TEXTS, "string"), (_NUMBERS, "integer"), ({}, "")]
        for arguments, kind in cases:
            parameters = {"properties": {key: {"type": kind} for key in arguments}}
            reply = self.renderer.replies.split(*self.written(arguments))
            said = found.read(reply, [{"function": {"name": FUNCTION, "parameters": parameters}}])
            if said.calls != [(FUNCTION, arguments)]:
                return False
        return True

    def parsers(self) -> Iterator[Parser]:
        """Those that may fit, the simplest first."""
        yield json_calls
        opening, is_there, _ = self._from_name(_TEXTS).partition(_KEYS[0])
        if not is_there:
            return
        yield NameAndJson(re.compile(NAME + _pattern(opening.rpartition("{")[0]) + r"\s*(?=\{)"))
        start = f"{NAME}(?:(?P<last>{_pattern(self._ending({}, FUNCTION))})|{_pattern(opening)})"
        text = self._around(_TEXTS) if _AWKWARD in self._from_name({_KEYS[0]: _AWKWARD}) else None
        in_list = re.search(rf"\[({MARKER.pattern})Vzq7", self._from_name({_KEYS[0]: ["Vzq7"]}))
        yield Delimited(re.compile(start), text, self._around(_NUMBERS), in_list[1] if in_list else "")

    def _from_name(self, *arguments: dict[str, Any]) -> str:
        return self.written(*arguments)[1].partition(FUNCTION)[2]

    def _around(self, arguments: dict[str, Any]) -> Around:
        first, second = (value if isinstance(value, str) else json.dumps(value) for value in arguments.values())
        before, _, rest = self._from_name(arguments).partition(_KEYS[0])[2].partition(first)
        between = rest.partition(_KEYS[1])[0]
        after = rf"{_pattern(between)}(?=[\w.-]+\s*{re.escape(before.strip()[:1])})"
        after += f"|(?P<last>{_pattern(self._ending(arguments, second))})"
        return Around(re.compile(_pattern(before)), re.compile(after))

    def _ending(self, arguments: dict[str, Any], last_word: str) -> str:
        """What closes a call after that word, whether or not another call follows."""
        endings = [self.written(arguments)[1].partition(last_word)[2]]
        with suppress(UnfitError):  # some templates take one call at a time
            endings.append(self.written(arguments, arguments)[1].partition(last_word)[2])
        return os.path.commonprefix(endings)  # noqa: RUF071 (by character is what is meant)


def _pattern(delimiter: str) -> str:
    """White space within it may differ. At its edges it may only be missing, since the rest belongs to a value."""
    words = r"\s*".join(map(re.escape, delimiter.split())).replace(FUNCTION, r"[\w-]+").replace(_ID, r"\w+")
    leading = delimiter[: len(delimiter) - len(delimiter.lstrip())]
    trailing = delimiter[len(delimiter.rstrip()) :] if words else ""
    return f"(?:{leading})?{words}(?:{trailing})?"
