"""Whether a server has the policy's weights, going by both sides' log-probabilities of one fixed text.

The two never agree exactly, and one update may move the policy by less than they differ. So each side is also compared
with itself: when the policy's numbers have moved, the server's must have moved too.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HALF_PRECISION_GAP = 0.15  # the most that one side's rounding explains; in bf16, a small model's makes nearly 0.1
_ROUNDING = 1e-5  # a move that fp32 could make by itself
_BEYOND_NOISE = 4  # times the gap


class Reading(NamedTuple):
    """The text's log-probabilities, at one version of the weights."""

    step: int
    ours: NDArray[np.floating]
    theirs: NDArray[np.floating]

    @property
    def gap(self) -> float:
        return _apart(self.ours, self.theirs)


@dataclass
class WeightCheck:
    """Judges each reading against the first, and the last at which the server moved."""

    is_policy_fp32: bool  # the server's precision is not known, so it is taken to be half
    _earlier: list[Reading] = field(default_factory=list)
    _unmoved_at: set[int] = field(default_factory=set)  # steps since then, at which only the policy had moved

    def fault(self, now: Reading) -> str | None:
        """In words that follow the server's name."""
        for old in self._earlier:
            moved = _apart(now.ours, old.ours)
            if moved > _ROUNDING + _BEYOND_NOISE * old.gap and _apart(now.theirs, old.theirs) < moved / 2:
                return _stale(old, now)
        if not now.gap <= HALF_PRECISION_GAP * (1 if self.is_policy_fp32 else 2):
            return f"has another model: its log-probabilities differ from the policy's by {now.gap:.2f} a token"
        last = self._earlier[-1] if self._earlier else None
        if last is None or _apart(now.theirs, last.theirs):
            self._earlier = [*self._earlier[:1], now]
            self._unmoved_at.clear()
        elif _apart(now.ours, last.ours) > _ROUNDING:
            self._unmoved_at.add(now.step)
            if len(self._unmoved_at) > 1:  # once may be an update that half precision rounded away
                return _stale(last, now)
        return None


def _stale(old: Reading, now: Reading) -> str:
    return f"answers with the weights of step {old.step:,}, and was sent those of step {now.step:,}"


def _apart(one: NDArray[np.floating], other: NDArray[np.floating]) -> float:
    return float(np.abs(one - other).mean())
