"""Finds a model's CallSyntax by having its chat template write made-up calls. There is no table of families."""

import html
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

from ftcli.data.encode.chat_template import ANSWER, ASSISTANT, FUNCTION, THOUGHT, calling
from ftcli.data.encode.replies.argument_types import Untyped, literal
from ftcli.data.encode.replies.call_syntax import (
    SAME_KEY,
    CallSyntax,
    Delimited,
    NameAndJson,
    Parser,
    ValueForm,
    json_calls,
    nested,
    requoted,
)
from ftcli.data.encode.replies.reader import MARKER, ReplyReader
from ftcli.data.encode.replies.reply_markers import shared_length
from ftcli.data.encode.tokens import UnfitError

Write = Callable[[dict[str, Any]], tuple[str, str]]  # a message to its prompt and its text, without the stop token

_SECOND_KEY = "key_b_zq7"
_TEXT = "Vzq7"
_AWKWARD = "a\"b'c\n<d"  # which a template that escapes text would change
_NUMBER = 73519
_ANY_NAME = r"[^\s/<>\"{(\[][^\n<>\"{]{0,200}?"
_WORD = r"(?<![\w./-])(?P<name>[\w./-]+)"
_KEY_IN_TAGS = r"[^\s/<>\"][^\n<>\"]{0,100}?"
_BARE_KEY = r"[^\s/<>\"=:,(){}\[\]][^\n<>\"=:,(){}]{0,100}?"
# What differs from call to call within a delimiter: the name, the id, the call's number and the value's type.
_VARIES = {FUNCTION: _ANY_NAME, r"call0000\d": r"[\w-]+", r"\b\d+\b": r"\d+", r"\b(number|integer)\b": r"\w+"}


def call_syntaxes(write: Write, reader: ReplyReader) -> Iterator[CallSyntax]:
    """Yields each syntax that may fit, the simplest first. `reader` knows all of a reply but its calls."""
    probes = _Probes(write, reader)
    for parser in probes.parsers():
        syntax = probes.syntax(parser)
        if syntax:
            yield syntax


