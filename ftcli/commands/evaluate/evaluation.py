"""Compares a run's tuned model with its base, another run or a server on the same rows, and saves the result."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftcli.commands.evaluate.eval_set import EvalSet, is_data_eval
from ftcli.commands.evaluate.measuring import Measurement, build_measurers, comparable
from ftcli.commands.evaluate.served import ServedModel
from ftcli.commands.generate.tables import write_rows
from ftcli.commands.saved_run import SavedRun, open_model
from ftcli.data.images.ids import image_with
from ftcli.data.inputs import scoring_files
from ftcli.disk.fingerprint import files_fingerprint
from ftcli.disk.kinds import Fingerprint, Kind
from ftcli.disk.manifest import writing_folder
from ftcli.errors import InputError
from ftcli.generation.local import LocalGenerator
from ftcli.metrics.intervals import compare_scores
from ftcli.metrics.judge import JudgeClient
from ftcli.metrics.labels import by_class, calibration_bins
from ftcli.metrics.questions import Response
from ftcli.metrics.task import TaskEvaluator
from ftcli.observer import Observer
from ftcli.recipe import evaluation as keys
from ftcli.recipe.sampling import Sampling
from ftcli.results import Evaluation


def evaluate(
    sets: list[EvalSet],
    options: keys.Evaluation,
    flags: Mapping[str, float | None],
    output: Path | None,
    observer: Observer,
) -> Evaluation:
    """Measures the first set's run against its base model; or, if there is a second set, against that set's run."""
    eval_set, other = sets[0], sets[-1]
    stored = eval_set.model.stored
    made_from = _fingerprint(eval_set, options)
    if other is eval_set:
        against, base_model = None, open_model(stored, tuned=False)
    else:
        against, base_model = str(other.model.stored.path), other.model
    with ExitStack() as closing:
        measurers, sampling = build_measurers(sets, options, flags, closing, observer)
        task = measurers[0].task
        if output and not task.questions and not stored.scores:
            raise InputError("--output: nothing is generated for these rows.\n  Leave it out.")
        base = measurers[-1].measure(base_model, against or "the base model")
        tuned = measurers[0].measure(eval_set.model, "the tuned model")
    if against:
        base = base._replace(scores=comparable(base.scores, other, eval_set, observer.warn))
    summary = _summary(eval_set, task, sampling, base, tuned, output)
    summary["against"] = against
    if other.trained_rows != 0:
        summary["trained_rows"] = eval_set.trained_rows or other.trained_rows
    return _save(summary, _predictions(eval_set, task, {"base": base, "tuned": tuned}), stored, made_from, output)


def evaluate_server(
    served: ServedModel,
    options: keys.Evaluation,
    flags: Mapping[str, float | None],
    output: Path | None,
    observer: Observer,
) -> Evaluation:
    """Measures a run against a server, in the base model's place. A server gives no losses, so only answers count."""
    eval_set = served.eval_set
    made_from = _fingerprint(eval_set, options)
    with ExitStack() as closing:
        (measurer,), sampling = build_measurers([eval_set], options, flags, closing, observer)
        task = measurer.task
        if not task.questions:
            raise InputError("--endpoint: these rows have no prompts to answer.\n  Give others with --data.")
        answers, facts = served.answer(task.questions, sampling)
        pairs = list(zip(task.questions, answers, strict=True))
        responses = [answer for answer in answers if answer is not None]
        task = replace(task, questions=[question for question, answer in pairs if answer is not None])
        measurer.task = task
        base = measurer.of_answers(responses)
        tuned = measurer.of_answers(task.answer(LocalGenerator(measurer.load(eval_set.model)), "the tuned model"))
    summary = _summary(eval_set, task, sampling, base, tuned, output)
    summary["against"] = f"{facts['model']} at {facts['url']}"
    summary["endpoint"] = facts
    summary["refused_rows"] = [question.prompt.source for question, answer in pairs if answer is None]
    summary["same_answers"] = sum(a.output == b.output for a, b in zip(responses, tuned.responses, strict=True))
    return _save(
        summary, _predictions(eval_set, task, {"base": base, "tuned": tuned}), eval_set.model.stored, made_from, output
    )


def _summary(
    eval_set: EvalSet,
    task: TaskEvaluator,
    sampling: Sampling,
    base: Measurement,
    tuned: Measurement,
    output: Path | None,
) -> Evaluation:
    """Returns the contents of summary.json. It asks any judge first."""
    if task.judge:
        _judge_both(task, task.judge, base, tuned)
    unjudged = _pair_verdicts(base, tuned)
    summary: Evaluation = {
        "step": eval_set.model.stored.step,
        "against": None,
        "data": eval_set.name,
        "is_data_eval": is_data_eval(eval_set),
        "rows": len(eval_set.rows),
        "trained_rows": eval_set.trained_rows,
        "generated_rows": len(task.questions),
        "references": sum(len(question.references) for question in task.questions),
        "sampling": sampling.model_dump() if task.questions and not task.choices else None,
        "choices": list(task.choices.answers) if task.choices else None,
        "metrics": compare_scores(base.scores, tuned.scores, records_of(task)),
        "predictions": str(output) if output else None,
    }
    if unjudged:
        summary["unjudged_rows"] = [task.questions[index].prompt.source for index in unjudged]
    _add_details(summary, task, tuned.responses)
    return summary


