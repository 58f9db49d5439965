"""Has the base answer the general prompts, and builds what measures and limits a run's drift from those answers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ftcli.build.config import BuildContext
from ftcli.build.drift_prompts import DriftPrompts
from ftcli.data.dataset import CachedDataset, Order
from ftcli.data.example import Example, TokenSequence
from ftcli.errors import TooLargeError
from ftcli.forward.head.top_k import TopK
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Episode, Ids, Prompt, SamplingParams
from ftcli.model.positions import context_length
from ftcli.recipe.sampling import Sampling
from ftcli.trainers.drift import DriftLimit, DriftLoss
from ftcli.trainers.teachers import ListedTokens
from ftcli.training.runner import ModelRunner
from ftcli.training.terms import evaluate_term
from ftcli.training.trainer import Term, Trainer

T = TypeVar("T")
_LIKELIEST = 64  # tokens that are kept of each of the base's distributions
_MEASURED_TOKENS = 32  # of an answer
_TRAINED_TOKENS = 64
_TRAINED_ANSWERS = 200  # at least, if the run is long enough to use them; so few prompts are answered several times
_RECORDS_FOR_AN_ANSWER = 8  # a step trains on one of the base's answers for so many of its records
_MEASUREMENTS = 20  # in a run with max_drift
_SHORTEST_INTERVAL = 5  # steps


def with_drift(
    context: BuildContext, prompts: DriftPrompts | None, trainer: Trainer, runner: ModelRunner
) -> tuple[Trainer, Callable[[], float | None]]:
    """Returns the trainer under any max_drift, and a function that measures the drift.

    Call it before a checkpoint is restored, while `runner` still holds the base.
    """
    if prompts is None:
        return trainer, lambda: None
    options = context.recipe.trainer
    steps = context.config.steps
    base = ListedTokens(vocabulary=context.models.base.text_config.vocab_size, device=runner.scorer.device)
    answer_measured = partial(_answers, context, runner, prompts.measured, _MEASURED_TOKENS)
    if not options.max_drift:
        measured = _if_it_fits(context, answer_measured)
        if measured is None:
            return trainer, lambda: None
        return trainer, partial(_if_it_fits, context, partial(drift_of, runner, base, measured))
    measure = partial(drift_of, runner, base, answer_measured())

    context.observer.note("Answering the general prompts with the base model, for trainer.max_drift")
    repeated = prompts.trained * math.ceil(_TRAINED_ANSWERS / len(prompts.trained))
    order = Order(((len(repeated), 1.0),), math.ceil(options.batch_size / _RECORDS_FOR_AN_ANSWER), options.seed)
    visited = sorted({row for step in range(min(steps, order.steps_per_epoch)) for row in order.rows_of(step + 1)})
    answers = _answers(context, runner, repeated, _TRAINED_TOKENS, visited)
    interval = max(_SHORTEST_INTERVAL, steps // _MEASUREMENTS)
    limited = DriftLimit(trainer, options.max_drift, CachedDataset(answers, order), base, measure, interval)
    return limited, measure


def _if_it_fits(context: BuildContext, work: Callable[[], T]) -> T | None:
    """Returns the work's result, or None if memory is too small. A measurement must not end a run whose rows fit."""
    try:
        return work()
    except TooLargeError as error:
        context.observer.warn(f"There is not enough memory to measure the drift from the base model: {error}")
        return None


def drift_of(runner: ModelRunner, base: ListedTokens, answers: Sequence[Example]) -> float:
    """Returns the model's present drift on the base's answers. Every rank must call it."""
    totals = evaluate_term(runner, Term(DriftLoss(base), answers))
    return max(totals.means[0, "loss"], 0.0)  # rounding can take it below zero


def _answers(
    context: BuildContext, runner: ModelRunner, prompts: list[Ids], tokens: int, rows: Sequence[int] | None = None
) -> list[Example]:
    """Returns each prompt with the model's answer, whose column `teacher` has the likeliest tokens at each place.

    Given `rows`, only those prompts are answered. The seeds are fixed, so runs of one base are measured alike.
    """
    models = context.models
    config = models.base.text_config
    longest = context_length(config) or math.inf
    examples = [Example.of_prompt(ids, f"general prompt {row + 1}") for row, ids in enumerate(prompts)]

    def answer(row: int) -> Episode[Example]:
        prompt = prompts[row]
        sample = yield Prompt(prompt, [(tokens, row)], int(min(tokens, longest - len(prompt))))
        sequence = TokenSequence.of([*prompt, *sample.ids], [0.0] * len(prompt) + [1.0] * len(sample.ids))
        return Example(examples[row].source, (sequence.having(teacher=TopK.of(sample.likeliest, _LIKELIEST)),))

    rows = range(len(prompts)) if rows is None else rows
    stop_ids = {*models.stop_ids, *models.base.stop_ids}
    params = SamplingParams(Sampling(max_new_tokens=tokens), stop_ids, config.vocab_size, likeliest=_LIKELIEST)
    wait = LocalGenerator(runner).submit([[answer(row)] for row in rows], params)
    for row, answered in zip(rows, wait(), strict=True):
        examples[row] = answered
    return examples
