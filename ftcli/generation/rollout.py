"""What gkd and grpo share: from rows to samples, and from samples to Examples."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.encode.replies.reader import Reply, ReplyReader
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.data.images.ids import image_with
from ftcli.generation.agent import Agent, Turn, sequences_of
from ftcli.generation.types import Episode, Prompt, Sample, SamplingParams, TextGenerator
from ftcli.rewards.transcript import Ending, Transcript

EVALUATION = 0  # stands for the step in an evaluation's seeds, so that every evaluation draws alike
SHOWN = 8  # samples of a step that are written to the run folder
_NUMBERS_IN_AN_ATTEMPT = 1 << 20  # for a row's samples in their seeds
_PROMPT_END = 64  # tokens, which hold all that opens the assistant's turn


class RolloutRequest(NamedTuple):
    """The samples that are wanted: so many of each of these prompts."""

    prompts: list[Example]  # each with its `row`
    step: int
    samples: int
    attempt: int = 0  # within the step, if groups are replaced


@dataclass(frozen=True)
class Rollout:
    """One sample of a row's prompt: as tokens, as text, and as an Example to train on."""

    example: Example  # the prompt and the sample, with the sample's tokens as targets, and the prompt's record
    sample: Sample  # of an agent, all its turns' together
    text: str  # without the stop token. Of an agent, its last turn
    reply: Reply  # the same, in its parts
    transcript: Transcript | None = None  # of an agent


@dataclass(frozen=True)
class Rollouts:
    """Draws samples for rows. Each has a seed of its own, so batching does not change it."""

    params: SamplingParams
    cap: int | None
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

    def _episodes(self, ask: RolloutRequest) -> list[list[Episode[Rollout]]]:
        """Returns a group of episodes for each row, none of which has started."""
        return [
            [self._episode(example, prompt._replace(seeds=[seed]), prompt.seeds[0]) for seed in prompt.seeds]
            for example, prompt in self._prompts(ask)
        ]

    def _prompts(self, ask: RolloutRequest) -> Iterator[tuple[Example, Prompt]]:
        seen = Counter[int]()
        for example in ask.prompts:
            row = example.row
            ids = prompt_of(example)
            most = self.params.sampling.max_new_tokens
            first = ask.attempt * _NUMBERS_IN_AN_ATTEMPT + seen[row]
            seeds = [(self.seed, ask.step, row, first + number) for number in range(ask.samples)]
            seen[row] += ask.samples  # a weight can put a row in a step twice
            yield example, Prompt(ids, seeds, min(most, self.cap - len(ids)) if self.cap else most)

    def _episode(self, example: Example, prompt: Prompt, group_seed: tuple[int, ...]) -> Episode[Rollout]:
        if not self.agent:
            sample = yield prompt
            return self.drawn(example, [Turn(prompt.ids, sample, *self.read(prompt.ids, sample))])
        rollout = yield from self.agent.play(example, prompt, group_seed, self.read)
        return self.drawn(example, rollout.turns, rollout.transcript)

    @staticmethod
    def drawn(prompt: Example, turns: Sequence[Turn], transcript: Transcript | None = None) -> Rollout:
        last = turns[-1]
        sample = Sample(
            ids=[token for turn in turns for token in turn.sample.ids],
            log_probs=[value for turn in turns for value in turn.sample.log_probs],
            entropy=sum(turn.sample.entropy for turn in turns),
            stopped=transcript.ending == Ending.FINISHED if transcript else last.sample.stopped,
        )
        return Rollout(replace(prompt, sequences=sequences_of(turns)), sample, last.text, last.reply, transcript)

    def read(self, prompt: NDArray[np.int32], sample: Sample) -> tuple[str, Reply]:
        """A sample as text, and in its parts."""
        text = self.text(prompt, sample)
        return text, self.reply(prompt, text)

    def reply(self, prompt: NDArray[np.int32], text: str) -> Reply:
        return self.replies.read(self.tokens.decode(prompt[-_PROMPT_END:].tolist()), text)

    def text(self, prompt: NDArray[np.int32], sample: Sample) -> str:
        shown = [token for token in sample.ids[: len(sample.ids) - sample.stopped] if token < self.tokens.size]
        return self.tokens.decode_after(int(prompt[-1]), shown)

    def show(self, drawn: Sequence[Rollout], **columns: Sequence[Any]) -> None:
        rows = [
            {"source": one.example.source, "completion": one.text, "stopped": one.sample.stopped}
            | {name: values[index] for name, values in columns.items()}
            | (one.transcript.to_json() if one.transcript else {})
            | ({"images": [str(image_with(i).path) for i in images]} if (images := one.example.image_ids) else {})
            for index, one in enumerate(drawn[:SHOWN])
        ]
        self.record(rows)


def prompt_of(example: Example) -> NDArray[np.int32]:
    """What comes before the last answer; everything, if there is none."""
    sequence = example.sequences[-1]
    starts = np.flatnonzero(np.diff((sequence.weights > 0).astype(int)) > 0)
    return sequence.ids[: starts[-1] + 1] if len(starts) else sequence.ids


def sample_metrics(drawn: Sequence[Rollout]) -> dict[str, float]:
    """The samples' mean length and entropy, and the share that was cut off. An agent's turns and calls too."""
    tokens = sum(len(one.sample.ids) for one in drawn)
    counts = [one.transcript.counts() for one in drawn if one.transcript]
    return {name: fmean(one[name] for one in counts) for name in next(iter(counts), ())} | {
        "sample_length": tokens / len(drawn),
        "cut_off": sum(not one.sample.stopped for one in drawn) / len(drawn),
        "entropy": sum(one.sample.entropy for one in drawn) / tokens,
    }
