"""Defines the recipe's top-level keys and its `engine` section.

A field's docstring is its description in editors and in docs/reference/keys.md.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ftcli.recipe.data import Data, Preprocessing, Source
from ftcli.recipe.evaluation import FAMILY_OF, Evaluation, Function, GeneralLoss
from ftcli.recipe.models import Adapter, BaseModel, ContinuedLora, Lora, NamedModel
from ftcli.recipe.optimizers import AdamW, Optimizer, Schedule
from ftcli.recipe.rewards import Python, file_of
from ftcli.recipe.trainers import Sft, Trainer
from ftcli.recipe.values import AbsolutePath, Count, Section, Size, default_type


class Offload(StrEnum):
    """Says what a sharded engine keeps in CPU memory."""

    NONE = "none"
    OPTIMIZER = "optimizer"
    ALL = "all"


class Device(StrEnum):
    """Names the kind of device to train on."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    MPS = "mps"


class Tracker(StrEnum):
    """Names a service that metrics can be logged to. Each value is also the name of its Python package."""

    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"


class _Engine(Section):
    device: Device = Device.AUTO
    """The device to train on. auto tries CUDA, then MPS, then the CPU, and warns if there is a GPU that torch cannot
    use. With cuda, an unusable GPU is an error."""
    processes: Literal["auto"] | Count = "auto"
    """The number of training processes. auto uses the world size of a launcher such as torchrun. Without a launcher, it
    starts a process for each visible GPU, or a single process if there is no GPU."""
    device_memory: Literal["auto"] | Size = "auto"
    """The memory that the run may plan to use on each device, such as 24GB. auto uses the GPU's free memory, or on a
    CPU all of the machine's memory."""
    attention: Literal["auto", "sdpa"] = "auto"
    """The attention kernels on CUDA. auto chooses among cuDNN, FlashAttention and FlexAttention. sdpa turns these three
    off, and also CUDA graphs for training."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the layers and the loss with torch.compile. auto compiles on a GPU if the run is long enough and
    engine.attention is auto."""
    sequence_parallel: Count = 1
    """Split each micro-batch's tokens across this many processes. Use it for sequences that are too long for one
    device."""


class Ddp(_Engine):
    """Keeps the whole model on each device."""

    type: Literal["ddp"] = "ddp"
    """ddp keeps the whole model on each device. fsdp and deepspeed shard the model across devices."""


class Fsdp(_Engine):
    """Shards the model with PyTorch's FSDP2."""

    type: Literal["fsdp"]
    """fsdp shards the weights, gradients and optimizer state with PyTorch's FSDP2."""
    shard_over: Literal["all"] | Count = "all"
    """For fsdp: the number of processes that one copy of the model is sharded across. Set it to the GPUs per machine to
    keep most traffic inside each machine."""
    offload: Offload = Offload.NONE
    """For fsdp and deepspeed: what to keep in CPU memory. optimizer offloads the optimizer state. all also offloads the
    weights, and needs fsdp or zero_stage 3."""

    def shards(self, processes: int) -> int:
        """Returns how many shards each weight is cut into, when so many processes train."""
        return processes if self.shard_over == "all" else self.shard_over


