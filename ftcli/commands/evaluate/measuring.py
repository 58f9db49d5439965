"""Measures models on their evaluation rows: by the trainer's own metrics, and by their answers.

One model is in memory at a time.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ftcli.build.config import BuildContext, RunConfig
from ftcli.build.dataset import evaluation_datasets
from ftcli.build.evaluation import (
    build_evaluator,
    build_questions,
    choose_families,
    choose_sampling,
    is_scored_by_prompt,
)
from ftcli.build.frozen import FrozenModels
from ftcli.build.rewards import build_rewards
from ftcli.build.trainer import SamplingParts, build_trainer
from ftcli.commands.evaluate.eval_set import EvalSet
from ftcli.commands.model_source import Model, alone, open_model
from ftcli.disk.journal import Journal
from ftcli.errors import FtcliError, first_line, listing
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import EVALUATION
from ftcli.metrics.intervals import Scores, Tally, Values
from ftcli.metrics.losses import random_groups, tally_of
from ftcli.metrics.questions import Question, Response, with_references
from ftcli.metrics.task import TaskEvaluator
from ftcli.observer import Observer
from ftcli.recipe.data import Task
from ftcli.recipe.evaluation import Evaluation, GeneralLoss
from ftcli.recipe.sampling import Sampling
from ftcli.recipe.trainers import Common
from ftcli.rewards.tool_health import ToolHealth
from ftcli.trainers.grpo import total_reward
from ftcli.training.reference import ReferenceCache
from ftcli.training.runner import ModelRunner

_FREE_OF_SETTINGS = ("accuracy",)  # which means the same whatever the loss and its beta


class Measurement(NamedTuple):
    """What one model did on the rows."""

    scores: Scores
    responses: list[Response]
    unjudged: Sequence[int] = ()  # the questions whose answers a judge gave no reward


class Measurer:
    """Measures one model on its rows; or of a run, the base and the tuned model."""

    def __init__(self, eval_set: EvalSet, task: TaskEvaluator, context: BuildContext) -> None:
        self.eval_set = eval_set
        self.task = task
        self.context = context
        self.observer = context.observer
        groups = random_groups(len(eval_set.rows))
        self.reference = ReferenceCache(eval_set.model.stored.identity, self.observer, groups)
        self.datasets = evaluation_datasets(context, eval_set.rows, self.reference)
        self.frozen = FrozenModels(context)
        self.rewards = build_rewards(context)

    def measure(self, model: Model, name: str, with_losses: bool = True) -> Measurement:
        """Loads a model and returns its losses, answers and metrics. `name` is what the progress calls it."""
        gc.collect()
        if with_losses and self._has_loss and self._has_teacher:
            runner, scores = self._load_and_score(model, name)
        else:
            runner, scores = self.load(model), Scores()
        if model.stored.scores:
            chosen, rejected = runner.totals(list(self.eval_set.rows)).reshape(-1, 2).T.tolist()
            scores.columns |= {"chosen_score": chosen, "rejected_score": rejected}
        responses = self.task.answer(LocalGenerator(runner), name)
        answered = self.of_answers(responses)
        scores |= answered.scores | self.task.general_loss(runner)
        model.stored.require_unchanged()
        return answered._replace(scores=scores)

    @property
    def _has_loss(self) -> bool:
        """Returns whether the trainer's loss says anything of this model.

        A trainer with rewards is measured by them. A reference or a teacher belongs to the run whose recipe names it.
        """
        trainer = self.context.recipe.trainer
        is_relative = trainer.needs_reference or trainer.type == "gkd"
        source = self.eval_set.model.stored
        is_lent = source.borrows_recipe or source.recipe.trainer.task != trainer.task
        return not (self.rewards or (is_relative and is_lent))

    @cached_property
    def _has_teacher(self) -> bool:
        """Returns False, with a warning, if a teacher's server or context is no longer what training had."""
        if self.frozen.teacher_builder:
            try:
                self.frozen.score_ahead(self.reference, keep=False)
            except FtcliError as error:
                name = self.eval_set.model.stored.name
                self.observer.warn(
                    f"{name} gets no divergence score, because its teacher is not available: {first_line(error)}"
                )
                return False
        return True

    def _load_and_score(self, model: Model, name: str) -> tuple[ModelRunner, Scores]:
        """Loads a model after any reference that it needs, and returns it with the trainer's metrics."""
        self.frozen.score_ahead(self.reference, keep=False)
        if model.is_tuned and any(self.reference.missing()):
            self.reference.fill(self.load(open_model(model.stored, tuned=False)))
            gc.collect()
        runner = self.load(model, self.frozen.teacher)
        self.reference.fill(runner)  # unless it is named, the reference is the base
        sampling = SamplingParts(LocalGenerator(runner), ToolHealth(self.observer.warn), lambda samples: None, None)
        term = build_trainer(self.context, self.datasets, runner, self.frozen, sampling).evaluation(EVALUATION)
        assert term is not None
        return runner, Scores(losses={"trainer": tally_of(term, runner, f"Scoring with {name}", self.observer)})

    def keep_verdicts_in(self, journal: Journal) -> None:
        """Has every judge keep its verdicts in the journal, so that they are not paid for again after a failure."""
        judges = [self.task.judge, *(self.rewards.judges.values() if self.rewards else ())]
        for judge in filter(None, judges):
            judge.client.journal = journal

    def load(self, model: Model, teacher: ModelRunner | None = None) -> ModelRunner:
        """Loads a model's weights. It is made ready for images if these rows have any, even if the run had none."""
        if self.eval_set.rows.has_images:
            model = model.for_images()
        return model.load(self.observer, teacher)

    def of_answers(self, responses: list[Response]) -> Measurement:
        """Measures by the rewards and the metrics that need only the answers, which is all that a server gives."""
        rewards, unjudged = self._rewarded(responses)
        return Measurement(rewards | self.task.score(responses, self.context.config.steps), responses, unjudged)

    def _rewarded(self, responses: list[Response]) -> tuple[Scores, list[int]]:
        """Returns the rewards, and the indices of the answers that a judge gave none."""
        if not self.rewards:
            return Scores(), []
        specs = self.context.recipe.trainer.reward_specs
        entries = self.task.entries(responses, with_references=False)
        values = self.rewards(entries, self.context.config.steps, 1).values
        tables = {name: np.array([given], np.float64) for name, given in values.items()}
        (total,) = total_reward(specs, tables).tolist()
        each: dict[str, Values] = {f"reward/{name}": given for name, given in values.items() if len(values) > 1}
        unjudged = [index for name in self.rewards.judges for index, value in enumerate(values[name]) if value is None]
        return Scores({"reward": [None if np.isnan(value) else value for value in total], **each}), unjudged


