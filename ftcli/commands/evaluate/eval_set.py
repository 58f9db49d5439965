"""Chooses the rows that a model is evaluated on. Several models get the same rows, each in its own tokens.

Rows that any of them trained on are left out.
"""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ftcli.build.data import DataSummary, prepare, prepare_evaluation
from ftcli.build.evaluation import Answers, sample_for
from ftcli.build.run_models import RunModels
from ftcli.commands.model_source import Model, lent
from ftcli.data.cache import findings
from ftcli.data.cache.overlap import Mask
from ftcli.data.cache.splits import Split
from ftcli.data.inputs import is_among, source_files
from ftcli.data.sources.local import find_local
from ftcli.errors import FtcliError, InputError, listing
from ftcli.metrics.labels import labels_of
from ftcli.metrics.questions import Place, QuestionMaker, places
from ftcli.observer import Observer
from ftcli.recipe.data import Columns, HeldOut, Source
from ftcli.recipe.evaluation import Evaluation, Turns
from ftcli.recipe.schema import Recipe


@dataclass(frozen=True)
class EvalSet:
    """One model's evaluation rows."""

    model: Model  # of a run, the tuned model
    recipe: Recipe  # that these rows were read with
    models: RunModels
    all_rows: Split
    rows: Split  # those that are scored
    training: DataSummary | None = None  # the run's training data, if these rows had to be checked against it
    trained_rows: int | None = 0  # of `rows`; None if that is not known

    @property
    def is_held_out(self) -> bool:
        return isinstance(self.recipe.data.eval, HeldOut)

    @property
    def name(self) -> str:
        names = listing([origin.name for origin in self.rows.origins])
        return f"{names} (held out)" if self.is_held_out else names

    @property
    def files(self) -> list[Path]:
        """Returns the local files of these rows. Held-out rows have none: the run's identity covers theirs."""
        origins = [origin for origin in self.rows.origins if origin.source.is_local and not self.is_held_out]
        return [file.path for origin in origins for file in origin.found.files]

    @property
    def answers(self) -> Answers:
        """Returns what is known of the right answers of these rows, and of the training rows, which may be gone."""
        state = self.model.stored.state
        splits = [self.rows]
        if self.training:
            splits.append(self.training.preview)
        labels = labels_of(splits)
        if state.labels == []:  # the training answers were too many or too long to be labels
            labels = []
        elif state.labels:
            labels = sorted({label.strip(): label for label in (*labels, *state.labels)}.values())
        streamed = sum(counts["read"] for counts in state.streamed.values())
        trained = max(streamed, state.train_facts.get("used", 0))
        return Answers(labels, len(self.rows) + trained)

    def question_maker(self, turns: Turns) -> QuestionMaker:
        """Returns what turns these rows into questions, with prompts that are shortened as `generate` would."""
        merger = self.models.merger
        return QuestionMaker(merger, self.recipe.trainer.task, self.model.stored.answer_room(merger.cap), turns)

    def only(self, wanted: set[Place]) -> "EvalSet":
        """Returns the set with only the rows at these places."""
        chosen = np.zeros_like(self.rows.used)
        chosen[self.rows.used] = [place in wanted for place in places(self.rows)]
        return replace(self, rows=self.rows.only("eval", chosen))


def build_eval_sets(
    models: Sequence[Model], data: Source | None, options: Evaluation, limit: int | None, observer: Observer
) -> list[EvalSet]:
    """Returns the same rows for every run: those of `data`, or of the first run's data.eval, that all can use."""
    if limit is not None and limit < 1:
        raise InputError("--limit is below 1, so no row would be scored.\n  Write 1 or more.")
    for model in models:
        model.stored.check_frozen_models_and_rewards(observer.warn)
    first = _first_rows(models[0], data, observer)
    sets = [first]
    for model in models[1:]:
        try:
            sets.append(_same_rows(model, first, data, observer))
        except InputError as error:
            raise InputError(f"{model.stored.name} cannot be given these rows: {error}") from error
    sets = _without_trained(_in_common(sets, observer), data is not None, observer)
    first = sets[0]
    sample = sample_for(first.question_maker(options.turns), first.rows, limit, options, first.answers)
    if len(sample) < len(first.rows):
        sets = [eval_set.only(set(places(sample))) for eval_set in sets]
    return [_with_trained_rows_bounded(eval_set) for eval_set in sets]


