"""Asks a model at an OpenAI-compatible endpoint which of two answers is better, or how good one is.

Judges favour a position, so each pair is asked in both orders, and the two verdicts are averaged.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ftcli.errors import FtcliError, InputError, RunError
from ftcli.generation.chat_client import ChatClient, Completion
from ftcli.http_client import WebError
from ftcli.metrics.questions import Question
from ftcli.recipe.rewards import Judge
from ftcli.rewards.pool import RewardInput
from ftcli.rewards.transcript import as_text

_AT_ONCE = 8  # requests
_RECENT_ROWS = 64  # if the judge fails on most of these, the command stops
_TOLERATED_ROWS = 3  # which it may fail on in any case, so that a filtered row in a small first batch stops nothing
_REJECTED = (400, 413, 422)  # statuses that may be one row's fault, as when it is too long for the judge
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


class _NoVerdictError(Exception):
    """The judge did not judge this answer. The argument says why."""


class JudgeClient:
    """Asks the judge that a metric or a reward names. An answer that it does not judge gets None."""

    def __init__(self, options: Judge, warn: Callable[[str], None]) -> None:
        self.options = options
        self.warn = warn
        key = None
        if options.api_key_variable:
            key = os.environ.get(options.api_key_variable)
        self.client = ChatClient(options.url, key, options.timeout, warn)
        self._name = f"The judge at {self.client.url}"
        self._missing_shares: dict[str, float] = {}  # of each recent row's answers, by the row's source

    def check(self) -> None:
        """Sends the judge one request, so that a wrong address or key raises before any answer is generated."""
        name = self.options.api_key_variable
        if name and not os.environ.get(name):
            raise InputError(f"The environment variable {name} is not set.\n  Set it to the judge's API key.")
        try:
            reply = self._ask("Reply with one word.")
        except WebError as error:
            raise self._failure(error, InputError) from error
        if reply.refusal:
            raise InputError(f"{self._name} gave no answer to a plain request: {reply.refusal}.\n  Check the server.")

    def wins(
        self, questions: Sequence[Question], ours: Sequence[str], theirs: Sequence[str | None], show_right: bool
    ) -> list[float | None]:
        """Returns each of our answers' share of wins over theirs: 1 if it is better in both orders, and 0 if worse.

        It is None where they have no answer, or the judge gives no verdict. With `show_right`, the judge also sees
        the question's first reference.
        """

        def share(index: int) -> float | None:
            question = questions[index]
            other = theirs[index]
            if other is None:
                return None
            known = ""
            if show_right and question.expected is not None:
                known = f"\n<good_answer>\n{question.expected}\n</good_answer>\n"
            return self._win_share(as_text(question.messages, separator="\n\n"), known, ours[index], other)

        return self._judge_all(share, [question.prompt.source for question in questions])

    def rewards(self, entries: Sequence[RewardInput]) -> list[float | None]:
        """Returns each sample's share of wins over its row's answer, or its grade from 0 to 1 if the row has none."""

        def reward(index: int) -> float:
            entry = entries[index]
            if entry.reply.output is None:  # it ended while it was reasoning
                return 0.0
            conversation = as_text([*entry.prompt_messages, *entry.completion_messages[:-1]], separator="\n\n")
            if entry.answer:
                return self._win_share(conversation, "", entry.reply.output, entry.answer)
            request = _GRADING.format(
                criteria=self.options.criteria, conversation=conversation, answer=entry.reply.output
            )
            return float(self._conclusion(request, _GRADE)) / 10

        return self._judge_all(reward, [entry.source for entry in entries])

    def _judge_all(self, judge: Callable[[int], float | None], sources: list[str]) -> list[float | None]:
        """Returns `judge` of each answer's index, several at a time. `sources` has each answer's row."""
        reasons: dict[int, str] = {}

        def value(index: int) -> float | None:
            try:
                return judge(index)
            except _NoVerdictError as error:
                reasons[index] = str(error)
                return None

        values = list(self.client.in_parallel(value, range(len(sources)), _AT_ONCE))
        asked = [index for index in range(len(sources)) if index in reasons or values[index] is not None]
        self._note_missing([(sources[index], index in reasons) for index in asked])
        if reasons:
            reason = Counter(reasons[index] for index in sorted(reasons)).most_common(1)[0][0]
            first = next(sources[index] for index in sorted(reasons) if reasons[index] == reason)
            example = f"For {first}, {reason}"
            self._require_most_judged(example)
            count = f"{len(reasons):,} of {len(asked):,} answers"
            self.warn(f"The judge gave no verdict on {count}, which are left out. {example}")
        return values

    def _note_missing(self, outcomes: list[tuple[str, bool]]) -> None:
        """Records what share of each row's answers got no verdict, and forgets all but the recent rows.

        It counts by row, since a filter that rejects a prompt rejects every sample of it.
        """
        by_row = defaultdict[str, list[bool]](list)
        for source, is_missing in outcomes:
            by_row[source].append(is_missing)
        earlier = [(source, share) for source, share in self._missing_shares.items() if source not in by_row]
        latest = [(source, sum(missing) / len(missing)) for source, missing in by_row.items()]
        self._missing_shares = dict([*earlier, *latest][-max(_RECENT_ROWS, len(latest)) :])

    def _require_most_judged(self, example: str) -> None:
        """Raises if the judge gave no verdict on most of the recent rows."""
        rows = len(self._missing_shares)
        missing = sum(self._missing_shares.values())
        if missing > max(_TOLERATED_ROWS, rows / 2):
            cause = f"{self._name} gave no verdict on {missing / rows:.0%} of the answers to the last {rows:,} rows."
            raise RunError(f"{cause} {example}.\n  Use another judge, or remove the rows that it does not take.")

    def _win_share(self, conversation: str, known: str, ours: str, theirs: str) -> float:
        """Returns our answer's share of the two verdicts, one for each order of the answers."""
        if ours == theirs:
            return 0.5
        worth = []
        for first, second in (ours, theirs), (theirs, ours):
            request = _REQUEST.format(
                criteria=self.options.criteria, conversation=conversation, known=known, first=first, second=second
            )
            worth.append(_WORTH[self._conclusion(request, _VERDICT).lower()])
        return (worth[0] + 1 - worth[1]) / 2

    def _conclusion(self, request: str, pattern: re.Pattern[str]) -> str:
        """Returns the last match of `pattern` in the judge's answer."""
        try:
            reply = self._ask(request)
        except WebError as error:
            if error.http_status in _REJECTED:
                raise _NoVerdictError(f"it {error.cause.rstrip('.')}") from error
            raise self._failure(error, RunError) from error
        if reply.refusal:
            raise _NoVerdictError(reply.refusal)
        if not reply.stopped:  # a verdict so far may be one that it was only weighing
            raise _NoVerdictError("its answer was cut off at the server's limit of tokens")
        matches = pattern.findall(reply.content)
        if not matches:
            raise _NoVerdictError("its answer lacks the last line that it was asked for")
        return str(matches[-1])

    def _ask(self, text: str) -> Completion:
        messages = [{"role": "user", "content": text}]
        return self.client.complete({"model": self.options.model, "messages": messages, "temperature": 0})

    def _failure(self, error: WebError, kind: type[FtcliError]) -> FtcliError:
        is_rejected = error.http_status in (*_REJECTED, 401, 403, 404, 405)
        fix = None
        if is_rejected:
            fix = "Check its url, model and api_key_variable."
        return kind(error.message(self._name, fix))
