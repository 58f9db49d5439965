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
    """The kind of metric. docs/how-to/evaluating.md describes each kind."""


class Function(Section):
    """Names a metric of the user's, which is written as a reward function is."""

    type: Literal["python"]
    """The kind of metric."""
    function: FunctionName
    """For python: the function that scores the answers, as file.py:function. A higher score must be better."""
    messages: bool | None = None
    """For python: true passes the function lists of messages, and false passes it text. null uses the form that the
    rows' prompts have."""
    timeout: Seconds = 300
    """The time limit in seconds. For python, it covers scoring all the answers. For judge, it covers one request."""

    @property
    def file(self) -> Path:
        return file_of(self.function)


class GeneralLoss(Section):
    """Measures the loss on text that has nothing to do with the task. A rise shows what the model forgets."""

    type: Literal["general_loss"]
    """The kind of metric."""
    data: Annotated[Source, short_form("train", Path | Source)]
    """For general_loss: the text to score, as a path or as a mapping with the keys of data.train."""
    windows: Count = 32
    """For general_loss: how many windows of up to 512 tokens are scored. They are spread evenly over the text."""


Metric = Annotated[BuiltIn | Function | Judge | GeneralLoss, Field(discriminator="type")]
WrittenMetric = Annotated[Metric, BeforeValidator(reward_in_full, json_schema_input_type=Text | Metric)]


def _different(choices: Any) -> Any:
    if isinstance(choices, list) and len({choice.strip() for choice in choices} - {""}) < max(2, len(choices)):
        raise ValueError("needs two or more labels that all differ. Write them as a list, or auto.")
    return choices


class Evaluation(Section):
    """Says how the model's answers to data.eval are scored."""

    metrics: list[WrittenMetric] = Field(default_factory=list)
    """The metrics to compute at every evaluation during training. Each item is a name, file.py:function, or a mapping
    with a type."""
    choices: Annotated[Literal["auto"] | list[Text] | None, AfterValidator(_different)] = None
    """Answer with the most likely of these labels instead of generating text. auto takes the labels from the data."""
    turns: Turns = Turns.AUTO
    """Which assistant turns of a conversation the model answers. auto means all if the rows have tool calls, and last
    otherwise."""
    max_new_tokens: Count | None = None
    """The maximum number of tokens in a generated answer. null allows twice the length of the longest reference
    answer."""
    limit: Count | None = None
    """During training, generate answers only for a fixed sample of this many rows. For free-text answers, the limit
    counts distinct prompts."""
    corpus: Annotated[Source | None, short_form("train", Path | Source | None)] = None
    """For embed: passages to search in addition to the evaluation rows' passages. Give a path, or a mapping with the
    keys of data.train. A text file has one passage on each line."""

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