def records_of(task: TaskEvaluator) -> list[tuple[int, int]]:
    """Returns each question's source and record number. Intervals treat a record's questions as one unit."""
    return [question.place[:2] for question in task.questions]


def _judge_both(task: TaskEvaluator, judge: JudgeClient, base: Measurement, tuned: Measurement) -> None:
    """Asks the judge to compare the answers, and adds each model's share of wins to its scores."""
    if any(question.prompt.image_ids for question in task.questions):
        task.observer.warn("The judge is shown the rows' text and their right answers, and not their images")
    tuned_answers = [response.output or "" for response in tuned.responses]
    base_answers = [response.output or "" for response in base.responses]
    wins = judge.wins(task.questions, tuned_answers, base_answers, show_right=True)
    tuned.scores.by_question["judge_wins"] = wins
    base.scores.by_question["judge_wins"] = [None if share is None else 1 - share for share in wins]


def _pair_verdicts(base: Measurement, tuned: Measurement) -> list[int]:
    """Drops a question's rewards from both models, if a judge gave one of the models none.

    Returns the indices of the questions that lack a judge's verdict, for a reward or for judge_wins.
    """
    unrewarded = {*base.unjudged, *tuned.unjudged}
    for means in (base.scores.by_question, tuned.scores.by_question):
        for name in means:
            if name.partition("/")[0] == "reward":
                means[name] = [None if index in unrewarded else value for index, value in enumerate(means[name])]
    wins = tuned.scores.by_question.get("judge_wins", ())
    return sorted(unrewarded | {index for index, share in enumerate(wins) if share is None})


def _add_details(summary: Evaluation, task: TaskEvaluator, responses: list[Response]) -> None:
    """Adds the tuned model's classes, calibration and count of tool calls to the summary, where those are scored."""
    if "labels" in task.families:
        summary["classes"], summary["confusions"] = by_class(list(filter(None, task.labelled(responses))))
    if "calibration" in task.families:
        summary["calibration"] = calibration_bins(task.labelled(responses), responses)
    if "tools" in task.families:
        summary["tool_call_turns"] = sum(
            any(reference.calls for reference in question.references) for question in task.questions
        )


def _predictions(eval_set: EvalSet, task: TaskEvaluator, sides: dict[str, Measurement]) -> list[dict[str, Any]]:
    """Returns the rows of predictions.jsonl: one for each question, or for each pair that a reward model scored."""
    rows: list[dict[str, Any]] = [{"source": pair.source} for pair in eval_set.rows if eval_set.model.stored.scores]
    for question in task.questions:
        references = [reference.text for reference in question.references]
        prompt = eval_set.models.merger.tokens.decode(question.prompt.sequences[0].ids.tolist())
        rows.append({"source": question.prompt.source, "prompt": prompt, "reference": next(iter(references), None)})
    for side, (scores, responses, _) in sides.items():
        columns: dict[str, Sequence[Any]] = {}
        if responses:
            columns[side] = [response.text for response in responses]
        transcripts = [response.transcript for response in responses if response.transcript]
        if transcripts:
            columns[f"{side}_messages"] = [transcript.messages for transcript in transcripts]
        columns |= {f"{side}_{name}": values for name, values in {**scores.by_question, **scores.columns}.items()}
        for name, values in columns.items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
    for row, question in zip(rows, task.questions, strict=False):
        row |= {"messages": question.messages, "references": [reference.text for reference in question.references]}
        if question.prompt.image_ids:
            row["images"] = [str(image_with(image).path) for image in question.prompt.image_ids]
    return rows


def _fingerprint(eval_set: EvalSet, options: keys.Evaluation) -> Fingerprint:
    """Returns what the scores will be made from: the weights, the rows' files and the user's code."""
    stored = eval_set.model.stored
    files = [*eval_set.files, *scoring_files(stored.recipe.model_copy(update={"evaluation": options}))]
    return stored.fingerprint | files_fingerprint(files, stored.folder.path)


def _save(
    summary: Evaluation, rows: list[dict[str, Any]], stored: SavedRun, made_from: Fingerprint, output: Path | None
) -> Evaluation:
    """Writes the predictions to `output`, or else everything under a new number in the run."""
    folder = stored.folder
    stored.require_unchanged()
    if output:
        write_rows(output, rows, list({name: None for row in rows for name in row}))
        return summary
    with folder.writing():
        home = folder.new_evaluation()
        if rows:
            summary["predictions"] = str(home / "predictions.jsonl")
        with writing_folder(home, Kind.EVALUATION, made_from=made_from) as partial_home:
            write_rows(partial_home / "predictions.jsonl", rows, [])
            (partial_home / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return summary
