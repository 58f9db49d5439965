"""This module turns rows of data into episodes for a TextGenerator, and their samples into text and Examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.encode.replies.reader import Reply
from ftcli.data.example import Example
from ftcli.data.images.ids import image_with
from ftcli.generation.agent import Agent
from ftcli.generation.turns import Turn, TurnReader, sequences_of
from ftcli.generation.types import Episode, Ids, Prompt, Sample, SamplingParams, Seed, TextGenerator
from ftcli.rewards.transcript import Ending, Transcript

EVALUATION = 0  # stands for the step in an evaluation's seeds, so that every evaluation draws alike
SHOWN = 8  # samples of a step that are written to the run folder
_NUMBERS_IN_AN_ATTEMPT = 1 << 20  # for a row's samples in their seeds


class RolloutRequest(NamedTuple):
    """A request names the prompts to sample from, and how many rollouts each is to get."""

    prompts: list[Example]  # each with its `row`
    step: int  # which goes into the seeds
    samples: int  # of each prompt
    attempt: int = 0  # within the step, if groups are replaced


@dataclass(frozen=True)
class Rollout:
    """A rollout is one sample of a row's prompt: as tokens, as text, and as an Example to train on."""

    example: Example  # the prompt and the sample, with the sample's tokens as targets, and the prompt's record
    sample: Sample  # of an agent, all its turns' together
    text: str  # without the stop token. Of an agent, its last turn
    reply: Reply  # the same, in its parts
    transcript: Transcript | None = None  # of an agent

    @classmethod
    def of(cls, prompt: Example, turns: Sequence[Turn], transcript: Transcript | None = None) -> "Rollout":
        """Joins the turns that were sampled for a prompt into one rollout. An agent that failed may have none."""
        if not turns:
            return cls(replace(prompt, sequences=()), Sample(), "", Reply("", "", "", ""), transcript)
        last = turns[-1]
        sample = Sample(
            ids=[token for turn in turns for token in turn.sample.ids],
            log_probs=[value for turn in turns for value in turn.sample.log_probs],
            entropy=sum(turn.sample.entropy for turn in turns),
            stopped=transcript.ending == Ending.FINISHED if transcript else last.sample.stopped,
            weights_step=min(turn.sample.weights_step for turn in turns),
        )
        return cls(replace(prompt, sequences=sequences_of(turns)), sample, last.text, last.reply, transcript)

    @property
    def has_failed(self) -> bool:
        """Returns whether the user's agent crashed or hung, so that the rollout is left out of training."""
        return self.transcript is not None and self.transcript.ending == Ending.FAILED


