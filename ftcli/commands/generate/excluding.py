"""Leaves the rows that are evaluated on out of the prompts that training rows are made from."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ftcli.build.data import prepare_evaluation
from ftcli.commands.any_model import is_run, open_source
from ftcli.commands.generate.answering import Answerer
from ftcli.commands.generate.prompts import EncodedPrompt
from ftcli.commands.given import ModelLike, given_source
from ftcli.data.cache.overlap import Keys, prompt_keys
from ftcli.data.formats.conversation import PromptRow, Row
from ftcli.data.inputs import is_among, source_files
from ftcli.errors import InputError, first_line, listing
from ftcli.observer import Observer
from ftcli.recipe.schema import Recipe


def without_evaluated(
    prompts: Sequence[EncodedPrompt], answerer: Answerer, exclude: Sequence[ModelLike], output: Path | None
) -> list[EncodedPrompt]:
    """Returns the prompts that are in neither the data.eval of the model's recipe nor anything in `exclude`."""
    # A row is known both as it was read, and with the system message that it was then given.
    as_read = _keys(prompt.row for prompt in prompts)
    as_asked = _keys(PromptRow("", prompt.chat, True, None, None) if prompt.chat else prompt.row for prompt in prompts)
    evaluated: set[int] = set()
    for other in _evaluated(answerer, exclude, output):
        evaluated.update(as_read.rows_shared_with(other).tolist(), as_asked.rows_shared_with(other).tolist())
    if prompts and len(evaluated) == len(prompts):
        raise InputError(
            "--data: every row is in the evaluation data, so no row can become a training row.\n  Give other rows."
        )
    if evaluated:
        sources = listing([prompts[row].record.source for row in sorted(evaluated)], 3)
        answerer.observer.note(
            f"{len(evaluated):,} of {len(prompts):,} rows are in the evaluation data, so they are left out: {sources}"
        )
    return [prompt for row, prompt in enumerate(prompts) if row not in evaluated]


def _evaluated(answerer: Answerer, exclude: Sequence[ModelLike], output: Path | None) -> Iterator[Keys]:
    """Yields the keys of each set of evaluation rows. An item of `exclude` is a run, a recipe or data."""
    observer = answerer.observer
    recipe = answerer.model.recipe
    if recipe.data.eval is not None:
        try:
            yield _keys_of_data_eval(recipe, observer)
        except InputError as error:
            observer.warn(f"The rows of data.eval cannot be read, so they are not left out: {first_line(error)}")
    for given in exclude:
        if is_run(given) or str(given).endswith((".yaml", ".yml")):
            other = open_source(given, None, observer)
            if other.recipe.data.eval is None:
                raise InputError(f"--exclude: {other.name} has no data.eval.\n  Give the file of evaluation rows.")
            yield _keys_of_data_eval(other.tuned(), observer)
            continue
        source = given_source(given, "--exclude")
        assert source is not None
        if output and is_among(output, source_files([source])):
            raise InputError(f"--output: {output} is in --exclude.\n  Choose another file.")
        yield _keys(row for _, row in answerer.encoder.rows(source))


def _keys_of_data_eval(recipe: Recipe, observer: Observer) -> Keys:
    """Returns the keys of a recipe's evaluation rows, with those that a `limit` spares for a larger evaluation."""
    whole = {key: source.model_copy(update={"limit": None}) for key, source in recipe.data.sources("eval")}
    _, rows = prepare_evaluation(recipe.model_copy(update={"data": recipe.data.with_sources(whole)}), observer)
    return rows.keys


def _keys(rows: Iterable[Row]) -> Keys:
    """Returns the keys of rows that are not in the token cache."""
    by_row = [prompt_keys(row, 1)[0] for row in rows]
    return Keys(
        np.array([key for keys in by_row for key in keys], np.uint64),
        np.array([row for row, keys in enumerate(by_row) for _ in keys], np.int64),
        np.array([place for keys in by_row for place in reversed(range(len(keys)))], np.int64),
    )
