"""Finds the training rows whose loss stands out, and which may therefore be mislabelled.

It reads the losses of the training passes, so it costs no pass. Only the run's second half counts, since early on
every row has a high loss.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ftcli.results import SuspectRow
from ftcli.training.terms import SequenceLoss

_LISTED = 100
_TIMES_THE_MEAN = 3  # that a row's loss must be to stand out


@dataclass
class SuspectRows:
    """This keeps the highest losses of a run's later steps, and the mean loss."""

    first_step: int
    counts_whole_answers: bool  # for labels, where one token decides and the others would only dilute it
    _highest: dict[str, float] = field(default_factory=dict)  # by the row's file and line
    _total: float = 0.0
    _count: int = 0

    def add(self, step: int, sequences: Sequence[SequenceLoss]) -> None:
        """Notes a step's losses. A row counts by its worst sequence in any step."""
        if step < self.first_step:
            return
        for source, loss, targets in sequences:
            if self.counts_whole_answers:
                loss *= targets
            self._highest[source] = max(loss, self._highest.get(source, loss))
            self._total += loss
            self._count += 1
        self._highest = dict(heapq.nlargest(_LISTED, self._highest.items(), key=lambda row: (row[1], row[0])))

    def listed(self) -> list[SuspectRow]:
        """Returns the rows that stand out, with the highest loss first."""
        least = _TIMES_THE_MEAN * self._total / max(1, self._count)
        return [{"source": source, "loss": loss} for source, loss in self._highest.items() if loss > least > 0]

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, as JSON."""
        return {"highest": dict(self._highest), "total": self._total, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a checkpoint's state, which is empty if the checkpoint has none."""
        if state:
            self._highest, self._total, self._count = dict(state["highest"]), state["total"], state["count"]
