"""Defines the recipe's `evaluation` section: how a model's answers are scored, beside the trainer's loss."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ftcli.recipe.data import Source
from ftcli.recipe.rewards import FunctionName, Judge, file_of, reward_in_full
from ftcli.recipe.values import Count, Seconds, Section, Text, short_form

# The built-in metrics, in the families that are computed together. Naming one gives its whole family.
FAMILIES = {
    "text": ("exact_match", "rouge_l", "chrf"),
    "bleu": ("bleu",),
    "labels": ("macro_f1", "not_a_label"),
    "calibration": ("calibration_error", "log_loss"),
    "json": ("json_valid", "json_match", "json_fields"),
    "tools": ("tool_decision", "tool_name", "tool_arguments"),
}
FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names}
LOWER_IS_BETTER = (
    *("loss", "perplexity", "divergence", "general_loss"),
    *("not_a_label", "calibration_error", "log_loss", "rmse", "mae"),
)


class Turns(StrEnum):
    """Says which of a conversation's answers are generated."""

    AUTO = "auto"
    LAST = "last"
    ALL = "all"


class BuiltIn(Section):
    """Names one of ftcli's metrics, a family of them, or auto for those that suit the data."""

    type: Literal[("auto", *FAMILIES, *FAMILY_OF)]  # type: ignore[valid-type]
    """The kind of metric; see docs/how-to/evaluating.md."""


class Function(Section):
    """Names a metric of the user's, which is written as a reward function is."""

    type: Literal["python"]
    """The kind of metric."""
    function: FunctionName
    """For python: file.py:function. Higher is better."""
    messages: bool | None = None
    """For python: whether it gets lists of messages, or text; null is as the rows have their prompts."""
    timeout: Seconds = 300
    """For python: seconds for all the answers. For judge: for one request."""

    @property
    def file(self) -> Path:
        return file_of(self.function)


class GeneralLoss(Section):
    """Measures the loss on text that has nothing to do with the task. A rise shows what the model forgets."""

    type: Literal["general_loss"]
    """The kind of metric."""
    data: Annotated[Source, short_form("train", Path | Source)]
    """For general_loss: the text, as a path or with the keys of data.train."""
    windows: Count = 32
    """For general_loss: how many pieces of up to 512 tokens are scored, spread over the text."""


Metric = Annotated[BuiltIn | Function | Judge | GeneralLoss, Field(discriminator="type")]
WrittenMetric = Annotated[Metric, BeforeValidator(reward_in_full, json_schema_input_type=Text | Metric)]


def _different(choices: Any) -> Any:
    if isinstance(choices, list) and len({choice.strip() for choice in choices} - {""}) < max(2, len(choices)):
        raise ValueError("needs two or more labels that all differ. Write them as a list, or auto.")
    return choices


class Evaluation(Section):
    """Says how the model's answers to data.eval are scored."""

    metrics: list[WrittenMetric] = Field(default_factory=list)
    """Scored at every evaluation in training: a list, each a name, file.py:function, or a mapping with a type."""
    choices: Annotated[Literal["auto"] | list[Text] | None, AfterValidator(_different)] = None
    """Answer with the likeliest of these labels, and do not generate; auto is the data's own."""
    turns: Turns = Turns.AUTO
    """Answer a conversation's last turn, or all; auto is all if the rows have tool calls."""
    max_new_tokens: Count | None = None
    """The longest answer; null is twice the longest right one."""
    limit: Count | None = None
    """In training, answer only a fixed sample of this many rows; for free text, of this many prompts."""
    corpus: Annotated[Source | None, short_form("train", Path | Source | None)] = None
    """For embed: further passages to search among, beside the evaluation rows'; as a path or with data.train's keys."""

    def names(self) -> list[str]:
        """Returns the name that each metric is logged under, leaving out the built-in metrics."""
        return [metric_name(metric) for metric in self.metrics if not isinstance(metric, BuiltIn)]

    def having(self, name: str | None) -> "Evaluation":
        """Returns a copy with the named metric added if it is a built-in one, and otherwise the section itself."""
        if name not in FAMILY_OF:
            return self
        return self.model_copy(update={"metrics": [*self.metrics, BuiltIn(type=name)]})


def metric_name(metric: Metric) -> str:
    """Returns the name that a metric is logged under: its function's name, or else its type."""
    return metric.function.rpartition(":")[2] if isinstance(metric, Function) else str(metric.type)
