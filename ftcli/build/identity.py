"""Builds a run's Identity, by which it is told from any other run when it is resumed."""

from ftcli.build.data import WSD_DECAY, Prepared
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.model.precision import choose_precision, precision_of
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.privacy import without_credentials
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.recipe.values import epochs_in
from ftcli.runs.provenance import fingerprints, local_model_files, token_digest
from ftcli.runs.state import Identity


def build_identity(recipe: Recipe, prepared: Prepared, ranks: Ranks) -> Identity:
    """The recipe with its defaults written out, and fingerprints of its tokens, data and models."""
    recipe = _with_revisions(_with_defaults(recipe, prepared, ranks), prepared)

    tokens = token_digest([*prepared.splits, *filter(None, [prepared.expert])])
    if len(set(ranks.gather((tokens, prepared.rate)))) > 1:
        raise InputError("The ranks made different tokens or schedules.\n  Give every node the same recipe and files.")

    model_files = ranks.from_first(lambda: local_model_files(recipe))
    files = prepared.fingerprints | ranks.from_first(lambda: fingerprints(recipe, prepared.origins, model_files))
    return Identity(without_credentials(recipe), files, tokens, prepared.rate.total, prepared.rate.warmup, model_files)


def _with_defaults(recipe: Recipe, prepared: Prepared, ranks: Ranks) -> Recipe:
    """Writes out every default that affects the result."""
    precision = ranks.from_first(lambda: choose_precision(recipe.trainer.precision, ranks.device))
    save_dtype = recipe.trainer.save_dtype
    if save_dtype == Precision.AUTO:
        stored = precision_of(prepared.base.config.dtype)
        save_dtype = Precision.FP32 if recipe.adapter or precision == Precision.FP32 else stored
    decay = (recipe.optimizer.decay or WSD_DECAY) if recipe.optimizer.schedule == Schedule.WSD else None

    recipe = recipe.model_copy(update={"trainer": recipe.trainer.resolved()})
    recipe = recipe.updated("trainer", precision=precision, save_dtype=save_dtype)
    intervals = {name: _in_steps(getattr(recipe.trainer, name), prepared) for name in ("eval_every", "save_every")}
    recipe = recipe.updated("trainer", **intervals)
    return recipe.updated("optimizer", learning_rate=recipe.learning_rate, decay=decay)


def _in_steps(interval: int | str | None, prepared: Prepared) -> int | str | None:
    """An interval in epochs, as a number of steps. Any other stays."""
    if not isinstance(interval, str) or (epochs := epochs_in(interval)) is None:
        return interval
    return max(1, round(epochs * prepared.order.steps_per_epoch)) * prepared.recipe.trainer.updates_per_batch


def _with_revisions(recipe: Recipe, prepared: Prepared) -> Recipe:
    """Pins each model and data set from the Hub to the commit that was read."""
    recipe = recipe.updated("base_model", revision=prepared.base.spec.revision)
    recipe = recipe.with_revisions({key: base.spec.revision for key, base in prepared.frozen_models.items()})
    sources = {
        key: source.model_copy(update={"revision": prepared.origins[key].found.revision})
        for key, source in recipe.data.sources()
    }
    return recipe.model_copy(update={"data": recipe.data.with_sources(sources)})
