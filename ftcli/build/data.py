"""Tokenises and splits a recipe's data, and works out the order of its rows. It loads no weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.build.agent import with_tools
from ftcli.build.drift_prompts import DriftPrompts, build_drift_prompts
from ftcli.build.labels import require_both_kinds_of_passage, with_labels_of
from ftcli.build.run_models import RunModels, for_rows, open_models
from ftcli.build.tokenizer import merger_for
from ftcli.data.cache.splits import Split, build_eval_split, build_splits
from ftcli.data.cache.tokenising import Tokenised, Tokeniser
from ftcli.data.dataset import Order
from ftcli.data.stream_reader import SamplingTokeniser
from ftcli.data.streaming import StreamedSources
from ftcli.errors import InputError
from ftcli.observer import Observer
from ftcli.recipe.data import Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Classify, Gkd, Rerank
from ftcli.trainers.teacher_prompts import TeacherMerger


@dataclass(frozen=True)
class DataSummary:
    """What is known of a run's rows before step 1. The checks, the memory plan and the dry run go by it."""

    train: Split | StreamedSources  # what the run's Dataset is built from
    preview: Split  # all of the training rows, or only the first rows of a stream
    eval: Split | None
    expert: Split | None  # CHORD's rows
    order: Order  # of the preview's rows
    steps: int
    steps_per_epoch: int  # likewise of the preview
    drift_prompts: DriftPrompts | None = None  # if the run measures its drift

    @property
    def splits(self) -> list[Split]:
        """Returns the preview, and any evaluation rows."""
        return [split for split in (self.preview, self.eval) if split is not None]

    @property
    def origins(self) -> dict[str, Tokenised]:
        """Returns the tokenised sources of `splits`, by their keys in the recipe."""
        return {origin.key: origin for split in self.splits for origin in split.origins}

    @property
    def fingerprints(self) -> dict[str, Any]:
        """Returns the digest of each source's contents, by its key."""
        found: dict[str, Any] = {key: origin.fingerprint for key, origin in self.origins.items()}
        if self.expert:
            found["trainer.chord.expert"] = [origin.fingerprint for origin in self.expert.origins]
        if self.drift_prompts and self.drift_prompts.fingerprint:
            found["trainer.drift_prompts"] = self.drift_prompts.fingerprint
        return found


def prepare(recipe: Recipe, observer: Observer) -> tuple[RunModels, DataSummary]:
    """Opens a recipe's models without their weights, and tokenises its data. Of a stream, that is the first rows."""
    trainer = recipe.trainer
    models = open_models(recipe)
    tokeniser = _tokeniser(recipe, models, observer)
    preview, held_out = build_splits(recipe.data, tokeniser)
    train: Split | StreamedSources = preview
    if recipe.data.streams:
        evaluated = held_out if recipe.data.on_overlap == "drop" else None
        train = StreamedSources(preview.origins, tokeniser, evaluated)
    expert = _expert(recipe, models, held_out, observer)
    order = order_of(preview, recipe, trainer.batch_size)
    steps = trainer.max_steps or order.steps(trainer.epochs) * trainer.updates_per_batch
    steps_per_epoch = order.steps_per_epoch * trainer.updates_per_batch
    drift_prompts = build_drift_prompts(recipe, models, observer)
    data = DataSummary(train, preview, held_out, expert, order, steps, steps_per_epoch, drift_prompts)
    if isinstance(trainer, Classify):
        base, classes = with_labels_of(preview, models.base, trainer)
        models = replace(models, base=base, classes=classes)
    if isinstance(trainer, Rerank) and not preview.is_sample:
        require_both_kinds_of_passage(preview)
    return for_rows(models, recipe, data.splits, expert), data


def prepare_evaluation(recipe: Recipe, observer: Observer) -> tuple[RunModels, Split]:
    """Opens a recipe's models without their weights, and tokenises its data.eval."""
    models = open_models(recipe)
    rows = build_eval_split(recipe.data, _tokeniser(recipe, models, observer))
    return for_rows(models, recipe, [rows]), rows


def _tokeniser(recipe: Recipe, models: RunModels, observer: Observer) -> SamplingTokeniser:
    trainer = recipe.trainer
    merger = models.merger
    if isinstance(trainer, Gkd) and models.teacher_prompts:
        longest_sample = trainer.longest_sample if trainer.samples_per_prompt else 0
        merger = TeacherMerger.of(models.teacher_prompts, trainer.teacher_context, longest_sample)
    return SamplingTokeniser(merger, trainer.parsed_as, recipe.data.on_error == "skip", observer)


def order_of(split: Split, recipe: Recipe, batch_size: int) -> Order:
    """Returns the order in which batches visit a split's rows, given each source's weight and data.shuffle."""
    mix = tuple((len(part), part.origins[0].source.weight) for part in split.by_source())
    if split.is_sample:  # a stream's weights are shares of the rows, and its steps are always full
        epoch_rows = max(len(split), batch_size) / sum(weight for _, weight in mix)
        mix = tuple((rows, epoch_rows * weight / rows) for rows, weight in mix)
    if not recipe.data.shuffle:
        return Order(mix, batch_size, seed=None)
    if recipe.data.shuffle == "by_image":
        return Order(mix, batch_size, recipe.trainer.seed, groups=_by_image(split).tobytes())
    return Order(mix, batch_size, recipe.trainer.seed)


def _by_image(split: Split) -> NDArray[np.uint64]:
    """Returns a number for each row. Rows have the same number if their first prompts have the same images."""
    alone = np.arange(len(split), dtype=np.uint64)
    return np.where(split.used_column("images") > 0, split.used_column("asked"), alone)


def _expert(recipe: Recipe, models: RunModels, held_out: Split | None, observer: Observer) -> Split | None:
    """Returns CHORD's expert rows, or None without CHORD.

    They may be data.train's rows, so those with exactly an evaluation row's prompt are left out whatever
    data.on_overlap says.
    """
    data = recipe.expert_data()
    if data is None:
        return None
    merger = with_tools(merger_for(recipe.preprocessing, models.base, Task.ANSWERS), models.tools)
    rows, _ = build_splits(data, Tokeniser(merger, Task.ANSWERS, data.on_error == "skip", observer))
    evaluated = np.empty(0, np.uint64) if held_out is None else held_out.used_column("prompt")
    is_evaluated = np.isin(rows.column("prompt"), evaluated) | np.isin(rows.column("opening"), evaluated)
    rows = rows.only("expert", ~is_evaluated)
    if held_out is not None and recipe.data.on_overlap == "drop":
        rows = rows.only("expert", ~rows.overlap(held_out))
    if not rows:
        raise InputError("trainer.chord: every expert row's prompt is also evaluated.\n  Hold out other rows.")
    return rows
