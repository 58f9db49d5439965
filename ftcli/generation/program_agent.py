"""This module plays rollouts with the user's own agent: a function or a command that calls the policy over HTTP.

Each rollout has a process and a key. The calls that are made with its key are its turns, in whatever tree they form.
The recipe says how their answers are drawn, because the loss scores them under the same settings.
"""

import secrets
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ftcli.data.encode.merging import Merger
from ftcli.data.example import Example
from ftcli.errors import SharedError
from ftcli.generation.agent import Played
from ftcli.generation.server.app import ChatServer, wrong_key
from ftcli.generation.server.calls import CallQueue, ModelCall
from ftcli.generation.server.protocol import ApiError
from ftcli.generation.server.responder import Drawing, Exchange, Responder
from ftcli.generation.types import Episode, Ids, Prompt, SamplingParams, Seed
from ftcli.rewards.program import ProgramRunner, Verdict
from ftcli.rewards.toolbox import Description, Outcome, seed_of
from ftcli.rewards.transcript import Ending, ProgramTranscript, Transcript, as_written

_JUDGED_OVER = 16  # rollouts at least, so that a few failures in a small batch do not stop a run
_NO_CALL = "made no call to the model. It must use the base_url and api_key that it is given."


@dataclass
class ProgramAgent:
    """This agent is the user's program. ftcli only answers its calls, and records them."""

    merger: Merger
    description: Description
    server: ChatServer
    program: ProgramRunner
    threads: ThreadPoolExecutor  # each waits for one rollout's process
    warn: Callable[[str], None]
    _recent_faults: deque[str] = field(default_factory=deque)  # of the latest rollouts; empty if one had none
    _has_warned: bool = False

    def play(self, opening: Example, first: Prompt, task_seed: Seed, params: SamplingParams) -> Episode[Played]:
        """Runs the program on a row, and answers its calls until it ends."""
        calls = CallQueue()
        exchanges: list[Exchange] = []
        draws = _Draws(first.seeds[0], params, self.program.options.max_calls)
        responder = Responder(self.merger, params, self.merger.cap, draws, exchanges=exchanges)
        running = self.threads.submit(self._run, opening, task_seed, calls)
        running.add_done_callback(lambda _: calls.close(wrong_key()))
        yield from calls.answer_all(responder.answer)
        verdict: Verdict = yield running
        return Played([exchange.turn for exchange in exchanges], _transcript(opening, exchanges, verdict))

    def _run(self, opening: Example, task_seed: Seed, calls: CallQueue) -> Verdict:
        assert opening.record is not None
        key = f"ftcli-{secrets.token_hex(24)}"
        self.server.open(key, calls)
        try:
            task = {"row": opening.record.columns, "messages": opening.record.messages, "seed": seed_of(task_seed)}
            return self.program.run(key, task, calls.quiet_since)
        finally:
            self.server.revoke(key)

    def record(self, transcripts: Sequence[Transcript]) -> None:
        """Warns of the first rollout that fails. Raises if most of the latest have failed, or all of the first."""
        faults = [transcript.fault for transcript in transcripts]
        recent = self._recent_faults = deque([*self._recent_faults, *faults], maxlen=max(_JUDGED_OVER, len(faults)))
        failed = list(filter(None, recent))
        if failed and (len(failed) == len(recent) or (len(recent) >= _JUDGED_OVER and len(failed) > len(recent) / 2)):
            cause = f"The agent failed in {len(failed):,} of the last {len(recent):,} rollouts. {_commonest(failed)}"
            raise SharedError(f"{cause}\n  Correct it, and run the same command again.")
        if failed and not self._has_warned:
            self._has_warned = True
            self.warn(f"The agent failed in a rollout. {failed[0]}\n  Later failures are only counted.")

    def require_fit_to_train(self) -> None:
        """Does nothing, because `record` stops any command whose rollouts mostly fail."""


@dataclass
class _Draws:
    """This gives each of a rollout's calls its seed.

    A seed follows from the call's prompt and not from its place in time, so that calls which race draw the same.
    """

    seed: Seed
    params: SamplingParams
    max_calls: int
    _seen: Counter[int] = field(default_factory=Counter)  # the calls so far, by their prompts' checksums

    def __call__(self, call: ModelCall, prompt: Ids) -> Drawing:
        if self._seen.total() >= self.max_calls:
            message = f"This rollout has made its {self.max_calls:,} calls; see trainer.agent.max_calls."
            raise ApiError(message, "max_calls_exceeded")
        checksum = zlib.crc32(prompt.tobytes())
        self._seen[checksum] += 1
        return Drawing(self.params.sampling, (*self.seed, checksum, self._seen[checksum]))


def _transcript(opening: Example, exchanges: list[Exchange], verdict: Verdict) -> ProgramTranscript:
    """Returns a rollout's record. Its messages are the last call's conversation, and any others are its branches."""
    assert opening.record is not None
    transcript = ProgramTranscript(opening.record.messages, turns=len(exchanges))
    fault = verdict.fault or ("" if exchanges else _NO_CALL)
    if fault:
        transcript.ending = Ending.FAILED
        transcript.fault = f"On {opening.source}, it {fault}"
    else:
        transcript.outcome = Outcome(verdict.reward)
        if any(exchange.hit_our_limit for exchange in exchanges):
            transcript.ending = Ending.LENGTH
    if not exchanges:
        return transcript

    continued = {id(exchange.earlier) for exchange in exchanges}
    *transcript.branches, last = (_messages(exchange) for exchange in exchanges if id(exchange) not in continued)
    root = exchanges[-1]
    while root.earlier:
        root = root.earlier
    start = len(root.chat.messages) - 1
    transcript.prompt, transcript.messages = last[:start], last[start:]
    transcript.failures = sum(bool(exchange.chat.tools) and exchange.turn.reply.is_malformed for exchange in exchanges)
    transcript.calls = transcript.failures + sum(len(exchange.chat.messages[-1].calls) for exchange in exchanges)
    return transcript


def _messages(exchange: Exchange) -> list[dict[str, Any]]:
    return list(map(as_written, exchange.chat.messages))


def _commonest(faults: list[str]) -> str:
    """Returns an example of the commonest kind of fault. Faults are of one kind if their causes begin alike."""

    def kind(fault: str) -> str:
        return fault.partition(", it ")[2][:40]

    commonest = Counter(map(kind, faults)).most_common(1)[0][0]
    return next(fault for fault in faults if kind(fault) == commonest)
