"""Chooses which of a row's samples become training rows, and counts why the others are left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ftcli.commands.generate.drawing import Drawn
from ftcli.disk.fingerprint import value_digest
from ftcli.errors import InputError
from ftcli.recipe.rewards import WrittenReward

_WITHOUT_A_TOP = ("length", "model")  # rewards for which 1 does not mean right


class Keep(StrEnum):
    """Says which of a row's samples become training rows."""

    ALL = "all"
    PASSING = "passing"
    BEST = "best"
    PAIRS = "pairs"


def passing_reward(
    keep: Keep, given: float | None, specs: Sequence[WrittenReward], has_environment: bool
) -> float | None:
    """Returns the least reward of a sample that is kept. To pass, by default, every reward must be at its top of 1."""
    if keep == Keep.ALL and given is not None:
        raise InputError("--min-reward has no effect with --keep all.\n  Write --keep passing.")
    if keep != Keep.ALL and not specs and not has_environment:
        raise InputError(
            f"--keep {keep} chooses answers by their reward.\n  Give a reward, as in --reward exact_match."
        )
    if keep != Keep.PASSING or given is not None:
        return given
    if has_environment or any(spec.type in _WITHOUT_A_TOP for spec in specs):
        raise InputError(
            "--keep passing: these rewards have no maximum score.\n  Give the passing score with --min-reward."
        )
    return sum(max(spec.weight, 0) for spec in specs)


@dataclass
class Keeper:
    """Chooses among each row's samples, and counts why the others are left out."""

    keep: Keep
    min_reward: float | None
    left_out: Counter[str] = field(default_factory=Counter)  # samples, by the reason

    def choose(self, group: Sequence[Drawn]) -> list[list[Drawn]]:
        """Returns the samples of each training row that a row gives: a single sample, or the two of a pair."""
        usable: dict[str, Drawn] = {}
        for sample in group:
            sample.answer["generated_kept"] = None
            reason = self._flaw(sample)
            if not reason and usable.setdefault(value_digest(sample.messages), sample) is not sample:
                reason = "repeat another sample"
            if reason:
                self.left_out[reason] += 1
        samples = list(usable.values())
        passing = [sample for sample in samples if self._passes(sample)]
        rows = [[sample] for sample in passing]
        if passing and self.keep == Keep.BEST:
            rows = [[max(passing, key=_reward)]]
        if passing and self.keep == Keep.PAIRS:
            best, worst = max(passing, key=_reward), min(samples, key=_reward)
            rows = [[best, worst]] if _reward(best) > _reward(worst) else []
        for row in rows:
            row[0].answer["generated_kept"] = "answer" if len(row) == 1 else "chosen"
            for rejected in row[1:]:
                rejected.answer["generated_kept"] = "rejected"
        self.left_out.update(self._why_not(sample, rows) for sample in samples if not sample.answer["generated_kept"])
        return rows

    def _flaw(self, sample: Drawn) -> str | None:
        """Returns why a sample can be in no training row, not even as the worse of a pair."""
        if "error" in sample.answer:
            return "got no answer"
        if not sample.answer["stopped"]:
            return "were cut off"
        if sample.messages is None:
            return "are blank or have a bad tool call"
        if self.keep != Keep.ALL and sample.answer["generated_reward"] is None:
            return "got no reward"
        return None

    def _passes(self, sample: Drawn) -> bool:
        return self.min_reward is None or _reward(sample) >= self.min_reward - 1e-9  # a sum of weights is rounded

    def _why_not(self, sample: Drawn, rows: list[list[Drawn]]) -> str:
        if not self._passes(sample):
            return f"have a reward below {self.min_reward:g}"
        if self.keep == Keep.BEST:
            return "are not their row's best"
        return "are neither best nor worst" if rows else "have no worse sample to pair with"


def _reward(sample: Drawn) -> float:
    reward = sample.answer["generated_reward"]
    assert reward is not None
    return reward