def _with_trained_rows_bounded(eval_set: EvalSet) -> EvalSet:
    """Lowers the count of trained rows, which is from before any sampling, to the number of rows that are left."""
    if not eval_set.trained_rows:
        return eval_set
    return replace(eval_set, trained_rows=min(eval_set.trained_rows, len(eval_set.rows)))


def _first_rows(model: Model, data: Source | None, observer: Observer) -> EvalSet:
    """Returns the first run's rows. It warns of rows that are unlike the training rows."""
    state = model.stored.state
    first = _read_rows(model, model.recipe, data and model.stored.completed(data), observer)
    for origin in first.rows.origins:
        if data is not None or origin.fingerprint == state.fingerprints.get(origin.key, origin.fingerprint):
            continue
        if first.is_held_out:
            cause = f"{origin.name} has changed since training, so other rows would now be held out."
            raise InputError(f"{cause}\n  Restore it, or give rows that were not trained on with --data.")
        observer.warn(f"{origin.name} has changed since training")
    if len(state.systems) == 1 and set(first.rows.systems) - set(state.systems):
        observer.warn("These rows do not all have the system message that training had")
    if state.train_facts.get("images") and not first.rows.has_images:
        observer.warn("None of these rows has an image, and the training rows had. Check the column's name")
    for warning in findings.losses(first.rows):
        observer.warn(warning)
    return first


def _same_rows(model: Model, first: EvalSet, data: Source | None, observer: Observer) -> EvalSet:
    """Reads the first run's files with this run's templates. A run of another kind reads them as the first does."""
    kind = first.model.stored.kind
    if model.stored.kind != kind:
        raise InputError(f"it is {model.stored.kind}, and the first model is {kind}.\n  Compare models of one kind.")
    sources = [origin.source.model_copy(update={"split": origin.found.split}) for origin in first.rows.origins]
    recipe = model.recipe
    if recipe.trainer.task != first.recipe.trainer.task:
        first_data = model.stored.as_sent(first.recipe.data.model_copy(update={"eval": sources}))
        recipe = recipe.model_copy(update={"data": first_data, "trainer": lent(first.recipe).trainer})
        return _read_rows(model, recipe, None, observer)
    bare = [source.model_copy(update=dict.fromkeys(Columns.model_fields)) for source in sources]
    sources = [model.stored.completed(source) for source in ([data] if data else bare)]
    return _read_rows(model, recipe, sources, observer)


def _read_rows(model: Model, recipe: Recipe, data: Source | list[Source] | None, observer: Observer) -> EvalSet:
    """Tokenises `data`, or else the recipe's evaluation rows. The training data is read only to hold rows out."""
    if data is None and recipe.data.eval is None:
        raise InputError(f"{model.stored.name} has no data.eval.\n  Give rows that it was not trained on, with --data.")
    recipe = recipe.updated("data", eval=data or recipe.data.eval, on_overlap="keep")
    models, rows = prepare_evaluation(recipe, observer)
    return EvalSet(model, recipe, models, rows, rows)


def _in_common(sets: list[EvalSet], observer: Observer) -> list[EvalSet]:
    """Leaves out the rows that any of the runs drops, such as those that are too long in its tokens."""
    if len(sets) == 1:
        return sets
    common = set.intersection(*(set(places(eval_set.rows)) for eval_set in sets))
    if not common:
        raise InputError("There is no row that every model can use.\n  Give other rows with --data.")
    lost = len(sets[0].rows) - len(common)
    if lost:
        observer.warn(f"{lost:,} of {len(sets[0].rows):,} rows are left out, because another model drops them")
    return [eval_set.only(common) for eval_set in sets]


def _without_trained(sets: list[EvalSet], is_given: bool, observer: Observer) -> list[EvalSet]:
    """Leaves out the rows that any run trained on.

    If that is all of them, and the user gave them, they are scored all the same and marked as trained on.
    """
    sets = [_checked(eval_set, observer) for eval_set in sets]
    trained: set[Place] = set()
    folders = []  # of the runs that trained on some
    for eval_set in sets:
        rows = eval_set.rows.only("eval", _overlap(eval_set))
        trained.update(places(rows))
        if rows:
            folders.append(eval_set.model.stored.name)
    if not trained:
        return sets
    unseen = set(places(sets[0].rows)) - trained
    count = f"{len(trained):,} of {len(sets[0].rows):,} rows were trained on"
    if len(sets) > 1:
        count += f" by {listing(folders, 3)}"
    if unseen:
        observer.warn(f"{count}, and are left out")
        return [eval_set.only(unseen) for eval_set in sets]
    if len(sets) > 1 and not is_given:
        raise InputError(f"{count}, so none is left to compare on.\n  Evaluate on a file that no run trained on.")
    observer.warn(f"{count}, so the scores do not show how the model does on new rows")
    return [replace(eval_set, trained_rows=len(trained)) for eval_set in sets]


