"""What gkd and grpo share: from rows to samples, and from samples to Examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.data.encode.replies import Reply, ReplyFormat
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.sampling.sampler import Prompt, Sample, Settings
from ftcli.trainers.base import Sampler

EVALUATION = 0  # stands for the step in an evaluation's seeds, so that every evaluation draws alike
SHOWN = 8  # samples of a step that are written to the run folder
_PROMPT_END = 64  # tokens, which hold all that opens the assistant's turn


@dataclass(frozen=True)
class Drawn:
    """One sample of a row's prompt: as tokens, as text, and as an Example to train on."""

    row: int
    example: Example  # the prompt and the sample, with the sample's tokens as targets
    sample: Sample
    text: str  # without the stop token
    reply: Reply  # the same, in its parts


@dataclass(frozen=True)
class Rollouts:
    """Draws samples for rows. Each has a seed of its own, so batching does not change it."""

    settings: Settings
    cap: int | None
    seed: int
    tokens: Tokens
    replies: ReplyFormat
    record: Callable[[list[dict[str, Any]]], None]  # keeps samples, to be written with the next line of metrics

    def draw(
        self, sampler: Sampler, rows: Sequence[int], data: Sequence[Example], step: int, count: int
    ) -> list[Drawn]:
        """`count` samples of each row, row after row."""
        examples = [data[row] for row in rows]
        prompts = []
        seen = Counter[int]()
        for row, example in zip(rows, examples, strict=True):
            ids = prompt_of(example)
            most = self.settings.sampling.max_new_tokens
            seeds = [(self.seed, step, row, seen[row] + number) for number in range(count)]
            prompts.append(Prompt(ids, seeds, min(most, self.cap - len(ids)) if self.cap else most))
            seen[row] += count  # a weight can put a row in a step twice
        groups = zip(rows, examples, prompts, sampler(prompts, self.settings), strict=True)
        return [self._drawn(row, e.source, prompt, one) for row, e, prompt, group in groups for one in group]

    def _drawn(self, row: int, source: str, prompt: Prompt, sample: Sample) -> Drawn:
        sequence = TokenSequence.of([*prompt.ids, *sample.ids], [0.0] * len(prompt.ids) + [1.0] * len(sample.ids))
        text = self.text(prompt.ids, sample)
        return Drawn(row, Example(source, (sequence,)), sample, text, self.reply(prompt.ids, text))

    def reply(self, prompt: NDArray[np.int32], text: str) -> Reply:
        return self.replies.split(self.tokens.decode(prompt[-_PROMPT_END:].tolist()), text)

    def text(self, prompt: NDArray[np.int32], sample: Sample) -> str:
        shown = [token for token in sample.ids[: len(sample.ids) - sample.stopped] if token < self.tokens.size]
        return self.tokens.decode_after(int(prompt[-1]), shown)

    def show(self, drawn: Sequence[Drawn], **columns: Sequence[Any]) -> None:
        rows = [
            {"source": one.example.source, "completion": one.text, "stopped": one.sample.stopped}
            | {name: values[index] for name, values in columns.items()}
            for index, one in enumerate(drawn[:SHOWN])
        ]
        self.record(rows)


def prompt_of(example: Example) -> NDArray[np.int32]:
    """What comes before the last answer; everything, if there is none."""
    sequence = example.sequences[-1]
    starts = np.flatnonzero(np.diff((sequence.weights > 0).astype(int)) > 0)
    return sequence.ids[: starts[-1] + 1] if len(starts) else sequence.ids


def sample_metrics(drawn: Sequence[Drawn]) -> dict[str, float]:
    """The samples' mean length and entropy, and the share that was cut off."""
    tokens = sum(len(one.sample.ids) for one in drawn)
    return {
        "sample_length": tokens / len(drawn),
        "cut_off": sum(not one.sample.stopped for one in drawn) / len(drawn),
        "entropy": sum(one.sample.entropy for one in drawn) / tokens,
    }
