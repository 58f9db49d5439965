"""Finds the keys that are valid by themselves, and that the rest of the recipe leaves without effect."""

from collections.abc import Iterator
from dataclasses import dataclass

from ftcli.recipe import template
from ftcli.recipe.data import PASSAGE_TASKS, READ_BY, Columns, KeepPrompt, Overflow, Task, TrainOn
from ftcli.recipe.evaluation import BuiltIn, Evaluation
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.sampling import IMPORTANCE_KEYS, SERVER_KEYS
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import (
    Chord,
    Classify,
    Correction,
    Dpo,
    Gkd,
    Grpo,
    GrpoLoss,
    Precision,
    Problem,
    Samples,
    Trainer,
    TrainVision,
)
from ftcli.recipe.values import Section

_REMOVE = "Remove it."
CLASS_KEYS = ("labels", "class_weights", "label_smoothing")  # of classify, where it gives labels
_HEAD_COLUMNS = {
    Task.CLASSES: "Name the text in data.prompt, and its label's column in data.label.",
    **dict.fromkeys(PASSAGE_TASKS, "Name the texts in data.query, data.positive and data.negative."),
}
_ADD_EVALUATION_ROWS = "Add data.eval, such as 0.05, or remove this key."


@dataclass(frozen=True)
class Conflict:
    """Describes a key that does not go with the rest of the recipe, or with this machine."""

    key: str
    cause: str
    fix: str
    depends_on: tuple[str, ...] = ()  # it is not reported while one of these keys has a mistake

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}.\n  {self.fix}"


def keys_without_effect(recipe: Recipe) -> Iterator[Conflict]:
    """Yields a conflict for each key that is set and that training would ignore."""
    trainer = recipe.trainer
    yield from _models(recipe)
    for key in _keys_for_other_trainers(recipe):
        cause, fix = f"has no effect on {trainer.type}", "Remove it, or change trainer.type."
        if isinstance(trainer, Gkd) and key.endswith(".completion"):
            cause += " when every answer is sampled (with on_policy: 1 or teacher_samples)"
            fix = "Remove it. To score right answers, name their column in the --data of ftcli evaluate."
        if trainer.trains_head and key.endswith((".text", ".prompt", ".completion")):
            fix = _HEAD_COLUMNS[trainer.task]
        yield Conflict(key, cause, fix, ("trainer.type",))
    if isinstance(trainer, Classify) and trainer.problem == Problem.REGRESSION:
        yield from _if_set(trainer, "trainer", CLASS_KEYS, "on regression")
    if isinstance(trainer, Dpo):
        yield from _dpo(trainer)
    if isinstance(trainer, Gkd):
        yield from _gkd(trainer)
    if isinstance(trainer, Grpo):
        yield from _grpo(trainer)
    if isinstance(trainer, Samples):
        yield from _sampling(trainer)
    yield from _data(recipe)
    yield from _preprocessing(recipe)
    yield from _evaluation(recipe)
    yield from _drift(trainer)
    if trainer.tf32 and trainer.precision != Precision.FP32:
        fix = "Remove it, or set trainer.precision to fp32."
        yield Conflict("trainer.tf32", "has no effect in half precision", fix, ("trainer.precision",))
    if recipe.optimizer.head_learning_rate and (trainer.generates or trainer.task == Task.EMBEDDED):
        yield Conflict("optimizer.head_learning_rate", f"has no effect on {trainer.type}", _REMOVE, ("trainer.type",))
    elif recipe.optimizer.head_learning_rate and recipe.optimizer.learning_rate == 0:
        yield Conflict("optimizer.head_learning_rate", "has no effect when optimizer.learning_rate is 0", _REMOVE)
    if recipe.optimizer.decay is not None and recipe.optimizer.schedule != Schedule.WSD:
        fix = "Remove it, or set optimizer.schedule to wsd."
        yield Conflict("optimizer.decay", "has no effect with this schedule", fix, ("optimizer.schedule",))


def _models(recipe: Recipe) -> Iterator[Conflict]:
    for key, spec in recipe.model_specs().items():
        if spec.is_local and spec.revision:
            yield Conflict(f"{key}.revision", "has no effect on a local folder", _REMOVE)
        if not spec.quantization:
            yield from _if_set(spec, key, ("quantize_experts",), "without quantization")
    if recipe.trainer.quantize_for and not recipe.adapter and recipe.trainer.save_dtype not in ("auto", "fp32"):
        yield Conflict("trainer.save_dtype", "would round the weights of quantize_for a second time", _REMOVE)
    if recipe.trainer.train_vision != TrainVision.NONE and isinstance(recipe.adapter, ContinuedLora):
        yield Conflict("trainer.train_vision", "has no effect: the saved adapter decides which layers train", _REMOVE)


