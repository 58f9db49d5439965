"""Kahneman-Tversky optimisation trains on answers that are each labelled good or bad.

With x the answer's log-probability less the reference's, a good row costs good_weight * sigmoid(beta * (z - x)) and a
bad one bad_weight * sigmoid(beta * (x - z)). The baseline z estimates the KL from the reference: it is the mean x, at
least 0, of the whole step's prompts with other rows' answers, and carries no gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example, Examples, TokenSequence
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.recipe.trainers import Kto
from ftcli.training.trainer import SEQUENCE_LOSSES, Measure, Term, column, wins


@dataclass(frozen=True)
class KtoObjective:
    """This objective is the mean over rows of KTO's loss, at this step's baseline."""

    options: Kto
    baseline: float

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        """Returns the loss summed over the batch's rows, and the good and bad rows' counts and rewards."""
        log_probs = sequence_totals(score(batch), batch)
        good = column(batch, "rating", log_probs)
        ratios = log_probs - column(batch, "reference", log_probs)
        lead = (2 * good - 1) * self.options.beta * (ratios - self.baseline)
        weights = good * self.options.good_weight + (1 - good) * self.options.bad_weight
        losses = torch.sigmoid(-lead)
        sums = {"loss": (weights * losses).sum(), "accuracy": wins(lead).sum(), SEQUENCE_LOSSES: losses}
        for side, rows in (("chosen", good), ("rejected", 1 - good)):
            rewards = self.options.beta * ratios * rows
            sums |= {side: rows.sum(), f"{side}_reward": rewards.sum(), f"{side}_log_prob": (log_probs * rows).sum()}
        return sums

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        """Returns the metrics. Those of the good or the bad rows are means over them, and are left out if none."""
        sides = [side for side in ("chosen", "rejected") if means[side]]
        shown = {}
        for metric in ("reward", "log_prob"):
            for side in sides:
                shown[f"{side}_{metric}"] = means[f"{side}_{metric}"] / means[side]
        margin = shown.get("chosen_reward", 0.0) - shown.get("rejected_reward", 0.0)
        return {"loss": means["loss"], "accuracy": means["accuracy"], "margin": margin, **shown, "kl": self.baseline}


def _answer_start(sequence: TokenSequence) -> int:
    return int(np.flatnonzero(sequence.weights)[0])


@dataclass(frozen=True)
class Mismatched(Examples):
    """This pairs each row's prompt with another row's answer, which is fixed, and far away in the data."""

    rows: Sequence[Example]
    cap: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, index: int) -> Example:
        """Returns the prompt at this index, followed by the other row's answer, and cut to the length limit."""
        row = self.rows[index]
        stride = max(1, round(0.382 * len(self)))  # not a half or a third, at which a file may repeat itself
        prompt = row.sequences[0]
        end = _answer_start(prompt)
        for further in range(16):  # looks for a row with another prompt
            answer = self.rows[(index + stride + further) % len(self)].sequences[0]
            start = _answer_start(answer)
            if not np.array_equal(answer.ids[:start], prompt.ids[:end]):
                break
        ids = np.concatenate([prompt.ids[:end], answer.ids[start:]])
        weights = np.concatenate([prompt.weights[:end], answer.weights[start:]])
        return Example(row.source, (TokenSequence(ids, weights).cut(self.cap),))


@dataclass(frozen=True)
class KtoTrainer:
    """This trainer measures each step's baseline on mismatched rows, and then trains on the real ones."""

    train: Dataset
    held_out: Dataset
    mismatched_train: Dataset
    mismatched_held_out: Dataset
    measure: Measure
    options: Kto

    def plan(self, step: int) -> list[Term]:
        return [self._term(self.train.examples(step), self.mismatched_train.examples(step))]

    def evaluation(self, step: int) -> Term | None:
        examples = self.held_out.examples(step)
        if not examples:
            return None
        return self._term(examples, self.mismatched_held_out.examples(step))

    def _term(self, examples: list[Example], mismatched: list[Example]) -> Term:
        reference = np.array([example.sequences[0].columns["reference"] for example in mismatched])
        baseline = float(np.maximum(0, (self.measure.totals(mismatched) - reference).mean()))  # NaN stays NaN
        return Term(KtoObjective(self.options, baseline), examples)
