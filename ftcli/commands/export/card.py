"""Writes an export's model card. It may be published, so it is built from `public_recipe` and `public_metrics`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import yaml
from huggingface_hub import metadata_load

from ftcli.commands.export.merging import Merge, Method
from ftcli.commands.saved_run import SavedRun
from ftcli.disk.fingerprint import WEIGHTS
from ftcli.masking import MASK
from ftcli.model.base import ModelInfo
from ftcli.model.carrying import base_file
from ftcli.recipe.data import PASSAGE_TASKS, Task
from ftcli.recipe.privacy import public_name, public_recipe
from ftcli.results import Exported, Interval
from ftcli.runs.advice import drift_in_words
from ftcli.runs.card import how_to_read, kind_of_model
from ftcli.runs.evaluations import UNCHECKED, SavedEvaluation, public_metrics, saved_evaluations, training_table
from ftcli.runs.history import History

CARD = "README.md"
_EVALUATION = "## Evaluation"
_PIPELINES = {
    Task.SCORED_PAIRS: "text-classification",
    Task.CLASSES: "text-classification",
    Task.RANKED: "text-ranking",
    Task.EMBEDDED: "sentence-similarity",
}


def export_card(run: SavedRun, export: Exported, code: str | None, model: ModelInfo, merge: Merge | None) -> str:
    """Returns the Markdown of an export's README. `code` is Python that loads the export, if there is any."""
    recipe = run.recipe
    base = public_name(run.state.recipe["base_model"]["name"])
    header = _header(run, export)
    sections = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"{kind_of_model(recipe, export['adapter_only'])} `{base}`, tuned with ftcli ({recipe.trainer.type}) "
        f"on {_data_of(run)} for {run.step:,} steps of {recipe.trainer.batch_size} records.",
    ]
    if merge:
        sections.append(_merge_in_words(merge))
    elif run.state.drift is not None and run.step == run.state.model_step:
        sections.append(drift_in_words(run.state.drift))
    if "license" in header:
        sections.append(f"The base model's licence is `{header['license']}`.")
    shown_recipe = public_recipe(run.state.identity.recipe.updated("optimizer", learning_rate=run.state.peak_rate))
    sections += [
        "## Use",
        *_usage(run, export, code, model),
        *_scores(export, merge.runs if merge else [run]),
        "## Recipe",
        f"Keys that are not listed have their defaults, and `{MASK}` stands for a value that is not published.",
        f"```yaml\n{yaml.safe_dump(shown_recipe, sort_keys=False, allow_unicode=True, width=120)}```",
    ]
    card = "\n\n".join(sections) + "\n"
    return card if merge else with_evaluation(card, run)


def _data_of(run: SavedRun) -> str:
    return ", ".join(f"`{public_name(source.path)}`" for _, source in run.recipe.data.sources("train"))


def _merge_in_words(merge: Merge) -> str:
    parts = [f"{_data_of(run)} at weight {weight:g}" for run, weight in zip(merge.runs, merge.weights, strict=True)]
    method = merge.method if merge.method == Method.LINEAR else f"{merge.method}, at density {merge.density:g}"
    return (
        f"This model merges {len(parts)} adapters ({method}), that one first. They were trained on {'; '.join(parts)}."
    )


def _scores(export: Exported, runs: Sequence[SavedRun]) -> Iterator[str]:
    """Yields the paragraphs that compare a quantised or merged export with its runs."""
    if export["scores"]:
        yield "## This export beside its run"
    for scores in export["scores"]:
        run = next(run for run in runs if run.name == scores["run"])
        shown = public_metrics(run.recipe)
        metrics = {name: sides for name, sides in scores["metrics"].items() if name in shown}
        rows = [f"| {name} | {_cell(sides['run'])} | {_cell(sides['export'])} |" for name, sides in metrics.items()]
        yield f"On {scores['rows']:,} evaluation rows of the run on {_data_of(run)}, with 95% intervals."
        yield "\n".join(["| Metric | Run | Export |", "|---|---|---|", *rows])


def _usage(run: SavedRun, export: Exported, code: str | None, model: ModelInfo) -> Iterator[str]:
    """Yields the paragraphs that say how to serve, load and prompt the export."""
    if export["serve"]:
        yield "```sh\n" + "\n".join(export["serve"]) + "\n```"
    if code:
        yield f"```python\n{code}\n```"
    if model.head and code:
        yield how_to_read(model, has_template=export["baked"] or bool(model.tokenizer.chat_template))
    if export["client_sends"]:
        yield "To prompt it as training did, a client sends:"
        yield "\n".join(f"- {need}" for need in export["client_sends"])
    elif export["baked"]:
        yield "A client sends only its text."


def _header(run: SavedRun, export: Exported) -> dict[str, Any]:
    """Returns the card's metadata for the Hub. The licence is that which the base model's card states."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["ftcli"]}
    if export["file"]:
        header["library_name"] = "gguf"
    elif export["adapter_only"]:
        header["library_name"] = "peft"
    task = run.recipe.trainer.task
    header["pipeline_tag"] = _PIPELINES.get(task, "text-generation")
    if task in PASSAGE_TASKS and not export["file"]:
        header["library_name"] = "sentence-transformers"
    name = run.state.recipe["base_model"]["name"]
    if not os.path.isabs(name):
        header["base_model"] = name
        header["base_model_relation"] = "adapter" if export["adapter_only"] else "finetune"
    with suppress(ValueError, yaml.YAMLError):
        base_card = base_file(run.recipe.base_model, CARD)
        if base_card:
            stated = metadata_load(base_card) or {}
            header |= {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}
    return header


def with_evaluation(card: str, run: SavedRun) -> str:
    """Returns the card with a last section of these weights' scores, in place of any that it had.

    The scores are those of `ftcli evaluate`, or else of training. Training's win if the other rows could not be checked
    for having been trained on.
    """
    evaluations = [
        saved
        for saved in saved_evaluations(run.folder)
        if saved.weights == run.fingerprint[WEIGHTS] and not saved.flaw and not saved.summary["against"]
    ]
    rows = training_table(run.state, History(run.recipe.trainer, run.folder.metrics()), run.step)
    if evaluations and not (rows and evaluations[0].is_unchecked):
        rows = _table(evaluations[0], public_metrics(run.recipe))
    start = card.partition(f"\n{_EVALUATION}\n")[0]
    if not rows:
        return start
    return "\n".join([start, _EVALUATION, "", *rows, ""])


def _table(saved: SavedEvaluation, shown: set[str]) -> list[str]:
    """Returns the Markdown lines that describe an evaluation and list its `shown` metrics."""
    which = "of the recipe's `data.eval`" if saved.summary.get("is_data_eval") else "from outside the recipe"
    about = f"On {saved.summary['rows']:,} rows {which}, before it was exported, with 95% intervals."
    sampling = saved.summary["sampling"]
    if sampling:
        about += f" Answers had at most {sampling['max_new_tokens']:,} tokens."
    if saved.is_unchecked:
        about += f" {UNCHECKED}"
    metrics = {name: sides for name, sides in saved.summary["metrics"].items() if name in shown}
    rows = [f"| {name} | {_cell(sides['base'])} | {_cell(sides['tuned'])} |" for name, sides in metrics.items()]
    return [about, "", "| Metric | Base | Tuned |", "|---|---|---|", *rows]


def _cell(interval: Interval) -> str:
    return "{value:.4g} ({low:.4g} to {high:.4g})".format(**interval)
