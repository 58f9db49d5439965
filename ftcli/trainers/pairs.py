"""What dpo and reward share: a loss over two sequences, whether or not they are in one forward pass.

Each sequence computes its pair's loss with the other side's score held constant, so the two gradients add up to the
pair's. The other score is usually in the same batch. Where the model cannot take both at once, it is measured first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Scores, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.training.trainer import Measure, Objective, Term, column, wins


class Pairs:
    """A batch, with a pair's two sides lined up at each of its sequences."""

    def __init__(self, scores: Scores, batch: Batch) -> None:
        self.batch = batch
        self.own = sequence_totals(scores, batch)
        self.is_chosen = column(batch, "is_chosen", self.own) > 0
        sizes = [len(example.sequences) for example in batch.examples]
        others = [end - 1 - side for end, size in zip(accumulate(sizes), sizes, strict=True) for side in range(size)]
        partners = on_device(others, self.own.device)
        measured = column(batch, "other_total", self.own)
        self.totals = self._line_up(self.own, torch.where(measured.isnan(), self.own.detach()[partners], measured))

    def sides(self, name: str) -> Tensor:
        """A column of the chosen and of the rejected sequence, [2, sequences], like `totals`."""
        return self._line_up(column(self.batch, name, self.own), column(self.batch, f"other_{name}", self.own))

    def _line_up(self, own: Tensor, other: Tensor) -> Tensor:
        return torch.stack([torch.where(self.is_chosen, own, other), torch.where(self.is_chosen, other, own)])

    def sums(self, losses: Tensor, rewards: Tensor, **metrics: Tensor) -> dict[str, Tensor]:
        """Every pair is here twice, so values count half. Gradients count whole, as each reaches one side only."""
        chosen, rejected = rewards.detach()
        accuracy = wins(chosen - rejected)
        shown = {
            "accuracy": accuracy,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        halves = {name: values.detach().sum() / 2 for name, values in (shown | metrics).items()}
        return {"loss": losses.sum() - losses.detach().sum() / 2, **halves}


class PairObjective:
    """An objective that is a mean over pairs."""

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means


@dataclass(frozen=True)
class PairTrainer:
    """The trainer for any objective on a chosen and a rejected answer."""

    train: Dataset
    held_out: Dataset
    measure: Measure
    objective: Callable[[Sequence[Example]], Objective]  # for a step's pairs

    def plan(self, step: int) -> list[Term]:
        return [self._term(self.train.examples(step))]

    def evaluation(self, step: int) -> Term | None:
        examples = self.held_out.examples(step)
        return self._term(examples) if examples else None

    def _term(self, examples: list[Example]) -> Term:
        apart = [index for index, example in enumerate(examples) if self.measure.separates(example)]
        totals = self.measure.totals([examples[index] for index in apart]).reshape(-1, 2).tolist()
        measured = dict(zip(apart, totals, strict=True))
        pairs = [_introduced(example, measured.get(i, [torch.nan] * 2)) for i, example in enumerate(examples)]
        return Term(self.objective(pairs), pairs)


def _introduced(pair: Example, totals: list[float]) -> Example:
    """Gives each side what it must know of the other."""
    sides = [sequence.having(tokens=sequence.targets) for sequence in pair.sequences]
    known = [{f"other_{name}": value for name, value in sequence.columns.items()} for sequence in sides]
    both = (
        sides[own].having(is_chosen=other, other_total=totals[other], **known[other]) for own, other in ((0, 1), (1, 0))
    )
    return Example(pair.source, tuple(both))
