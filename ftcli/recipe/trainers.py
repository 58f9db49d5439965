"""The recipe's `trainer` section."""

from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ftcli.recipe.data import Task
from ftcli.recipe.models import NamedModel
from ftcli.recipe.values import Count, Duration, Section


class SftLoss(StrEnum):
    CROSS_ENTROPY = "next_token_softmax_cross_entropy"


class SftMetric(StrEnum):
    LOSS = "loss"
    PERPLEXITY = "perplexity"
    TOKEN_ACCURACY = "token_accuracy"


class DpoLoss(StrEnum):
    SIGMOID = "sigmoid"
    HINGE = "hinge"
    IPO = "ipo"
    ROBUST = "robust"
    APO_ZERO = "apo_zero"
    APO_DOWN = "apo_down"
    SIMPO = "simpo"
    ORPO = "orpo"


class KtoLoss(StrEnum):
    KTO = "kto"


class RewardLoss(StrEnum):
    BRADLEY_TERRY = "bradley_terry"


class PreferenceMetric(StrEnum):
    LOSS = "loss"
    ACCURACY = "accuracy"
    MARGIN = "margin"


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


Weight = Annotated[float, Field(ge=0)]


class Common(Section):
    learning_rates: ClassVar[tuple[float, float]] = (2e-4, 1e-5)  # the default with an adapter, and without
    has_dropout: ClassVar[bool] = False

    epochs: Annotated[float, Field(gt=0)] = 1
    """Passes over the data; may be a fraction."""
    max_steps: Count | None = None
    """The number of optimizer steps; overrides epochs."""
    batch_size: Count = 16
    """Records per optimizer step, over all processes."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """Tokens per forward pass. It sets memory use and never changes the result; a longer record runs alone."""
    activation_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute each layer in the backward pass, for less memory and a third more time; auto does where needed."""
    precision: Precision = Precision.AUTO
    """The arithmetic; auto is the fastest that the device does natively. Trained weights are always fp32."""
    tf32: bool = False
    """With precision fp32 on a recent NVIDIA GPU: faster matrix products, with factors rounded to 10 bits."""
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
    early_stopping: Count | None = None
    """Finish after this many evaluations in a row that do not beat the best. Needs keep_best."""

    @property
    def task(self) -> Task:
        return Task.ANSWERS

    @property
    def updates_per_batch(self) -> int:
        return 1


class Sft(Common):
    has_dropout = True

    type: Literal["sft"] = "sft"
    """The training method."""
    loss: SftLoss = SftLoss.CROSS_ENTROPY
    """For sft: the loss, averaged over the step's trained tokens."""
    keep_best: SftMetric | None = None
    """Also keep the checkpoint that is best by this evaluation metric, and save it as the model."""


class _Preference(Common):
    keep_best: PreferenceMetric | None = None
    """Also keep the checkpoint that is best by this evaluation metric, and save it as the model."""

    @property
    def task(self) -> Task:
        return Task.PAIRS


class Referring(_Preference):
    """A trainer that measures the policy against a reference."""

    learning_rates = (1e-5, 1e-6)

    beta: Annotated[float, Field(gt=0)] = 0.1
    """For dpo and kto: the scale of the rewards. Higher keeps the model nearer its reference."""
    reference: NamedModel | None = None
    """For dpo, kto and grpo: a model with the same tokenizer to measure against; null is the policy before training."""

    @property
    def needs_reference(self) -> bool:
        return True


class Dpo(Referring):
    type: Literal["dpo"]
    """The training method."""
    loss: DpoLoss = DpoLoss.SIGMOID
    """For dpo: sigmoid by default; simpo and orpo use no reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """For dpo's sigmoid, robust and simpo losses: the share of pairs that are taken to be labelled the wrong way."""
    target_margin: Weight | None = None
    """For simpo: how far the chosen reward should lead; null is 0.5."""
    sft_weight: Weight | None = None
    """For dpo: the weight of cross-entropy on the chosen answers; null is 1 for orpo and else 0."""

    @property
    def needs_reference(self) -> bool:
        return self.loss not in (DpoLoss.SIMPO, DpoLoss.ORPO)

    def resolved(self) -> "Dpo":
        margin = 0.5 if self.target_margin is None and self.loss == DpoLoss.SIMPO else self.target_margin
        weight = float(self.loss == DpoLoss.ORPO) if self.sft_weight is None else self.sft_weight
        return self.model_copy(update={"target_margin": margin, "sft_weight": weight})


class Kto(Referring):
    type: Literal["kto"]
    """The training method."""
    loss: KtoLoss = KtoLoss.KTO
    """For kto: kto."""
    good_weight: Annotated[float, Field(gt=0)] = 1
    """For kto: the weight of each row that is labelled good."""
    bad_weight: Annotated[float, Field(gt=0)] = 1
    """For kto: the weight of each row that is labelled bad."""

    @property
    def task(self) -> Task:
        return Task.LABELLED


class Reward(_Preference):
    type: Literal["reward"]
    """The training method."""
    loss: RewardLoss = RewardLoss.BRADLEY_TERRY
    """For reward: bradley_terry."""
    centring: Weight = 0
    """For reward: the weight of (chosen + rejected)^2, which keeps rewards around zero; 0.01 is usual."""

    @property
    def task(self) -> Task:
        return Task.SCORED_PAIRS
