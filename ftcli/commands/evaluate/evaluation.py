"""Compares a model with its base, with other models or with servers, on the same rows, and saves the result."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.commands.evaluate.eval_set import EvalSet, is_data_eval
from ftcli.commands.evaluate.measuring import Measurement, Measurer, build_measurers, comparable
from ftcli.commands.evaluate.saving import save
from ftcli.commands.evaluate.servers import ServerAnswers, ask_servers
from ftcli.commands.model_source import ModelSource, open_model
from ftcli.commands.saved_run import SavedRun
from ftcli.commands.served import ServedModel
from ftcli.data.images.ids import image_with
from ftcli.data.inputs import scoring_files
from ftcli.disk.fingerprint import files_fingerprint
from ftcli.disk.journal import Journal
from ftcli.disk.kinds import Fingerprint
from ftcli.errors import InputError
from ftcli.metrics.intervals import Scores, compare_scores
from ftcli.metrics.labels import by_class, calibration_bins, claims_of
from ftcli.metrics.questions import Response
from ftcli.metrics.task import TaskEvaluator
from ftcli.observer import Observer
from ftcli.recipe import evaluation as keys
from ftcli.recipe.sampling import Sampling
from ftcli.results import Comparison, Evaluation, ModelScores
from ftcli.rewards.transcript import as_text

BASE = "base"  # the name of a run's model from before training


class _Side(NamedTuple):
    """One of the models that are compared, with what it did."""

    name: str
    measurement: Measurement
    server: ServerAnswers | None = None


class Answered(NamedTuple):
    """A model's scores, with its answer to each item."""

    name: str
    scores: Scores
    answers: Sequence[object]


def evaluate(
    sets: list[EvalSet],
    servers: Sequence[ServedModel],
    options: keys.Evaluation,
    flags: Mapping[str, float | None],
    output: Path | None,
    journal: Journal,
    observer: Observer,
) -> Evaluation:
    """Compares the models as `compare` does, and saves the result."""
    made_from = fingerprint(sets[0], options)
    summary, rows = compare(sets, servers, options, flags, journal, observer, needs_rows=bool(output))
    summary["predictions"] = save(summary, rows, sets[0].model.stored, made_from, output)
    return summary


def compare(
    sets: list[EvalSet],
    servers: Sequence[ServedModel],
    options: keys.Evaluation,
    flags: Mapping[str, float | None],
    journal: Journal,
    observer: Observer,
    needs_rows: bool = False,
) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Measures each set's model and each server, and returns the summary and the rows of predictions.

    A run that is alone is measured against its base. If the first set is a server's, that is the first of `servers`.
    """
    eval_set = sets[0]
    source = eval_set.model.stored
    with ExitStack() as closing:
        measurers, sampling = build_measurers(sets, options, flags, closing, observer)
        if needs_rows and not measurers[0].task.questions and not source.scores:
            raise InputError("--output: nothing is generated for these rows.\n  Leave it out.")
        for measurer in measurers:
            measurer.keep_verdicts_in(journal)
        served, refused = ask_servers(servers, measurers, sampling, observer)
        sides = _measure(measurers, served)
    task = measurers[0].task
    summary = _summary(sets, task, sampling, sides)
    if servers:
        summary["refused_rows"] = refused
    names = column_names(source, len(sides))
    columns = sorted(zip(names, (side.measurement for side in sides), strict=True), key=lambda pair: pair[0] != "base")
    return summary, _predictions(eval_set, task, dict(columns))


def column_names(first: ModelSource, count: int) -> list[str]:
    """Returns what the columns of so many models' predictions begin with."""
    names = [f"model{number}" for number in range(1, count + 1)]
    if isinstance(first, SavedRun):
        names[:2] = "tuned", "base"
    return names


