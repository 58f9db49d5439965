"""This module turns rows of data into episodes for a TextGenerator, and their samples into text and Examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.encode.replies.reader import Reply, ReplyReader
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.data.images.ids import image_with
from ftcli.generation.agent import Agent, Turn, sequences_of
from ftcli.generation.types import Episode, Ids, Prompt, Sample, SamplingParams, Seed, TextGenerator
from ftcli.rewards.transcript import Ending, Transcript

EVALUATION = 0  # stands for the step in an evaluation's seeds, so that every evaluation draws alike
SHOWN = 8  # samples of a step that are written to the run folder
_NUMBERS_IN_AN_ATTEMPT = 1 << 20  # for a row's samples in their seeds
_PROMPT_END = 64  # tokens, which hold all that opens the assistant's turn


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
        """Joins the turns that were sampled for a prompt into one rollout."""
        last = turns[-1]
        sample = Sample(
            ids=[token for turn in turns for token in turn.sample.ids],
            log_probs=[value for turn in turns for value in turn.sample.log_probs],
            entropy=sum(turn.sample.entropy for turn in turns),
            stopped=transcript.ending == Ending.FINISHED if transcript else last.sample.stopped,
        )
        return cls(replace(prompt, sequences=sequences_of(turns)), sample, last.text, last.reply, transcript)


@dataclass(frozen=True)
class Rollouts:
    """This generates rollouts of rows, and reads them. Each has its own seed, so batching does not change it."""

    params: SamplingParams
    max_length: int | None  # of a prompt with its sample
    seed: int
    tokens: Tokens
    replies: ReplyReader
    agent: Agent | None = None
    record: Callable[[list[dict[str, Any]]], None] = lambda rows: None  # keeps samples for the run folder
    ahead_until: int = 0  # the last step whose samples are drawn during the step before
    _started: dict[int, Callable[[], list[Rollout]]] = field(default_factory=dict)  # by the step that they are for

    def generate(self, generator: TextGenerator, request: RolloutRequest, steps_taken: int = 0) -> list[Rollout]:
        """Returns the rollouts, row after row, drawn from the weights as they are after `steps_taken` steps.

        If they were started ahead, they are from the weights of one step earlier.
        """
        wait = self._started.pop(request.step, None) or self._submit(generator, request, steps_taken)
        rollouts = wait()
        if self.agent:
            transcripts = [rollout.transcript for rollout in rollouts if rollout.transcript]
            self.agent.health.record(attempt for transcript in transcripts for attempt in transcript.attempts)
        return rollouts

    def start_ahead(self, generator: TextGenerator, request: RolloutRequest) -> None:
        """Starts the next step's rollouts just before this step trains, if the run samples ahead."""
        if request.step <= self.ahead_until:
            self._started[request.step] = self._submit(generator, request, steps_taken=request.step - 2)

    def wait_for_started(self) -> None:
        """Waits for the rollouts that were started ahead, so that other work has the tokenizer and tools to itself."""
        for wait in self._started.values():
            wait()

    def _submit(
        self, generator: TextGenerator, request: RolloutRequest, steps_taken: int
    ) -> Callable[[], list[Rollout]]:
        generator.sync_weights(steps_taken)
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
            dialogue = yield from self.agent.play(example, prompt, group_seed, self.read)
            return Rollout.of(example, dialogue.turns, dialogue.transcript)
        sample = yield prompt
        return Rollout.of(example, [self.read(prompt.ids, sample)])

    def read(self, prompt: Ids, sample: Sample) -> Turn:
        """Decodes a sample, and splits the text into its reasoning, answer and calls."""
        text = self.text(prompt, sample)
        opening = self.tokens.decode(prompt[-_PROMPT_END:].tolist())
        return Turn(prompt, sample, text, self.replies.read(opening, text))

    def text(self, prompt: Ids, sample: Sample) -> str:
        """Returns a sample's text, without its stop token or any ids that the tokenizer does not have."""
        ids = sample.ids[:-1] if sample.stopped else sample.ids
        return self.tokens.decode_after(int(prompt[-1]), [token for token in ids if token < self.tokens.size])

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
        "cut_off": sum(not sample.stopped for sample in samples) / len(samples),
        "entropy": sum(sample.entropy for sample in samples) / tokens,
    }