class DeepSpeed(_Engine):
    """Shards the model with DeepSpeed ZeRO."""

    type: Literal["deepspeed"]
    """deepspeed shards with DeepSpeed ZeRO."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 3
    """For deepspeed: stage 1 shards the optimizer state, stage 2 also shards the gradients, and stage 3 also shards the
    weights."""
    offload: Offload = Offload.NONE
    """For fsdp and deepspeed: what to keep in CPU memory. optimizer offloads the optimizer state. all also offloads the
    weights, and needs fsdp or zero_stage 3."""


Engine = Annotated[Ddp | Fsdp | DeepSpeed, Field(discriminator="type"), default_type("ddp")]


class Recipe(Section):
    """Describes an ftcli run: its model, data, trainer, optimizer and engine."""

    base_model: NamedModel
    """The model to start from: a Hub id, a folder, or a mapping with its name and options."""
    adapter: Adapter | None = None
    """Train an adapter and keep the base model's weights frozen. Without this section, every weight is trained."""
    data: Data
    """The rows to train on, and how their columns become a conversation."""
    preprocessing: Preprocessing = Field(default_factory=Preprocessing)
    """How a conversation becomes tokens: the chat template, the length limit, and which tokens are in the loss."""
    trainer: Trainer = Field(default_factory=Sft)
    """The training method and the length of the run."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How the model's answers are scored during training. ftcli evaluate uses these settings as its defaults."""
    optimizer: Optimizer = Field(default_factory=AdamW)
    """The optimizer, the learning rate and its schedule."""
    engine: Engine = Field(default_factory=Ddp)
    """How training is spread over devices. It never changes the result."""
    trackers: list[Tracker] = Field(default_factory=list)
    """Also log the metrics to any of tensorboard, wandb and mlflow. If a tracker fails, the run continues."""
    output_dir: AbsolutePath | None = None
    """The run folder, which gets the checkpoints, metrics and model. null uses runs/<the recipe's name> under the
    working directory."""

    @model_validator(mode="after")
    def _with_default_schedule(self) -> Self:
        """Gives grpo a constant schedule unless one is written. The key stays unwritten, for a resume to pin."""
        if self.trainer.type == "grpo" and "schedule" not in self.optimizer.model_fields_set:
            values = dict(self.optimizer) | {"schedule": Schedule.CONSTANT}
            vars(self)["optimizer"] = self.optimizer.model_construct(self.optimizer.model_fields_set, **values)
        return self

    def updated(self, section: str, **changes: Any) -> "Recipe":
        """Returns a copy in which these keys of one section have new values. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})

    def frozen_models(self) -> dict[str, BaseModel]:
        """Returns the models that are used and not trained, by their keys in the recipe."""
        return {f"trainer.{key}": spec for key, spec in self.trainer.frozen_models().items()}

    def model_specs(self) -> dict[str, BaseModel]:
        """Returns the base model and the frozen models, by key."""
        return {"base_model": self.base_model} | self.frozen_models()

    def with_revisions(self, revisions: dict[str, str | None]) -> "Recipe":
        """Returns a copy whose frozen models are pinned to these revisions, which are given by key."""
        pinned = {
            key: spec.model_copy(update={"revision": revisions[f"trainer.{key}"]})
            for key, spec in self.trainer.frozen_models().items()
        }
        return self.model_copy(update={"trainer": self.trainer.with_frozen_models(pinned)})

    @property
    def has_fp32_weights(self) -> bool:
        """Returns whether the model's own weights are held in fp32, whatever type it computes in."""
        return not self.adapter and self.optimizer.compact is not True

    @property
    def keeps_base_packed(self) -> bool:
        """Returns whether the policy's weights stay in the 4 or 8 bits in which a checkpoint may have them."""
        needs_whole = self.base_model.unpack or self.trainer.quantize_for or self.engine.type == "deepspeed"
        return bool(self.adapter) and not needs_whole

    @property
    def removable_adapter(self) -> Lora | ContinuedLora | None:
        """Returns the adapter, unless the base's weights come to depend on it, as they do under `quantize_for`."""
        return None if self.trainer.quantize_for else self.adapter

    @property
    def has_8bit_moments(self) -> bool:
        """Returns whether the optimizer is bitsandbytes' AdamW."""
        options = self.optimizer
        return options.type == "adamw_8bit" or (options.type == "adamw" and options.compact is True)

    @property
    def keeps_reference(self) -> bool:
        """Returns whether a reference model stays in memory. Otherwise it scores all rows before step 1."""
        return self.trainer.keeps_reference or self.data.streams

    def expert_data(self) -> Data | None:
        """Returns a data section that trains on CHORD's expert rows, or None if the recipe has no CHORD."""
        chord = self.trainer.expert_mixing
        if chord is None:
            return None
        return self.data.model_copy(update={"train": chord.expert or self.data.train, "eval": None})

    def keyed_sources(self) -> dict[str, Source]:
        """Returns every source by its key: those of data, CHORD, the drift, the general loss and a corpus."""
        sources = dict(self.data.sources())
        chord = self.trainer.expert_mixing
        if chord and chord.expert:
            sources["trainer.chord.expert"] = chord.expert
        if self.trainer.drift_prompts:
            sources["trainer.drift_prompts"] = self.trainer.drift_prompts
        for index, metric in enumerate(self.evaluation.metrics):
            if isinstance(metric, GeneralLoss):
                sources[f"evaluation.metrics.{index}.data"] = metric.data
        if self.evaluation.corpus:
            sources["evaluation.corpus"] = self.evaluation.corpus
        return sources

    def all_sources(self) -> list[Source]:
        """Returns every source that a run of this recipe reads."""
        return list(self.keyed_sources().values())

    def evaluation_in_training(self) -> Evaluation:
        """Returns the evaluation section, with the metric that trainer.keep_best names added to it."""
        if self.trainer.keep_best in self.trainer.own_metrics:
            return self.evaluation
        return self.evaluation.having(self.trainer.keep_best)

    def metric_names(self) -> list[str]:
        """Returns the metrics that trainer.keep_best or a sweep may go by."""
        if self.trainer.trains_head:
            return list(self.trainer.own_metrics)
        return [*self.trainer.own_metrics, *FAMILY_OF, *self.evaluation.names()]

    def metric_files(self) -> list[Path]:
        """Returns the Python file of each metric that is a function of the user's."""
        return [metric.file for metric in self.evaluation.metrics if isinstance(metric, Function)]

    def code_files(self) -> dict[str, Path]:
        """Returns the Python file of each reward function, tool, environment and agent, by its key."""
        files = {}
        for index, reward in enumerate(self.trainer.reward_specs):
            if isinstance(reward, Python):
                files[f"trainer.rewards.{index}"] = file_of(reward.function)
        agent = self.trainer.agent_options
        if agent:
            if agent.program and agent.program.function:
                files["trainer.agent"] = file_of(agent.program.function)
            for index, tool in enumerate(agent.tools):
                files[f"trainer.tools.{index}"] = file_of(tool)
            if agent.environment:
                files["trainer.environment"] = file_of(agent.environment)
        return files

    def models(self) -> dict[str, str]:
        """Returns the Hub id or folder of the base model, the frozen models and a saved adapter, by key."""
        named = {key: spec.name for key, spec in self.model_specs().items()}
        if isinstance(self.adapter, ContinuedLora):
            named["adapter.path"] = str(self.adapter.path)
        return named
