"""The rows that a run is evaluated on, and those of them that are answered by generating."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ftcli.data import findings
from ftcli.data.example import Example, TokenSequence
from ftcli.data.shapes import RAW_TEXT
from ftcli.data.splits import Split
from ftcli.errors import InputError, listing
from ftcli.observer import Observer
from ftcli.prepare import Prepared, prepare
from ftcli.recipe.data import Columns, HeldOut, Source, Task, TrainOn
from ftcli.recipe.flags import sampling_of
from ftcli.recipe.sampling import Gkd, Grpo, Sampling
from ftcli.recipe.schema import Recipe
from ftcli.trainers.rollouts import prompt_of
from ftcli.use.models import Model


class Question(NamedTuple):
    prompt: Example
    right: str | None
    size: int  # of the right answer, in tokens


@dataclass(frozen=True)
class Exam:
    prepared: Prepared  # with nothing to train on
    rows: Split
    questions: list[Question]
    sampling: Sampling

    @property
    def name(self) -> str:
        names = listing([share.origin.name for share in self.rows.shares])
        return f"{names} (held out)" if isinstance(self.prepared.recipe.data.eval, HeldOut) else names


def set_exam(
    model: Model, data: Source | None, limit: int | None, flags: Mapping[str, float | None], observer: Observer
) -> Exam:
    recipe = _with_data(model.recipe, data, observer)
    prepared = prepare(recipe, observer)
    rows, knows_training = _some(prepared, limit), recipe.data.train is not recipe.data.eval
    stored = model.stored.state["fingerprints"]
    for key, origin in prepared.origins.items() if data is None else ():
        if isinstance(recipe.data.eval, HeldOut) and origin.fingerprint != stored[key]:
            cause = f"{origin.name} has changed since training, so other rows would now be held out."
            raise InputError(f"{cause}\n  Restore it, or give rows that were not trained on with --data.")
        if key.startswith("data.eval") and origin.fingerprint != stored[key]:
            observer.warn(f"{origin.name} has changed since training")
    for warning in findings.losses(rows):
        observer.warn(warning)
    if knows_training and len(shared := findings.shared(rows, prepared.train)):
        observer.warn(f"{len(shared):,} of {len(rows):,} rows were trained on ({shared.shown(rows, prepared.train)})")
    asked = rows
    if recipe.preprocessing.train_on == TrainOn.EVERYTHING and prepared.has_chats:  # no weight marks the answer
        asked = _some(prepare(recipe.updated("preprocessing", train_on=TrainOn.ANSWERS), observer), limit)
    nothing = prepared.train.only("train", np.zeros_like(prepared.train.used))
    questions = [] if model.stored.scores else _questions(asked, model, observer)
    sampling = sampling_of(_usual_sampling(recipe, questions), flags)
    return Exam(replace(prepared, train=nothing, eval=rows), rows, questions, sampling)


def _usual_sampling(recipe: Recipe, questions: list[Question]) -> Sampling:
    """grpo's own. Otherwise greedy, with room for twice the longest right answer."""
    if isinstance(options := recipe.trainer, Grpo):
        return options.sampling
    least = options.sampling.max_new_tokens if isinstance(options, Gkd) else 16
    return Sampling(max_new_tokens=max([least, *(2 * one.size for one in questions)]), temperature=0)


def _with_data(recipe: Recipe, data: Source | None, observer: Observer) -> Recipe:
    """The training data is read only to hold out its rows again, or to see whether `data` overlaps it."""
    if isinstance(recipe.trainer, Grpo):
        recipe = recipe.updated("trainer", chord=None)
    if data is None and recipe.data.eval is None:
        raise InputError("This run has no data.eval.\n  Give rows that it was not trained on, with --data.")
    trained = [source for key, source in recipe.data.sources() if key.startswith("data.train")]
    if data is None:
        return recipe if isinstance(recipe.data.eval, HeldOut) else recipe.updated("data", train=recipe.data.eval)
    if not any(getattr(data, name) for name in Columns.model_fields):
        data = data.model_copy(update=trained[0].model_dump(include=set(Columns.model_fields)))
    if all(not source.is_local or "*" in source.path or os.path.exists(source.path) for source in trained):
        return recipe.updated("data", eval=data)
    observer.warn("The training data is not here, so whether these rows were trained on is not checked")
    return recipe.updated("data", train=data, eval=data)


def _some(prepared: Prepared, limit: int | None) -> Split:
    """Rows are often sorted, so a limit takes a fixed sample."""
    rows = prepared.eval
    assert rows is not None
    if not limit or limit >= len(rows):
        return rows
    chosen = np.zeros_like(rows.used)
    chosen[np.random.RandomState(0).permutation(np.flatnonzero(rows.used))[:limit]] = True
    return rows.only("eval", chosen)


def _questions(rows: Split, model: Model, observer: Observer) -> list[Question]:
    """The last answer of a chat, the chosen one of a pair, or a good one. Raw text has none."""
    task, questions, cut = model.recipe.trainer.task, [], 0
    for part in (part for part in rows.by_source() if RAW_TEXT not in part.shares[0].origin.store.summary.shapes):
        for index, example in enumerate(part):
            sequence = example.sequences[0 if task == Task.PAIRS else -1]
            prompt = prompt_of(Example("", (sequence,)))
            asked = Example(example.source, (TokenSequence(prompt, np.zeros(len(prompt), np.float32)),))
            if task in (Task.PROMPTS, Task.REWARDED):
                questions.append(Question(asked, part.note(index)["answer"], 0))
            elif sequence.ids[-1] not in model.stop_ids:
                cut += 1
            elif task != Task.LABELLED or sequence.columns["rating"]:
                answer = sequence.ids[len(prompt) : -1].tolist()
                questions.append(Question(asked, model.merger.tokens.decode_after(prompt, answer), len(answer)))
    if cut:
        observer.warn(f"{cut:,} rows are not generated for, because the length limit cuts their answers")
    return questions
