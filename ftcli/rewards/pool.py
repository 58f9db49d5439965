"""Computes the built-in rewards and the user's reward functions for a list of samples, in a worker."""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from ftcli.data.encode.replies.reader import Reply, ReplyReader
from ftcli.data.example import Example
from ftcli.errors import FtcliError, InputError, RunError
from ftcli.recipe.rewards import Judged, Model, reward_names
from ftcli.recipe.trainers import Common
from ftcli.rewards.functions import LARGEST_REWARD, Options, RewardSample
from ftcli.rewards.hosts import RewardHost
from ftcli.rewards.transcript import Ending, Transcript
from ftcli.worker import Crashed, Raised, Timeout, Worker

_LOADING_SECONDS = 600


class RewardInput(NamedTuple):
    """A sample to be rewarded, with what the token cache keeps of its row."""

    source: str
    messages: list[dict[str, str]]
    listed: bool  # the row has its prompt as a list of messages
    answer: str | None
    columns: dict[str, Any]
    text: str
    ids: list[int]
    reply: Reply
    transcript: Transcript | None = None  # of an agent, whose last turn the text is
    served_tokens: int | None = None  # as a server counted them. Its `ids` are another tokenizer's

    @property
    def tokens(self) -> int:
        return self.served_tokens or len(self.ids)

    @classmethod
    def of(
        cls, prompt: Example, text: str, ids: list[int], reply: Reply, transcript: Transcript | None
    ) -> "RewardInput":
        """Joins a sample with its prompt's record."""
        assert prompt.record is not None
        messages, listed, answer, columns, _ = prompt.record
        return cls(prompt.source, messages, listed, answer, columns, text, ids, reply, transcript)

    @property
    def is_lost(self) -> bool:
        """Says whether the rollout's environment or agent crashed or was killed, so that it gets no reward."""
        return self.transcript is not None and self.transcript.ending in (Ending.LOST, Ending.FAILED)

    @property
    def prompt_messages(self) -> list[dict[str, Any]]:
        if self.transcript:
            return self.transcript.prompt
        return self.messages

    @property
    def completion_messages(self) -> list[dict[str, Any]]:
        if self.transcript:
            return self.transcript.messages
        return [{"role": "assistant", "content": self.text}]


class RewardScores(NamedTuple):
    """Holds each reward's value for each sample."""

    values: dict[str, list[float | None]]  # by reward
    logged: dict[str, float]  # what the user's functions asked to have logged


def computed_rewards(options: Common) -> dict[str, Options]:
    """Returns the options of each reward that a RewardPool computes, by name: all but the models and the judges."""
    rewards = {}
    for name, spec in zip(reward_names(options.reward_specs), options.reward_specs, strict=True):
        if not isinstance(spec, Model | Judged):
            rewards[name] = spec.model_dump(mode="json") | {"max_new_tokens": options.longest_sample}
    return rewards


