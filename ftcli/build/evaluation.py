"""Builds what scores a model's answers: its questions, and the metrics that are named or that suit the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ftcli.build.agent import build_agent
from ftcli.build.config import BuildContext
from ftcli.build.data import DataSummary
from ftcli.build.tokenizer import merger_for
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split, build_splits
from ftcli.data.cache.tokenising import Tokeniser
from ftcli.data.dataset import Dataset
from ftcli.data.encode.merging import Merger
from ftcli.data.example import Example
from ftcli.data.labels import are_classes, labels_among
from ftcli.data.stream_state import seen_in_stream
from ftcli.errors import InputError
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import Rollouts
from ftcli.generation.turns import TurnReader
from ftcli.generation.types import SamplingParams
from ftcli.metrics.choices import Choices, build_choices
from ftcli.metrics.judge import JudgeClient
from ftcli.metrics.labels import labels_of
from ftcli.metrics.questions import Question, QuestionMaker, answer_room, with_references
from ftcli.metrics.task import TaskEvaluator
from ftcli.model.positions import context_length
from ftcli.recipe.compatibility import CHOICES, require_compatible
from ftcli.recipe.data import HEAD_TASKS, PASSAGE_TASKS, Data, Overflow, Task, TrainOn
from ftcli.recipe.evaluation import FAMILIES, FAMILY_OF, BuiltIn, Evaluation, Function, GeneralLoss, metric_name
from ftcli.recipe.flags import sampling_of
from ftcli.recipe.rewards import Judge
from ftcli.recipe.sampling import Sampling
from ftcli.recipe.trainers import Common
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


def sample_for(maker: QuestionMaker, rows: Split, limit: int | None, options: Evaluation, answers: Answers) -> Split:
    """Returns a fixed sample of `limit` of the units that will be scored, which are rows or else prompts.

    Where a prompt's rows are its references, a sample of rows would favour the prompts that have many.
    """
    if maker.task in HEAD_TASKS:
        return sample_of(rows, limit, by_prompt=maker.task in PASSAGE_TASKS)
    sample = sample_of(rows, limit)
    has_repeats = len(np.unique(rows.used_column("prompt"))) < len(rows)
    if sample is rows or not has_repeats or maker.task in (Task.PROMPTS, Task.REWARDED):
        return sample
    questions = build_questions(maker, sample, lambda text: None)
    return sample_of(rows, limit, by_prompt=is_scored_by_prompt(options, questions, answers))


def build_questions(maker: QuestionMaker, rows: Split, warn: Callable[[str], None]) -> list[Question]:
    """Returns a question for each of `rows`, which are some of the evaluation rows."""
    if maker.task == Task.SCORED_PAIRS:
        return []
    maker = replace(maker)  # a copy, since it counts the rows that it leaves out
    questions = maker.questions(rows)
    if maker.cut:
        warn(f"{maker.cut:,} rows get no generated answer, because the length limit cuts their reference answers")
    return questions


def is_scored_by_prompt(options: Evaluation, questions: Sequence[Question], answers: Answers) -> bool:
    """Returns whether rows with the same prompt are one item, with several references. Only free text is scored so.

    A label, a JSON value or a call is right or wrong for its row, whatever another row with that prompt wants.
    """
    named = {FAMILY_OF.get(metric.type, metric.type) for metric in options.metrics}
    is_free_text = bool(questions) and _suited_families(options, questions, answers)["bleu"]
    return is_free_text and named.isdisjoint(("labels", "json", "tools"))


def _suited_families(options: Evaluation, questions: Sequence[Question], answers: Answers) -> dict[str, bool]:
    """Returns whether each family of built-in metrics suits the reference answers."""
    references = [reference for question in questions for reference in question.references]
    in_json = sum(as_json(reference.output) is not None for reference in references)
    has_calls = any(reference.calls for reference in references)
    is_json = bool(references) and in_json >= _MOSTLY * len(references) and not has_calls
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
    has_references = any(question.references for question in questions)
    suited = _suited_families(options, questions, answers)
    needs = {
        "labels": (answers.labels or options.choices, "answers that are a set of labels"),
        "calibration": (options.choices, "choices, such as --choices auto"),
        "json": (questions, "prompts to answer"),
        "tools": (suited["tools"], "tool calls among the answers; with --turns all, every turn counts"),
    }
    named = [metric.type for metric in options.metrics if isinstance(metric, BuiltIn)]
    chosen = {family for family in FAMILIES if "auto" in named and has_references and suited[family]}
    for name in named:
        if name == "auto":
            continue
        family = FAMILY_OF.get(name, name)
        chosen.add(family)
        is_possible, needed = needs.get(family, (True, ""))
        if is_possible and not has_references and family != "json":
            is_possible, needed = False, "rows with right answers"
        if not is_possible:
            raise InputError(f"The metric {name} needs {needed}.\n  Name other metrics, or auto.")
    return [family for family in FAMILIES if family in chosen]


def choose_sampling(
    trainer: Common, options: Evaluation, questions: Sequence[Question], flags: Mapping[str, float | None]
) -> Sampling:
    """Returns how answers are sampled: as the flags and `options` say, and otherwise by default.

    A run with rewards samples as it did in training. Any other is greedy, with twice the longest reference's tokens.
    """
    if any(value is not None for value in flags.values()) and (options.choices or not questions):
        raise InputError("Nothing is generated for these rows.\n  Leave the sampling flags out.")
    sizes = [2 * reference.tokens for question in questions for reference in question.references]
    usual = Sampling(max_new_tokens=max([trainer.longest_sample or 16, *sizes]), temperature=0)
    if trainer.task == Task.REWARDED and trainer.sampling_options:
        usual = trainer.sampling_options
    return sampling_of(sampling_of(usual, {"max_new_tokens": options.max_new_tokens}), flags)


def build_evaluator(
    context: BuildContext,
    options: Evaluation,
    known_labels: Sequence[str],
    questions: list[Question],
    families: list[str],
    sampling: Sampling,
    stop_ids: Sequence[int],
) -> TaskEvaluator:
    """Returns what has a model answer the questions, and scores its answers.

    It loads the user's functions and asks the judge once, so that a fault in either shows now.
    """
    models, observer = context.models, context.observer
    merger = models.merger
    config = models.base.text_config
    if not questions and (options.choices or any(isinstance(metric, Function | Judge) for metric in options.metrics)):
        raise InputError(
            "These rows have no prompts to answer.\n  Leave out choices, and any metric that needs generated answers."
        )

    agent = build_agent(context.recipe, merger, models.tools, context.closing, ToolHealth(observer.warn))
    if options.choices:
        require_compatible(context.recipe, CHOICES)
    params = SamplingParams(sampling, stop_ids, config.vocab_size)
    seed = context.recipe.trainer.seed
    rollouts = Rollouts(params, context_length(config), seed, TurnReader.of(merger), agent)
    choices, labels = _choices_and_labels(options, known_labels, merger, observer.warn)
    functions = _load_functions(context, options)
    judge = _connect_judge(context, options)
    general_text = _general_text(context, options)
    return TaskEvaluator(questions, rollouts, choices, families, labels, functions, judge, general_text, observer)


def _load_functions(context: BuildContext, options: Evaluation) -> RewardPool:
    named = {metric_name(metric): metric.model_dump() for metric in options.metrics if isinstance(metric, Function)}
    replies = context.models.merger.renderer.replies
    pool = RewardPool(named, context.config.steps, context.config.steps_per_epoch, replies, noun="metric")
    context.ranks.from_first(context.closing.enter_context(pool).load)
    return pool


def _connect_judge(context: BuildContext, options: Evaluation) -> JudgeClient | None:
    for metric in options.metrics:
        if isinstance(metric, Judge):
            judge = JudgeClient(metric, context.observer.warn)
            context.ranks.from_first(judge.check)
            return judge
    return None


def _general_text(context: BuildContext, options: Evaluation) -> Sequence[Example]:
    """Returns the windows of text that general_loss scores, or none if that metric is not named."""
    metric = next((metric for metric in options.metrics if isinstance(metric, GeneralLoss)), None)
    if metric is None:
        return ()
    base = context.models.base
    if base.head:
        raise InputError("general_loss: a reward model predicts no text.\n  Leave it out.")
    plain = {
        "global_max_sequence_length": min(_WINDOW, context_length(base.text_config) or _WINDOW),
        "overflow": Overflow.TRUNCATE,
        "train_on": TrainOn.ANSWERS,
        "special_tokens": "text",
    }
    merger = merger_for(context.recipe.preprocessing.model_copy(update=plain), base, Task.ANSWERS)
    rows, _ = build_splits(Data(train=metric.data), Tokeniser(merger, Task.ANSWERS, False, context.observer))
    return sample_of(rows, metric.windows)


def _choices_and_labels(
    options: Evaluation, known: Sequence[str], merger: Merger, warn: Callable[[str], None]
) -> tuple[Choices | None, frozenset[str]]:
    """Returns any choices, and the answers that count as labels. `known` are the labels of the data."""
    if not options.choices:
        return None, frozenset(label.strip() for label in known)
    choices = build_choices(options.choices, known, merger, warn)
    return choices, frozenset(label.strip() for label in (*known, *choices.answers))


def build_training_evaluator(context: BuildContext, data: DataSummary) -> TaskEvaluator | None:
    """Returns the evaluator of the metrics that the recipe asks for during training, or None if there are none."""
    trainer = context.recipe.trainer
    models = context.models
    options = context.recipe.evaluation_in_training()
    if not options.metrics or data.eval is None or trainer.trains_head:
        return None
    row_count = sum(map(len, data.splits))
    if context.recipe.data.streams:
        row_count = max(row_count, data.steps // trainer.updates_per_batch * trainer.batch_size)
    answers = Answers(labels_of(data.splits), row_count)
    questions = []
    if all(isinstance(metric, GeneralLoss) for metric in options.metrics):
        options = options.model_copy(update={"choices": None})
    else:
        answer_tokens = answer_room(trainer, models.merger.cap, findings.long_answer(data.preview))
        maker = QuestionMaker(models.merger, trainer.task, answer_tokens, options.turns)
        rows = sample_for(maker, data.eval, options.limit, options, answers)
        questions = build_questions(maker, rows, context.observer.warn)
    families = choose_families(options, questions, answers)
    if is_scored_by_prompt(options, questions, answers):
        questions = with_references(questions)
    sampling = choose_sampling(trainer, options, questions, {})
    stop_ids = [*models.stop_ids, *models.base.stop_ids]
    return build_evaluator(context, options, answers.labels, questions, families, sampling, stop_ids)


def metrics_in_training(
    task: TaskEvaluator,
    context: BuildContext,
    data: DataSummary,
    dataset: Dataset,
    generator: LocalGenerator,
    step: int,
) -> dict[str, float]:
    """Returns the task's metrics after a step. Its labels include those that a stream has shown by then."""
    recipe = context.recipe
    first_labels = labels_of(data.splits)
    if recipe.data.streams and task.questions and first_labels:
        streamed_labels = seen_in_stream(dataset.state_dict(step)).labels or ()
        known = labels_among([*first_labels, *streamed_labels]) or first_labels
        choices, labels = _choices_and_labels(recipe.evaluation, known, context.models.merger, lambda text: None)
        task = replace(task, choices=choices, labels=labels)
    return task.in_training(generator, recipe.trainer.keep_best, step)
