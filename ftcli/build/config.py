"""Resolves a recipe, once, into the RunConfig that the run is built from.

`with_defaults` writes out what decides the result, which gives the run's Identity. The memory plan then chooses the
settings that only decide speed and memory, and `build_config` joins the two.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from ftcli.build.data import DataSummary
from ftcli.build.run_models import RunModels
from ftcli.build.teacher_prompts import context_fingerprint
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.model.precision import choose_precision, precision_of
from ftcli.model.structure import setting
from ftcli.observer import Observer
from ftcli.optim.default_rate import default_rate
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.privacy import without_credentials
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.recipe.values import epochs_in
from ftcli.runs.provenance import fingerprints, local_model_files, token_digest
from ftcli.runs.state import Identity

_WSD_DECAY = 0.2


@dataclass(frozen=True)
class RunConfig:
    """A run's recipe in its two forms, and its length."""

    written: Recipe  # as recipe.yaml keeps it: credentials are masked, and the memory settings may still be `auto`
    resolved: Recipe  # with no such `auto` left; nothing changes it afterwards
    steps: int
    steps_per_epoch: int  # as rewards and metrics are told it. A run on a stream counts as one epoch


@dataclass(frozen=True)
class BuildContext:
    """What every part of a run is built from, whether it is to train or to be evaluated."""

    config: RunConfig
    models: RunModels
    ranks: Ranks
    observer: Observer
    closing: ExitStack  # ends the processes and removes the folders that the parts make

    @property
    def recipe(self) -> Recipe:
        return self.config.resolved


def with_defaults(recipe: Recipe, models: RunModels, data: DataSummary, ranks: Ranks) -> Recipe:
    """Writes out every default that affects the result, and pins all that is from the Hub to its commit."""
    trainer = recipe.trainer
    precision = ranks.from_first(lambda: choose_precision(trainer.precision, ranks.device))
    save_dtype: Precision = trainer.save_dtype
    if save_dtype == Precision.AUTO:
        save_dtype = precision_of(models.base.config.dtype)
        if recipe.adapter or trainer.quantize_for or precision == Precision.FP32:
            save_dtype = Precision.FP32
    decay = None
    if recipe.optimizer.schedule == Schedule.WSD:
        decay = recipe.optimizer.decay or _WSD_DECAY

    recipe = recipe.model_copy(update={"trainer": models.classes or trainer.resolved()})
    recipe = recipe.updated(
        "trainer",
        precision=precision,
        save_dtype=save_dtype,
        eval_every=_interval_in_steps(trainer.eval_every, recipe, data),
        save_every=_interval_in_steps(trainer.save_every, recipe, data),
    )
    recipe = recipe.updated("optimizer", decay=decay)
    if recipe.optimizer.learning_rate is None:
        recipe = recipe.updated("optimizer", learning_rate=_default_rate(recipe, models, data))
    return _with_revisions(recipe, models, data)


def _default_rate(recipe: Recipe, models: RunModels, data: DataSummary) -> float:
    """Returns the learning rate that the recipe has if it names none."""
    width = setting(models.base.config, "hidden_size", "d_model", default=4096)
    return default_rate(recipe, width, data.steps)


def _interval_in_steps(interval: int | str | None, recipe: Recipe, data: DataSummary) -> int | str | None:
    """Converts an interval in epochs to a number of steps. Any other interval is returned as it is."""
    if not isinstance(interval, str):
        return interval
    epochs = epochs_in(interval)
    if epochs is None:
        return interval
    return max(1, round(epochs * data.order.steps_per_epoch)) * recipe.trainer.updates_per_batch


def _with_revisions(recipe: Recipe, models: RunModels, data: DataSummary) -> Recipe:
    """Pins each model and data set from the Hub to the commit that was read."""
    recipe = recipe.updated("base_model", revision=models.base.spec.revision)
    recipe = recipe.with_revisions({key: base.spec.revision for key, base in models.frozen.items()})
    sources = {
        key: source.model_copy(update={"revision": data.origins[key].found.revision})
        for key, source in recipe.data.sources()
    }
    return recipe.model_copy(update={"data": recipe.data.with_sources(sources)})


def build_identity(recipe: Recipe, models: RunModels, data: DataSummary, ranks: Ranks) -> Identity:
    """Returns what tells this run from any other when it is resumed. `recipe` is as `with_defaults` gives it."""
    tokens = token_digest([*data.splits, *filter(None, [data.expert])])
    default = _default_rate(recipe, models, data)
    rate = build_schedule(recipe, data.steps, default)
    if len(set(ranks.gather((tokens, rate, recipe.optimizer.learning_rate)))) > 1:
        raise InputError(
            "The ranks computed different tokens or schedules from the recipe.\n  "
            "Give every node the same recipe and files."
        )

    model_files = ranks.from_first(lambda: local_model_files(recipe))
    files = data.fingerprints | ranks.from_first(lambda: fingerprints(recipe, data.origins, model_files))
    files |= ranks.from_first(lambda: context_fingerprint(recipe))
    return Identity(without_credentials(recipe), files, tokens, data.steps, rate.warmup, default, model_files)


def build_config(identity: Identity, planned: Recipe, data: DataSummary, rate: float) -> RunConfig:
    """Returns the run's config. `planned` is its recipe with the memory plan's choices, and `rate` its peak rate."""
    written = identity.recipe
    if identity.warmup_steps != in_steps(written.optimizer.warmup, data.steps):  # the run has been made longer
        written = written.updated("optimizer", warmup=identity.warmup_steps)
    resolved = planned.updated("optimizer", warmup=identity.warmup_steps, learning_rate=rate)
    return RunConfig(written, resolved, data.steps, data.steps if planned.data.streams else data.steps_per_epoch)


def build_schedule(recipe: Recipe, steps: int, peak: float) -> LearningRate:
    """Returns the learning rate's schedule for a run of this many steps."""
    optimizer = recipe.optimizer
    warmup = in_steps(optimizer.warmup, steps)
    decay = in_steps(optimizer.decay or _WSD_DECAY, steps)
    return LearningRate(peak, optimizer.schedule, steps, warmup, decay)