def build_measurers(
    sets: Sequence[EvalSet],
    options: Evaluation,
    flags: Mapping[str, float | None],
    closing: ExitStack,
    observer: Observer,
) -> tuple[list[Measurer], Sampling]:
    """Returns a Measurer for each run, all with the same questions, and how their answers are sampled.

    The first run's data decides the metrics and the sampling.
    """
    first = sets[0]
    questions_by_run = _common_questions(sets, options, observer)
    families = choose_families(options, questions_by_run[0], first.answers)
    if is_scored_by_prompt(options, questions_by_run[0], first.answers):
        questions_by_run = [_joined_like(questions_by_run[0], questions) for questions in questions_by_run]
    sampling = choose_sampling(first.recipe.trainer, options, questions_by_run[0], flags)
    measurers = []
    for eval_set, questions in zip(sets, questions_by_run, strict=True):
        stored = eval_set.model.stored
        config = RunConfig(stored.recipe, eval_set.recipe, stored.steps, stored.steps_per_epoch)
        context = BuildContext(config, eval_set.models, alone(eval_set.recipe), observer, closing)
        labels = eval_set.answers.labels
        task = build_evaluator(context, options, labels, questions, families, sampling, eval_set.model.stop_ids)
        measurers.append(Measurer(eval_set, task, context))
    return measurers, sampling


def _common_questions(sets: Sequence[EvalSet], options: Evaluation, observer: Observer) -> list[list[Question]]:
    """Returns each run's questions, without those that another run cannot be asked."""
    needs_answers = options.choices or not all(isinstance(metric, GeneralLoss) for metric in options.metrics)
    by_run = []
    for eval_set in sets:
        if needs_answers or eval_set.recipe.trainer.task == Task.REWARDED:
            by_run.append(build_questions(eval_set.question_maker(options.turns), eval_set.rows, observer.warn))
        else:
            by_run.append([])
    common = set.intersection(*({question.place for question in questions} for questions in by_run))
    lost = len(by_run[0]) - len(common)
    if lost:
        observer.warn(f"{lost:,} of {len(by_run[0]):,} prompts are not answered, because another model cannot")
    return [[question for question in questions if question.place in common] for questions in by_run]


def _joined_like(first_run: list[Question], questions: list[Question]) -> list[Question]:
    """Joins the questions whose prompts are the same in the first run, so that every run has the same items."""
    pairs = zip(questions, first_run, strict=True)
    return with_references([replace(question, written=first.written) for question, first in pairs])


def comparable(scores: Scores, measured: EvalSet, other: EvalSet, warn: Callable[[str], None]) -> Scores:
    """Returns the scores of the `measured` run, without the losses and rewards that mean something else in `other`."""
    sets = measured, other
    trainers = [eval_set.model.stored.recipe.trainer for eval_set in sets]
    settings = [trainer.model_dump(exclude=set(Common.model_fields)) for trainer in trainers]
    has_same_vocabulary = measured.models.base.tokenizer.get_vocab() == other.models.base.tokenizer.get_vocab()
    targets = [eval_set.rows.used_column("trained").tolist() for eval_set in sets]
    is_same_loss = has_same_vocabulary and settings[0] == settings[1] and targets[0] == targets[1]
    losses = dict(scores.losses) if has_same_vocabulary else {}
    if "trainer" in scores.losses and not is_same_loss:
        free = _FREE_OF_SETTINGS if trainers[0].type == trainers[1].type else ()
        losses["trainer"] = _only(scores.losses["trainer"], free)
    means = scores.by_question
    if any(getattr(trainers[0], key) != getattr(trainers[1], key) for key in ("reward_specs", "agent_options")):
        means = {name: values for name, values in means.items() if name.partition("/")[0] != "reward"}
    kept = replace(scores, losses=losses, by_question=means)
    left_out = sorted(scores.values().keys() - kept.values().keys())
    if left_out:
        names = f"{other.model.stored.name} and {measured.model.stored.name}"
        warn(f"{names} differ in their tokens or their trainers' settings, so {listing(left_out)} is not compared")
    return kept


def _only(tally: Tally, names: Sequence[str]) -> Tally:
    """Returns a tally that reports only these metrics."""
    return tally._replace(report=lambda means: {k: v for k, v in tally.report(means).items() if k in names})
