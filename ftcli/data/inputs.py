"""Lists the local files that a recipe reads, which no command may replace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ftcli.data.records import DataError
from ftcli.data.sources.local import find_local
from ftcli.recipe.data import Source
from ftcli.recipe.evaluation import GeneralLoss
from ftcli.recipe.schema import Recipe


def source_files(sources: Iterable[Source]) -> Iterator[Path]:
    """Yields the files of each local source. For a folder, it yields both the training and the evaluation split."""
    for source in sources:
        if not source.is_local:
            continue
        for evaluation in (False, True):
            with suppress(DataError):
                yield from (file.path for file in find_local(source, evaluation).files)


def input_files(recipe: Recipe) -> Iterator[Path]:
    """Yields every local file that a recipe reads: data, the user's code, the chat template and models."""
    yield from source_files(recipe.all_sources())
    yield from recipe.code_files().values()
    yield from recipe.metric_files()
    template = recipe.preprocessing.chat_template
    if isinstance(template, Path):
        yield template
    for folder in filter(os.path.isabs, recipe.models().values()):
        yield from Path(folder).glob("*")


def scoring_files(recipe: Recipe) -> Iterator[Path]:
    """Yields the files that scores depend on, besides the evaluation rows: the user's code, and further text."""
    yield from recipe.code_files().values()
    yield from recipe.metric_files()
    yield from source_files(metric.data for metric in recipe.evaluation.metrics if isinstance(metric, GeneralLoss))
    yield from source_files(filter(None, [recipe.evaluation.corpus]))


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Returns whether `path` is one of `files`, also by way of a symbolic or a hard link."""
    return path.exists() and any(other.exists() and path.samefile(other) for other in files)