def of_rows(sets: Sequence[EvalSet], names: Sequence[str]) -> Evaluation:
    """Returns a result that describes the rows, and has no metrics yet. `names` are those of the models."""
    first = sets[0]
    trained_rows = first.trained_rows
    for other in sets[1:]:
        if other.trained_rows != 0:
            trained_rows = trained_rows or other.trained_rows
    return {
        "step": first.model.stored.step,
        "against": next((name for name in names[1:2] if name != BASE), None),
        "data": first.name,
        "is_data_eval": is_data_eval(first),
        "rows": len(first.rows),
        "trained_rows": trained_rows,
        "generated_rows": 0,
        "references": 0,
        "sampling": None,
        "choices": None,
        "metrics": {},
        "models": [],
        "predictions": None,
    }


def _measure(measurers: Sequence[Measurer], served: Sequence[ServerAnswers]) -> list[_Side]:
    """Returns what each model did: the first, then the other local models, and then the servers."""
    first = measurers[0]
    source = first.eval_set.model.stored
    servers = [_Side(answers.name, first.of_answers(answers.responses), answers) for answers in served]
    others = []
    for measurer in measurers[1:]:
        model = measurer.eval_set.model
        measurement = measurer.measure(model, model.stored.name)
        scores = measurement.scores
        if not source.is_served:
            scores = comparable(scores, measurer.eval_set, first.eval_set, first.observer.warn)
        others.append(_Side(model.stored.name, measurement._replace(scores=scores)))
    if source.is_served:
        return [servers[0], *others, *servers[1:]]
    if isinstance(source, SavedRun) and not (others or servers):
        others.append(_Side(BASE, first.measure(open_model(source, tuned=False), "the base model")))
    measurement = first.measure(first.eval_set.model, source.name, with_losses=bool(others) or not servers)
    return [_Side(source.name, measurement), *others, *servers]


def _summary(sets: list[EvalSet], task: TaskEvaluator, sampling: Sampling, sides: list[_Side]) -> Evaluation:
    """Returns the contents of summary.json. It asks any judge first."""
    first, *others = sides
    _judge(task, first.measurement, [other.measurement for other in others])
    unjudged = _pair_verdicts([side.measurement for side in sides])
    pairs = [_compared(first.measurement.scores, other.measurement.scores, task) for other in others]
    answered = [
        Answered(name, measurement.scores, [response.output for response in measurement.responses])
        for name, measurement, _ in sides
    ]
    summary = of_rows(sets, [side.name for side in sides])
    summary |= {
        "generated_rows": len(task.questions),
        "references": sum(len(question.references) for question in task.questions),
        "sampling": sampling.model_dump() if task.questions and not task.choices else None,
        "choices": list(task.choices.answers) if task.choices else None,
        "metrics": pairs[0] if pairs else {},
        "models": by_model(answered, pairs or [_compared(first.measurement.scores, first.measurement.scores, task)]),
    }
    for scores, side in zip(summary["models"], sides, strict=True):
        if side.server:
            scores["endpoint"] = side.server.facts
            scores["tokens"] = side.server.tokens
    if others and others[0].server:
        summary["endpoint"] = others[0].server.facts
        summary["same_answers"] = summary["models"][1]["same_answers"]
    if unjudged:
        summary["unjudged_rows"] = [task.questions[index].prompt.source for index in unjudged]
    _add_details(summary, task, first.measurement.responses)
    return summary


def _compared(first: Scores, other: Scores, task: TaskEvaluator) -> dict[str, Comparison]:
    """Compares two models by their common metrics. The first model's wins are those over this other model."""
    if "judge_wins" in other.by_question:
        first = first | Scores({"judge_wins": _opposite(other.by_question["judge_wins"])})
    return compare_scores(other, first, records_of(task))


def by_model(sides: Sequence[Answered], pairs: list[dict[str, Comparison]]) -> list[ModelScores]:
    """Returns each model's metrics, and the first model's lead over each of the others."""
    first, *others = sides
    metrics = {name: pair[name]["tuned"] for pair in pairs for name in pair}
    losses = Scores(losses=first.scores.losses)
    if losses.values().keys() - metrics.keys():  # no other model has a loss that means the same
        metrics = {name: alone["tuned"] for name, alone in compare_scores(losses, losses, ()).items()} | metrics
    if len(others) > 1:  # its wins differ with the model that it is compared with
        metrics.pop("judge_wins", None)
    models: list[ModelScores] = [{"name": first.name, "metrics": metrics}]
    for other, pair in zip(others, pairs, strict=False):
        answers = zip(first.answers, other.answers, strict=True)
        scores: ModelScores = {
            "name": other.name,
            "metrics": {name: compared["base"] for name, compared in pair.items()},
            "lead": {name: compared["change"] for name, compared in pair.items()},
            "same_answers": sum(ours == theirs for ours, theirs in answers),
        }
        models.append(scores)
    return models


