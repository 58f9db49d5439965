"""Decides whether a run knows its learning rate, or is to race several."""

from typing import NamedTuple

from ftcli.build.data import DataSummary
from ftcli.observer import Observer
from ftcli.optim.rate_race import RateRace, rounds_of
from ftcli.recipe.data import Data
from ftcli.runs.state import Identity, RunState, Start


class RateChoice(NamedTuple):
    """A run's peak rate, and the race that has chosen it or will."""

    peak: float  # the default, while it is still to be raced
    race: RateRace | None = None
    is_to_be_raced: bool = False


def choose_rate(
    identity: Identity, data: DataSummary, start: Start, before: RunState | None, observer: Observer
) -> RateChoice:
    """Returns the rate, as far as it is known. `before` is run.json of the run that is resumed, if that is there."""
    written = identity.recipe.optimizer.learning_rate
    if written != "auto":
        assert written is not None  # the identity's defaults are written out
        return RateChoice(written)
    race = before.rate_race if before else None
    if start.progress and start.progress.learning_rate:
        return RateChoice(start.progress.learning_rate, race)
    if race is None:
        new_steps = data.steps if identity.recipe.data.streams else data.steps_per_epoch
        rounds = rounds_of(data.steps, new_steps, identity.warmup_steps)
        obstacle = _why_not_race(identity.recipe.data, rounds)
        if obstacle:
            observer.note(
                f"Taking the default learning rate, {identity.default_rate:g}, without trying other rates: {obstacle}"
            )
            return RateChoice(identity.default_rate)
        race = RateRace(default_rate=identity.default_rate, rounds=rounds)
    return RateChoice(race.default_rate, race, is_to_be_raced=True)


def _why_not_race(data: Data, rounds: list[int]) -> str | None:
    """Returns why the run's first steps would be no fair test of a rate, or None if they would."""
    if not data.shuffle:
        return "with data.shuffle off, the first rows may be unlike the rest"
    if not data.streams and any(source.weight > 1 for _, source in data.sources("train")):
        return "a source's weight above 1 repeats its rows"
    if not rounds:
        return (
            "the run has too few steps on new rows. "
            "Trying rates needs 165 steps in all, 37 steps in an epoch, and a short warmup"
        )
    return None
