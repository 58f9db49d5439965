"""The recipe's keys. A field's docstring is its description in editors and in docs/keys.md."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from ftcli.recipe.data import Data, Preprocessing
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
    default_type,
    short_form,
)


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

    base_model: Annotated[BaseModel, short_form("base_model", Text | BaseModel)]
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
