"""Measures runs' models on their evaluation rows: by the trainer's own metrics, and by their answers.

One model is in memory at a time.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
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
from ftcli.commands.saved_run import Model, alone, open_model
from ftcli.errors import listing
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import EVALUATION
from ftcli.metrics.intervals import Scores, Tally, Values
from ftcli.metrics.losses import random_groups, tally_of
from ftcli.metrics.questions import Response, with_references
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
    """Measures the base or the tuned model of one run."""

    def __init__(self, eval_set: EvalSet, task: TaskEvaluator, context: BuildContext) -> None:
        self.eval_set = eval_set
        self.task = task
        self.context = context
        self.observer = context.observer
        groups = random_groups(len(eval_set.rows))
        self.reference = ReferenceCache(eval_set.model.stored.state.identity, self.observer, groups)
        self.datasets = evaluation_datasets(context, eval_set.rows, self.reference)
        self.frozen = FrozenModels(context)
        self.rewards = build_rewards(context)

    def measure(self, model: Model, name: str) -> Measurement:
        """`name` is for the progress."""
        gc.collect()
        self.frozen.fill_from_named_reference(self.reference, keep=False)
        if model.is_tuned and any(self.reference.missing()):
            self.reference.fill(self.load(open_model(model.stored, tuned=False)))
            gc.collect()
        runner = self.load(model, self.frozen.teacher)
        self.reference.fill(runner)  # unless it is named, the reference is the base
        generator = LocalGenerator(runner)
        scores = Scores()
        if not self.rewards:  # which take the place of the trainer's loss
            sampling = SamplingParts(generator, ToolHealth(self.observer.warn), lambda samples: None, None)
            term = build_trainer(self.context, self.datasets, runner, self.frozen, sampling).evaluation(EVALUATION)
            assert term is not None
            scores.losses["trainer"] = tally_of(term, runner, f"Scoring with {name}", self.observer)
        if model.stored.scores:
            chosen, rejected = runner.totals(list(self.eval_set.rows)).reshape(-1, 2).T.tolist()
            scores.columns |= {"chosen_score": chosen, "rejected_score": rejected}
        responses = self.task.answer(generator, name)
        rewards, unjudged = self._rewarded(responses)
        scores |= rewards | self.task.general_loss(runner)
        scores |= self.task.score(responses, self.context.config.steps)
        model.stored.require_unchanged()
        return Measurement(scores, responses, unjudged)

    def load(self, model: Model, teacher: ModelRunner | None = None) -> ModelRunner:
        """The rows may have images, even if the run had none."""
        return (model.for_images() if self.eval_set.rows.has_images else model).load(self.observer, teacher)

    def of_answers(self, responses: list[Response]) -> Measurement:
        """By the metrics that need only the answers, which is all that a server gives."""
        rewards, unjudged = self._rewarded(responses)
        return Measurement(rewards | self.task.score(responses, self.context.config.steps), responses, unjudged)

    def _rewarded(self, responses: list[Response]) -> tuple[Scores, list[int]]:
        """Returns the rewards, and the indices of the answers that a judge gave none."""
        if not self.rewards:
            return Scores(), []
        specs = self.context.recipe.trainer.reward_specs
        entries = self.task.entries(responses, with_references=False)
        values = self.rewards(entries, self.context.config.steps, 1).values
        (total,) = total_reward(specs, {name: np.array([one], np.float64) for name, one in values.items()}).tolist()
        each: dict[str, Values] = {f"reward/{name}": one for name, one in values.items() if len(values) > 1}
        unjudged = [index for name in self.rewards.judges for index, value in enumerate(values[name]) if value is None]
        return Scores({"reward": [None if np.isnan(value) else value for value in total], **each}), unjudged


def build_measurers(
    sets: Sequence[EvalSet],
    options: Evaluation,
    flags: Mapping[str, float | None],
    closing: ExitStack,
    observer: Observer,
) -> tuple[list[Measurer], Sampling]:
    """One for each run, all with the same questions. The first run's data decides the metrics and the sampling."""
    needs_answers = options.choices or not all(isinstance(metric, GeneralLoss) for metric in options.metrics)
    questions = []
    for one in sets:
        is_asked = needs_answers or one.recipe.trainer.task == Task.REWARDED
        questions.append(
            build_questions(one.question_maker(options.turns), one.rows, observer.warn) if is_asked else []
        )
    common = set.intersection(*({question.place for question in own} for own in questions))
    if lost := len(questions[0]) - len(common):
        observer.warn(f"{lost:,} of {len(questions[0]):,} prompts are not answered, because another run cannot")
    questions = [[question for question in own if question.place in common] for own in questions]

    families = choose_families(options, questions[0], sets[0].answers)
    if is_scored_by_prompt(options, questions[0], sets[0].answers):
        prompts = [
            question.written for question in questions[0]
        ]  # the first run's, so that every run has the same items
        questions = [
            with_references([replace(q, written=p) for q, p in zip(own, prompts, strict=True)]) for own in questions
        ]
    sampling = choose_sampling(sets[0].recipe.trainer, options, questions[0], flags)
    measurers = []
    for one, own in zip(sets, questions, strict=True):
        stored = one.model.stored
        config = RunConfig(stored.recipe, one.recipe, stored.state.steps, stored.steps_per_epoch)
        context = BuildContext(config, one.models, alone(one.recipe), observer, closing)
        task = build_evaluator(context, options, one.answers.labels, own, families, sampling, one.model.stop_ids)
        measurers.append(Measurer(one, task, context))
    return measurers, sampling


def comparable(scores: Scores, own: EvalSet, other: EvalSet, warn: Callable[[str], None]) -> Scores:
    """One run's scores, without the losses and rewards that mean something else in the other run."""
    trainers = [one.model.stored.recipe.trainer for one in (own, other)]
    settings = [one.model_dump(exclude=set(Common.model_fields)) for one in trainers]
    tokenizers = [one.models.base.tokenizer for one in (own, other)]
    has_same_vocabulary = tokenizers[0].get_vocab() == tokenizers[1].get_vocab()
    targets = [one.rows.used_column("trained").tolist() for one in (own, other)]
    is_same_loss = has_same_vocabulary and settings[0] == settings[1] and targets[0] == targets[1]
    losses = dict(scores.losses) if has_same_vocabulary else {}
    if "trainer" in scores.losses and not is_same_loss:
        is_same_trainer = trainers[0].type == trainers[1].type
        losses["trainer"] = _only(scores.losses["trainer"], _FREE_OF_SETTINGS if is_same_trainer else ())
    means = scores.by_question
    if any(getattr(trainers[0], key) != getattr(trainers[1], key) for key in ("reward_specs", "agent_options")):
        means = {name: values for name, values in means.items() if name.partition("/")[0] != "reward"}
    kept = replace(scores, losses=losses, by_question=means)
    if left_out := sorted(scores.values().keys() - kept.values().keys()):
        warn(f"The runs differ in their tokens or their trainers' settings, so {listing(left_out)} is not compared")
    return kept


def _only(tally: Tally, names: Sequence[str]) -> Tally:
    return tally._replace(report=lambda means: {k: v for k, v in tally.report(means).items() if k in names})
