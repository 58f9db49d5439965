"""The model before and after training, on the same rows: by the trainer's own metrics, and by what it generates."""

import gc
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ftcli.build.trainer import Method
from ftcli.commands.evaluate.eval_set import Exam, Question
from ftcli.commands.evaluate.intervals import Tally, compare, compare_rows
from ftcli.commands.evaluate.text_metrics import likeness
from ftcli.commands.generate.answering import in_parts, rollouts_of
from ftcli.commands.generate.tables import write_rows
from ftcli.commands.trained.models import Model, alone
from ftcli.disk.manifest import writing_folder
from ftcli.disk.recognising import Kind
from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.sampling import Grpo
from ftcli.results import Comparison, Evaluation
from ftcli.runs.folder import RunFolder
from ftcli.runs.identity import Identity
from ftcli.trainers.advantages import combined
from ftcli.trainers.base import Term, Trainer
from ftcli.trainers.grpo import entry_of
from ftcli.trainers.rollouts import EVALUATION, Drawn, Rollouts
from ftcli.training.micro_batches import Passes
from ftcli.training.reference import Reference

_GROUPS = 100  # the trainer's metrics are summed over this many random groups of rows, which share forward passes
_NOT_OF_ROWS = ("kl", "sample_length", "cut_off", "entropy")  # one value for the whole evaluation
Marks = dict[str, Sequence[float | None]]


@dataclass
class _Result:
    tally: Tally | None = None
    drawn: list[Drawn] = field(default_factory=list)
    marks: Marks = field(default_factory=dict)


def evaluate(base: Model, tuned: Model, exam: Exam, output: Path | None, observer: Observer) -> Evaluation:
    """One model is in memory at a time."""
    options, sampling = tuned.recipe.trainer, exam.sampling
    if output and not exam.questions and not tuned.stored.scores:
        raise InputError("--output: nothing is generated for these rows.\n  Leave it out.")
    groups = np.array_split(np.random.RandomState(0).permutation(len(exam.rows)), min(_GROUPS, len(exam.rows)))
    reference = Reference(
        Identity.from_json(tuned.stored.state), exam.prepared.order, observer, list(map(list, groups))
    )
    with ExitStack() as closing:
        method = Method(tuned.recipe, exam.prepared, reference, alone(tuned.recipe), observer, [], closing)
        make_trainer: Callable[[Passes], Trainer] | None = None if isinstance(options, Grpo) else method.trainer()
        rollouts = rollouts_of(tuned, sampling, options.seed)
        mark = _rewards(method, options, exam) if isinstance(options, Grpo) else partial(_likeness, exam, rollouts)
        if "trainer.reference" in exam.prepared.consulted and reference.sets:
            reference.fill(method.consult("trainer.reference"))

        def sit(name: str, model: Model) -> _Result:
            gc.collect()
            result, passes = _Result(), model.load(observer)
            reference.fill(passes)  # unless it is named, the reference is the base
            if make_trainer and (term := make_trainer(passes).evaluation(EVALUATION)):
                result.tally = _tally(term, passes, groups, f"Scoring with the {name} model", observer)
            prompts = [question.prompt for question in exam.questions]
            for part in in_parts(len(prompts), f"Generating with the {name} model", observer):
                result.drawn += rollouts.draw(passes.sample, part, prompts, EVALUATION, 1)
            if tuned.stored.scores:
                chosen, rejected = passes.totals(list(exam.rows)).reshape(-1, 2).T.tolist()
                result.marks = {"chosen_score": chosen, "rejected_score": rejected}
            else:
                result.marks = mark(result.drawn) | {"stopped": [float(one.sample.stopped) for one in result.drawn]}
            return result

        results = {"base": sit("base", base), "tuned": sit("tuned", tuned)}
    summary: Evaluation = {
        "step": tuned.stored.step,
        "data": exam.name,
        "rows": len(exam.rows),
        "generated_rows": len(exam.questions),
        "sampling": sampling.model_dump() if exam.questions else None,
        "metrics": _compared(*results.values()),
        "predictions": str(output) if output else None,
    }
    tuned.stored.require_unchanged()
    return _save(summary, _predictions(tuned, exam, results), tuned.stored.folder, output)


