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
    """The peak rate. auto races several rates early in the run; null is a default by the trainer and the model."""
    head_learning_rate: Annotated[float, Field(gt=0)] | None = None
    """For classify, rerank and reward: the peak rate of the output layer, which starts new; null is learning_rate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Weight decay on matrices; norms and biases get none."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Gradients are scaled down to this norm; null does not clip."""
    schedule: Schedule = Schedule.COSINE
    """How the rate falls after warmup; for grpo the default is constant. wsd holds it, then falls linearly."""
    warmup: CountOrShare = 0.05
    """A number of steps, or a share of the run below 1. Step k of n uses k/n of the rate."""
    decay: PositiveCountOrShare | None = None
    """For wsd: the steps, or share of the run, over which the rate falls; null is 0.2."""
    compact: Literal["auto"] | bool = "auto"
    """Tune every weight in 7 bytes and not 18: bf16 weights, and 8-bit moments. auto does if one GPU has no room."""


class _Moments(_Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """For AdamW, which muon uses too: the decay rates of the two moments."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    """For AdamW, which muon uses too: added to the denominator."""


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
    """For muon and muon_clip: the matrices' momentum, 0.95 by default."""
    nesterov: bool = True
    """For muon and muon_clip: orthogonalise the momentum as it would be one step ahead."""
    newton_schulz_steps: Annotated[int, Field(ge=1, le=20)] = 5
    """For muon and muon_clip: the iterations that orthogonalise each update."""


class Muon(Orthogonal):
    """Trains the hidden matrices with Muon, and the other weights with AdamW."""

    type: Literal["muon"]
    """The optimizer."""


class MuonClip(Orthogonal):
    """Trains with Muon, and bounds the attention logits with QK-Clip."""

    type: Literal["muon_clip"]
    """The optimizer."""
    tau: Annotated[float, Field(gt=0)] = 100
    """For muon_clip: a head whose largest attention logit is above this is scaled back to it."""


Optimizer = Annotated[
    AdamW | AdamW8bit | Adafactor | Sgd | Muon | MuonClip, Field(discriminator="type"), default_type("adamw")
]
