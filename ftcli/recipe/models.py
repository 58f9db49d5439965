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
    """The model's Hugging Face Hub id, or its folder."""
    revision: PublicText | None = None
    """The branch, tag or commit to load from the Hub."""
    quantization: Quantization | None = None
    """Quantise the frozen linear layers to 4 bits (nf4) or 8 bits (int8) with bitsandbytes. nf4 with an adapter is
    QLoRA."""
    quantize_experts: bool = True
    """With quantization: also quantise the routed experts of a mixture-of-experts model. They hold most of its
    weights."""
    quantize_embeddings: bool = False
    """Quantise the frozen embedding and output head to 8 bits. This saves much memory if the vocabulary is large."""
    unpack: bool = False
    """Dequantise an FP8, MXFP4 or int4 checkpoint once, when it is loaded. Training is then faster, but takes more
    memory."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    unused_tensors: Literal["error", "carry"] = "error"
    """What to do with a checkpoint tensor that the model does not use. error stops the run. carry copies the tensor,
    untrained, to the saved model."""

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
    """The dropout probability for the adapter's input."""
    lora_plus: Annotated[float, Field(gt=0)] = 1
    """LoRA+: multiply the learning rate of the B matrices by this factor. 16 is a usual value."""


class Lora(_Adapter):
    """Describes a new LoRA adapter."""

    r: Count = 16
    """The rank of the LoRA matrices."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The LoRA update is scaled by alpha / r."""
    rslora: bool = False
    """Scale the LoRA update by alpha / sqrt(r) instead of alpha / r, which suits high ranks."""
    dora: bool = False
    """Use DoRA, which trains the magnitude of each output's weights separately from their direction."""
    target_modules: Literal["all-linear"] | Annotated[list[PublicText], Field(min_length=1)] = "all-linear"
    """The layers that get LoRA, matched by the end of their names. all-linear means every linear layer except the
    output head, routers and vision towers."""
    experts: bool = False
    """Also put LoRA of rank r on each routed expert of a mixture-of-experts model."""
    modules_to_save: list[PublicText] = Field(default_factory=list)
    """Modules to train in full and save with the adapter, such as lm_head or norm. They are matched by the end of their
    names."""


class ContinuedLora(_Adapter):
    """Names a saved LoRA adapter that is trained further."""

    path: AbsolutePath
    """A saved adapter to continue training, such as runs/sft/model. Its rank, layers, tokenizer and chat template are
    used."""


def _adapter_kind(value: Any) -> str:
    if isinstance(value, ContinuedLora) or (isinstance(value, dict) and "path" in value):
        return "old"
    return "new"


NamedModel = Annotated[BaseModel, short_form("base_model", Text | BaseModel)]
_Adapters = Annotated[Lora, Tag("new")] | Annotated[ContinuedLora, Tag("old")]
Adapter = Annotated[_Adapters, Discriminator(_adapter_kind), default_type("lora")]
