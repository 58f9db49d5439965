"""Compares classifiers, rerankers or embedding models on the same rows, and saves the result."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from ftcli.build.heads import build_assess
from ftcli.build.labels import class_loss, require_texts_as_trained, unknown_label_warnings
from ftcli.commands.evaluate.eval_set import EvalSet
from ftcli.commands.evaluate.evaluation import BASE, Answered, by_model, column_names, fingerprint, of_rows
from ftcli.commands.evaluate.measuring import comparable
from ftcli.commands.evaluate.saving import save
from ftcli.commands.model_source import Model, alone, open_model
from ftcli.commands.saved_run import SavedRun
from ftcli.metrics.assessment import Assessment, outputs_of
from ftcli.metrics.intervals import compare_scores
from ftcli.observer import Observer
from ftcli.recipe import evaluation as keys
from ftcli.recipe.data import Source
from ftcli.recipe.trainers import Classify, HeadOptions
from ftcli.results import Evaluation


def assess(eval_set: EvalSet, model: Model, name: str, corpus: Source | None, observer: Observer) -> Assessment:
    """Loads a model, and measures it on the set's rows. `name` is what the progress calls it."""
    options = eval_set.recipe.trainer
    assert isinstance(options, HeadOptions)
    measure = build_assess(options, eval_set.models, corpus, alone(model.recipe).device)
    gc.collect()
    assessment = measure(list(eval_set.rows), outputs_of(model.load(observer), f"Scoring with {name}", observer))
    model.stored.require_unchanged()
    return assessment


def evaluate_heads(
    sets: Sequence[EvalSet], options: keys.Evaluation, output: Path | None, observer: Observer
) -> Evaluation:
    """Measures each set's model. A run that is alone is measured against its base model."""
    first, *others = sets
    source = first.model.stored
    made_from = fingerprint(first, options)
    for eval_set in sets:
        trainer = eval_set.recipe.trainer
        if isinstance(trainer, Classify):
            require_texts_as_trained(eval_set.model.stored.trained_formats, eval_set.rows)
            for warning in unknown_label_warnings(class_loss(eval_set.models.base, trainer), eval_set.rows):
                observer.warn(warning)

    found = [assess(one, one.model, one.model.stored.name, options.corpus, observer) for one in sets]
    sides = [Answered(source.name, found[0].scores, found[0].answers)]
    for eval_set, assessment in zip(others, found[1:], strict=True):
        scores = comparable(assessment.scores, eval_set, first, observer.warn)
        sides.append(Answered(eval_set.model.stored.name, scores, assessment.answers))
    if isinstance(source, SavedRun) and not others:
        base = open_model(source, tuned=False)
        if base.base.lacks_head:
            observer.note("The base model's head is untrained, so its answers are arbitrary")
        before = assess(first, base, "the base model", options.corpus, observer)
        sides.append(Answered(BASE, before.scores, before.answers))

    items = range(len(found[0].items))
    pairs = [compare_scores(side.scores, sides[0].scores, items) for side in sides[1:]]
    summary = of_rows(sets, [side.name for side in sides])
    summary["metrics"] = pairs[0] if pairs else {}
    summary["models"] = by_model(sides, pairs or [compare_scores(sides[0].scores, sides[0].scores, items)])
    summary = cast(Evaluation, summary | found[0].details)
    rows = _predictions(found[0], dict(zip(column_names(source, len(sides)), sides, strict=True)))
    summary["predictions"] = save(summary, rows, source, made_from, output)
    return summary


def _predictions(first: Assessment, sides: dict[str, Answered]) -> list[dict[str, Any]]:
    """Returns the rows of predictions.jsonl: one for each text, or for each query."""
    rows: list[dict[str, Any]] = [dict(item) for item in first.items]
    for name, side in sorted(sides.items(), key=lambda named: named[0] != "base"):
        metrics = {**side.scores.by_question, **side.scores.columns}
        columns = {name: side.answers} | {f"{name}_{metric}": values for metric, values in metrics.items()}
        for column, values in columns.items():
            for row, value in zip(rows, values, strict=True):
                row[column] = value
    for row in rows:
        row.update(messages=[{"role": "user", "content": row["prompt"]}], references=[row["reference"]])
    return rows