def _keys_for_other_trainers(recipe: Recipe) -> Iterator[str]:
    trainer = recipe.trainer
    train_on = recipe.preprocessing.train_on
    if recipe.adapter and recipe.adapter.dropout and not trainer.has_dropout:
        yield "adapter.dropout"
    if train_on != TrainOn.ANSWERS and trainer.task != Task.ANSWERS:
        yield "preprocessing.train_on"
    if train_on == TrainOn.EVERYTHING and isinstance(trainer, Gkd) and trainer.on_policy:  # a sample needs a prompt
        yield "preprocessing.train_on"
    for key, columns in [("data", recipe.data), *recipe.data.sources()]:
        for name, tasks in READ_BY.items():
            if getattr(columns, name) and trainer.parsed_as not in tasks:
                yield f"{key}.{name}"


def _drift(trainer: Trainer) -> Iterator[Conflict]:
    if not trainer.has_drift:
        when = "when measure_drift is false" if trainer.generates else f"on {trainer.type}, which writes no text"
        yield from _if_set(trainer, "trainer", ("max_drift", "drift_prompts"), when)
    elif trainer.drift_prompts:
        yield from _if_set(trainer.drift_prompts, "trainer.drift_prompts", ("weight",), "on the only source")


def _dpo(trainer: Dpo) -> Iterator[Conflict]:
    is_ignored = {
        "label_smoothing": trainer.label_smoothing and trainer.loss not in ("sigmoid", "robust", "simpo"),
        "target_margin": trainer.target_margin is not None and trainer.loss != "simpo",
        "reference": trainer.reference and not trainer.needs_reference,
    }
    for name in is_ignored:
        if is_ignored[name]:
            cause = f"has no effect on the {trainer.loss} loss"
            yield Conflict(f"trainer.{name}", cause, "Remove it, or change trainer.loss.", ("trainer.loss",))
    if trainer.loss == "robust" and not trainer.label_smoothing:
        fix = "Set trainer.label_smoothing to the share of wrong labels, such as 0.1."
        yield Conflict(
            "trainer.loss", "robust is the same as sigmoid when label_smoothing is 0", fix, ("trainer.label_smoothing",)
        )


def _if_set(section: Section, key: str, names: tuple[str, ...], when: str) -> Iterator[Conflict]:
    """Yields a conflict for each of the named keys of a section that does not have its default."""
    for name in names:
        if getattr(section, name) != type(section).model_fields[name].get_default(call_default_factory=True):
            yield Conflict(f"{key}.{name}", f"has no effect {when}", _REMOVE, (f"{key}.engine",))


def _gkd(trainer: Gkd) -> Iterator[Conflict]:
    if trainer.on_policy == 1:
        yield from _if_set(trainer, "trainer", ("teacher_samples", "sft_weight"), "when on_policy is 1")
    if not trainer.on_policy and not trainer.teacher_samples:
        yield from _if_set(trainer, "trainer", ("sampling",), "when nothing is sampled")
    elif not trainer.on_policy:
        yield from _if_set(trainer.sampling, "trainer.sampling", ("engine", "ahead"), "when only the teacher samples")
    yield from _if_set(trainer.sampling, "trainer.sampling", IMPORTANCE_KEYS, "on gkd")
    if not trainer.teacher:
        yield from _if_set(trainer, "trainer", ("teacher_tokenizer",), "when the student is its own teacher")
    elif trainer.teacher_server:
        names = ("quantization", "quantize_embeddings", "unpack", "unused_tensors")
        yield from _if_set(trainer.teacher, "trainer.teacher", names, "on a teacher that a server runs")


def _grpo(trainer: Grpo) -> Iterator[Conflict]:
    yield from _grpo_loss(trainer)
    yield from _agent(trainer)
    if not trainer.beta:
        yield from _if_set(trainer, "trainer", ("reference",), "when beta is 0")
    chord = trainer.chord
    if chord is None:
        return
    if chord.peak == chord.valley == 0:
        yield Conflict("trainer.chord", "has no effect when peak and valley are both 0", _REMOVE)
    elif chord.peak == chord.valley and chord.decay != Chord().decay:
        yield Conflict("trainer.chord", "decay has no effect when peak and valley are equal", _REMOVE)
    if chord.expert and chord.expert.weight != 1:
        yield Conflict("trainer.chord.expert.weight", "has no effect", "Set trainer.chord.batch_size instead.")


