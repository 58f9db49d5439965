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


def in_parts(count: int, what: str, observer: Observer, runner: ModelRunner) -> Iterator[range]:
    """The row numbers up to `count`, some at a time, with progress shown between."""
    size = _AT_ONCE_ON_A_GPU if runner.scorer.device.type == "cuda" else _AT_ONCE
    try:
        for start in range(0, count, size):
            observer.progress(what, start, start / count)
            yield range(count)[start : start + size]
    finally:
        observer.progress_done()


@dataclass(frozen=True)
class TaskEvaluator:
    """The questions, how they are answered, and the metrics of their answers."""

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
        """`model` names it in the progress."""
        runner = generator.runner
        prompts = [question.prompt for question in self.questions]
        responses = []
        for part in in_parts(len(prompts), f"Answering with {model}", self.observer, runner):
            if self.choices:
                responses += self.choices.choose(runner, [prompts[row] for row in part])
            else:
                responses += map(
                    Response.of,
                    self.rollouts.generate(generator, RolloutRequest(numbered(prompts, part), EVALUATION, 1)),
                )
        return responses

    def score(self, responses: Sequence[Response], step: int) -> Scores:
        """By all the metrics but the judge, which needs other answers to compare with."""
        scores = Scores()
        if not responses:
            return scores
        for family in self.families:
            scores |= self._family(family, responses)
        scores |= Scores(dict(self.functions.score(self.entries(responses), step).values))
        if counts := [one.transcript.counts() for one in responses if one.transcript]:
            scores |= Scores.of_rows(counts, counts[0])
        return scores if self.choices else scores | Scores({"stopped": [float(one.stopped) for one in responses]})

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
        """Each question's right label, and the one that was given."""
        return [labelled(*pair, self.labels) for pair in zip(self.questions, responses, strict=True)]

    def entries(self, responses: Sequence[Response], with_references: bool = True) -> list[RewardInput]:
        """The answers as a reward function gets them. A metric's gets each one's right answers too."""
        entries = []
        for question, (text, reply, ids, _, _, transcript) in zip(self.questions, responses, strict=True):
            right = question.rights[0].text if question.rights else None
            more = {"references": [one.output for one in question.rights]} if with_references else {}
            row = question.prompt.source, question.messages, question.listed, right, more | question.columns
            entries.append(RewardInput(*row, text, ids, reply, transcript))
        return entries

    def judged(self, responses: Sequence[Response]) -> Scores:
        """Each answer's share of wins over the row's own, if there is a judge."""
        if not self.judge:
            return Scores()
        rights = [question.rights[0].output if question.rights else None for question in self.questions]
        ours = [response.output or "" for response in responses]
        return Scores({"judge": self.judge.wins(self.questions, ours, rights, show_right=False)})

    def general_loss(self, runner: ModelRunner) -> Scores:
        """The loss on the general text, if there is any."""
        if not self.general:
            return Scores()
        tally = tally_of(Term(CrossEntropy(), self.general), runner, "Scoring general text", self.observer)
        return Scores(losses={"general": tally._replace(report=lambda means: {"general_loss": means["loss"]})})

    def in_training(self, generator: LocalGenerator, keep_best: str | None, step: int) -> dict[str, float]:
        """The metrics of an evaluation after this step. Every rank calls it, and the first one scores."""
        runner = generator.runner
        responses = self.answer(generator, "the model")

        def scored() -> dict[str, float]:
            scores = self.score(responses, step) | self.judged(responses)
            values = scores.values()
            if keep_best in scores.by_question.keys() - values.keys():
                raise RunError(f"trainer.keep_best: {keep_best} has no value for any row.\n  Check that metric.")
            return values

        return runner.ranks.from_first(scored) | self.general_loss(runner).values()
