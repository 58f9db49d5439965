"""Generalised knowledge distillation minimises the divergence from a teacher, per scored token.

A step's answers are the student's own samples, or else the data's or the teacher's. teachers.py has the kinds of
teacher.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.head.readouts import Distillation
from ftcli.forward.scorer import Score
from ftcli.generation.rollout import EVALUATION, RolloutRequest, Rollouts, sample_metrics
from ftcli.generation.types import TextGenerator
from ftcli.recipe.trainers import Gkd
from ftcli.trainers.sft import CrossEntropy
from ftcli.trainers.teachers import Teacher
from ftcli.training.trainer import Term


@dataclass(frozen=True)
class Divergence(CrossEntropy):
    """This objective is the generalised Jensen-Shannon divergence from the teacher, per scored token."""

    teacher: Teacher
    loss: Distillation
    logged: dict[str, float]

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        loss, divergence, _ = score(*self.teacher.readout(batch, self.loss), summed=True)
        return {"loss": loss, "divergence": divergence}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means | self.logged


@dataclass(frozen=True)
class GkdTrainer:
    """This trainer chooses whose answers a step trains on, and samples them if need be."""

    train: Dataset
    held_out: Dataset
    options: Gkd
    rollouts: Rollouts
    student: TextGenerator
    teacher: Teacher
    teacher_generator: Callable[[Sequence[Example]], TextGenerator] | None  # for these prompts, if the teacher samples

    def plan(self, step: int) -> list[Term]:
        for later in filter(self._is_on_policy, self.rollouts.steps_to_start(step)):
            self.rollouts.start_ahead(self.student, self._request(later), step - 1)
        return [self._term(self._request(step), self._is_on_policy(step), step - 1)]

    def evaluation(self, step: int) -> Term | None:
        """Evaluates on the data's or the teacher's answers, which never change, or else on the student's samples."""
        self.rollouts.wait_for_started()
        prompts = self.held_out.examples(step)
        if not prompts:
            return None
        return self._term(RolloutRequest(prompts, EVALUATION, 1), self.options.on_policy == 1, step)

    def _request(self, step: int) -> RolloutRequest:
        return RolloutRequest(self.train.examples(step), step, 1)

    def _is_on_policy(self, step: int) -> bool:
        """Returns whether the student samples this step's answers. The seed and the step alone decide that."""
        return np.random.RandomState([self.options.seed, step, 0]).random_sample() < self.options.on_policy

    def _term(self, request: RolloutRequest, on_policy: bool, steps_taken: int) -> Term:
        logged: dict[str, float] = {}
        examples: Sequence[Example] = request.prompts
        if on_policy or self.teacher_generator:
            name, generator = "student", self.student
            if self.teacher_generator and not on_policy:
                name, generator = "teacher", self.teacher_generator(request.prompts)
            rollouts = self.rollouts.generate(generator, request, steps_taken)
            self.rollouts.show(rollouts, by=[name] * len(rollouts))
            examples = [rollout.example for rollout in rollouts]
            logged |= sample_metrics(rollouts) | generator.metrics()
            if on_policy and request.step != EVALUATION:
                logged |= self.rollouts.staleness(rollouts, steps_taken)
        examples, of_scores = self.teacher.scored(examples)
        if request.step != EVALUATION:
            logged = {"on_policy": float(on_policy)} | logged | of_scores
        sft_weight = 0.0 if on_policy else self.options.sft_weight  # the student's own samples are not to be imitated
        loss = Distillation(self.options.beta, self.options.temperature, sft_weight)
        return Term(Divergence(self.teacher, loss, logged), examples)
