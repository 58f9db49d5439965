"""Builds the Datasets that a trainer reads, from the token cache or from a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ftcli.build.config import BuildContext
from ftcli.build.data import DataSummary, order_of
from ftcli.data.cache.splits import Split
from ftcli.data.dataset import CachedDataset, Dataset, FixedDataset, Order, WithSpares
from ftcli.data.example import Example
from ftcli.data.streaming import StreamedSources, StreamingDataset
from ftcli.recipe.trainers import Gkd, Grpo, Kto
from ftcli.trainers.kto import Mismatched
from ftcli.training.reference import (
    ReferenceCache,
    ScoreTable,
    WithReference,
)

_NO_ROWS = FixedDataset()


class Datasets(NamedTuple):
    """All that a trainer may read. Cached rows have their reference's scores, if the trainer looks those up."""

    train: Dataset
    held_out: Dataset
    mismatched_train: Dataset  # for kto
    mismatched_held_out: Dataset
    expert: Dataset  # for CHORD


def build_datasets(context: BuildContext, data: DataSummary, reference: ReferenceCache) -> Datasets:
    """Returns the Datasets of a run that trains, and tells `reference` which rows it is to score."""
    options = context.recipe.trainer
    train: Dataset
    if isinstance(data.train, StreamedSources):
        mismatched: Dataset = _NO_ROWS
        train = StreamingDataset(
            data.train,
            options.batch_size,
            data.order.seed,
            data.steps,
            context.ranks,
            context.observer.warn,
            context.closing,
            options.updates_per_batch,
            batches_held=2 + max(1, options.steps_ahead),  # the last that was trained, the current one and those ahead
        )
    else:
        train, mismatched = _cached(context, data.train, data.order, reference)
    datasets = evaluation_datasets(context, data.eval, reference)._replace(train=train, mismatched_train=mismatched)
    if not isinstance(options, Grpo):
        return datasets
    if options.chord and data.expert:
        order = order_of(data.expert, context.recipe, options.chord.batch_size or options.batch_size)
        datasets = datasets._replace(expert=CachedDataset(data.expert, order))
    return datasets._replace(
        train=WithSpares(train, _spares(context, options, data), options.resample, options.updates)
    )


def evaluation_datasets(context: BuildContext, rows: Split | None, reference: ReferenceCache) -> Datasets:
    """Returns the Datasets of a trainer that only evaluates, and tells `reference` which rows it is to score."""
    held_out, mismatched = _cached(context, rows or (), None, reference)
    return Datasets(_NO_ROWS, held_out, _NO_ROWS, mismatched, _NO_ROWS)


def _cached(
    context: BuildContext, rows: Sequence[Example], order: Order | None, reference: ReferenceCache
) -> tuple[Dataset, Dataset]:
    """Returns the Dataset of these rows, and that of kto's mismatched ones. Evaluation rows have no `order`."""
    options = context.recipe.trainer

    def dataset(name: str, examples: Sequence[Example]) -> Dataset:
        """Returns the Dataset of some examples. `name` is that of their scores in reference.safetensors."""
        plain: Dataset
        if order:
            split, plain = "train", CachedDataset(examples, order, options.updates_per_batch)
        else:
            split, plain = "eval", FixedDataset(examples)
        if not options.needs_reference or options.keeps_reference:
            return plain
        table = ScoreTable(examples, order)
        reference.tables[f"{split}/{name}"] = table
        return WithReference(plain, table)

    if isinstance(options, Gkd) and options.teacher_stored:
        reference.for_teacher.append(_visited(rows, order, context.config.steps) if order else rows)
    if isinstance(options, Kto):
        return dataset("rows", rows), dataset("mismatched", Mismatched(rows, context.models.merger.cap))
    return dataset("pairs", rows), _NO_ROWS


def _visited(rows: Sequence[Example], order: Order, steps: int) -> Iterator[Example]:
    """Yields each row that a run of so many steps trains on, once."""
    numbers = {row for step in range(1, steps + 1) for row in order.rows_of(step)}
    return (rows[number] for number in sorted(numbers))


def _spares(context: BuildContext, options: Grpo, data: DataSummary) -> Dataset:
    """Returns the training rows in another shuffle, so that using some does not change the later steps' prompts."""
    seed = (options.seed + 1) % 2**32
    if not options.resample:
        return _NO_ROWS
    if isinstance(data.train, Split):
        return CachedDataset(data.train, replace(data.order, seed=seed))
    return StreamingDataset(
        data.train,
        options.batch_size,
        seed,
        last_step=data.steps * options.resample,
        ranks=context.ranks,
        warn=lambda text: None,  # the stream of the steps' prompts warns of the same rows
        closing=context.closing,
        batches_held=options.resample + 1,  # a step that fails is saved as of the spare batch before its first
    )