def _grpo_loss(trainer: Grpo) -> Iterator[Conflict]:
    clipping = ("clip_low", "clip_high", "ratio")
    if trainer.loss == GrpoLoss.SCORE_CENTERING:
        yield from _if_set(trainer, "trainer", clipping, "on the score_centering loss")
    elif trainer.updates == 1:
        yield from _if_set(trainer, "trainer", clipping, "unless updates is above 1")
    elif trainer.loss == GrpoLoss.CISPO:
        yield from _if_set(trainer, "trainer", ("clip_low",), "on the cispo loss")
    if trainer.loss == GrpoLoss.CISPO and trainer.updates == 1:
        fix = "Set trainer.updates, such as 4, or write dapo."
        yield Conflict("trainer.loss", "cispo is the same as dapo unless updates is above 1", fix, ("trainer.updates",))
    if trainer.chosen_correction == Correction.NONE:
        yield from _if_set(trainer.sampling, "trainer.sampling", IMPORTANCE_KEYS, "without a trainer.correction")
    elif trainer.chosen_correction == Correction.TRUNCATE:
        yield from _if_set(trainer.sampling, "trainer.sampling", ("min_importance",), "unless correction is mask")


def _agent(trainer: Grpo) -> Iterator[Conflict]:
    if trainer.agent:
        yield from _if_set(
            trainer, "trainer", ("tools", "environment"), "with trainer.agent, which runs its tools itself"
        )
    if not trainer.tools and not trainer.environment:
        yield from _if_set(trainer, "trainer", ("max_turns", "tool_timeout"), "without tools or an environment")
    if trainer.agent and trainer.agent.function:
        yield from _if_set(trainer.agent, "trainer.agent", ("folder",), "without a command")
    for index, tool in enumerate(trainer.tools):
        if not isinstance(tool, str):
            name, when = ("folder", "without a command") if tool.url else ("api_key_variable", "without a url")
            yield from _if_set(tool, f"trainer.tools.{index}", (name,), when)


def _sampling(trainer: Samples) -> Iterator[Conflict]:
    options = trainer.sampling
    key = "trainer.sampling"
    if options.filters_greedy_choice:
        yield Conflict(key, "top_k and top_p have no effect at temperature 0", "Remove them.")
    if not trainer.server_options:
        yield from _if_set(options, key, SERVER_KEYS, "unless engine is vllm")
    elif options.url:
        yield from _if_set(options, key, ("server_arguments",), "on a server that is already running")
    else:
        yield from _if_set(options, key, ("api_key_variable",), "on a server that ftcli starts")


def _data(recipe: Recipe) -> Iterator[Conflict]:
    data = recipe.data
    sources = list(data.sources())
    for key, columns in [("data", data), *sources]:
        optional = set(template.columns(columns.prompt)) - set(template.columns(columns.fallback_prompt))
        if columns.fallback_prompt and not optional:
            cause = "is never used: it needs a prompt with a column that fallback_prompt does not use"
            yield Conflict(f"{key}.fallback_prompt", cause, "Remove it, or set prompt.", (f"{key}.prompt",))
        if columns.passages and (columns.positive or columns.negative):
            yield Conflict(
                f"{key}.passages",
                "cannot be used with positive or negative",
                "Use passages with label, or use positive and negative.",
            )
        if columns.label and (columns.positive or columns.negative):
            yield Conflict(
                f"{key}.label",
                "has no effect beside positive and negative",
                "Remove it, or use passages instead of positive and negative.",
            )
    for name in Columns.model_fields:
        if getattr(data, name) and not any(name in data.inherited(source) for _, source in sources):
            cause = "has no effect: every source overrides it with other column keys"
            yield Conflict(f"data.{name}", cause, _REMOVE, ("data.train", "data.eval"))
    if data.on_overlap == "keep" and data.eval is None:
        yield Conflict("data.on_overlap", "has no effect without data.eval", _REMOVE, ("data.eval",))
    for key, source in sources:
        if source.match == "exact" and not source.where:
            yield Conflict(f"{key}.match", "has no effect without where", _REMOVE, (f"{key}.where",))
    for key, source in data.sources("eval"):
        if source.weight != 1:
            yield Conflict(f"{key}.weight", "has no effect on evaluation", "Remove it, or set limit.")
    (key, source), *others = data.sources("train")
    if source.streaming and source.weight != 1 and not others:
        yield Conflict(f"{key}.weight", "has no effect when only one source is streamed", _REMOVE)
    for key, source in recipe.keyed_sources().items():
        if source.streaming and not key.startswith("data.train"):
            cause = "streams a source that is not data.train"
            yield Conflict(f"{key}.streaming", cause, "Remove streaming there, and set limit.")


