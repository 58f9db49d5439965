"""Builds what trains and measures a head: the parts of classify, rerank and embed that need a loaded model."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ftcli.build.config import BuildContext
from ftcli.build.dataset import Datasets
from ftcli.build.labels import class_loss
from ftcli.build.run_models import RunModels
from ftcli.data.encode.head_merging import EmbedMerger
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Query
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import kept_records
from ftcli.data.records import DataError
from ftcli.data.sources.reading import find
from ftcli.metrics.assessment import Assess, outputs_of
from ftcli.metrics.classes import assess_classes
from ftcli.metrics.retrieval import assess_embedder, assess_reranker
from ftcli.recipe.data import Source, Task
from ftcli.recipe.trainers import Classify, HeadOptions, Rerank
from ftcli.trainers.embed import InfoNce
from ftcli.trainers.heads import HeadTrainer
from ftcli.trainers.rerank import rerank_term
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Term


def build_head_trainer(
    context: BuildContext, options: HeadOptions, datasets: Datasets, policy: ModelRunner
) -> HeadTrainer:
    """Returns the trainer of classify, rerank or embed."""
    device = context.ranks.device
    term: Callable[[list[Example]], Term]
    if isinstance(options, Classify):
        term = class_loss(context.models.base, options).term
    elif isinstance(options, Rerank):
        term = partial(rerank_term, options.loss, policy)
    else:
        term = partial(InfoNce(options.temperature, options.matryoshka, device).term, policy)
    assess = build_assess(options, context.models, context.recipe.evaluation.corpus, device)
    outputs = outputs_of(policy, "Evaluating", context.observer)
    return HeadTrainer(datasets.train, datasets.held_out, term, lambda rows: assess(rows, outputs).scores.values())


def build_assess(options: HeadOptions, models: RunModels, corpus: Source | None, device: torch.device) -> Assess:
    """Returns what measures a head on rows. Training, `evaluate` and a sweep's ranking all use it."""
    if isinstance(options, Classify):
        return partial(assess_classes, class_loss(models.base, options))
    if isinstance(options, Rerank):
        return partial(assess_reranker, options.loss)
    assert isinstance(models.merger, EmbedMerger)
    passages = _corpus(corpus.as_list(), models.merger) if corpus else ()
    return partial(assess_embedder, InfoNce(options.temperature, options.matryoshka, device), passages)


def _corpus(source: Source, merger: EmbedMerger) -> Sequence[Example]:
    """Reads and tokenises every passage of a source."""
    parser = RecordParser(source, Task.EMBEDDED, needs_targets=False)
    passages = []
    for record in kept_records(source, find(source, evaluation=True), parser.wanted):
        row = parser.parse(record)
        assert isinstance(row, Query)
        try:
            passages += [Example(row.source, (merger.passage(text).sequence,)) for text in row.passages]
        except UnfitError as error:
            raise DataError(row.source, *error.args) from error
    if not passages:
        raise DataError(source.name, "has no passages", 'Name their column, as in {path: ..., passages: "{body}"}.')
    return passages
