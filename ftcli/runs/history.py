"""A run's metrics so far, and what follows from them: the best step, and whether to stop early."""

from dataclasses import dataclass
from typing import Any

from ftcli.recipe.evaluation import LOWER_IS_BETTER
from ftcli.recipe.trainers import Trainer


@dataclass
class History:
    """The lines of metrics.jsonl, in memory."""

    options: Trainer
    lines: list[dict[str, Any]]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["split"] == "train"]

    @property
    def evaluations(self) -> dict[int, dict[str, float]]:
        return {
            line["step"]: {name: value for name, value in line.items() if name not in ("split", "step")}
            for line in self.lines
            if line["split"] == "eval"
        }

    def best_step(self) -> int | None:
        """The earliest of the best. The untrained model does not compete."""
        if not (metric := self.options.keep_best):
            return None
        sign = 1 if metric in LOWER_IS_BETTER else -1
        ranked = [(sign * values[metric], step) for step, values in self.evaluations.items() if step]
        return min(ranked)[1] if ranked else None

    def stalled(self) -> bool:
        best = self.best_step() if self.options.early_stopping else None
        return best is not None and sum(step > best for step in self.evaluations) >= (self.options.early_stopping or 0)
