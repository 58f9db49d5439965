"""Generalised knowledge distillation minimises the divergence from a teacher, per scored token.

A step's answers are the student's own samples, or else the data's or the teacher's. The teacher's hidden states go
into the student's chunked head, so neither model's logits exist beyond a chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.packing import Batch
from ftcli.forward.head.logits import Head
from ftcli.forward.head.readouts import FromTeacher
from ftcli.forward.scorer import Score
from ftcli.generation.rollout import EVALUATION, RolloutRequest, Rollouts, sample_metrics
from ftcli.generation.types import TextGenerator
from ftcli.recipe.data import Task
from ftcli.recipe.trainers import Gkd
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.trainer import Term


@dataclass(frozen=True)
class Divergence(CrossEntropy):
    """This objective is the generalised Jensen-Shannon divergence from the teacher, per scored token."""

    options: Gkd
    teacher: Callable[[Batch], Head]
    sft_weight: float
    logged: dict[str, float]

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        readout = FromTeacher(self.teacher(batch), self.options.beta, self.options.temperature, self.sft_weight)
        loss, divergence = score(batch, readout, summed=True)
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
    teacher: TextGenerator
    teacher_head: Callable[[Batch], Head]

    def plan(self, step: int) -> list[Term]:
        term = self._term(self._request(step), self._is_on_policy(step), step - 1)
        if self._is_on_policy(step + 1):
            self.rollouts.start_ahead(self.student, self._request(step + 1))
        return [term]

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
        logged = {}
        if request.step != EVALUATION:
            logged["on_policy"] = float(on_policy)
        examples = request.prompts
        if on_policy or self.options.task == Task.PROMPTS:
            name, generator = ("student", self.student) if on_policy else ("teacher", self.teacher)
            rollouts = self.rollouts.generate(generator, request, steps_taken)
            self.rollouts.show(rollouts, by=[name] * len(rollouts))
            examples = [rollout.example for rollout in rollouts]
            logged |= sample_metrics(rollouts) | generator.metrics()
        sft_weight = 0.0 if on_policy else self.options.sft_weight  # the student's own samples are not to be imitated
        return Term(Divergence(self.options, self.teacher_head, sft_weight, logged), examples)
