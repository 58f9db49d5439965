"""dpo and reward share this code for a loss over two sequences, which need not be in one forward pass.

Each sequence computes its pair's loss with the other side's score held constant, so the two gradients add up to the
pair's. The other score is usually in the same batch. Where the model cannot take both at once, it is measured first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.forward.scorer import Scores, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.training.trainer import SEQUENCE_LOSSES, Measure, Objective, Term, column, wins


class Pairs:
    """This lines up, at each sequence of a batch, the chosen and the rejected side of that sequence's pair."""

    def __init__(self, scores: Scores, batch: Batch) -> None:
        totals = sequence_totals(scores, batch)
        self._column = partial(column, batch, like=totals)
        self._is_chosen = self._column("is_chosen") > 0
        # A sequence's partner is the other one of its example. If it is alone, the other's total was measured before.
        sizes = [len(example.sequences) for example in batch.examples]
        partners = [end - 1 - side for end, size in zip(accumulate(sizes), sizes, strict=True) for side in range(size)]
        in_batch = totals.detach()[on_device(partners, totals.device)]
        measured = self._column("other_total")
        self.totals = self._line_up(totals, torch.where(measured.isnan(), in_batch, measured))

    def sides(self, name: str) -> Tensor:
        """Returns a column's value for the chosen and for the rejected side, [2, sequences], like `totals`."""
        return self._line_up(self._column(name), self._column(f"other_{name}"))

    def _line_up(self, this_side: Tensor, other_side: Tensor) -> Tensor:
        chosen = torch.where(self._is_chosen, this_side, other_side)
        rejected = torch.where(self._is_chosen, other_side, this_side)
        return torch.stack([chosen, rejected])

    def sums(self, losses: Tensor, rewards: Tensor, **metrics: Tensor) -> dict[str, Tensor]:
        """Returns the loss and the metrics, summed over pairs. The arguments have a value for each sequence.

        Every pair is here twice, so values count half. Gradients count whole, as each reaches one side only.
        """
        chosen, rejected = rewards.detach()
        shown = {
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        halves = {name: values.detach().sum() / 2 for name, values in (shown | metrics).items()}
        return {"loss": losses.sum() - losses.detach().sum() / 2, **halves, SEQUENCE_LOSSES: losses}


class PairObjective:
    """This is the base of objectives that are a mean over pairs."""

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means


@dataclass(frozen=True)
class PairTrainer:
    """This is the trainer for any objective on a chosen and a rejected answer."""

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
        pairs = [_with_partner_columns(example, measured.get(i, [torch.nan] * 2)) for i, example in enumerate(examples)]
        return Term(self.objective(pairs), pairs)


def _with_partner_columns(pair: Example, totals: list[float]) -> Example:
    """Gives each side the other's columns and measured total, under names that begin with `other_`."""
    sides = [sequence.having(tokens=sequence.targets) for sequence in pair.sequences]
    sequences = []
    for side, other in ((0, 1), (1, 0)):
        columns = {f"other_{name}": value for name, value in sides[other].columns.items()}
        sequences.append(sides[side].having(is_chosen=int(side == 0), other_total=totals[other], **columns))
    return Example(pair.source, tuple(sequences))
