"""The rules by which `optimizer.learning_rate: auto` chooses a rate. training/contenders.py does the training.

A contender is the run itself at one rate, on the same rows and schedule. It is judged by its training loss before each
update, on rows that it has not yet seen, so judging costs no pass.

    round 1   up to five rates of the ladder 1, 2, 5, 10, ..., from the default towards the lower losses
    round 2   the leader, and the rate below it

The rate below goes on even if it came third, because a short race favours rates that are too high: they learn first,
and may break down later. docs/results/measurements.md has the evidence.
"""

import math
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

_ROUNDS = 0.07, 0.22  # the share of the run after which each ends
MOST_EXTRA = 0.45  # that the losers add to the run's steps: 4 x 7% + 15%, and some for rounding
_SHORTEST_ROUND = 12  # steps
_MOST_CONTENDERS = 5
_LADDER = [float(f"{digit}e{power}") for power in range(-12, 4) for digit in (1, 2, 5)]


def rounds_of(steps: int, new_steps: int, warmup: int) -> list[int]:
    """Returns the step at which each round ends, or nothing if the run is too short for a race.

    `new_steps` is the number of steps before a row comes again.
    """
    length = min(steps, new_steps / _ROUNDS[-1])
    rounds = [round(share * length) for share in _ROUNDS]
    # During the warmup no contender has reached its rate.
    return rounds if rounds[0] >= _SHORTEST_ROUND and rounds[-1] >= 2 * warmup else []


class Heat(NamedTuple):
    """One contender's part of a round."""

    rate: float
    last_step: int


class Contender(BaseModel):
    """How far the run has come at one rate."""

    rate: float
    losses: list[float] = []  # of each step, up to the end of its last round
    has_failed: bool = False  # its next loss or gradient was not finite

    def has_finished(self, last_step: int) -> bool:
        """Returns whether it needs no more training to be judged in the round that ends at this step."""
        return self.has_failed or len(self.losses) >= last_step

    def score(self, last_step: int) -> float:
        """Returns the mean loss in the second half of the steps up to `last_step`. Lower is better."""
        if len(self.losses) < last_step + self.has_failed:
            return math.inf
        return fmean(self.losses[last_step // 2 : last_step])


class RateRace(BaseModel):
    """The state of a race, as run.json keeps it. All that happens next follows from the losses so far."""

    default_rate: float
    rounds: list[int]  # as `rounds_of` gives them; fewer if a stream began to repeat its rows
    contenders: list[Contender] = []  # in the order in which they started
    winner: float | None = None

    def contender(self, rate: float) -> Contender:
        """Returns the contender at this rate, which has no losses if it has not started."""
        return next((entry for entry in self.contenders if entry.rate == rate), Contender(rate=rate))

    def having(self, contender: Contender) -> "RateRace":
        """Returns a copy with this contender added, or brought up to date."""
        by_rate = {entry.rate: entry for entry in (*self.contenders, contender)}
        return self.model_copy(update={"contenders": list(by_rate.values())})

    def next_heat(self) -> Heat | None:
        """Returns what is to be trained next, or None if the race is decided."""
        if not self.rounds:
            return None
        rate = self._next_to_start()
        if rate:
            return Heat(rate, self.rounds[0])
        waiting = [rate for rate in self.finalists() if not self.contender(rate).has_finished(self.rounds[-1])]
        return Heat(waiting[0], self.rounds[-1]) if waiting else None

    def _next_to_start(self) -> float | None:
        """Returns a neighbour of the leader that has not been tried, the higher first, while there is room for it."""
        if not self.contenders:
            return min(_LADDER, key=lambda rate: abs(math.log(rate / self.default_rate)))
        if len(self.contenders) == _MOST_CONTENDERS:
            return None
        leader = _LADDER.index(self._leader().rate)
        tried = {entry.rate for entry in self.contenders}
        return next((rate for rate in (_LADDER[leader + 1], _LADDER[leader - 1]) if rate not in tried), None)

    def _leader(self) -> Contender:
        """Returns the best contender of round 1. A tie goes to the lower rate."""
        return min(self.contenders, key=lambda entry: (entry.score(self.rounds[0]), entry.rate))

    def finalists(self) -> list[float]:
        """Returns the rates that go on to round 2, as things stand: the leader, and the rate below if it was tried."""
        if not self.rounds or not self.contenders:
            return []
        leader = self._leader().rate
        return sorted(entry.rate for entry in self.contenders if entry.rate <= leader)[-2:]

    def best_rate(self) -> float:
        """Returns the rate that wins a decided race. A tie goes to the lower rate, even if both have failed."""
        if not self.rounds:
            return self.default_rate
        return min(self.finalists(), key=lambda rate: self.contender(rate).score(self.rounds[-1]))

    @property
    def extra_steps(self) -> int:
        """Returns the steps that the losers have taken."""
        return sum(len(entry.losses) for entry in self.contenders if entry.rate != self.winner)