def _preprocessing(recipe: Recipe) -> Iterator[Conflict]:
    options = recipe.preprocessing
    if options.chat_template == "none" and options.chat_template_args:
        yield Conflict("preprocessing.chat_template_args", "has no effect without a chat template", _REMOVE)
    if options.keep_prompt != KeepPrompt.END and options.overflow != Overflow.TRUNCATE_PROMPT:
        fix = "Set preprocessing.overflow to truncate_prompt, or remove this key."
        yield Conflict(
            "preprocessing.keep_prompt", "has no effect unless prompts are shortened", fix, ("preprocessing.overflow",)
        )
    if recipe.trainer.trains_head:
        for name in options.only_for_chats():
            cause = f"has no effect on {recipe.trainer.type}, whose texts have no chat template"
            yield Conflict(f"preprocessing.{name}", cause, _REMOVE, ("trainer.type",))
    elif all(recipe.data.completed(source).text for _, source in recipe.data.sources()):
        for name in options.only_for_chats():
            yield Conflict(f"preprocessing.{name}", "has no effect on raw text", _REMOVE)


def _evaluation(recipe: Recipe) -> Iterator[Conflict]:
    trainer = recipe.trainer
    if trainer.eval_every and recipe.data.eval is None:
        yield Conflict("trainer.eval_every", "has nothing to evaluate on", _ADD_EVALUATION_ROWS, ("data.eval",))
    if trainer.keep_best and not trainer.eval_every:
        fix = "Set trainer.eval_every, and data.eval."
        yield Conflict("trainer.keep_best", "has no evaluations to choose from", fix, ("trainer.eval_every",))
    if trainer.early_stopping and not trainer.keep_best:
        fix = "Set trainer.keep_best, such as loss."
        yield Conflict("trainer.early_stopping", "has no metric to watch", fix, ("trainer.keep_best",))
    options = recipe.evaluation_in_training()
    yield from evaluation_keys_without_effect(options, trainer)
    if options.metrics and recipe.data.eval is None:
        depends_on = ("data.eval", "trainer.keep_best")
        yield Conflict("evaluation.metrics", "has nothing to evaluate on", _ADD_EVALUATION_ROWS, depends_on)
    if options.corpus and recipe.data.eval is None:
        yield Conflict(
            "evaluation.corpus", "has no effect without evaluation queries", _ADD_EVALUATION_ROWS, ("data.eval",)
        )
    if options.limit and not options.metrics and not trainer.trains_head:
        fix = "Set evaluation.metrics, or remove this key."
        yield Conflict("evaluation.limit", "has no effect without metrics", fix, ("evaluation.metrics",))


def evaluation_keys_without_effect(options: Evaluation, trainer: Trainer) -> Iterator[Conflict]:
    """Yields a conflict for each ignored key of an evaluation section, which may come from `evaluate`'s flags."""
    if options.corpus and trainer.task != Task.EMBEDDED:
        yield Conflict("evaluation.corpus", f"has no effect on {trainer.type}", _REMOVE, ("trainer.type",))
    if trainer.trains_head:
        named = [metric for metric in options.metrics if metric.type != "auto"]
        of_answers = [name for name in Evaluation.model_fields if name != "corpus"]
        when = f"on {trainer.type}, which writes no answers and always gives all its metrics"
        yield from _if_set(options.model_copy(update={"metrics": named}), "evaluation", tuple(of_answers), when)
    if options != Evaluation() and options.metrics != [BuiltIn(type="auto")] and trainer.task == Task.SCORED_PAIRS:
        yield Conflict(
            "evaluation",
            "scores generated answers, and a reward model generates no answers",
            _REMOVE,
            ("trainer.type",),
        )
    if options.choices and options.max_new_tokens:
        yield Conflict("evaluation.max_new_tokens", "has no effect with choices", _REMOVE)