class RewardPool:
    """Runs the rewards in a worker process, so that one that hangs or crashes can be named and ended."""

    def __init__(
        self, rewards: dict[str, Options], steps: int, steps_per_epoch: int, replies: ReplyReader, noun: str = "reward"
    ) -> None:
        """Takes each reward's options by name. `noun` is what messages call them, since metrics are run here too."""
        self.rewards = rewards
        self.steps = steps
        self.steps_per_epoch = steps_per_epoch
        self.replies = replies
        self.noun = noun
        self._worker: Worker | None = None

    def __enter__(self) -> "RewardPool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._worker.close()

    def load(self) -> None:
        """Loads the user's functions now, and raises an InputError for one that cannot be loaded."""
        for name, options in self.rewards.items():
            self._call(name, "load", options, timeout=_LOADING_SECONDS, failure=InputError)

    def score(self, entries: Sequence[RewardInput], step: int, failure: type[FtcliError] = RunError) -> RewardScores:
        """Returns each reward's value for each sample. A rollout whose environment was lost gets None.

        It raises `failure` if a reward fails, or returns anything but a finite number or None for each sample.
        """
        kept = [entry for entry in entries if not entry.is_lost]
        scores = RewardScores({}, {})
        for name in self.rewards:
            values = iter(self._values(name, kept, step, failure, scores.logged))
            scores.values[name] = [None if entry.is_lost else next(values) for entry in entries]
        return scores

    def _values(
        self, name: str, entries: Sequence[RewardInput], step: int, failure: type[FtcliError], logged: dict[str, float]
    ) -> list[float | None]:
        """Returns one reward's value for each sample, and adds the metrics that it logs to `logged`."""
        if not entries:
            return []
        options = self.rewards[name]
        call = partial(self._call, name, timeout=options["timeout"], failure=failure)
        if options["type"] == "python":
            arguments = self._arguments(entries, step, options["messages"])
            snapshots = [entry.transcript.outcome.snapshot for entry in entries if entry.transcript]
            if not all(snapshots):  # none are taken unless a reward reads them
                snapshots = []
            values, metrics = call("function", options["function"], arguments, snapshots)
            logged.update({f"{name}/{key}": value for key, value in metrics.items() if math.isfinite(value)})
        else:
            values = call("built_in", options, [self._sample(entry, options.get("pattern")) for entry in entries])

        if len(values) != len(entries):
            cause = f"The {self.noun} {name} returned {len(values)} values for {len(entries)} completions."
            raise failure(f"{cause}\n  Return one for each, or None where it does not apply.")
        for entry, value in zip(entries, values, strict=True):
            if value is not None and not abs(value) <= LARGEST_REWARD:
                cause = f"The {self.noun} {name} returned {value} for {entry.source}, on {entry.text[:60]!r}."
                raise failure(f"{cause}\n  Return a finite number up to {LARGEST_REWARD:g}, or None.")
        return list(values)

    def _sample(self, entry: RewardInput, pattern: str | None) -> RewardSample:
        """Returns what a built-in reward sees of a sample.

        That is the answer after the reasoning, unless the reward's pattern names the reasoning's markers.
        """
        if pattern and self.replies.is_named_in(pattern):
            return RewardSample(entry.reply.whole, entry.tokens, entry.answer)
        right = entry.answer and (self.replies.read("", entry.answer).output or entry.answer)
        return RewardSample(entry.reply.output, entry.tokens, right)

    def _arguments(self, entries: Sequence[RewardInput], step: int, as_chat: bool | None) -> dict[str, Any]:
        """Returns a reward function's keyword arguments, as TRL passes them: a list for each column, and more."""
        if as_chat is None:
            as_chat = any(entry.listed or entry.transcript for entry in entries)
        if as_chat:
            prompts: list[Any] = [entry.prompt_messages for entry in entries]
            completions: list[Any] = [entry.completion_messages for entry in entries]
        else:
            prompts = [entry.prompt_messages[-1]["content"] for entry in entries]
            completions = [entry.text for entry in entries]
        names = {name: None for entry in entries for name in entry.columns if name not in ("prompt", "completion")}
        columns = {name: [entry.columns.get(name) for entry in entries] for name in names}
        return columns | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [entry.ids for entry in entries],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.steps, epoch=step / self.steps_per_epoch),
        }

    def _call(self, name: str, method: str, *args: Any, timeout: float, failure: type[FtcliError]) -> Any:
        """Calls the RewardHost for the reward `name`, and raises a `failure` that names it if that goes wrong."""
        self._worker = self._worker or Worker.start(RewardHost)
        try:
            return self._worker.call(method, *args, timeout=timeout)
        except Timeout as error:
            cause = f"The {self.noun} {name} gave no answer within its timeout of {timeout:g} seconds."
            raise failure(f"{cause}\n  Look for what it hangs on, or raise its timeout.") from error
        except Crashed as error:
            raise failure(f"The {self.noun} {name} {error}\n  Correct the function.") from error
        except Raised as error:
            trial = ""
            if self.noun == "reward":
                trial = "; `ftcli preprocess` tries it on the rows' answers"
            raise failure(f"The {self.noun} {name} {error}\n  Correct it{trial}.") from None
