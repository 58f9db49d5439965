"""Asking a model at an OpenAI-compatible endpoint which of two answers is better, or how good one is.

Judges favour a position, so each pair is asked in both orders, and the two verdicts are averaged.
"""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ftcli.errors import FtcliError, InputError, RunError, first_line
from ftcli.masking import without_secrets
from ftcli.metrics.questions import Question
from ftcli.recipe.rewards import Judge
from ftcli.rewards.pool import RewardInput
from ftcli.rewards.transcript import as_text

_AT_ONCE = 8  # requests
_WAITS = (1, 4, 16)  # seconds before each new try, when the server is busy
_VERDICT = re.compile(r"verdict\W*(A|B|tie)\b", re.IGNORECASE)
_WORTH = {"a": 1.0, "tie": 0.5, "b": 0.0}  # to the answer that is shown first
_REQUEST = """Two answers to the same conversation follow. Decide which is better.
{criteria} Neither their order nor their length is a merit.

<conversation>
{conversation}
</conversation>
{known}
<answer_a>
{first}
</answer_a>

<answer_b>
{second}
</answer_b>

Give your reason in a sentence. Then end with one line: "Verdict: A", "Verdict: B" or "Verdict: tie"."""
_GRADE = re.compile(r"grade[\s:*]*(10|\d(?:\.\d+)?)(?!\d)", re.IGNORECASE)
_GRADING = """A conversation and an answer follow. Grade the answer from 0, for the worst, to 10.
{criteria} Its length is no merit.

<conversation>
{conversation}
</conversation>

<answer>
{answer}
</answer>

Give your reason in a sentence. Then end with one line, such as "Grade: 4"."""


@dataclass(frozen=True)
class JudgeClient:
    """The judge that a metric names."""

    options: Judge
    warn: Callable[[str], None]

    def check(self) -> None:
        """Asks once, so that a wrong address or key shows before any answer is generated."""
        if (name := self.options.api_key_variable) and not os.environ.get(name):
            raise InputError(f"The judge's key is to be in {name}, which is not set.\n  Set it.")
        self._complete("Reply with one word.", InputError)

    def wins(
        self, questions: Sequence[Question], ours: Sequence[str], theirs: Sequence[str | None], show_right: bool
    ) -> list[float | None]:
        """From 1 where ours is better in both orders, to 0 where theirs is. None without theirs, or a verdict."""

        def share(question: Question, one: str, other: str | None) -> float | None:
            known = "".join(f"\n<good_answer>\n{one.output}\n</good_answer>\n" for one in question.rights[:show_right])
            return None if other is None else self._share(_written(question.messages), known, one, other)

        return self._each(share, questions, ours, theirs, unasked=list(theirs).count(None))

    def rewards(self, entries: Sequence[RewardInput]) -> list[float | None]:
        """Each sample's share of wins over its row's answer. Where a row has none, the sample's grade from 0 to 1."""

        def reward(entry: RewardInput) -> float | None:
            if entry.reply.output is None:  # it ended while it was reasoning
                return 0.0
            conversation = _written([*entry.prompt_messages, *entry.completion_messages[:-1]])
            if entry.answer:
                return self._share(conversation, "", entry.reply.output, entry.answer)
            request = _GRADING.format(
                criteria=self.options.criteria, conversation=conversation, answer=entry.reply.output
            )
            grades = _GRADE.findall(self._complete(request, RunError))
            return float(grades[-1]) / 10 if grades else None

        return self._each(reward, entries)

    def _each(self, ask: Callable[..., float | None], *lists: Sequence[Any], unasked: int = 0) -> list[float | None]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            values = list(pool.map(ask, *lists))
        finally:
            pool.shutdown(cancel_futures=True)
        if unread := values.count(None) - unasked:
            self.warn(f"The judge gave no verdict on {unread:,} of {len(values):,} answers, which are left out")
        return values

    def _share(self, conversation: str, known: str, one: str, other: str) -> float | None:
        if one == other:
            return 0.5
        first = self._verdict(conversation, known, one, other)
        second = self._verdict(conversation, known, other, one)
        return None if first is None or second is None else (first + 1 - second) / 2

    def _verdict(self, conversation: str, known: str, first: str, second: str) -> float | None:
        parts = {"conversation": conversation, "known": known, "first": first, "second": second}
        verdicts = _VERDICT.findall(self._complete(_REQUEST.format(criteria=self.options.criteria, **parts), RunError))
        return _WORTH[verdicts[-1].lower()] if verdicts else None

    def _complete(self, text: str, failure: type[FtcliError]) -> str:
        options = self.options
        body = {"model": options.model, "messages": [{"role": "user", "content": text}], "temperature": 0}
        address, mark, query = options.url.partition("?")
        address = address.rstrip("/").removesuffix("/chat/completions") + "/chat/completions" + mark + query
        request = Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if options.api_key_variable:  # not passed on to wherever a redirect leads
            request.add_unredirected_header("Authorization", f"Bearer {os.environ[options.api_key_variable]}")
        try:
            return str(json.loads(_posted(request, options.timeout))["choices"][0]["message"]["content"] or "")
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            cause = f"The judge at {without_secrets(options.url)} gave no answer: {first_line(error)}."
            raise failure(f"{cause}\n  Check its url, model and api_key_variable.") from error


def _written(messages: list[dict[str, Any]]) -> str:
    return "\n\n".join(as_text([message]) for message in messages)


def _posted(request: Request, timeout: float) -> bytes:
    waits = iter(_WAITS)
    while True:
        try:
            with urlopen(request, timeout=timeout) as response:
                return bytes(response.read())
        except HTTPError as error:
            if not (error.code == 429 or error.code >= 500) or (wait := next(waits, None)) is None:
                raise
            time.sleep(wait)
