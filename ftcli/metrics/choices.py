"""Answers with the likeliest of some labels, in place of generating.

Every label follows the prompt on one prefix tree, so the prompt is computed once and so is what labels begin with
alike. A label's score is the log-probability of its tokens and its stop token; a softmax makes those probabilities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ftcli.data.encode.merging import Merger
from ftcli.data.encode.tokens import Ids, UnfitError
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Conversation, Message, Part
from ftcli.errors import InputError, RunError, listing
from ftcli.metrics.questions import Response, reply_after
from ftcli.training.trainer import Measure

_QUESTION = Message("user", (Part("Which?\n"),))


@dataclass(frozen=True)
class Choices:
    """Holds the labels to choose among, each with its tokens as an answer."""

    merger: Merger
    answers: dict[str, Ids]

    def choose(self, model: Measure, prompts: Sequence[Example]) -> list[Response]:
        """Returns the likeliest label after each prompt, with the probability of every label."""
        if not prompts:
            return []
        examples = [_with_answer(prompt, answer) for prompt in prompts for answer in self.answers.values()]
        scores = model.totals(examples).astype(np.float64).reshape(len(prompts), len(self.answers))  # [prompts, labels]
        if not np.isfinite(scores).all():
            raise RunError("The model's output is not finite while it scores the labels.\n  Use bf16 or fp32.")
        softmax = np.exp(scores - scores.max(1, keepdims=True))
        softmax /= softmax.sum(1, keepdims=True)
        return [self._response(prompt, row.tolist()) for prompt, row in zip(prompts, softmax, strict=True)]

    def _response(self, prompt: Example, values: list[float]) -> Response:
        probabilities = dict(zip(self.answers, values, strict=True))
        ids = list(self.answers[max(probabilities, key=probabilities.__getitem__)])
        before = prompt.sequences[0].ids.tolist()
        text = self.merger.tokens.decode_after(before[-1], ids[:-1])
        return Response(text, reply_after(self.merger, before, text), ids, stopped=True, probabilities=probabilities)


def _with_answer(prompt: Example, answer: Ids) -> Example:
    """Returns the prompt followed by the answer, whose tokens alone are scored."""
    before = prompt.sequences[0].ids
    weights = np.repeat(np.array([0, 1], np.float32), [len(before), len(answer)])
    return Example(prompt.source, (TokenSequence(np.concatenate([before, np.frombuffer(answer, np.int32)]), weights),))


def build_choices(
    wanted: Literal["auto"] | Sequence[str], trained: Sequence[str], merger: Merger, warn: Callable[[str], None]
) -> Choices:
    """Tokenises the labels to choose among: those that `wanted` lists, or for "auto" all of `trained`.

    `trained` are the data's labels as it writes them, which may be with a space before.
    """
    written = {label.strip(): label for label in trained}
    if wanted != "auto":
        labels = [label.strip() for label in wanted]
    elif len(written) >= 2:
        labels = list(written)
    else:
        cause = "choices: the run's answers are not a set of labels, or it did not keep them."
        raise InputError(f"{cause}\n  List the labels, as in --choices billing,shipping.")
    unknown = [label for label in labels if label not in written]
    if written and unknown:
        warn(f"These choices are not among the data's answers, such as {next(iter(written))}: {listing(unknown)}")
    # A label that the data lacks is written as the others are.
    space = ""
    if trained and all(label.startswith(" ") for label in trained):
        space = " "
    answers = {}
    for label in labels:
        messages = (_QUESTION, Message("assistant", (Part(written.get(label, space + label)),), 1.0))
        try:
            answers[label] = merger.last_turn(Conversation("", messages), messages).answer
        except UnfitError as error:
            raise InputError(f"choices: {label}: {error.args[0]}.\n  {error.args[1]}") from error
    return Choices(merger, answers)
