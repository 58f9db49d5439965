"""The model before and after training, on the same rows: by the trainer's own metrics, and by what it generates."""

import gc
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.build.trainer import TrainerBuilder
from ftcli.commands.evaluate.eval_set import EvalSet, Question
from ftcli.commands.evaluate.metrics import Tally, compare, compare_rows, text_metrics
from ftcli.commands.generate.answering import in_parts, rollouts_of
from ftcli.commands.generate.tables import write_rows
from ftcli.commands.trained import Model, alone
from ftcli.disk.manifest import writing_folder
from ftcli.disk.recognising import Kind
from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.recipe.rewards import reward_names
from ftcli.results import Comparison, Evaluation
from ftcli.runs.folder import RunFolder
from ftcli.trainers.base import Term
from ftcli.trainers.grpo import combined, entry_of
from ftcli.trainers.rollouts import EVALUATION, Drawn, Rollouts
from ftcli.training.micro_batches import MicroBatchRunner
from ftcli.training.reference import Reference
from ftcli.training.terms import evaluate_term

_GROUPS = 100  # the trainer's metrics are summed over this many random groups of rows, which share forward passes
_NOT_OF_ROWS = ("kl", "sample_length", "cut_off", "entropy")  # one value for the whole evaluation
RowMetrics = dict[str, Sequence[float | None]]


@dataclass
class _Result:
    tally: Tally | None = None
    drawn: list[Drawn] = field(default_factory=list)
    metrics_by_row: RowMetrics = field(default_factory=dict)


def evaluate(base: Model, tuned: Model, eval_set: EvalSet, output: Path | None, observer: Observer) -> Evaluation:
    """One model is in memory at a time."""
    options = tuned.recipe.trainer
    sampling = eval_set.sampling
    if output and not eval_set.questions and not tuned.stored.scores:
        raise InputError("--output: nothing is generated for these rows.\n  Leave it out.")
    groups = np.array_split(np.random.RandomState(0).permutation(len(eval_set.rows)), min(_GROUPS, len(eval_set.rows)))
    reference = Reference(tuned.stored.state.identity, eval_set.prepared.order, observer, list(map(list, groups)))
    with ExitStack() as closing:
        builder = TrainerBuilder(tuned.recipe, eval_set.prepared, reference, alone(tuned.recipe), observer, [], closing)
        make_trainer = None if options.reward_specs else builder.trainer()  # rewards take the place of its loss
        rollouts = rollouts_of(tuned, sampling, options.seed)
        measure = _rewards(builder, eval_set) if options.reward_specs else partial(_text_metrics, eval_set, rollouts)
        if "trainer.reference" in eval_set.prepared.frozen_models and reference.sets:
            reference.fill(builder.load_frozen("trainer.reference"))

        def run_model(name: str, model: Model) -> _Result:
            gc.collect()
            result = _Result()
            runner = model.load(observer, builder.teacher)
            reference.fill(runner)  # unless it is named, the reference is the base
            if make_trainer and (term := make_trainer(runner).evaluation(EVALUATION)):
                result.tally = _tally(term, runner, groups, f"Scoring with the {name} model", observer)
            prompts = [question.prompt for question in eval_set.questions]
            for part in in_parts(len(prompts), f"Generating with the {name} model", observer, runner):
                result.drawn += rollouts.draw(runner.sample, part, prompts, EVALUATION, 1)
            if tuned.stored.scores:
                chosen, rejected = runner.totals(list(eval_set.rows)).reshape(-1, 2).T.tolist()
                result.metrics_by_row = {"chosen_score": chosen, "rejected_score": rejected}
            else:
                result.metrics_by_row = measure(result.drawn) | {
                    "stopped": [float(one.sample.stopped) for one in result.drawn]
                }
            return result

        results = {"base": run_model("base", base), "tuned": run_model("tuned", tuned)}
    summary: Evaluation = {
        "step": tuned.stored.step,
        "data": eval_set.name,
        "rows": len(eval_set.rows),
        "generated_rows": len(eval_set.questions),
        "sampling": sampling.model_dump() if eval_set.questions else None,
        "metrics": _compared(*results.values()),
        "predictions": str(output) if output else None,
    }
    tuned.stored.require_unchanged()
    return _save(summary, _predictions(tuned, eval_set, results), tuned.stored.folder, output)