@dataclass(frozen=True)
class _Probes:
    """Has the chat template write made-up calls, and learns their delimiters from the text."""

    write: Write
    reader: ReplyReader

    def rendered(self, *arguments: dict[str, Any], **fields: str) -> str:
        """Returns a reply with a call for each set of arguments, less its reasoning. Empty if the template refuses."""
        with suppress(UnfitError):
            message = calling([(FUNCTION, given) for given in arguments]) | fields
            return self.reader.read(*self.write(message)).answer or ""
        return ""

    def in_each_setting(self) -> list[str]:
        """Returns a call as it is written with and without words, and with and without reasoning."""
        settings = product(({}, {"content": ANSWER}), ({}, THOUGHT))
        texts = [self.rendered({SAME_KEY: _TEXT}, **words, **reasoning) for words, reasoning in settings]
        return [text for text in texts if SAME_KEY in text]

    @cached_property
    def _key(self) -> str:
        """Returns the pattern of any key. A key that ends at a tag or a quotation mark may hold punctuation."""
        if self._value(_TEXT).lstrip()[:1] in '<>"':
            return _KEY_IN_TAGS
        return _BARE_KEY

    def parsers(self) -> Iterator[Parser]:
        """Yields a parser for each way of writing calls, with the delimiters that this template would have."""
        yield json_calls
        before_key, is_there, _ = self.rendered({SAME_KEY: _TEXT}).partition(SAME_KEY)
        if not is_there or FUNCTION not in before_key:
            return
        after_name = before_key.rpartition(FUNCTION)[2]
        lead = self._lead(lambda text: text.rpartition(FUNCTION)[0])
        name = rf"{_pattern(lead)}\s*(?P<name>{_ANY_NAME})" if lead else _WORD
        yield NameAndJson(re.compile(name + _before_json(after_name.rpartition("{")[0])))
        without_arguments = self._ending({}, len(before_key) - len(after_name))
        start = f"{name}(?:(?P<last>{_pattern(without_arguments)})|{_pattern(after_name)})"
        yield Delimited(re.compile(start), self._key, tuple(self._value_forms()), bool(re.search(r"\w", lead)))

    def syntax(self, parse: Parser) -> CallSyntax | None:
        """Finds what stands around the calls that this parser reads. Returns None if it reads none."""
        texts = self.in_each_setting()
        if not texts:
            return None
        befores = []
        afters = []
        for text in texts:
            call = next((call for call in parse(text) if call.arguments), None)
            if call is None:
                return None
            befores.append(text[: call.start])
            afters.append(text[call.end :])
        openings = [before.rpartition(ANSWER)[2] for before in befores]
        if parse is json_calls:
            lead = self._lead(lambda text: text[: text.rfind("{", 0, text.rfind(FUNCTION))])
        else:
            lead = self._lead(lambda text: text.rpartition(FUNCTION)[0])
        # Without words before it, a call opens the reply. JSON is plain enough to count anywhere.
        anchors = ["" if ANSWER in before or parse is json_calls else r"\A\s*" for before in befores]
        patterns = [anchor + _pattern(opening.strip()) for anchor, opening in zip(anchors, openings, strict=True)]
        closings = sorted((after.partition(ANSWER)[0].strip() for after in afters), key=len, reverse=True)
        trigger = self._trigger(openings, lead)
        markers = list(map(re.escape, dict.fromkeys(MARKER.findall(" ".join(texts)))))
        if not trigger:
            markers.append(rf"\A(?:{MARKER.pattern})")  # such as Llama's <|python_tag|>
        return CallSyntax(
            parse=parse,
            trigger=trigger,
            lead=lead if re.search(r"\w", lead) else "",
            words_opener=next((before.partition(ANSWER)[0].strip() for before in befores if ANSWER in before), ""),
            opening=re.compile(rf"(?:{'|'.join(patterns)})\s*\Z"),
            markers=re.compile("|".join(markers) or "(?!)"),
            closing=re.compile(rf"\s*(?:{'|'.join(map(_pattern, closings))})"),
            has_words_after=any(ANSWER in after for after in afters),
        )

    def _trigger(self, openings: list[str], lead: str) -> str:
        """Returns the first marker that only calls have; or else words that stand before them all."""
        answers = ""
        for message in (ASSISTANT, ASSISTANT | THOUGHT):
            with suppress(UnfitError):
                answers += self.write(message)[1]
        for marker in MARKER.findall(openings[0]):
            if marker not in answers and all(marker in opening for opening in openings):
                return str(marker)
        words = (lead, _shared_end(openings).strip().partition("\n")[0])
        return next((text for text in words if re.search(r"\w", text) and text not in answers), "")

    def _lead(self, up_to_call: Callable[[str], str]) -> str:
        """Returns the last marker or tag before every call, the first of a reply or a later one.

        `up_to_call` cuts a text where its last call starts.
        """
        texts = [text.partition(SAME_KEY)[0] for text in self.in_each_setting()]
        twice = self.rendered({SAME_KEY: _TEXT}, {_SECOND_KEY: _TEXT})
        if _SECOND_KEY in twice:
            texts.append(twice.partition(_SECOND_KEY)[0])
        shared = _shared_end(list(map(up_to_call, texts))).strip()
        *_, after_markers = MARKER.split(shared)
        if not after_markers:
            return "".join(MARKER.findall(shared)[-1:])
        return after_markers[max(after_markers.rfind("<"), 0) :].strip()

    def _value_forms(self) -> list[ValueForm]:
        """Returns how text is written, if it stands as it is, and then how any other value is."""
        other = self._delimiters(_NUMBER)
        awkward = self._value(_AWKWARD)
        if _AWKWARD not in awkward and _AWKWARD in html.unescape(awkward):
            return [ValueForm(*other, lambda text: Untyped(html.unescape(text)))]
        of_text = []
        if _AWKWARD in awkward:  # the template does not escape text
            of_text = [self._delimiters(_AWKWARD), self._delimiters(_TEXT)]
        forms = [ValueForm(*delimiters, str) for delimiters in dict.fromkeys(of_text) if delimiters != other]
        if other in of_text:  # nothing tells a text from a number
            return [*forms, ValueForm(*other, self._nesting() or Untyped)]
        quote = re.search(rf"\[({MARKER.pattern}){_TEXT}", self._value([_TEXT]))
        if quote:  # a marker stands for the quotation mark
            return [*forms, ValueForm(*other, partial(requoted, quote[1]))]
        return [*forms, ValueForm(*other, literal)]

    def _value(self, value: Any) -> str:
        """Renders a tool call whose only argument has this value, and returns the text after that argument's key."""
        return self.rendered({SAME_KEY: value}).partition(SAME_KEY)[2]

    def _delimiters(self, value: Any) -> tuple[str, str]:
        """Returns the patterns before and after a value of this kind."""
        after_key = self.rendered({SAME_KEY: value, _SECOND_KEY: value}).partition(SAME_KEY)[2]
        before, _, rest = after_key.partition(str(value))
        between = rest.partition(_SECOND_KEY)[0]
        next_key = rf"(?={self._key}\s*{re.escape(before.strip()[:1])})"
        last = self._ending({SAME_KEY: value}, self.rendered({SAME_KEY: value}).find(str(value)) + len(str(value)))
        return _pattern(before), f"{_pattern(between)}{next_key}|(?P<last>{_pattern(last)})"

    def _nesting(self) -> Callable[[str], Any] | None:
        """Returns the reader of values, if the template writes an object's members in tags, as it does arguments."""
        before, _, flat_end = self._value(_TEXT).partition(_TEXT)
        lead, _, rest = self._value({_SECOND_KEY: _TEXT}).removeprefix(before).partition(_SECOND_KEY)
        closer = rest.partition(_TEXT)[2].removesuffix(flat_end)
        if _SECOND_KEY not in closer:
            return None
        closes = _pattern(closer).replace(_SECOND_KEY, self._key)
        tags = re.compile(f"{closes}|{_pattern(lead)}(?P<opens>{self._key}){_pattern(before)}")
        item = tags.search(self._value([_TEXT]))
        return partial(nested, tags, item["opens"] if item else "")

    def _ending(self, arguments: dict[str, Any], start: int) -> str:
        """Returns what closes a call after that place in its text, whether or not another call follows."""
        alone = self.rendered(arguments)
        followed = self.rendered(arguments, arguments) or alone
        return alone[start:][: shared_length(alone[start:], followed[start:])].rstrip()


def _shared_end(texts: list[str]) -> str:
    return os.path.commonprefix([text[::-1] for text in texts])[::-1]  # noqa: RUF071 (by character is what is meant)


def _before_json(delimiter: str) -> str:
    """Returns the pattern between a name and its arguments. A model may put a header's fields in another order."""
    markers = MARKER.findall(delimiter)
    before_brace = r"\s*(?=\{)"
    if len(markers) < 2:
        return _pattern(delimiter) + before_brace
    return rf"(?=[\s<\[])[^{{]{{0,100}}?{re.escape(markers[-1])}" + before_brace


def _pattern(delimiter: str) -> str:
    """Returns a delimiter's pattern, in which white space may differ.

    At the delimiter's edges, white space may only be missing, since any more belongs to a value.
    """
    words = r"\s*".join(map(re.escape, delimiter.split()))
    varies = re.compile("|".join(_VARIES))
    words = varies.sub(lambda found: next(_VARIES[old] for old in _VARIES if re.fullmatch(old, found[0])), words)
    leading = delimiter[: len(delimiter) - len(delimiter.lstrip())]
    trailing = delimiter[len(delimiter.rstrip()) :] if words else ""
    return f"(?:{leading})?{words}(?:{trailing})?"
