"""Builds what scores a model's answers: its questions, and the metrics that are named or that suit the data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftcli.build.agent import build_agent
from ftcli.build.data import Prepared
from ftcli.build.tokenizer import merger_for
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split, build_splits
from ftcli.data.cache.tokenising import Tokeniser
from ftcli.data.encode.merging import Merger
from ftcli.data.example import Example
from ftcli.data.labels import labels_among
from ftcli.data.stream_state import seen_in_stream
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.generation.rollout import Rollouts
from ftcli.generation.types import SamplingParams
from ftcli.metrics.choices import Choices, build_choices
from ftcli.metrics.judge import JudgeClient
from ftcli.metrics.labels import are_classes, labels_of
from ftcli.metrics.questions import Question, QuestionMaker, answer_room, with_references
from ftcli.metrics.task import TaskEvaluator
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.data import Data, Overflow, Task, TrainOn
from ftcli.recipe.evaluation import FAMILIES, FAMILY_OF, BuiltIn, Evaluation, Function, GeneralLoss, metric_name
from ftcli.recipe.flags import sampling_of
from ftcli.recipe.rewards import Judge
from ftcli.recipe.sampling import Sampling
from ftcli.rewards.functions import as_json
from ftcli.rewards.pool import RewardPool
from ftcli.rewards.tool_health import ToolHealth

_WINDOW = 512  # tokens of general text
_MOSTLY = 0.9  # of the right answers, for the task to be one of JSON


@dataclass(frozen=True)
class Answers:
    """What is known of the right answers in the data as a whole, with the training rows."""

    labels: Sequence[str]  # see `labels_of`
    rows: int


def sample_of(rows: Split, limit: int | None, by_prompt: bool = False) -> Split:
    """Returns a fixed sample, since rows are often sorted: of `limit` rows, or of all the rows of `limit` prompts."""
    if not limit or limit >= len(rows):
        return rows
    units = rows.column("prompt") if by_prompt else np.arange(len(rows.used))
    chosen = np.random.RandomState(0).permutation(np.unique(units[rows.used]))[:limit]
    return rows.only("eval", rows.used & np.isin(units, chosen))


def sample_for(
    prepared: Prepared, rows: Split, limit: int | None, options: Evaluation, answers: Answers, room: int
) -> Split:
    """Samples the unit that will be scored. A sample of rows would favour the prompts that have many references."""
    sample = sample_of(rows, limit)
    task = prepared.recipe.trainer.task
    has_repeats = len(np.unique(rows.column("prompt")[rows.used])) < len(rows)
    if sample is rows or not has_repeats or task in (Task.PROMPTS, Task.REWARDED):
        return sample
    questions = build_questions(prepared, sample, options, room, lambda text: None)
    return sample_of(rows, limit, by_prompt=is_scored_by_prompt(options, questions, answers))


def build_questions(
    prepared: Prepared, rows: Split, options: Evaluation, room: int, warn: Callable[[str], None]
) -> list[Question]:
    """Returns a question for each of `rows`, which are some of the evaluation rows."""
    task = prepared.recipe.trainer.task
    if task == Task.SCORED_PAIRS:
        return []
    maker = QuestionMaker(prepared.merger, task, room, options.turns)
    questions = maker.questions(rows)
    if maker.cut:
        warn(f"{maker.cut:,} rows are not generated for, because the length limit cuts their answers")
    return questions


def is_scored_by_prompt(options: Evaluation, questions: Sequence[Question], answers: Answers) -> bool:
    """Returns whether rows with the same prompt are one item, with several references. Only free text is scored so.

    A label, a JSON value or a call is right or wrong for its row, whatever another row with that prompt wants.
    """
    named = {FAMILY_OF.get(metric.type, metric.type) for metric in options.metrics}
    is_free_text = bool(questions) and _suited_families(options, questions, answers)["bleu"]
    return is_free_text and named.isdisjoint(("labels", "json", "tools"))


def _suited_families(options: Evaluation, questions: Sequence[Question], answers: Answers) -> dict[str, bool]:
    rights = [right for question in questions for right in question.references]
    in_json = sum(as_json(right.output) is not None for right in rights)
    has_calls = any(right.calls for right in rights)
    is_json = bool(rights) and in_json >= _MOSTLY * len(rights) and not has_calls
    is_classes = bool(options.choices) or (are_classes(answers.labels, answers.rows) and not (has_calls or is_json))
    return {
        "text": True,
        "bleu": not (is_classes or is_json or has_calls),
        "labels": is_classes,
        "calibration": bool(options.choices),
        "json": is_json,
        "tools": has_calls,
    }


def choose_families(options: Evaluation, questions: Sequence[Question], answers: Answers) -> list[str]:
    """Returns the families of built-in metrics. It raises if one that is named cannot be scored on these rows."""
    has_rights = any(question.references for question in questions)
    suited = _suited_families(options, questions, answers)
    needs = {
        "labels": (answers.labels or options.choices, "answers that are a set of labels"),
        "calibration": (options.choices, "choices, such as --choices auto"),
        "json": (questions, "prompts to answer"),
        "tools": (suited["tools"], "tool calls among the answers; with --turns all, every turn counts"),
    }
    named = [metric.type for metric in options.metrics if isinstance(metric, BuiltIn)]
    chosen = {family for family in FAMILIES if "auto" in named and has_rights and suited[family]}
    for name in (name for name in named if name != "auto"):
        chosen.add(family := FAMILY_OF.get(name, name))
        is_possible, needed = needs.get(family, (True, ""))
        if not is_possible or not (has_rights or family == "json"):
            cause = f"The metric {name} needs {'rows with right answers' if is_possible else needed}."
            raise InputError(f"{cause}\n  Name other metrics, or auto.")
    return [family for family in FAMILIES if family in chosen]


def choose_sampling(
    prepared: Prepared, options: Evaluation, questions: Sequence[Question], flags: Mapping[str, float | None]
) -> Sampling:
    """Rewards are for samples that are drawn as in training. Otherwise greedy, with room for twice any right answer."""
    if any(value is not None for value in flags.values()) and (options.choices or not questions):
        raise InputError("Nothing is generated for these rows.\n  Leave the sampling flags out.")
    trainer = prepared.recipe.trainer
    sizes = [2 * right.tokens for question in questions for right in question.references]
    usual = Sampling(max_new_tokens=max([trainer.longest_sample or 16, *sizes]), temperature=0)
    if trainer.task == Task.REWARDED and trainer.sampling_options:
        usual = trainer.sampling_options
    return sampling_of(sampling_of(usual, {"max_new_tokens": options.max_new_tokens}), flags)


@dataclass(frozen=True)
class EvaluatorBuilder:
    """Builds the TaskEvaluator for one run's model."""

    prepared: Prepared
    options: Evaluation
    answers: Answers
    ranks: Ranks
    observer: Observer
    closing: ExitStack

    def evaluator(
        self, questions: list[Question], families: list[str], sampling: Sampling, stop_ids: Sequence[int]
    ) -> TaskEvaluator:
        """It loads the user's functions and asks the judge once, so that a fault in either shows now."""
        prepared = self.prepared
        options = self.options
        merger = prepared.merger
        config = prepared.base.text_config
        if not questions and (options.choices or any(isinstance(one, Function | Judge) for one in options.metrics)):
            raise InputError("These rows have no prompts to answer.\n  Leave out choices, and the metrics of answers.")

        settings = SamplingParams(sampling, stop_ids, config.vocab_size)
        seed = prepared.recipe.trainer.seed
        replies = merger.renderer.replies
        agent = build_agent(prepared.recipe, merger, prepared.tools, self.closing, ToolHealth(self.observer.warn))
        if agent and options.choices:
            raise InputError("choices: an agent's answers come from its rollouts.\n  Leave them out.")
        rollouts = Rollouts(settings, context_length(config), seed, merger.tokens, replies, agent)
        choices, labels = _choices_and_labels(options, self.answers.labels, merger, self.observer.warn)
        scorers = self._functions(), self._judge(), self._general_text()
        return TaskEvaluator(questions, rollouts, choices, families, labels, *scorers, self.observer)

    def _functions(self) -> RewardPool:
        prepared = self.prepared
        named = {metric_name(one): one.model_dump() for one in self.options.metrics if isinstance(one, Function)}
        replies = prepared.merger.renderer.replies
        pool = RewardPool(named, prepared.rate.total, prepared.steps_per_epoch, replies, noun="metric")
        self.ranks.from_first(self.closing.enter_context(pool).load)
        return pool

    def _judge(self) -> JudgeClient | None:
        for metric in self.options.metrics:
            if isinstance(metric, Judge):
                self.ranks.from_first((judge := JudgeClient(metric, self.observer.warn)).check)
                return judge
        return None

    def _general_text(self) -> Sequence[Example]:
        if not (metric := next((one for one in self.options.metrics if isinstance(one, GeneralLoss)), None)):
            return ()
        prepared = self.prepared
        if prepared.base.scalar:
            raise InputError("general_loss: a reward model predicts no text.\n  Leave it out.")
        plain = {
            "global_max_sequence_length": min(_WINDOW, context_length(prepared.base.text_config) or _WINDOW),
            "overflow": Overflow.TRUNCATE,
            "train_on": TrainOn.ANSWERS,
            "special_tokens": "text",
        }
        merger = merger_for(prepared.recipe.preprocessing.model_copy(update=plain), prepared.base, Task.ANSWERS)
        rows, _ = build_splits(Data(train=metric.data), Tokeniser(merger, Task.ANSWERS, False, self.observer))
        return sample_of(rows, metric.windows)