def _overlap(eval_set: EvalSet) -> Mask:
    """Returns the evaluation rows that share a prompt with a training row or one of CHORD's."""
    rows = np.zeros_like(eval_set.rows.used)
    if eval_set.training:
        for split in filter(None, (eval_set.training.preview, eval_set.training.expert)):
            rows |= eval_set.rows.overlap(split)
    return rows


def _checked(eval_set: EvalSet, observer: Observer) -> EvalSet:
    """Returns the set with the training data to check it against, unless training itself kept these rows out."""
    stored = eval_set.model.stored
    if stored.lacks_its_run:
        observer.warn(
            f"The run behind {stored.name} is not known, so ftcli cannot check whether it trained on these rows"
        )
        return replace(eval_set, trained_rows=None)
    if not stored.is_trained:
        return eval_set
    is_from_recipe = is_data_eval(eval_set)
    if is_from_recipe and stored.recipe.data.on_overlap == "drop":
        return eval_set
    training = training_data(eval_set.model, observer)
    if training:
        return replace(eval_set, training=training)
    if is_from_recipe and not stored.recipe.data.streams:  # training counted them
        counts = stored.state.data.get("eval", {})
        if counts.get("also_trained"):
            observer.warn("{also_trained:,} of {used:,} rows were trained on".format(**counts))
        return replace(eval_set, trained_rows=counts.get("also_trained"))
    if _is_training_file(eval_set):
        observer.warn(f"These rows are in the training files of {stored.name}, and count as trained on")
        return replace(eval_set, trained_rows=len(eval_set.rows))
    why = "was streamed" if stored.recipe.data.streams else "is missing or has changed"
    observer.warn(f"The training data of {stored.name} {why}, so ftcli cannot check whether it contains these rows")
    return replace(eval_set, trained_rows=None)


def is_data_eval(eval_set: EvalSet) -> bool:
    """Returns whether these are the rows of the run's data.eval, as they were in training."""
    stored = eval_set.model.stored
    if eval_set.is_held_out:
        return True
    data = stored.recipe.data
    unread = {"path", "split", "weight", "revision"}
    trained_with = [
        (stored.state.fingerprints.get(key), data.completed(source).model_dump(exclude=unread))
        for key, source in data.sources("eval")
    ]
    origins = eval_set.rows.origins
    return all((origin.fingerprint, origin.source.model_dump(exclude=unread)) in trained_with for origin in origins)


def _is_training_file(eval_set: EvalSet) -> bool:
    """Returns whether the rows are from a file that training read, or a copy of one, and are not another part of it."""
    wheres = [None, *(origin.source.where for origin in eval_set.rows.origins)]
    sources = [source for _, source in eval_set.model.recipe.data.sources("train") if source.where in wheres]
    trained = []
    for source in sources:
        if source.is_local:
            with suppress(InputError):
                trained += [file.path for file in find_local(source, evaluation=False).files]
    reserved = list(source_files(source for _, source in eval_set.model.recipe.data.sources("eval")))
    unreserved = [path for path in eval_set.files if not is_among(path, reserved)]
    return any(filecmp.cmp(path, other, shallow=False) for path in unreserved for other in trained)


def training_data(model: Model, observer: Observer) -> DataSummary | None:
    """Returns the run's training rows. None if they were streamed, or if their files are gone or have changed."""
    if model.recipe.data.streams or not model.stored.is_trained:
        return None
    recipes = [model.recipe]
    if any(model.recipe.data.sources("eval")):  # without that file, the rows that it kept out count as trained on
        recipes.append(model.recipe.updated("data", eval=None))
    for recipe in recipes:
        with suppress(FtcliError):
            _, data = prepare(recipe, observer)
            if all(model.stored.state.fingerprints[key] == digest for key, digest in data.fingerprints.items()):
                return data
    return None
