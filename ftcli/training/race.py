"""Times the proven ways of computing a pass on the run's own rows and device, and keeps the fastest.

They all give the same result, so a wrong guess about a device costs its user nothing. The races are run one after
another, each with the winners so far. A change must win by a margin, so that noise changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.engines.base import Engine
from ftcli.forward.scorer import Score
from ftcli.forward.verify import Optimization
from ftcli.runs.state import RaceResult
from ftcli.training.runner import ModelRunner
from ftcli.training.terms import run_terms
from ftcli.training.trainer import Term

MARGIN = 0.02
_SECONDS = 0.25  # that each contender is timed for, after a pass to warm up
_MOST_ATTEMPTS = 12
_GRAPHS_IN_A_RUN = 32  # about as many sizes of micro-batch as rows of uneven length give


@dataclass(frozen=True)
class Course:
    """What a run's contenders are timed on."""

    examples: Sequence[Example]  # those of a heavy step
    budgets: Sequence[int]  # the micro-batch sizes that fit in memory, the planned size first
    steps: int
    earlier: RaceResult | None = None  # of this run, before it was stopped


@dataclass(frozen=True)
class _AnyLoss:
    """An objective that costs about as much as any trainer's: the sum of the scores."""

    predicts_tokens: bool

    def count(self, examples: Sequence[Example]) -> float:
        return sum(example.tokens for example in examples)

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        return {"loss": score(batch, summed=self.predicts_tokens)[0].sum()}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        return means


def race(runner: ModelRunner, engine: Engine, entries: Sequence[Optimization], course: Course) -> RaceResult:
    """Returns which of these entries of the table to leave off, and the micro-batch size. Every rank gets the same."""
    proven = runner.scorer.optimizations.names
    examples = _one_pass_for_each_rank(runner, course)
    repeats = course.steps * len(course.examples) / len(examples)  # of as much work, in the whole run
    seconds: dict[str, float] = {}

    def timed(choice: RaceResult) -> float:
        if choice.label not in seconds:
            apply(runner, proven, choice)
            seconds[choice.label] = _seconds(runner, engine, examples, repeats)
        return seconds[choice.label]

    def winner(best: RaceResult, contender: RaceResult) -> RaceResult:
        time_to_beat = (1 - MARGIN) * timed(best)
        return contender if timed(contender) < time_to_beat else best

    best = RaceResult(without=[], micro_batch_tokens=course.budgets[0])
    for _, members in groupby(reversed(entries), attrgetter("race")):
        # Within a race, each entry hides the earlier entries. So they are taken away one after another.
        contender = best
        for entry in members:
            contender = replace(contender, without=[*contender.without, entry.name])
            best = winner(best, contender)
    for budget in _distinct_budgets(runner, examples, course.budgets)[1:]:
        best = winner(best, replace(best, micro_batch_tokens=budget))
    return replace(best, seconds={label: taken for label, taken in seconds.items() if math.isfinite(taken)})


def apply(runner: ModelRunner, proven: frozenset[str], choice: RaceResult) -> None:
    """Has the runner compute as chosen. `proven` are the optimizations that passed the self-check."""
    runner.scorer.optimizations.use(proven - set(choice.without), is_verified=True)
    runner.packer = replace(runner.packer, budget=choice.micro_batch_tokens)


def _one_pass_for_each_rank(runner: ModelRunner, course: Course) -> list[Example]:
    micro_batches = replace(runner.packer, budget=max(course.budgets)).cut(course.examples)
    return [example for micro_batch in micro_batches[: runner.ranks.size] for example in micro_batch]


def _distinct_budgets(runner: ModelRunner, examples: Sequence[Example], budgets: Sequence[int]) -> list[int]:
    """Returns the first budget, and the others that cut the examples into another number of passes."""
    by_passes: dict[int, int] = {}
    for budget in budgets:
        by_passes.setdefault(len(replace(runner.packer, budget=budget).cut(examples)), budget)
    return list(by_passes.values())


def _seconds(runner: ModelRunner, engine: Engine, examples: Sequence[Example], repeats: float) -> float:
    """Returns the slowest rank's time for the examples, with their share of the time to record graphs in the run."""
    scorer = runner.scorer.train()
    terms = [Term(_AnyLoss(scorer.predicts_tokens), examples)]
    recordings = scorer.optimizations.replay.seconds_to_record

    def timed() -> float:
        engine.begin_passes()
        return run_terms(runner, terms, engine.backward).seconds[0]

    times: list[float] = []  # every rank has the same, and so repeats as often
    for attempt in range(_MOST_ATTEMPTS):
        recorded = len(recordings)
        done = runner.fits_everywhere(timed)
        by_rank = runner.ranks.gather((done[0] if done else math.inf, len(recordings) > recorded))
        if attempt and not any(has_recorded for _, has_recorded in by_rank):  # the first attempt may compile
            times.append(max(seconds for seconds, _ in by_rank))
        if not done or (times and sum(times) >= _SECONDS):
            break
    engine.begin_passes()  # which discards the gradient
    recording = recordings[-1] if recordings and "training_graphs" in scorer.optimizations else 0.0
    return min(times, default=math.inf) + max(runner.ranks.gather(recording)) * min(1, _GRAPHS_IN_A_RUN / repeats)
