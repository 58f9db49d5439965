"""Defines the recipe's `optimizer` section, with a class for each optimizer."""

from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ftcli.recipe.values import CountOrShare, Fraction, PositiveCountOrShare, Section, default_type


class Schedule(StrEnum):
    """Says how the learning rate falls after warmup."""

    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"
    WSD = "wsd"


class _Optimizer(Section):
    times_adamw_rate: ClassVar[int] = 1  # its default learning rate, as a multiple of AdamW's

    learning_rate: Literal["auto"] | Annotated[float, Field(ge=0)] | None = None
    """The peak learning rate. auto tries several rates early in the run and continues with the best. null uses a
    default that depends on the trainer and the model."""
    head_learning_rate: Annotated[float, Field(gt=0)] | None = None
    """For classify, rerank and reward: the peak learning rate of the newly initialised output layer. null uses
    learning_rate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """The weight decay for matrices. Norms and biases are not decayed."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Clip the gradient to this norm. null turns clipping off."""
    schedule: Schedule = Schedule.COSINE
    """How the learning rate decays after warmup. wsd holds the peak rate and then decays linearly. For grpo, the
    default is constant."""
    warmup: CountOrShare = 0.05
    """The length of the warmup: a number of steps, or a fraction of the run below 1. Step k of n warmup steps uses k/n
    of the peak rate."""
    decay: PositiveCountOrShare | None = None
    """For the wsd schedule: the length of the decay, as a number of steps or a fraction of the run. null means 0.2."""
    compact: Literal["auto"] | bool = "auto"
    """For full fine-tuning: use bf16 weights and 8-bit moments, which take 7 bytes per parameter instead of 18. auto
    turns this on if the run does not otherwise fit on its single GPU."""


class _Moments(_Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay rates of AdamW's two moments. They also apply to the weights that muon trains with AdamW."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    """The constant that AdamW adds to its denominator. It also applies to the weights that muon trains with AdamW."""


class AdamW(_Moments):
    """Trains with AdamW."""

    type: Literal["adamw"] = "adamw"
    """The optimizer."""


class AdamW8bit(_Moments):
    """Trains with bitsandbytes' AdamW, which keeps its moments in 8 bits."""

    type: Literal["adamw_8bit"]
    """The optimizer."""


class Adafactor(_Optimizer):
    """Trains with Adafactor, which keeps almost no state."""

    type: Literal["adafactor"]
    """The optimizer."""


class Sgd(_Optimizer):
    """Trains with stochastic gradient descent."""

    type: Literal["sgd"]
    """The optimizer."""
    momentum: Fraction = 0
    """For sgd: the momentum."""


class Orthogonal(_Moments):
    """Holds the keys that muon and muon_clip share."""

    times_adamw_rate = 3

    momentum: Fraction = 0.95
    """For muon and muon_clip: the momentum for the matrices, which is 0.95 by default."""
    nesterov: bool = True
    """For muon and muon_clip: use Nesterov momentum, which looks one step ahead."""
    newton_schulz_steps: Annotated[int, Field(ge=1, le=20)] = 5
    """For muon and muon_clip: the number of Newton-Schulz iterations that orthogonalise each update."""


class Muon(Orthogonal):
    """Trains the hidden matrices with Muon, and the other weights with AdamW."""

    type: Literal["muon"]
    """The optimizer."""


class MuonClip(Orthogonal):
    """Trains with Muon, and bounds the attention logits with QK-Clip."""

    type: Literal["muon_clip"]
    """The optimizer."""
    tau: Annotated[float, Field(gt=0)] = 100
    """For muon_clip: the limit on attention logits. An attention head whose largest logit exceeds it is scaled back to
    it."""


Optimizer = Annotated[
    AdamW | AdamW8bit | Adafactor | Sgd | Muon | MuonClip, Field(discriminator="type"), default_type("adamw")
]