def _choices_and_labels(
    options: Evaluation, known: Sequence[str], merger: Merger, warn: Callable[[str], None]
) -> tuple[Choices | None, frozenset[str]]:
    """Returns any choices, and the answers that count as labels. `known` are the labels of the data."""
    choices = build_choices(options.choices, known, merger, warn) if options.choices else None
    return choices, frozenset(label.strip() for label in (*known, *(choices.answers if choices else ())))


def with_streamed_labels(task: TaskEvaluator, prepared: Prepared, data_state: dict[str, Any]) -> TaskEvaluator:
    """Returns the evaluator with the labels that a stream has shown so far, which its sample may lack."""
    if not data_state or not task.questions or not (sampled := labels_of(prepared.splits)):
        return task
    known = labels_among([*sampled, *(seen_in_stream(data_state).labels or ())]) or sampled
    choices, labels = _choices_and_labels(prepared.recipe.evaluation, known, prepared.merger, lambda text: None)
    return replace(task, choices=choices, labels=labels)


def build_training_evaluator(
    prepared: Prepared, ranks: Ranks, observer: Observer, closing: ExitStack
) -> TaskEvaluator | None:
    """For the metrics that the recipe asks for during training, if there are any."""
    recipe = prepared.recipe
    options = recipe.evaluation_in_training()
    if not options.metrics or prepared.eval is None:
        return None
    answers = Answers(labels_of(prepared.splits), sum(map(len, prepared.splits)))
    if prepared.train.is_sample:
        streamed = prepared.rate.total // recipe.trainer.updates_per_batch * recipe.trainer.batch_size
        answers = replace(answers, rows=max(answers.rows, streamed))
    questions = []
    if not all(isinstance(metric, GeneralLoss) for metric in options.metrics):
        room = answer_room(recipe.trainer, prepared.merger.cap, findings.long_answer(prepared.train))
        rows = sample_for(prepared, prepared.eval, options.limit, options, answers, room)
        questions = build_questions(prepared, rows, options, room, observer.warn)
    else:
        options = options.model_copy(update={"choices": None})
    families = choose_families(options, questions, answers)
    if is_scored_by_prompt(options, questions, answers):
        questions = with_references(questions)
    sampling = choose_sampling(prepared, options, questions, {})
    builder = EvaluatorBuilder(prepared, options, answers, ranks, observer, closing)
    return builder.evaluator(questions, families, sampling, [*prepared.stop_ids, *prepared.base.stop_ids])
