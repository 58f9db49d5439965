"""Defines the Teacher that gkd learns from, and the two ways in which its distribution reaches the loss.

A WholeTeacher runs on the student's own micro-batches, and gives its whole distribution. Any other teacher scores a
step's answers beforehand, and its likeliest tokens travel with them as a column. Two choices make a TopKTeacher:

    what scores      a model in memory, a server or the cache       a `TopKScores`
    what it reads    the student's tokens, or prompts of its own    a `TeacherView`
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.head.chunks import Readout
from ftcli.forward.head.logits import Head
from ftcli.forward.head.readouts import Distillation, FromTeacher
from ftcli.forward.head.top_k import FromTopK, TopK
from ftcli.forward.transfer import on_device

# Returns a TopK for each sequence of the examples. Every rank must ask, and gets them all.
TopKScores = Callable[[Sequence[Example]], list[TopK]]


class Teacher(Protocol):
    """Gives the loss a distribution for each target. Every rank makes the same calls."""

    def scored(self, examples: Sequence[Example]) -> tuple[Sequence[Example], dict[str, float]]:
        """Returns a step's examples with any columns that `readout` needs, and metrics of those."""

    def readout(self, batch: Batch, loss: Distillation) -> tuple[Batch, Readout]:
        """Returns a micro-batch of those examples as the student is to score it, and what reads its losses."""


@dataclass(frozen=True)
class WholeTeacher:
    """Puts a model's hidden states into the student's chunked head, so that neither's logits outlive a chunk."""

    head: Callable[[Batch], Head]

    def scored(self, examples: Sequence[Example]) -> tuple[Sequence[Example], dict[str, float]]:
        return examples, {}

    def readout(self, batch: Batch, loss: Distillation) -> tuple[Batch, Readout]:
        return batch, FromTeacher(self.head(batch), loss)


class TeacherView:
    """Turns the student's example into what a teacher reads, and the teacher's scores into the student's terms.

    This class changes neither. See teacher_prompts.py for a teacher that has prompts or tokens of its own.
    """

    def for_teacher(self, example: Example) -> Example:
        """Returns the sequences that the teacher is to score."""
        return example

    def for_student(self, example: Example, read: Example, scores: list[TopK]) -> list[TopK]:
        """Returns a TopK for each sequence of `example`, from those of `read`, which `for_teacher` made of it."""
        return scores


@dataclass(frozen=True, kw_only=True)
class ListedTokens:
    """Reads the divergence from a teacher whose likeliest tokens are in each sequence's column `teacher`."""

    vocabulary: int  # the student's ids that the teacher has a say on
    device: torch.device

    def readout(self, batch: Batch, loss: Distillation) -> tuple[Batch, Readout]:
        targets = batch.targets
        top = TopK.joined([sequence.columns["teacher"] for sequence in batch.sequences])
        ids = on_device(top.ids[targets.order], self.device, torch.int64)
        buckets = on_device(top.buckets(self.vocabulary)[targets.order], self.device)
        # Rows that are the same to the student may have had different contexts.
        return batch.with_targets_apart(), FromTopK(ids, buckets, self.vocabulary, loss)


@dataclass(frozen=True)
class TopKTeacher(ListedTokens):
    """Gives each sequence the column `teacher`, with the teacher's likeliest tokens for each of its targets."""

    scores: TopKScores
    view: TeacherView

    def scored(self, examples: Sequence[Example]) -> tuple[Sequence[Example], dict[str, float]]:
        to_read = [self.view.for_teacher(example) for example in examples]
        scores = iter(self.scores(to_read))
        scored = []
        masses = []
        for example, read in zip(examples, to_read, strict=True):
            columns = self.view.for_student(example, read, [next(scores) for _ in read.sequences])
            pairs = zip(example.sequences, columns, strict=True)
            scored.append(replace(example, sequences=tuple(sequence.having(teacher=top) for sequence, top in pairs)))
            masses += [top.probabilities.sum(1) for top in columns]
        return scored, {"top_k_mass": float(np.concatenate(masses).mean())}
