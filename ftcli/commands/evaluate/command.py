"""Runs `ftcli evaluate`: it opens the models and the servers that are named, checks the flags, and compares them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.commands.any_model import is_run, open_source
from ftcli.commands.benchmarks.running import run_benchmarks
from ftcli.commands.benchmarks.types import Benchmarked, BenchmarkRequest
from ftcli.commands.evaluate.eval_set import build_eval_sets
from ftcli.commands.evaluate.evaluation import evaluate
from ftcli.commands.evaluate.heads import evaluate_heads
from ftcli.commands.evaluate.saving import save
from ftcli.commands.evaluate.servers import options_for_servers
from ftcli.commands.generate.tables import claimed_output
from ftcli.commands.given import ModelLike, given_source, is_url
from ftcli.commands.journals import keeping_work
from ftcli.commands.model_source import ModelSource, open_model
from ftcli.commands.report.page import renew_page
from ftcli.commands.saved_run import SavedRun
from ftcli.commands.served import ServedModel
from ftcli.errors import InputError
from ftcli.observer import Observer
from ftcli.recipe.flags import evaluation_of
from ftcli.recipe.models import ContinuedLora
from ftcli.results import Evaluation
from ftcli.serving.endpoint import Endpoint, ServerFlags


class Compared(NamedTuple):
    """The models that `evaluate` is given."""

    models: Sequence[ModelLike]  # the first is compared with each of the others
    base_model: Path | None
    served_names: Sequence[str]  # of the models to ask for at each server
    server: ServerFlags


class Scoring(NamedTuple):
    """The flags that say which rows are scored, and how."""

    data: Any
    limit: int | None
    metrics: Sequence[str | Mapping[str, Any]]
    choices: str | Sequence[str] | None
    turns: str | None
    general: Any
    corpus: Any
    sampling: Mapping[str, float | None]


def open_compared(compared: Compared, observer: Observer) -> list[ModelSource]:
    """Opens the first model, and the others that are not servers. An adapter that is alone gets its base beside it."""
    given, *others = compared.models
    first = open_source(given, compared.base_model, observer)
    sources = [first]
    for other in others:
        if not is_url(other):
            base_model = compared.base_model if is_run(other) else None
            sources.append(open_source(other, base_model, observer, like=first))
    is_adapter = isinstance(first.recipe.adapter, ContinuedLora) and not isinstance(first, SavedRun)
    if is_adapter and not others:
        sources.append(open_source(first.recipe.base_model.model_dump(), None, observer, like=first))
    return sources


def _require_place_for_rows(first: ModelSource, output: Path | None) -> None:
    """Raises, before anything is measured, if the result is to go in a run's folder that cannot be written."""
    if isinstance(first, SavedRun) and not output and not os.access(first.folder.path, os.W_OK):
        raise InputError(f"{first.folder.path} cannot be written.\n  Give a file for the predictions with --output.")


def evaluate_rows(
    compared: Compared, scoring: Scoring, output: Path | None, overwrite: bool, observer: Observer
) -> Evaluation:
    """Returns the models' metrics on rows of data, and saves them."""
    urls = [str(model) for model in compared.models if is_url(model)]
    if not urls:
        compared.server._replace(model=next(iter(compared.served_names), None)).require_unused()
    sources = open_compared(compared, observer)
    first = sources[0]
    data = given_source(scoring.data, "--data")
    general = given_source(scoring.general, "--general")
    corpus = given_source(scoring.corpus, "--corpus")
    if first.has_head and any(value is not None for value in scoring.sampling.values()):
        raise InputError(f"{first.name} is {first.kind}, which writes no text.\n  Leave the sampling flags out.")
    options = evaluation_of(first.recipe, scoring.metrics, scoring.choices, scoring.turns, general, corpus)
    if urls:
        for flag, value in (("--choices", scoring.choices), ("--general", general)):
            if value:
                raise InputError(f"{flag} cannot be used with a model on a server.\n  Leave one of them out.")
        options = options_for_servers(options)
    _require_place_for_rows(first, output)
    recipes = [source.recipe.model_copy(update={"evaluation": options}) for source in sources]
    rows = [data and data.model_dump(mode="json"), scoring.limit, scoring.turns]
    command = [
        "evaluate",
        os.getcwd(),
        urls,
        compared.served_names,
        [source.name for source in sources],
        rows,
        dict(scoring.sampling),
    ]
    with claimed_output(output, overwrite, recipes, data), keeping_work(output, command, observer) as journal:
        flags = [compared.server._replace(model=name) for name in compared.served_names] or [compared.server]
        endpoints = [Endpoint(url, of_model, journal, observer.warn) for url in urls for of_model in flags]
        sets = build_eval_sets(list(map(open_model, sources)), data, options, scoring.limit, observer)
        send = compared.server.send
        servers = [ServedModel(endpoint, send, sets[0].model, sets[0].models.merger) for endpoint in endpoints]
        if first.has_head:
            summary = evaluate_heads(sets, options, output, observer)
        else:
            summary = evaluate(sets, servers, options, scoring.sampling, output, journal, observer)
    if isinstance(first, SavedRun):
        renew_page(first.folder)
    return summary


def evaluate_benchmarks(
    compared: Compared, request: BenchmarkRequest, output: Path | None, overwrite: bool, observer: Observer
) -> Benchmarked:
    """Returns the models' scores on benchmarks, and saves them. A run that is alone is compared with its base."""
    if any(map(is_url, compared.models)):
        raise InputError("--benchmark runs local models, and no server.\n  Give the model's folder or Hub id.")
    sources = open_compared(compared, observer)
    first = sources[0]
    _require_place_for_rows(first, output)
    models = [(source.name, open_model(source)) for source in sources]
    made_from = {}
    if isinstance(first, SavedRun):
        made_from = first.fingerprint
        if len(sources) == 1:
            models = [("tuned", models[0][1]), ("base", open_model(first, tuned=False))]
    with claimed_output(output, overwrite, [source.recipe for source in sources], None):
        result, rows = run_benchmarks(models, request, observer)
        result["predictions"] = save(result, rows, first, made_from, output, "benchmarks.json")
    return result