def _tally(term: Term, runner: MicroBatchRunner, groups: Sequence[Any], what: str, observer: Observer) -> Tally:
    """The term's sums for each group of rows."""

    def sums(examples: Sequence[Any]) -> dict[str, float]:
        totals = evaluate_term(runner, replace(term, examples=examples))
        if totals.non_finite:
            raise RunError(f"The loss is not finite on {totals.non_finite[0]}, or a row near it.\n  Look at the row.")
        return {name: value for (_, name), value in totals.sums.items()}

    def report(means: dict[str, float]) -> dict[str, float]:
        return {k: v for k, v in term.objective.report(means, training=False).items() if k not in _NOT_OF_ROWS}

    grouped = [[term.examples[row] for row in group] for group in groups]
    totals = []
    for number, examples in enumerate(grouped):
        observer.progress(what, sum(map(len, grouped[:number])), number / len(grouped))
        totals.append(sums(examples))
    observer.progress_done()
    return Tally(totals, list(map(term.objective.count, grouped)), report)


def _text_metrics(eval_set: EvalSet, rollouts: Rollouts, drawn: list[Drawn]) -> RowMetrics:
    def compared(one: Drawn, question: Question) -> dict[str, float]:
        if question.right is None:
            return {}
        right = rollouts.reply(question.prompt.sequences[0].ids, question.right).output
        return text_metrics(one.reply.output, question.right if right is None else right)

    rows = [compared(*pair) for pair in zip(drawn, eval_set.questions, strict=True)]
    return {name: [row.get(name) for row in rows] for name in max(rows, key=len, default={})}


def _rewards(builder: TrainerBuilder, eval_set: EvalSet) -> Callable[[list[Drawn]], RowMetrics]:
    specs = builder.recipe.trainer.reward_specs
    score_rewards = builder.reward_function(builder.reward_pool())

    def measure(drawn: list[Drawn]) -> RowMetrics:
        entries = [entry_of(one, eval_set.rows.note(one.row)) for one in drawn]
        values = score_rewards(entries, eval_set.prepared.rate.total).values
        names = reward_names(specs)
        weighted = zip(specs, names, strict=True)
        (total,) = combined([one.weight * np.array([values[name]], np.float64) for one, name in weighted]).tolist()
        each = {f"reward/{name}": values[name] for name in names if len(names) > 1}
        return {"reward": [None if np.isnan(value) else value for value in total], **each}

    return measure


def _compared(base: _Result, tuned: _Result) -> dict[str, Comparison]:
    metrics = compare(base.tally, tuned.tally) if base.tally and tuned.tally else {}
    for name in tuned.metrics_by_row if tuned.drawn else ():
        metrics |= compare_rows(name, base.metrics_by_row[name], tuned.metrics_by_row[name])
    return metrics


def _predictions(model: Model, eval_set: EvalSet, results: dict[str, _Result]) -> list[dict[str, Any]]:
    if model.stored.scores:
        return _scores(eval_set, results)
    rows: list[dict[str, Any]] = []
    for index, (prompt, right, _) in enumerate(eval_set.questions):
        text = model.merger.tokens.decode(prompt.sequences[0].ids.tolist())
        rows.append({"source": prompt.source, "prompt": text, "reference": right})
        for side, result in results.items():
            metrics_by_row = {f"{side}_{name}": values[index] for name, values in result.metrics_by_row.items()}
            rows[-1] |= {side: result.drawn[index].text, **metrics_by_row}
    return rows


def _scores(eval_set: EvalSet, results: dict[str, _Result]) -> list[dict[str, Any]]:
    named = {
        f"{side}_{name}": values for side, result in results.items() for name, values in result.metrics_by_row.items()
    }
    return [
        {"source": pair.source} | {name: values[index] for name, values in named.items()}
        for index, pair in enumerate(eval_set.rows)
    ]


def _save(summary: Evaluation, rows: list[dict[str, Any]], folder: RunFolder, output: Path | None) -> Evaluation:
    """To `output`, or else under a new number in the run."""
    if output:
        write_rows(output, rows, list(rows[0]))
        return summary
    home = folder.evaluations / str(max(folder.evaluation_numbers(), default=0) + 1)
    summary["predictions"] = str(home / "predictions.jsonl") if rows else None
    with folder.writing(), writing_folder(home, Kind.EVALUATION) as partial_home:
        write_rows(partial_home / "predictions.jsonl", rows, [])
        (partial_home / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return summary
