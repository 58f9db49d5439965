"""Defines the recipe's keys that name a model or an adapter."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ftcli.recipe.values import (
    AbsolutePath,
    Count,
    Fraction,
    ModelName,
    PublicText,
    Section,
    Text,
    default_type,
    short_form,
)


class Quantization(StrEnum):
    """Says how bitsandbytes holds the frozen weights."""

    NF4 = "nf4"
    INT8 = "int8"


class BaseModel(Section):
    """Names a model on the Hub or in a folder, and says how to load it."""

    name: ModelName
    """A Hugging Face Hub id or a model folder."""
    revision: PublicText | None = None
    """A branch, tag or commit on the Hub."""
    quantization: Quantization | None = None
    """Hold the frozen linear layers in 4 or 8 bits, through bitsandbytes. With an adapter, nf4 is QLoRA."""
    quantize_experts: bool = True
    """With quantization: round the routed experts of a mixture too. They are most of its weights."""
    quantize_embeddings: bool = False
    """Hold the frozen embedding and head in 8 bits, which matters for a large vocabulary."""
    unpack: bool = False
    """Unpack an FP8, MXFP4 or int4 checkpoint once, when it is loaded. That takes more memory and less time."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    unused_tensors: Literal["error", "carry"] = "error"
    """For a tensor of the checkpoint that the model has no place for: stop, or copy it to the saved model untrained."""

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    @property
    def is_rounded(self) -> bool:
        """Returns whether these options round any of the checkpoint's weights."""
        return bool(self.quantization or self.quantize_embeddings)

    @property
    def rounding(self) -> str | None:
        """Returns how these options round the weights, in words that tell cached results apart."""
        parts = {
            str(self.quantization): self.quantization,
            "experts": self.quantization and self.quantize_experts,
            "embeddings": self.quantize_embeddings,
        }
        return " ".join(filter(parts.get, parts)) or None

    def at(self, folder: Path) -> "BaseModel":
        """Returns these options for an unquantised copy of the model that was saved in `folder`."""
        return BaseModel(name=str(folder), trust_remote_code=self.trust_remote_code, unused_tensors=self.unused_tensors)


class _Adapter(Section):
    type: Literal["lora"] = "lora"
    """The kind of adapter."""
    dropout: Fraction = 0
    """Dropout on the adapter's input."""
    lora_plus: Annotated[float, Field(gt=0)] = 1
    """LoRA+: the B matrices learn this many times as fast as the rest; 16 is usual."""


class Lora(_Adapter):
    """Describes a new LoRA adapter."""

    r: Count = 16
    """The rank of each update."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """Updates are scaled by alpha / r."""
    rslora: bool = False
    """Scale updates by alpha / sqrt(r) instead, which suits high ranks."""
    dora: bool = False
    """DoRA: train the length of each output's weights apart from their direction."""
    target_modules: Literal["all-linear"] | Annotated[list[PublicText], Field(min_length=1)] = "all-linear"
    """The layers to adapt, by the end of their names. all-linear leaves out the head, routers and vision towers."""
    experts: bool = False
    """Adapt the routed experts of a mixture of experts too, each at rank r."""
    modules_to_save: list[PublicText] = Field(default_factory=list)
    """Modules to train whole and save with the adapter, by the end of their names, such as lm_head or norm."""


class ContinuedLora(_Adapter):
    """Names a saved LoRA adapter that is trained further."""

    path: AbsolutePath
    """An adapter to go on training, such as runs/sft/model. It brings its rank, layers, tokenizer and template."""


def _adapter_kind(value: Any) -> str:
    if isinstance(value, ContinuedLora) or (isinstance(value, dict) and "path" in value):
        return "old"
    return "new"


NamedModel = Annotated[BaseModel, short_form("base_model", Text | BaseModel)]
_Adapters = Annotated[Lora, Tag("new")] | Annotated[ContinuedLora, Tag("old")]
Adapter = Annotated[_Adapters, Discriminator(_adapter_kind), default_type("lora")]
