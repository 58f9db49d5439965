"""The recipe's keys that name a model or an adapter."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ftcli.recipe.values import AbsolutePath, Count, Fraction, ModelName, Section, Text, default_type, short_form


class BaseModel(Section):
    name: ModelName
    """A Hugging Face Hub id or a model folder."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""


class Lora(Section):
    type: Literal["lora"] = "lora"
    """The kind of adapter."""
    r: Count = 16
    """The rank of each update."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """Updates are scaled by alpha / r."""
    dropout: Fraction = 0
    """Dropout on the adapter's input."""
    target_modules: Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    """The layers to adapt, by the end of their names. all-linear leaves out the head, routers and vision towers."""


class ContinuedLora(Section):
    type: Literal["lora"] = "lora"
    """The kind of adapter."""
    path: AbsolutePath
    """An adapter to go on training, such as runs/sft/model. It brings its rank, layers, tokenizer and template."""
    dropout: Fraction = 0
    """Dropout on the adapter's input."""


def _adapter_kind(value: Any) -> str:
    return "old" if isinstance(value, ContinuedLora) or (isinstance(value, dict) and "path" in value) else "new"


NamedModel = Annotated[BaseModel, short_form("base_model", Text | BaseModel)]
_Adapters = Annotated[Lora, Tag("new")] | Annotated[ContinuedLora, Tag("old")]
Adapter = Annotated[_Adapters, Discriminator(_adapter_kind), default_type("lora")]
