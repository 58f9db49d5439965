"""Chooses trials, and ends poor trials early, with Optuna.

The study is not stored. It is made again from the trials' settings and their metrics.jsonl whenever it is asked, so a
resumed sweep goes on as an unbroken one would.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from ftcli.commands.sweep.space import Range, Settings, Space
from ftcli.recipe.evaluation import LOWER_IS_BETTER
from ftcli.results import TrialResult

_SPREAD_TRIALS = 4  # cover the space evenly, before the sampler goes by the results
_UNPRUNED_TRIALS = 3  # must finish before any is pruned
_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


@dataclass(frozen=True)
class Search:
    """This chooses settings with a tree-structured Parzen estimator, and prunes trials at the median."""

    space: Space
    metric: str
    curve: Callable[[TrialResult], list[float]]  # the metric at each of a trial's evaluations after step 0
    final: Callable[[TrialResult], float]  # that of its saved model

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {key: _distribution(values) for key, values in self.space.shown.items()}

    def suggest(self, trials: Sequence[TrialResult]) -> Settings:
        """Returns the settings for the next trial. They differ from all the `trials`', if a few tries find such."""
        study = self._study(trials, seed=len(trials))
        if len(trials) < _SPREAD_TRIALS:
            study.enqueue_trial(self._spread(len(trials)))
        for _ in range(20):
            chosen = study.ask(self.distributions).params
            settings = {key: _written(value) for key, value in chosen.items()}
            if all(settings != trial["settings"] for trial in trials):
                break
        return settings

    def _spread(self, number: int) -> dict[str, Any]:
        """Returns a point of a Latin hypercube, since random points may cluster.

        Over the first trials, each key gets each quarter of its range once.
        """
        rng = np.random.RandomState(0)
        point = {}
        for key, values in self.space.shown.items():
            share = (rng.permutation(_SPREAD_TRIALS)[number] + 0.5) / _SPREAD_TRIALS
            point[key] = _at(values, float(share))
        return point

    def should_prune(self, trial: TrialResult, trials: Sequence[TrialResult], evaluations: int) -> bool:
        """Returns whether `trial` was behind the finished trials' median at any of its first `evaluations`."""
        running = self._study([other for other in trials if other is not trial], seed=0).ask()
        for number, value in enumerate(self.curve(trial)[:evaluations]):
            running.report(value, number)
            if running.should_prune():
                return True
        return False

    def _study(self, trials: Sequence[TrialResult], seed: int) -> optuna.Study:
        """Builds an Optuna study that knows the results of the finished and pruned trials."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            direction="minimize" if self.metric in LOWER_IS_BETTER else "maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_SPREAD_TRIALS - 1),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
        )
        for trial in trials:
            if trial["status"] not in _STATES:
                continue
            final, curve = None, []
            if trial["status"] == "finished":
                final, curve = self.final(trial), self.curve(trial)
            done = create_trial(
                state=_STATES[trial["status"]],
                params={key: _typed(text, self.distributions[key]) for key, text in trial["settings"].items()},
                distributions=self.distributions,
                value=final,
                intermediate_values=dict(enumerate(curve)),
            )
            study.add_trial(done)
        return study


def _distribution(values: list[str] | Range) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), log=values.is_logarithmic)
    return FloatDistribution(float(values.low), float(values.high), log=values.is_logarithmic)


def _at(values: list[str] | Range, share: float) -> Any:
    """Returns the value that is this share of the way through a list or a range."""
    if not isinstance(values, Range):
        return values[int(share * len(values))]
    low, high = map(float, values)
    value = low + (high - low) * share
    if values.is_logarithmic:
        value = low * (high / low) ** share
    return round(value) if values.is_whole else value


def _written(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _typed(text: str, distribution: BaseDistribution) -> Any:
    """Returns a setting's text as the value that Optuna's distribution takes."""
    if isinstance(distribution, FloatDistribution):
        return min(max(float(text), distribution.low), distribution.high)  # rounding may have left the range
    return int(text) if isinstance(distribution, IntDistribution) else text
