"""Gives the learning rate as a function of the step alone, so a schedule has no state to save."""

import math
from dataclasses import dataclass

from ftcli.recipe.optimizers import Schedule


def in_steps(amount: int | float, total: int) -> int:
    """Returns a number of steps: an int as it is, and a float as that share of `total`, rounded up."""
    if isinstance(amount, int):
        return amount
    return math.ceil(round(amount * total, 9))  # 0.07 * 100 is a little over 7


@dataclass(frozen=True)
class LearningRate:
    """A learning-rate schedule, which warms up to a peak and then decays. Lengths are in steps."""

    peak: float
    schedule: Schedule
    total: int
    warmup: int
    decay: int  # for wsd

    def at(self, step: int) -> float:
        """Returns the learning rate of a step, counting from 1.

        A decay would reach zero on the step after the last, so every step trains.
        """
        if step <= self.warmup:
            return self.peak * step / self.warmup
        share_left = (self.total - step + 1) / (self.total - self.warmup)
        match self.schedule:
            case Schedule.CONSTANT:
                return self.peak
            case Schedule.LINEAR:
                return self.peak * share_left
            case Schedule.COSINE:
                return self.peak * (1 - math.cos(math.pi * share_left)) / 2
            case Schedule.WSD:
                return self.peak * min(1.0, (self.total - step + 1) / min(self.decay, self.total - self.warmup))
