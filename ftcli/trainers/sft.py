"""This module has supervised fine-tuning. Over the whole step:

loss = -sum(weight * log p(target | prefix)) / sum(weight)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score, Scores, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.training.trainer import SEQUENCE_LOSSES, Term


class CrossEntropy:
    """This objective is the next-token loss, as a weighted mean over the step's targets."""

    def count(self, examples: Sequence[Example]) -> float:
        return sum(float(sequence.weights.sum()) for example in examples for sequence in example.sequences)

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        total, top1, log_probs = score(batch, summed=True)
        targets = batch.targets
        shares = targets.weights / np.bincount(targets.sequence, targets.weights)[targets.sequence]
        means = sequence_totals(Scores(log_probs, log_probs, on_device(shares, total.device, total.dtype)), batch)
        return {"loss": -total, "token_accuracy": top1, SEQUENCE_LOSSES: -means}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        if training:
            return {"loss": means["loss"]}
        perplexity = math.exp(min(means["loss"], 700))  # the largest that JSON and a float can hold
        return {"loss": means["loss"], "perplexity": perplexity, "token_accuracy": means["token_accuracy"]}


@dataclass(frozen=True)
class SftTrainer:
    """This trainer scores each step's rows as they are, with cross-entropy."""

    train: Dataset
    held_out: Dataset

    def plan(self, step: int) -> list[Term]:
        return [Term(CrossEntropy(), self.train.examples(step))]

    def evaluation(self, step: int) -> Term | None:
        examples = self.held_out.examples(step)
        return Term(CrossEntropy(), examples) if examples else None
