"""Has a model answer the questions, and scores the answers. Training and `ftcli evaluate` both do that through this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ftcli.data.example import Example, numbered
from ftcli.errors import RunError
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import EVALUATION, RolloutRequest, Rollouts
from ftcli.metrics.choices import Choices
from ftcli.metrics.intervals import Scores
from ftcli.metrics.json_answers import json_scores
from ftcli.metrics.judge import JudgeClient
from ftcli.metrics.labels import Labelled, calibration_scores, label_scores, labelled
from ftcli.metrics.losses import tally_of
from ftcli.metrics.questions import Question, Response
from ftcli.metrics.text import bleu_scores, text_scores
from ftcli.metrics.tool_calls import tool_scores
from ftcli.observer import Observer
from ftcli.rewards.pool import RewardInput, RewardPool
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Term

_AT_ONCE = 128  # rows, between reports of progress
_AT_ONCE_ON_A_GPU = 2048  # several times what is sampled at once, so that finished rows have others to make way for


def rows_at_once(runner: ModelRunner) -> int:
    """Returns how many rows to give a model between reports of progress."""
    return _AT_ONCE_ON_A_GPU if runner.scorer.device.type == "cuda" else _AT_ONCE


def in_parts(count: int, what: str, observer: Observer, size: int) -> Iterator[range]:
    """Yields the numbers below `count` in ranges of `size`, and shows progress between them."""
    try:
        for start in range(0, count, size):
            observer.progress(what, start, start / count)
            yield range(count)[start : start + size]
    finally:
        observer.progress_done()


@dataclass(frozen=True)
class TaskEvaluator:
    """Has a model answer the evaluation questions, and computes the metrics of its answers."""

    questions: list[Question]
    rollouts: Rollouts
    choices: Choices | None
    families: list[str]  # of built-in metrics
    labels: frozenset[str]
    functions: RewardPool  # the user's metrics
    judge: JudgeClient | None
    general: Sequence[Example]  # text that has nothing to do with the task
    observer: Observer

    def answer(self, generator: LocalGenerator, model: str) -> list[Response]:
        """Returns the model's answer to each question, generated or chosen. `model` names it in the progress."""
        runner = generator.runner
        prompts = [question.prompt for question in self.questions]
        responses = []
        for part in in_parts(len(prompts), f"Answering with {model}", self.observer, rows_at_once(runner)):
            if self.choices:
                responses += self.choices.choose(runner, [prompts[row] for row in part])
            else:
                request = RolloutRequest(numbered(prompts, part), EVALUATION, 1)
                responses += map(Response.of, self.rollouts.generate(generator, request))
        return responses

    def score(self, responses: Sequence[Response], step: int) -> Scores:
        """Scores the answers by every metric but the judge, which needs other answers to compare with."""
        scores = Scores()
        if not responses:
            return scores
        for family in self.families:
            scores |= self._family(family, responses)
        scores |= Scores(dict(self.functions.score(self.entries(responses), step).values))
        counts = [response.transcript.counts() for response in responses if response.transcript]
        if counts:
            scores |= Scores.of_rows(counts, names=counts[0])
        if not self.choices:
            scores |= Scores(
                {"stopped": [None if response.fault else float(response.stopped) for response in responses]}
            )
        return scores

    def _family(self, name: str, responses: Sequence[Response]) -> Scores:
        match name:
            case "text":
                return text_scores(self.questions, responses)
            case "bleu":
                return bleu_scores(self.questions, responses)
            case "labels":
                return label_scores(self.labelled(responses))
            case "calibration":
                return calibration_scores(self.labelled(responses), responses)
            case "json":
                return json_scores(self.questions, responses)
            case _:
                return tool_scores(self.questions, responses)

    def labelled(self, responses: Sequence[Response]) -> list[Labelled | None]:
        """Returns each question's right label with the model's, or None for a question without a reference."""
        return [labelled(*pair, self.labels) for pair in zip(self.questions, responses, strict=True)]

    def entries(self, responses: Sequence[Response], with_references: bool = True) -> list[RewardInput]:
        """Returns the answers as inputs of reward functions. `with_references` adds the column that metrics get."""
        entries = []
        for question, response in zip(self.questions, responses, strict=True):
            columns = question.columns
            if with_references:
                columns = {"references": [reference.output for reference in question.references]} | columns
            entry = RewardInput(
                source=question.prompt.source,
                messages=question.messages,
                listed=question.listed,
                answer=question.references[0].text if question.references else None,
                columns=columns,
                text=response.text,
                ids=response.ids,
                reply=response.reply,
                transcript=response.transcript,
                served_tokens=response.served_tokens,
            )
            entries.append(entry)
        return entries

    def judged(self, responses: Sequence[Response]) -> Scores:
        """Scores each answer's share of wins over its row's reference. Without a judge, there are no scores."""
        if not self.judge:
            return Scores()
        references = [question.expected for question in self.questions]
        ours = [response.output or "" for response in responses]
        return Scores({"judge": self.judge.wins(self.questions, ours, references, show_right=False)})

    def general_loss(self, runner: ModelRunner) -> Scores:
        """Scores the model's loss on the general text, if there is any. That shows what it has forgotten."""
        if not self.general:
            return Scores()
        tally = tally_of(Term(CrossEntropy(), self.general), runner, "Scoring general text", self.observer)
        return Scores(losses={"general": tally._replace(report=lambda means: {"general_loss": means["loss"]})})

    def in_training(self, generator: LocalGenerator, keep_best: str | None, step: int) -> dict[str, float]:
        """Returns the metrics of an evaluation during training. Every rank must call it, and the first one scores."""
        runner = generator.runner
        responses = self.answer(generator, "the model")

        def scored() -> dict[str, float]:
            scores = self.score(responses, step) | self.judged(responses)
            values = scores.values()
            if keep_best in scores.by_question.keys() - values.keys():
                raise RunError(f"trainer.keep_best: {keep_best} has no value for any row.\n  Check that metric.")
            return values

        return runner.ranks.from_first(scored) | self.general_loss(runner).values()
