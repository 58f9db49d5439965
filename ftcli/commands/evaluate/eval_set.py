"""The rows that a run is evaluated on, and those of them that are answered by generating."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ftcli.build.data import Prepared, prepare
from ftcli.commands.trained import Model
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.sources.reading import find
from ftcli.errors import InputError, listing
from ftcli.observer import Observer
from ftcli.recipe.data import HeldOut, Source, Task, TrainOn
from ftcli.recipe.flags import sampling_of
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Sampling
from ftcli.trainers.rollouts import prompt_of


class Question(NamedTuple):
    """A prompt to generate for, with the row's own answer if it has one."""

    prompt: Example
    right: str | None
    size: int  # of the right answer, in tokens


@dataclass(frozen=True)
class EvalSet:
    """The rows that both models are scored on, and the prompts that they answer."""

    prepared: Prepared  # with nothing to train on
    rows: Split
    questions: list[Question]
    sampling: Sampling

    @property
    def name(self) -> str:
        names = listing([share.origin.name for share in self.rows.shares])
        return f"{names} (held out)" if isinstance(self.prepared.recipe.data.eval, HeldOut) else names


def build_eval_set(
    model: Model, data: Source | None, limit: int | None, flags: Mapping[str, float | None], observer: Observer
) -> EvalSet:
    """From `data` or the run's data.eval. It warns of rows that have changed or were trained on."""
    if limit is not None and limit < 1:
        raise InputError("--limit: there would be no rows.\n  Write 1 or more.")
    state = model.stored.state
    data = data and model.stored.completed(data)
    model.stored.check_frozen_models_and_rewards(observer.warn)
    recipe, has_training = _with_data(model.recipe, data, observer)
    rows = _some(prepared := prepare(recipe, observer), limit)
    for key, origin in prepared.origins.items() if data is None else ():
        if has_training and origin.fingerprint != state.fingerprints[key]:
            cause = f"{origin.name} has changed since training, so other rows would now be held out."
            raise InputError(f"{cause}\n  Restore it, or give rows that were not trained on with --data.")
        if key.startswith("data.eval") and origin.fingerprint != state.fingerprints[key]:
            observer.warn(f"{origin.name} has changed since training")
    if not (data or has_training) and (known := state.data.get("eval", {})).get("also_trained"):
        observer.warn("{also_trained:,} of {used:,} rows were trained on".format(**known))
    systems = {text for share in rows.shares for text in share.origin.store.summary.systems}
    if len(usual := state.systems) == 1 and systems - set(usual):
        observer.warn("These rows do not all have the system message that training had")
    for warning in findings.losses(rows):
        observer.warn(warning)
    if has_training and len(shared := findings.shared(rows, prepared.train)):
        observer.warn(f"{len(shared):,} of {len(rows):,} rows were trained on ({shared.shown(rows, prepared.train)})")
    asked = rows
    if recipe.preprocessing.train_on == TrainOn.EVERYTHING and prepared.has_chats:  # no weight marks the answer
        asked = _some(prepare(recipe.updated("preprocessing", train_on=TrainOn.ANSWERS), observer), limit)
    nothing = prepared.train.only("train", np.zeros_like(prepared.train.used))
    questions = [] if model.stored.scores else _questions(asked, model, observer)
    if not questions and any(value is not None for value in flags.values()):
        raise InputError("Nothing is generated for these rows.\n  Leave the sampling flags out.")
    sampling = sampling_of(_usual_sampling(recipe, questions), flags)
    return EvalSet(replace(prepared, train=nothing, eval=rows), rows, questions, sampling)


def _usual_sampling(recipe: Recipe, questions: list[Question]) -> Sampling:
    """Rewards are for samples that are drawn as in training. Otherwise greedy, with room for twice any right answer."""
    options = recipe.trainer
    if options.reward_specs and options.sampling_options:
        return options.sampling_options
    least = options.longest_sample or 16
    return Sampling(max_new_tokens=max([least, *(2 * one.size for one in questions)]), temperature=0)


def _with_data(recipe: Recipe, data: Source | None, observer: Observer) -> tuple[Recipe, bool]:
    """And whether it has the training data, which is needed to hold rows out again or to see if `data` overlaps it."""
    if recipe.trainer.expert_mixing:
        recipe = recipe.updated("trainer", chord=None)
    if data is None and recipe.data.eval is None:
        raise InputError("This run has no data.eval.\n  Give rows that it was not trained on, with --data.")
    recipe = recipe.updated("data", eval=data or recipe.data.eval)
    trained = [source for _, source in recipe.data.sources("train")]
    is_here = all(
        not one.is_local or os.path.exists(one.path) or glob.glob(one.path, recursive=True) for one in trained
    )
    if isinstance(recipe.data.eval, HeldOut) or (data and is_here):
        return recipe, True
    if data:
        observer.warn("The training data is not here, so whether these rows were trained on is not checked")
    _, first = next(recipe.data.sources("eval"))
    split = first.split or find(recipe.data.completed(first), evaluation=True).split
    return recipe.updated("data", train=first.model_copy(update={"split": split})), False  # it only fills the place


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
    task = model.recipe.trainer.task
    questions = []
    cut = 0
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
                right = model.merger.tokens.decode_after(int(prompt[-1]), answer)
                questions.append(Question(asked, right, len(answer)))
    if cut:
        observer.warn(f"{cut:,} rows are not generated for, because the length limit cuts their answers")
    return questions
