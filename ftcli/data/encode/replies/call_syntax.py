"""Parses the three ways in which models write a tool call, and separates a reply's calls from its words.

    JSON            {"name": "weather", "arguments": {"city": "Oslo"}}
    name and JSON   weather[ARGS]{"city": "Oslo"}
    delimited       <function=weather><parameter=city>Oslo</parameter></function>, or weather(city="Oslo")

The delimiters are not listed here. call_markers.py reads them from the chat template.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

from ftcli.data.encode.replies.argument_types import Calls, Untyped, is_plain_json, literal

SAME_KEY = "key_a_zq7"  # in a delimiter's pattern, it stands for the argument's key, as in </city>
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_DECODER = json.JSONDecoder()
_LONGEST_OPENING = 500  # characters
_MAX_FAILURES = 4  # calls that cannot be read. Each may cost a search to the end of the text


class FoundCall(NamedTuple):
    """A call that a parser has found, with its place in the text."""

    name: str
    arguments: dict[str, Any] | None  # None if they cannot be read
    start: int  # of its name, or of its JSON object
    end: int


Parser = Callable[[str], Iterator[FoundCall]]


class SplitReply(NamedTuple):
    """A reply without its reasoning, split into its words and its calls."""

    words: str
    call_text: str = ""
    calls: Calls = ()  # none if there is call_text that cannot be read


@dataclass(frozen=True)
class CallSyntax:
    """Describes how a model writes the calls of one reply."""

    parse: Parser
    trigger: str  # stands before the calls, and in no other reply. Some templates have none
    lead: str  # stands before each call, and may be empty
    words_opener: str  # what opens the words that stand before calls
    opening: re.Pattern[str]  # from the reply's words up to its first call
    markers: re.Pattern[str]  # any of a call's, which end the words even if the model puts them in another order
    closing: re.Pattern[str]  # what follows the last call
    has_words_after: bool

    def split(self, text: str) -> SplitReply:
        """Separates a reply's words from its calls. If any call cannot be read, none counts."""
        if self.trigger:
            if self.trigger in text:
                return self._triggered(text)
            return SplitReply(text)
        found = list(dropwhile(lambda call: not self._opening_before(text, call.start), self.parse(text)))
        if not found or not _are_readable(found):
            return SplitReply(text)
        closing = self.closing.match(text, found[-1].end)
        if not closing or (text[closing.end() :].strip() and not self.has_words_after):
            return SplitReply(text)  # it only speaks of a call
        return self._split_at(text, found, found[0].start)

    def _triggered(self, text: str) -> SplitReply:
        """Splits a reply that has the trigger. All after that is an attempt to call, readable or not."""
        start = text.index(self.trigger)
        found = [call for call in self.parse(text) if call.end > start]
        ends = [start, *(call.end for call in found)]
        starts = [*(call.start for call in found), len(text)]
        between = "".join(text[end:following] for end, following in zip(ends, starts, strict=True))
        each_has_a_lead = not self.lead or between.count(self.lead) == len(found)
        if found and _are_readable(found) and each_has_a_lead:
            return self._split_at(text, found, start)
        words = self._words_in(text, start)
        return SplitReply(text[words], text[words.stop :])

    def _words_in(self, text: str, end: int) -> slice:
        """Returns where the words are in the text before the calls."""
        opener = re.compile(rf"\s*{re.escape(self.words_opener)}|").match(text, 0, end)
        start = opener.end() if opener else 0
        marker = self.markers.search(text, start, end)
        return slice(start, marker.start() if marker else end)

    def _opening_before(self, text: str, end: int) -> re.Match[str] | None:
        return self.opening.search(text, max(0, end - _LONGEST_OPENING), end)

    def _split_at(self, text: str, found: list[FoundCall], latest_start: int) -> SplitReply:
        """Splits a reply around calls that could be read. Its words end at `latest_start` or before."""
        opening = self._opening_before(text, found[0].start)
        if opening:
            latest_start = min(opening.start(), latest_start)
        words = self._words_in(text, latest_start)
        closing = self.closing.match(text, found[-1].end)
        end = len(text)
        if closing and self.has_words_after:
            end = closing.end()
        calls = tuple((call.name, call.arguments or {}) for call in found)
        return SplitReply(text[words] + text[end:], text[words.stop : end], calls)


def _are_readable(found: list[FoundCall]) -> bool:
    return all(call.arguments is not None and is_plain_json([call.name, call.arguments]) for call in found)


