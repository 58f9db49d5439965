"""The rows that a run is evaluated on; or that several runs are, each in its own tokens."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ftcli.build.data import Prepared, prepare
from ftcli.build.evaluation import Answers, sample_of
from ftcli.commands.trained import Model
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split
from ftcli.data.sources.reading import find
from ftcli.errors import InputError, listing
from ftcli.metrics.labels import labels_of
from ftcli.metrics.questions import Place, places
from ftcli.observer import Observer
from ftcli.recipe.data import Columns, HeldOut, Source
from ftcli.recipe.schema import Recipe


@dataclass(frozen=True)
class EvalSet:
    """One run's evaluation rows."""

    model: Model  # the tuned one
    prepared: Prepared
    rows: Split  # those of `prepared.eval` that are scored
    has_training: bool  # or `prepared.train` only fills its place

    @property
    def name(self) -> str:
        names = listing([share.origin.name for share in self.rows.shares])
        return f"{names} (held out)" if isinstance(self.prepared.recipe.data.eval, HeldOut) else names

    @property
    def answers(self) -> Answers:
        """Of these rows, and of the training rows, which may be gone."""
        state = self.model.stored.state
        splits = self.prepared.splits[not self.has_training :]
        labels = labels_of(splits)
        if state.labels is not None:
            labels = sorted({label.strip(): label for label in (*labels, *state.labels)}.values())
        trained = state.data.get("train", {}).get("used", 0)
        return Answers(labels if state.labels != [] else [], len(self.rows) + trained)


def _at(rows: Split, wanted: set[Place]) -> Split:
    chosen = np.zeros_like(rows.used)
    chosen[rows.used] = [place in wanted for place in places(rows)]
    return rows.only("eval", chosen)


def build_eval_sets(
    models: Sequence[Model], data: Source | None, limit: int | None, observer: Observer
) -> list[EvalSet]:
    """From `data` or the first run's data.eval. Every run gets the same rows: those that they can all use."""
    if limit is not None and limit < 1:
        raise InputError("--limit: there would be no rows.\n  Write 1 or more.")
    for model in models:
        model.stored.check_frozen_models_and_rewards(observer.warn)
    first = _own_rows(models[0], data, limit, observer)
    sets = [first, *(_same_rows(model, first, data, observer) for model in models[1:])]
    common = set.intersection(*(set(places(one.rows)) for one in sets))
    if not common:
        raise InputError("The runs can use none of the same rows.\n  Give other rows with --data.")
    if lost := len(first.rows) - len(common):
        observer.warn(f"{lost:,} of {len(first.rows):,} rows are left out, because another run drops them")
    sets = [replace(one, rows=_at(one.rows, common)) for one in sets] if models[1:] else sets
    for one in (one for one in sets if one.has_training):
        if len(shared := findings.shared(one.rows, one.prepared.train)):
            by = f" by {one.model.stored.folder.path}" if models[1:] else ""
            where = shared.shown(one.rows, one.prepared.train)
            observer.warn(f"{len(shared):,} of {len(one.rows):,} rows were trained on{by} ({where})")
    return sets


def _own_rows(model: Model, data: Source | None, limit: int | None, observer: Observer) -> EvalSet:
    """It warns of rows that have changed, or that are unlike the training rows."""
    state = model.stored.state
    prepared, has_training = _prepared(model.recipe, data and model.stored.completed(data), observer)
    assert prepared.eval is not None
    rows = sample_of(prepared.eval, limit)
    for key, origin in prepared.origins.items() if data is None else ():
        if has_training and origin.fingerprint != state.fingerprints[key]:
            cause = f"{origin.name} has changed since training, so other rows would now be held out."
            raise InputError(f"{cause}\n  Restore it, or give rows that were not trained on with --data.")
        if key.startswith("data.eval") and origin.fingerprint != state.fingerprints[key]:
            observer.warn(f"{origin.name} has changed since training")
    if not (data or has_training) and (known := state.data.get("eval", {})).get("also_trained"):
        observer.warn("{also_trained:,} of {used:,} rows were trained on".format(**known))
    systems = {text for share in rows.shares for text in share.origin.store.summary.systems}
    if len(usual := state.systems) == 1 and systems - set(usual):
        observer.warn("These rows do not all have the system message that training had")
    if state.data.get("train", {}).get("images") and not rows.has_images:
        observer.warn("None of these rows has an image, and the training rows had. Check the column's name")
    for warning in findings.losses(rows):
        observer.warn(warning)
    return EvalSet(model, prepared, rows, has_training)


def _same_rows(model: Model, first: EvalSet, data: Source | None, observer: Observer) -> EvalSet:
    """The first run's files, read with this run's own templates. A run of another kind is read as the first is."""
    theirs = first.prepared.recipe
    if model.stored.scores != first.model.stored.scores:
        raise InputError("Only one of the runs is a reward model.\n  Compare it with another reward model.")
    sources = [
        share.origin.source.model_copy(update={"split": share.origin.found.split}) for share in first.rows.shares
    ]
    if model.recipe.trainer.task != theirs.trainer.task:
        observer.warn(f"Whether {model.stored.folder.path} was trained on these rows is not checked")
        recipe = model.recipe.model_copy(update={"data": theirs.data, "trainer": theirs.trainer})
        prepared = prepare(recipe.updated("data", eval=sources), observer)
        has_training = False
    else:
        bare = [source.model_copy(update=dict.fromkeys(Columns.model_fields)) for source in sources]
        own = [model.stored.completed(source) for source in ([data] if data else bare)]
        prepared, has_training = _prepared(model.recipe, own, observer)
    assert prepared.eval is not None and first.prepared.eval is not None
    rows = _at(prepared.eval, set(places(first.prepared.eval)))  # of training files, only what the first run held out
    return EvalSet(model, replace(prepared, eval=rows), rows, has_training)


def _prepared(recipe: Recipe, data: Source | list[Source] | None, observer: Observer) -> tuple[Prepared, bool]:
    """With `data` to evaluate on. Rows that the run held out are still not among its training rows."""
    with_data, has_training = _with_data(recipe, data, observer)
    prepared = prepare(with_data, observer)
    if data and has_training and isinstance(recipe.data.eval, HeldOut):
        prepared = replace(prepared, train=prepare(with_data.updated("data", eval=recipe.data.eval), observer).train)
    return prepared, has_training


def _with_data(recipe: Recipe, data: Source | list[Source] | None, observer: Observer) -> tuple[Recipe, bool]:
    """And whether it has the training data, which is needed to hold rows out again or to see if `data` overlaps it."""
    if recipe.trainer.expert_mixing:
        recipe = recipe.updated("trainer", chord=None)
    if data is None and recipe.data.eval is None:
        raise InputError("This run has no data.eval.\n  Give rows that it was not trained on, with --data.")
    recipe = recipe.updated("data", eval=data or recipe.data.eval)
    trained = [source for _, source in recipe.data.sources("train")]
    is_here = all(
        not one.is_local or os.path.exists(one.path) or glob.glob(one.path, recursive=True) for one in trained
    )
    if isinstance(recipe.data.eval, HeldOut) or (data and is_here and not recipe.data.streams):
        return recipe, True
    if data:
        why = "was streamed" if recipe.data.streams else "is not here"
        observer.warn(f"The training data {why}, so whether these rows were trained on is not checked")
    _, first = next(recipe.data.sources("eval"))
    split = first.split or find(recipe.data.completed(first), evaluation=True).split
    return recipe.updated("data", train=first.model_copy(update={"split": split})), False  # it only fills the place