@torch.no_grad()
def _tally(term: Term, passes: Passes, groups: Sequence[Any], what: str, observer: Observer) -> Tally:
    def sums(examples: Sequence[Any]) -> Counter[str]:
        total = Counter[str]()
        for micro, _ in passes.micro_batches(examples):
            total.update(
                {k: float(v) for k, v in term.objective.sums(passes.score, passes.packer.batch(micro)).items()}
            )
        if not np.isfinite(total["loss"]):
            raise RunError(f"The loss is not finite on {examples[0].source}, or a row near it.\n  Look at the row.")
        return total

    def report(means: dict[str, float]) -> dict[str, float]:
        return {k: v for k, v in term.objective.report(means, training=False).items() if k not in _NOT_OF_ROWS}

    grouped, totals = [[term.examples[row] for row in group] for group in groups], []
    for number, examples in enumerate(grouped):
        observer.progress(what, sum(map(len, grouped[:number])), number / len(grouped))
        totals.append(passes.fitting(partial(sums, examples), [examples]))
    observer.progress_done()
    return Tally(totals, list(map(term.objective.count, grouped)), report)


def _likeness(exam: Exam, rollouts: Rollouts, drawn: list[Drawn]) -> Marks:
    def compared(one: Drawn, question: Question) -> dict[str, float]:
        if question.right is None:
            return {}
        right = rollouts.reply(question.prompt.sequences[0].ids, question.right).judged
        return likeness(one.reply.judged, question.right if right is None else right)

    rows = [compared(*pair) for pair in zip(drawn, exam.questions, strict=True)]
    return {name: [row.get(name) for row in rows] for name in max(rows, key=len, default={})}


def _rewards(method: Method, options: Grpo, exam: Exam) -> Callable[[list[Drawn]], Marks]:
    marker = method.marker(options, method.judge(options))

    def mark(drawn: list[Drawn]) -> Marks:
        entries = [entry_of(one, exam.rows.note(one.row)) for one in drawn]
        values, names = marker(entries, exam.prepared.rate.total).values, reward_names(options.rewards)
        weighted = zip(options.rewards, names, strict=True)
        (total,) = combined([one.weight * np.array([values[name]], np.float64) for one, name in weighted]).tolist()
        each = {f"reward/{name}": values[name] for name in names if len(names) > 1}
        return {"reward": [None if np.isnan(value) else value for value in total], **each}

    return mark


def _compared(base: _Result, tuned: _Result) -> dict[str, Comparison]:
    metrics = compare(base.tally, tuned.tally) if base.tally and tuned.tally else {}
    for name in tuned.marks if tuned.drawn else ():
        metrics |= compare_rows(name, base.marks[name], tuned.marks[name])
    return metrics


def _predictions(model: Model, exam: Exam, results: dict[str, _Result]) -> list[dict[str, Any]]:
    if model.stored.scores:
        return _scores(exam, results)
    rows: list[dict[str, Any]] = []
    for index, (prompt, right, _) in enumerate(exam.questions):
        text = model.merger.tokens.decode(prompt.sequences[0].ids.tolist())
        rows.append({"source": prompt.source, "prompt": text, "reference": right})
        for side, result in results.items():
            marks = {f"{side}_{name}": values[index] for name, values in result.marks.items()}
            rows[-1] |= {side: result.drawn[index].text, **marks}
    return rows


def _scores(exam: Exam, results: dict[str, _Result]) -> list[dict[str, Any]]:
    named = {f"{side}_{name}": values for side, result in results.items() for name, values in result.marks.items()}
    return [
        {"source": pair.source} | {name: values[index] for name, values in named.items()}
        for index, pair in enumerate(exam.rows)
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
