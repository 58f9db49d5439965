"""Generalised knowledge distillation: the divergence from a teacher, per scored token.

A step's answers are the student's own samples, or else the data's or the teacher's. The teacher's hidden states go
into the student's chunked head, so neither model's logits exist beyond a chunk.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ftcli.data.cache.order import Order
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.head import Head
from ftcli.forward.readouts import FromTeacher
from ftcli.forward.scorer import Score, WeightedSums
from ftcli.recipe.data import Task
from ftcli.recipe.trainers import Gkd
from ftcli.trainers.base import Sampler, Term
from ftcli.trainers.rollouts import EVALUATION, Rollouts, sample_metrics
from ftcli.trainers.sft import CrossEntropy


@dataclass(frozen=True)
class Divergence(CrossEntropy):
    """The generalised Jensen-Shannon divergence from the teacher, per scored token."""

    options: Gkd
    teacher: Callable[[Batch], Head]
    sft_weight: float
    logged: dict[str, float]

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        readout = FromTeacher(self.teacher(batch), self.options.beta, self.options.temperature, self.sft_weight)
        loss, divergence = score(WeightedSums(batch, readout))
        return {"loss": loss, "divergence": divergence}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means | self.logged


@dataclass(frozen=True)
class GkdTrainer:
    """Chooses whose answers a step trains on, and samples them if need be."""

    train: Sequence[Example]
    held_out: Sequence[Example]
    order: Order
    options: Gkd
    rollouts: Rollouts
    student: Sampler
    teacher: Sampler
    teacher_head: Callable[[Batch], Head]

    def plan(self, step: int) -> list[Term]:
        own = np.random.RandomState([self.options.seed, step, 0]).random_sample() < self.options.on_policy
        return [self._term(self.train, self.order.rows_of(step), step, own)]

    def evaluation(self, step: int) -> Term | None:
        """On the data's answers or the teacher's, which are the same each time; failing those, the student's."""
        rows = range(len(self.held_out))
        return self._term(self.held_out, rows, EVALUATION, self.options.on_policy == 1) if rows else None

    def _term(self, data: Sequence[Example], rows: Sequence[int], step: int, own: bool) -> Term:
        logged = {"on_policy": float(own)} if step != EVALUATION else {}
        if own or self.options.task == Task.PROMPTS:
            drawn = self.rollouts.draw(self.student if own else self.teacher, rows, data, step, 1)
            self.rollouts.show(drawn, by=["student" if own else "teacher"] * len(drawn))
            examples = [one.example for one in drawn]
            logged = logged | sample_metrics(drawn)
        else:
            examples = [data[row] for row in rows]
        return Term(Divergence(self.options, self.teacher_head, self.options.sft_weight * (not own), logged), examples)
