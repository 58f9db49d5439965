"""Runs benchmarks on several models, one in memory at a time. This module imports the harness only when it is used."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ftcli.commands.benchmarks.types import Benchmarked, BenchmarkRequest
from ftcli.commands.model_source import Model
from ftcli.errors import InputError
from ftcli.observer import Observer


def run_benchmarks(
    models: Sequence[tuple[str, Model]], request: BenchmarkRequest, observer: Observer
) -> tuple[Benchmarked, list[dict[str, Any]]]:
    """Scores the named models, and compares the first with each other one. Returns a summary, and a row for each item.

    Bad input is refused before any weights are loaded.
    """
    check_benchmarks(models, request)
    from ftcli.commands.benchmarks.contamination import find_contamination
    from ftcli.commands.benchmarks.harness import Harness
    from ftcli.commands.benchmarks.summary import item_rows, summarise

    with Harness(request, observer) as harness:
        suite = harness.load_suite()
        outcomes = {name: harness.evaluate(suite, name, model) for name, model in models}
        contamination = find_contamination(models, suite, outcomes[models[0][0]], observer)
        return summarise(request, suite, outcomes, contamination, observer), item_rows(outcomes, contamination)


def check_benchmarks(models: Sequence[tuple[str, Model]], request: BenchmarkRequest) -> None:
    """Raises if the harness is missing, or if the request does not suit the models. It reads no task."""
    if find_spec("lm_eval") is None:
        fix = "Install ftcli with its benchmarks extra, as in pip install '.[benchmarks]'."
        raise InputError(f"--benchmark needs lm-evaluation-harness, which is not installed.\n  {fix}")
    if request.limit is not None and request.limit < 1:
        raise InputError("--limit is below 1, so no item would be scored.\n  Write 1 or more.")
    if request.shots is not None and request.shots < 0:
        raise InputError("--shots: that is not a number of examples.\n  Write 0 or more.")
    names = [name for name, _ in models]
    for name, model in models:
        if names.count(name) > 1:
            raise InputError(f"--benchmark: two of the models are named {name}.\n  Give each once.")
        if not model.stored.recipe.trainer.generates:
            cause = f"--benchmark: {name} is {model.stored.kind}, which writes no text."
            raise InputError(f"{cause}\n  Evaluate it on rows, with --data.")
        if request.chat_template and model.merger.renderer.template is None:
            cause = f"--chat-template: {name} has no chat template."
            raise InputError(f"{cause}\n  Leave the flag out, so that every model gets plain text.")
