"""Every recipe key. A field's docstring is its description in editors and in docs/recipe.md."""

import codecs
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from ftcli.recipe.values import (
    AbsolutePath,
    Count,
    CountOrShare,
    Duration,
    Fraction,
    ModelName,
    PositiveCountOrShare,
    Section,
    Text,
    absolute,
    default_type,
    is_number,
)


class Overflow(StrEnum):
    TRUNCATE = "truncate"
    TRUNCATE_PROMPT = "truncate_prompt"
    DROP = "drop"
    ERROR = "error"


class SftLoss(StrEnum):
    CROSS_ENTROPY = "next_token_softmax_cross_entropy"


class SftMetric(StrEnum):
    LOSS = "loss"
    PERPLEXITY = "perplexity"
    TOKEN_ACCURACY = "token_accuracy"


class Offload(StrEnum):
    NONE = "none"
    OPTIMIZER = "optimizer"
    ALL = "all"


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


class Schedule(StrEnum):
    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"
    WSD = "wsd"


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


class Source(Section):
    path: AbsolutePath
    """A CSV or JSON Lines file."""
    format: Literal["auto", "csv", "jsonl"] = "auto"
    """How to read the file; auto goes by its extension."""
    encoding: Text | None = None
    """The file's text encoding, such as cp1252; null reads UTF-8, or what a byte-order mark says."""
    limit: Count | None = None
    """Use at most this many rows, sampled from the whole file; the sample is the same in every run."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name} is not a text encoding. Use a name such as utf-8 or cp1252.") from None
        return name and codecs.lookup(name).name


class HeldOut(Section):
    hold_out: PositiveCountOrShare
    """The rows of data.train to evaluate on instead: a count, or a share below 1."""
    limit: Count | None = None
    """Hold out at most this many rows."""


def long_form(key: str, value: Any) -> Any:
    """A section that was written as one value, as the mapping that it stands for."""
    if not isinstance(value, str | int | float):
        return value
    if key == "eval" and is_number(value):
        return {"hold_out": value}
    short = {"base_model": "name", "train": "path", "eval": "path"}
    return {short[key]: value} if key in short else value


def _short(key: str, written: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: long_form(key, value), json_schema_input_type=written)


def _eval_kind(value: Any) -> str:
    return "held out" if isinstance(value, HeldOut) or (isinstance(value, dict) and "hold_out" in value) else "a file"


_Eval = Annotated[Annotated[Source, Tag("a file")] | Annotated[HeldOut, Tag("held out")], Discriminator(_eval_kind)]


class Data(Section):
    train: Annotated[Source, _short("train", Path | Source)]
    """The training data: a file, or a mapping with its path and options."""
    eval: Annotated[_Eval | None, _short("eval", Path | PositiveCountOrShare | Source | HeldOut | None)] = None
    """The evaluation data: a file, or a count or share of data.train to hold out."""
    system: Text | None = None
    """A template for the system message."""
    prompt: Text | None = None
    """A template for the user's message, such as "{text}"; null reads the column named prompt."""
    completion: Text | None = None
    """A template for the answer to train on; null reads the column named completion."""
    messages: Text | None = None
    """The column that holds a list of messages; null looks for one named messages."""
    shuffle: bool = True
    """Visit the rows in a new order each epoch."""


def _template_file(value: Any) -> Any:
    if value in ("auto", "none"):
        return str(value)
    if not str(value).endswith((".jinja", ".jinja2", ".j2")):
        raise ValueError("is not a template. Write auto, none, or the path of a .jinja file.")
    return Path(absolute(value))


class Preprocessing(Section):
    global_max_sequence_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in prompt, answer and stop token together; null is the model's context."""
    overflow: Overflow = Overflow.TRUNCATE
    """What happens to a longer row: cut its end, shorten its prompt, drop it, or stop."""
    chat_template: Annotated[Literal["auto", "none"] | Path, BeforeValidator(_template_file)] = "auto"
    """auto is the tokenizer's template, if it has one; none joins prompt and answer as they are; or a .jinja file."""
    special_tokens: Literal["auto", "text", "parse"] = "auto"
    """What a special token spelt out in the data is. auto: text under a chat template, an error without one."""


