"""Holds a run's metrics so far, and finds from them the best step and whether to stop early."""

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
        """Returns the lines of the training steps."""
        return [line for line in self.lines if line["split"] == "train"]

    @property
    def evaluations(self) -> dict[int, dict[str, float]]:
        """Returns the metrics of each evaluation, by its step."""
        return {
            line["step"]: {name: value for name, value in line.items() if name not in ("split", "step")}
            for line in self.lines
            if line["split"] == "eval"
        }

    def best_step(self) -> int | None:
        """Returns the step with the best value of trainer.keep_best, or None if that is unset or nothing is evaluated.

        A tie goes to the earlier step. The untrained model, at step 0, does not compete.
        """
        metric = self.options.keep_best
        if not metric:
            return None
        sign = 1 if metric in LOWER_IS_BETTER else -1
        ranked = [(sign * values[metric], step) for step, values in self.evaluations.items() if step]
        return min(ranked)[1] if ranked else None

    def stalled(self) -> bool:
        """Returns whether trainer.early_stopping evaluations have passed without a new best."""
        patience = self.options.early_stopping
        if not patience:
            return False
        best = self.best_step()
        return best is not None and sum(step > best for step in self.evaluations) >= patience