def json_calls(text: str) -> Iterator[FoundCall]:
    """Yields every JSON object that has a name and arguments, and as failures those that stand where a call would."""
    end = 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        if start < end:
            continue
        try:
            value, after = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            value, after = {"name": ""}, start + 1  # broken JSON counts as a call without arguments
        if isinstance(value.get("function"), dict):
            value = value["function"]
        name = value.get("name", value.get("tool_name"))
        keys = value.keys() & {"arguments", "parameters", "args"}
        if isinstance(name, str) and keys:
            yield FoundCall(name, as_arguments(value[min(keys)]), start, after)
            end = after
        elif name is not None and text[max(0, start - 20) : start].rstrip()[-1:] in ">[],":
            yield FoundCall("", None, start, after)


def as_arguments(value: Any) -> dict[str, Any] | None:
    """Returns a call's arguments as a dict, from a dict or its JSON text. Returns None for any other value."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class NameAndJson:
    """Parses calls that are a name, some delimiter, and the arguments as a JSON object."""

    start: re.Pattern[str]  # up to the object

    def __call__(self, text: str) -> Iterator[FoundCall]:
        end = 0
        while match := self.start.search(text, end):
            try:
                arguments, end = _DECODER.raw_decode(text, match.end())
            except (ValueError, RecursionError):
                arguments, end = None, match.end()
            yield FoundCall(match["name"], arguments, match.start("name"), end)


class ValueForm(NamedTuple):
    """Describes how one kind of value is written. The patterns may hold SAME_KEY."""

    before: str  # from the key to the value
    after: str  # up to the next key, or as the group `last` to the end of the call
    read: Callable[[str], Any]  # raises ValueError for a text that is not a whole value


@dataclass(frozen=True)
class Delimited:
    """Parses calls that are a name, and then each key and value between delimiters."""

    start: re.Pattern[str]  # up to the first key, or as the group `last` to the end of a call that has none
    key: str  # the pattern of any key
    forms: tuple[ValueForm, ...]  # the most particular first
    has_lead: bool  # `start` begins with a tag, so a value that holds it has run into the next call

    def __call__(self, text: str) -> Iterator[FoundCall]:
        end = 0
        failures = 0
        while failures < _MAX_FAILURES:
            opened = self.start.search(text, end)
            if not opened:
                return
            arguments, end = self._arguments(text, opened)
            if arguments is None:
                failures += 1
            yield FoundCall(opened["name"], arguments, opened.start("name"), end)

    def _arguments(self, text: str, delimiter: re.Match[str]) -> tuple[dict[str, Any] | None, int]:
        """Returns the arguments that follow a delimiter, or None if one is unreadable, and where they end."""
        arguments = {}
        while delimiter["last"] is None:
            argument = self._argument(text, delimiter.end())
            if not argument:
                return None, delimiter.end()
            key, value, delimiter = argument
            arguments[key] = value
        return arguments, delimiter.end()

    def _argument(self, text: str, start: int) -> tuple[str, Any, re.Match[str]] | None:
        """Returns a key, its value and the delimiter after that. A list may hold the delimiter too."""
        for form in self.forms:
            before = form.before.replace(SAME_KEY, "(?P=key)")
            opened = re.compile(f"(?P<key>{self.key}){before}").match(text, start)
            if not opened:
                continue
            closer = re.compile(form.after.replace(SAME_KEY, re.escape(opened["key"])))
            for after in closer.finditer(text, opened.end()):
                with suppress(ValueError):
                    value = form.read(text[opened.end() : after.start()])
                    if self.has_lead and self.start.search(text, opened.end(), after.start()):
                        return None  # the value has run into the next call
                    return opened["key"].strip(), value, after
        return None


def requoted(quote: str, value: str) -> Any:
    """Reads a list or an object in which a marker stands for the quotation mark, and keys are bare."""
    pieces = value.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])  # what stands in quotes
    pieces[::2] = [_BARE_KEY.sub(r'"\1":', piece) for piece in pieces[::2]]
    return literal("".join(pieces))


def nested(tags: re.Pattern[str], item_key: str, value: str) -> Any:
    """Reads a value whose members are in tags, as the arguments are. A list's members all have `item_key`.

    `tags` matches an opening tag, with the group `opens`, or a closing one.
    """
    levels: list[tuple[str, list[tuple[str, Any]]]] = [("", [])]  # each open tag's key, and its members so far
    end = 0
    for tag in tags.finditer(value):
        if tag["opens"]:
            levels.append((tag["opens"], []))
        elif len(levels) == 1:
            raise ValueError(value)
        else:
            key, members = levels.pop()
            levels[-1][1].append((key, _of_members(members, item_key, value[end : tag.start()])))
        end = tag.end()
    if len(levels) > 1:
        raise ValueError(value)
    return _of_members(levels[0][1], item_key, value)


def _of_members(members: list[tuple[str, Any]], item_key: str, text: str) -> Any:
    """Returns the list or the object that the members make, or `text` if there are none."""
    if not members:
        return Untyped(text)
    if all(key == item_key for key, _ in members):
        return [value for _, value in members]
    return dict(members)