def records_of(task: TaskEvaluator) -> list[tuple[int, int]]:
    """Returns each question's source and record number. Intervals treat a record's questions as one unit."""
    return [question.place[:2] for question in task.questions]


def _judge(task: TaskEvaluator, first: Measurement, others: Sequence[Measurement]) -> None:
    """Has any judge compare the first model's answers with each other model's, or else with the right answers."""
    if not task.judge:
        return
    if any(question.prompt.image_ids for question in task.questions):
        task.observer.warn("The judge is shown the rows' text and their right answers, and not their images")
    if not others:
        first.scores.by_question |= task.judged(first.responses).by_question
    first_answers = [response.output or "" for response in first.responses]
    for other in others:
        answers = [response.output or "" for response in other.responses]
        wins = task.judge.wins(task.questions, first_answers, answers, show_right=True)
        first.scores.by_question.setdefault("judge_wins", wins)
        other.scores.by_question["judge_wins"] = _opposite(wins)


def _opposite(wins: Sequence[float | None]) -> list[float | None]:
    return [None if share is None else 1 - share for share in wins]


def _pair_verdicts(measurements: Sequence[Measurement]) -> list[int]:
    """Drops a question's rewards from every model, if a judge gave one of the models none.

    Returns the indices of the questions that lack a judge's verdict, for a reward or for judge_wins.
    """
    unrewarded = {index for measurement in measurements for index in measurement.unjudged}
    unjudged = set(unrewarded)
    for measurement in measurements:
        means = measurement.scores.by_question
        for name in means:
            if name.partition("/")[0] == "reward":
                means[name] = [None if index in unrewarded else value for index, value in enumerate(means[name])]
        unjudged |= {index for index, share in enumerate(means.get("judge_wins", ())) if share is None}
    return sorted(unjudged)


def _add_details(summary: Evaluation, task: TaskEvaluator, responses: list[Response]) -> None:
    """Adds the first model's classes, calibration and count of tool calls to the summary, where those are scored."""
    if "labels" in task.families:
        summary["classes"], summary["confusions"] = by_class(list(filter(None, task.labelled(responses))))
    if "calibration" in task.families:
        summary["calibration"] = calibration_bins(claims_of(task.labelled(responses), responses))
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
        if eval_set.model.stored.is_served:  # its chat template is not known
            prompt = as_text(question.messages)
        rows.append({"source": question.prompt.source, "prompt": prompt, "reference": next(iter(references), None)})
    for side, (scores, responses, _) in sides.items():
        columns: dict[str, Sequence[Any]] = {}
        if responses:
            columns[side] = [response.text for response in responses]
        transcripts = [response.transcript for response in responses if response.transcript]
        if transcripts:
            columns[f"{side}_messages"] = [transcript.messages for transcript in transcripts]
        if any(response.fault for response in responses):
            columns[f"{side}_fault"] = [response.fault or None for response in responses]
        columns |= {f"{side}_{name}": values for name, values in {**scores.by_question, **scores.columns}.items()}
        for name, values in columns.items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
    for row, question in zip(rows, task.questions, strict=False):
        row |= {"messages": question.messages, "references": [reference.text for reference in question.references]}
        if question.prompt.image_ids:
            row["images"] = [str(image_with(image).path) for image in question.prompt.image_ids]
    return rows


def fingerprint(eval_set: EvalSet, options: keys.Evaluation) -> Fingerprint:
    """Returns what a run's scores will be made from: the weights, the rows' files and the user's code."""
    run = eval_set.model.stored
    if not isinstance(run, SavedRun):
        return {}
    files = [*eval_set.files, *scoring_files(run.recipe.model_copy(update={"evaluation": options}))]
    return run.fingerprint | files_fingerprint(files, run.folder.path)