class Sft(Section):
    type: Literal["sft"] = "sft"
    """The training method."""
    loss: SftLoss = SftLoss.CROSS_ENTROPY
    """The loss, averaged over the step's trained tokens."""
    epochs: Annotated[float, Field(gt=0)] = 1
    """Passes over the data; may be a fraction."""
    max_steps: Count | None = None
    """The number of optimizer steps; overrides epochs."""
    batch_size: Count = 16
    """Records per optimizer step, over all processes."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """Tokens per forward pass. It sets memory use and never changes the result; a longer record runs alone."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, for less memory and about a third more time."""
    precision: Precision = Precision.AUTO
    """The arithmetic; auto is the fastest that the device does natively. Trained weights are always fp32."""
    save_dtype: Precision = Precision.AUTO
    """The saved weights' type; auto is fp32 for adapters and fp32 runs, else that of the base checkpoint."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the row order, the adapter's first weights and dropout."""
    eval_every: Count | None = None
    """Steps between evaluations. Evaluation also runs before the first step and after the last."""
    save_every: Count | Duration | None = "15min"
    """Steps, or time, between checkpoints; null saves one only when the run is stopped."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: SftMetric | None = None
    """Also keep the checkpoint that is best by this evaluation metric, and save it as the model."""
    early_stopping: Count | None = None
    """Finish after this many evaluations in a row that do not beat the best. Needs keep_best."""


class _Optimizer(Section):
    learning_rate: Annotated[float, Field(ge=0)] | None = None
    """The peak rate; null is 2e-4 with an adapter and 1e-5 without."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Weight decay on matrices; norms and biases get none."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Gradients are scaled down to this norm; null does not clip."""
    schedule: Schedule = Schedule.COSINE
    """How the rate falls after warmup. wsd holds it, then falls linearly."""
    warmup: CountOrShare = 0.05
    """A number of steps, or a share of the run below 1. Step k of n uses k/n of the rate."""
    decay: PositiveCountOrShare | None = None
    """For wsd: the steps, or share of the run, over which the rate falls; null is 0.2."""


class AdamW(_Optimizer):
    type: Literal["adamw"] = "adamw"
    """The optimizer."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """For adamw: the decay rates of the two moments."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    """For adamw: added to the denominator."""


class Sgd(_Optimizer):
    type: Literal["sgd"]
    """The optimizer."""
    momentum: Fraction = 0
    """For sgd: the momentum."""


class _Engine(Section):
    processes: Literal["auto"] | Count = "auto"
    """How many processes train; auto is the launcher's world size, else every visible GPU, else 1."""


class Ddp(_Engine):
    type: Literal["ddp"] = "ddp"
    """ddp keeps the whole model on each device; fsdp and deepspeed shard it."""


class Fsdp(_Engine):
    type: Literal["fsdp"]
    """PyTorch's FSDP2: weights, gradients and optimizer state are sharded."""


class DeepSpeed(_Engine):
    type: Literal["deepspeed"]
    """DeepSpeed ZeRO."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 3
    """For deepspeed: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too."""
    offload: Offload = Offload.NONE
    """For deepspeed: what is kept in CPU memory. all adds the weights, and needs zero_stage 3."""


Engine = Annotated[Ddp | Fsdp | DeepSpeed, Field(discriminator="type"), default_type("ddp")]
Adapter = Annotated[Lora, Field(discriminator="type"), default_type("lora")]
Trainer = Annotated[Sft, Field(discriminator="type"), default_type("sft")]
Optimizer = Annotated[AdamW | Sgd, Field(discriminator="type"), default_type("adamw")]


class Recipe(Section):
    """An ftcli recipe."""

    base_model: Annotated[BaseModel, _short("base_model", Text | BaseModel)]
    """The model to start from: a Hub id, a folder, or a mapping with its name and options."""
    adapter: Adapter | None = None
    """Train an adapter and leave the model's own weights frozen. Without this section every weight trains."""
    data: Data
    """The rows to train on, and how their columns become a conversation."""
    preprocessing: Preprocessing = Field(default_factory=Preprocessing)
    """How a conversation becomes tokens."""
    trainer: Trainer = Field(default_factory=Sft)
    """The training method and the length of the run."""
    optimizer: Optimizer = Field(default_factory=AdamW)
    """The update rule and the learning rate."""
    engine: Engine = Field(default_factory=Ddp)
    """How training is spread over devices. It never changes the result."""
    output_dir: AbsolutePath | None = None
    """The run folder; null is runs/<the recipe's name> under the working directory."""

    @property
    def learning_rate(self) -> float:
        if self.optimizer.learning_rate is not None:
            return self.optimizer.learning_rate
        return 2e-4 if self.adapter else 1e-5
