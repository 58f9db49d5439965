"""The learning rate as a function of the step alone, so a schedule has no state to save."""

import math
from dataclasses import dataclass

from ftcli.recipe.optimizers import Schedule


def in_steps(amount: int | float, total: int) -> int:
    """A count as it is; a share of the run rounded up."""
    return amount if isinstance(amount, int) else math.ceil(round(amount * total, 9))


@dataclass(frozen=True)
class LearningRate:
    """A schedule: warmup to a peak, and then a decay. Lengths are in steps."""

    peak: float
    schedule: Schedule
    total: int
    warmup: int
    decay: int  # for wsd

    def at(self, step: int) -> float:
        """Steps count from 1. The rate would reach zero on the step after the last, so every step trains."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        left = (self.total - step + 1) / (self.total - self.warmup)
        match self.schedule:
            case Schedule.CONSTANT:
                return self.peak
            case Schedule.LINEAR:
                return self.peak * left
            case Schedule.COSINE:
                return self.peak * (1 - math.cos(math.pi * left)) / 2
            case Schedule.WSD:
                return self.peak * min(1.0, (self.total - step + 1) / min(self.decay, self.total - self.warmup))
