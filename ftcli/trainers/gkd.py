"""Generalised knowledge distillation: the divergence from a teacher, per scored token.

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
    """The generalised Jensen-Shannon divergence from the teacher, per scored token."""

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
    """Chooses whose answers a step trains on, and samples them if need be."""

    train: Dataset
    held_out: Dataset
    options: Gkd
    rollouts: Rollouts
    student: TextGenerator
    teacher: TextGenerator
    teacher_head: Callable[[Batch], Head]

    def plan(self, step: int) -> list[Term]:
        term = self._term(self._ask(step), self._is_on_policy(step), step - 1)
        if self._is_on_policy(step + 1):
            self.rollouts.start_ahead(self.student, self._ask(step + 1))
        return [term]

    def evaluation(self, step: int) -> Term | None:
        """On the data's answers or the teacher's, which are the same each time; failing those, the student's."""
        self.rollouts.wait_for_started()
        ask = RolloutRequest(self.held_out.examples(step), EVALUATION, 1)
        return self._term(ask, self.options.on_policy == 1, step) if ask.prompts else None

    def _ask(self, step: int) -> RolloutRequest:
        return RolloutRequest(self.train.examples(step), step, 1)

    def _is_on_policy(self, step: int) -> bool:
        return np.random.RandomState([self.options.seed, step, 0]).random_sample() < self.options.on_policy

    def _term(self, ask: RolloutRequest, own: bool, steps_taken: int) -> Term:
        logged = {"on_policy": float(own)} if ask.step != EVALUATION else {}
        if own or self.options.task == Task.PROMPTS:
            generator = self.student if own else self.teacher
            drawn = self.rollouts.generate(generator, ask, steps_taken)
            self.rollouts.show(drawn, by=["student" if own else "teacher"] * len(drawn))
            examples = [one.example for one in drawn]
            logged = logged | sample_metrics(drawn) | generator.metrics()
        else:
            examples = ask.prompts
        return Term(Divergence(self.options, self.teacher_head, self.options.sft_weight * (not own), logged), examples)
