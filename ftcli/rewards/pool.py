"""The recipe's rewards, other than models, over a list of samples."""

import math
import os
import pickle
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ftcli.data.encode.replies.reader import Reply, ReplyReader
from ftcli.errors import FtcliError, InputError, RunError
from ftcli.recipe.rewards import Judged, Model, reward_names
from ftcli.recipe.trainers import Common
from ftcli.rewards.functions import LARGEST_REWARD, Attempt, Options
from ftcli.rewards.transcript import Ending, Transcript
from ftcli.rewards.user_code import SNAPSHOTS


class RewardInput(NamedTuple):
    """A sample, with its row as the store has it."""

    source: str
    messages: list[dict[str, str]]
    listed: bool  # the row has its prompt as a list of messages
    answer: str | None
    columns: dict[str, Any]
    text: str
    ids: list[int]
    reply: Reply
    transcript: Transcript | None = None  # of an agent, whose last turn the text is

    @classmethod
    def of(
        cls, source: str, note: dict[str, Any], text: str, ids: list[int], reply: Reply, transcript: Transcript | None
    ) -> "RewardInput":
        """`note` is what the store has of the row."""
        return cls(
            source, note["messages"], note["listed"], note["answer"], note["columns"], text, ids, reply, transcript
        )

    @property
    def is_lost(self) -> bool:
        return self.transcript is not None and self.transcript.ending == Ending.LOST

    @property
    def prompt_messages(self) -> list[dict[str, Any]]:
        return self.transcript.prompt if self.transcript else self.messages

    @property
    def completion_messages(self) -> list[dict[str, Any]]:
        return self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.text}]


class RewardScores(NamedTuple):
    """Each reward's value for each sample."""

    values: dict[str, list[float | None]]  # by reward
    logged: dict[str, float]  # what the user's functions asked to have logged


def computed_rewards(options: Common) -> dict[str, Options]:
    """The options of each of a trainer's rewards that is neither a model nor a judge, by name."""
    named = zip(reward_names(options.reward_specs), options.reward_specs, strict=True)
    longest = {"max_new_tokens": options.longest_sample}
    return {name: one.model_dump(mode="json") | longest for name, one in named if not isinstance(one, Model | Judged)}


class RewardPool:
    """Runs the rewards in a worker process, so that one that hangs or crashes can be named and ended."""

    def __init__(
        self, rewards: dict[str, Options], steps: int, steps_per_epoch: int, replies: ReplyReader, noun: str = "reward"
    ) -> None:
        """`rewards` has each one's options, by name. `noun` is what messages call them: metrics are run here too."""
        self.rewards = rewards
        self.steps = steps
        self.steps_per_epoch = steps_per_epoch
        self.replies = replies
        self.noun = noun
        self._worker: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "RewardPool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            with suppress(OSError), self._worker:
                os.killpg(self._worker.pid, signal.SIGKILL)  # with whatever the user's code started

    def load(self) -> None:
        for name in self.rewards:
            self._ask(name, None, {}, InputError)

    def score(self, entries: Sequence[RewardInput], step: int, failure: type[FtcliError] = RunError) -> RewardScores:
        """A rollout whose environment was lost gets None."""
        kept = [entry for entry in entries if not entry.is_lost]
        values, logged = self._score(kept, step, failure) if kept else RewardScores({}, {})
        given = {name: iter(values.get(name, ())) for name in self.rewards}
        return RewardScores(
            {n: [None if e.is_lost else next(own) for e in entries] for n, own in given.items()}, logged
        )

    def _score(self, entries: Sequence[RewardInput], step: int, failure: type[FtcliError]) -> RewardScores:
        scores = RewardScores({}, {})
        for name, options in self.rewards.items():
            attempts = [self._attempt(entry, options.get("pattern")) for entry in entries]
            arguments = self._arguments(entries, step, options["messages"]) if options["type"] == "python" else {}
            values, logged = self._ask(name, attempts, arguments, failure)
            if len(values) != len(entries):
                cause = f"The {self.noun} {name} returned {len(values)} values for {len(entries)} completions."
                raise failure(f"{cause}\n  Return one for each, or None where it does not apply.")
            for entry, value in zip(entries, values, strict=True):
                if value is not None and not abs(value) <= LARGEST_REWARD:
                    cause = f"The {self.noun} {name} returned {value} for {entry.source}, on {entry.text[:60]!r}."
                    raise failure(f"{cause}\n  Return a finite number up to {LARGEST_REWARD:g}, or None.")
            scores.values[name] = values
            scores.logged.update({f"{name}/{key}": value for key, value in logged.items() if math.isfinite(value)})
        return scores

    def _attempt(self, entry: RewardInput, pattern: str | None) -> Attempt:
        """A built-in reward judges the answer, unless its pattern is about the reasoning's markers."""
        if pattern and self.replies.is_named_in(pattern):
            return Attempt(entry.reply.whole, len(entry.ids), entry.answer)
        right = entry.answer and (self.replies.read("", entry.answer).output or entry.answer)
        return Attempt(entry.reply.output, len(entry.ids), right)

    def _arguments(self, entries: Sequence[RewardInput], step: int, as_chat: bool | None) -> dict[str, Any]:
        as_chat = any(entry.listed or entry.transcript for entry in entries) if as_chat is None else as_chat
        names = {name: None for entry in entries for name in entry.columns if name not in ("prompt", "completion")}
        snapshots = [entry.transcript.outcome.snapshot for entry in entries if entry.transcript]
        return {name: [entry.columns.get(name) for entry in entries] for name in names} | {
            SNAPSHOTS: snapshots if all(snapshots) else None,
            "prompts": [e.prompt_messages if as_chat else e.prompt_messages[-1]["content"] for e in entries],
            "completions": [entry.completion_messages if as_chat else entry.text for entry in entries],
            "completion_ids": [entry.ids for entry in entries],
            "trainer_state": {"global_step": step, "max_steps": self.steps, "epoch": step / self.steps_per_epoch},
        }

    def _ask(
        self, name: str, attempts: list[Attempt] | None, arguments: dict[str, Any], failure: type[FtcliError]
    ) -> Any:
        if self._worker is None:  # in a session of its own, so that Ctrl-C lets it finish the step
            command = [sys.executable, "-P", "-m", "ftcli.rewards.worker"]
            pipe = subprocess.PIPE
            self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        requests = self._worker.stdin
        replies = self._worker.stdout
        options = self.rewards[name]
        assert requests is not None and replies is not None
        try:
            pickle.dump((options, attempts, arguments), requests)
            requests.flush()
            if not select.select([replies], [], [], options["timeout"] if attempts else 600)[0]:
                cause = f"The {self.noun} {name} gave no answer within its timeout of {options['timeout']:g} seconds."
                raise failure(f"{cause}\n  Look for what it hangs on, or raise its timeout.")
            reply = pickle.load(replies)
        except (EOFError, BrokenPipeError) as error:
            cause = f"The {self.noun} {name} ended its process, with status {self._worker.wait()}."
            raise failure(f"{cause}\n  Correct the function.") from error
        if isinstance(reply, str):
            trial = "; `ftcli preprocess` tries it on the rows' answers" * (self.noun == "reward")
            raise failure(f"The {self.noun} {name} {reply}\n  Correct it{trial}.")
        return reply