@dataclass(frozen=True)
class Rollouts:
    """This generates rollouts of rows, and reads them. Each has its own seed, so batching does not change it."""

    params: SamplingParams
    max_length: int | None  # of a prompt with its sample
    seed: int
    reader: TurnReader
    agent: Agent | None = None
    record: Callable[[list[dict[str, Any]]], None] = lambda rows: None  # keeps samples for the run folder
    steps_ahead: int = 0  # how many steps early a step's rollouts may start
    last_step: int = 0
    _started: dict[int, Callable[[], list[Rollout]]] = field(default_factory=dict)  # by the step that they are for

    def generate(self, generator: TextGenerator, request: RolloutRequest, steps_taken: int = 0) -> list[Rollout]:
        """Returns the rollouts, row after row, drawn from the weights as they are after `steps_taken` steps.

        If they were started ahead, some of their tokens are from earlier weights.
        """
        generator.sync_weights(steps_taken)
        wait = self._started.pop(request.step, None) or self._submit(generator, request)
        rollouts = wait()
        if self.agent:
            self.agent.record([rollout.transcript for rollout in rollouts if rollout.transcript])
        return rollouts

    def steps_to_start(self, step: int) -> list[int]:
        """Returns the steps whose rollouts are to be started ahead, before this step's are waited for."""
        if not self.steps_ahead:
            return []
        reach = range(step, min(step + self.steps_ahead, self.last_step) + 1)
        return [later for later in reach if later not in self._started]

    def start_ahead(self, generator: TextGenerator, request: RolloutRequest, steps_taken: int) -> None:
        """Starts rollouts that `generate` will be asked for, in this step or a later step."""
        generator.sync_weights(steps_taken)
        self._started[request.step] = self._submit(generator, request)

    def wait_for_started(self) -> None:
        """Waits for the rollouts that were started ahead, so that other work has the tokenizer and tools to itself."""
        for wait in self._started.values():
            wait()

    def staleness(self, rollouts: Sequence[Rollout], steps_taken: int) -> dict[str, float]:
        """Returns by how many steps the rollouts' oldest tokens lag behind the weights, if the run samples ahead."""
        lags = [steps_taken - rollout.sample.weights_step for rollout in rollouts if rollout.sample.ids]
        return {"staleness": fmean(lags)} if self.steps_ahead and lags else {}

    def _submit(self, generator: TextGenerator, request: RolloutRequest) -> Callable[[], list[Rollout]]:
        return generator.submit(self._episodes(request), self.params._replace(multi_turn=bool(self.agent)))

    def _episodes(self, request: RolloutRequest) -> list[list[Episode[Rollout]]]:
        """Returns a group of episodes for each prompt, none of which has started."""
        groups = []
        seen = Counter[int]()
        for example in request.prompts:
            ids = prompt_of(example)
            max_tokens = self.params.sampling.max_new_tokens
            if self.max_length:
                max_tokens = min(max_tokens, self.max_length - len(ids))
            first = request.attempt * _NUMBERS_IN_AN_ATTEMPT + seen[example.row]
            seen[example.row] += request.samples  # a weight can put a row in a step twice
            seeds = [(self.seed, request.step, example.row, first + number) for number in range(request.samples)]
            groups.append([self._episode(example, Prompt(ids, [seed], max_tokens), seeds[0]) for seed in seeds])
        return groups

    def _episode(self, example: Example, prompt: Prompt, group_seed: Seed) -> Episode[Rollout]:
        if self.agent:
            played = yield from self.agent.play(example, prompt, group_seed, self.params)
            return Rollout.of(example, *played)
        sample = yield prompt
        return Rollout.of(example, [self.reader.read(prompt.ids, sample)])

    def show(self, rollouts: Sequence[Rollout], **columns: Sequence[Any]) -> None:
        """Records the first few rollouts for samples.jsonl. Each of `columns` has a value for every rollout."""
        rows = []
        for index, rollout in enumerate(rollouts[:SHOWN]):
            row: dict[str, Any] = {
                "source": rollout.example.source,
                "completion": rollout.text,
                "stopped": rollout.sample.stopped,
            }
            row |= {name: values[index] for name, values in columns.items()}
            if rollout.transcript:
                row |= rollout.transcript.to_json()
            if rollout.example.image_ids:
                row["images"] = [str(image_with(image).path) for image in rollout.example.image_ids]
            rows.append(row)
        self.record(rows)


def prompt_of(example: Example) -> Ids:
    """Returns the tokens before the example's last answer, or all its tokens if it has no answer."""
    sequence = example.sequences[-1]
    starts = np.flatnonzero(np.diff((sequence.weights > 0).astype(int)) > 0)
    if not len(starts):
        return sequence.ids
    return sequence.ids[: starts[-1] + 1]


def sample_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Returns the rollouts' mean length and entropy, the share that was cut off, and an agent's turns and calls."""
    metrics = {}
    counts = [rollout.transcript.counts() for rollout in rollouts if rollout.transcript]
    if counts:
        metrics = {name: fmean(count[name] for count in counts) for name in counts[0]}
    samples = [rollout.sample for rollout in rollouts]
    tokens = sum(len(sample.ids) for sample in samples)
    return metrics | {
        "sample_length": tokens / len(samples),
        "cut_off": sum(not (rollout.sample.stopped or rollout.has_failed) for rollout in rollouts) / len(samples),
        "entropy": sum(sample.entropy for sample in samples) / max(1, tokens),
    }
