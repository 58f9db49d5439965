"""The `trainer` sections of the methods that learn from samples."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ftcli.recipe.data import Source, Task
from ftcli.recipe.models import NamedModel
from ftcli.recipe.rewards import WrittenReward
from ftcli.recipe.trainers import Common, Weight
from ftcli.recipe.values import Count, Section, short_form

Share = Annotated[float, Field(ge=0, le=1)]


class GkdLoss(StrEnum):
    JSD = "generalised_jsd"


class GkdMetric(StrEnum):
    LOSS = "loss"
    DIVERGENCE = "divergence"


class GrpoLoss(StrEnum):
    GRPO = "grpo"
    DAPO = "dapo"
    DR_GRPO = "dr_grpo"


class GrpoMetric(StrEnum):
    REWARD = "reward"


class Scaling(StrEnum):
    GROUP = "group"
    BATCH = "batch"
    NONE = "none"


class Ratio(StrEnum):
    TOKEN = "token"
    SEQUENCE = "sequence"


class Sampling(Section):
    max_new_tokens: Count = 256
    """The most tokens in a sample, with its stop token."""
    temperature: Annotated[float, Field(ge=0)] = 1
    """Logits are divided by this; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Draw from the likeliest tokens that add up to this share."""
    top_k: Count | None = None
    """Draw from at most this many of the likeliest tokens."""


class Samples(Common):
    sampling: Sampling = Field(default_factory=Sampling)
    """For gkd and grpo: how samples are drawn. The model's own generation settings are not used."""


class Gkd(Samples):
    type: Literal["gkd"]
    """The training method."""
    loss: GkdLoss = GkdLoss.JSD
    """For gkd: generalised_jsd."""
    teacher: NamedModel
    """For gkd: the model to learn from. It must have the student's vocabulary."""
    beta: Share = 0.5
    """For gkd: 0.5 by default; 0 is KL(teacher, student), and 1 is KL(student, teacher)."""
    temperature: Annotated[float, Field(gt=0)] = 1
    """For gkd: both models' logits are divided by this in the loss."""
    on_policy: Share = 0.5
    """For gkd: the share of steps whose answers the student samples."""
    teacher_samples: bool = False
    """For gkd: on the other steps, use the teacher's samples and not the data's answers."""
    sft_weight: Weight = 0
    """For gkd: the weight of cross-entropy, on the steps that the student does not sample."""
    keep_best: GkdMetric | None = None
    """Also keep the checkpoint that is best by this evaluation metric, and save it as the model."""

    @property
    def task(self) -> Task:
        return Task.PROMPTS if self.on_policy == 1 or self.teacher_samples else Task.ANSWERS


class Chord(Section):
    expert: Annotated[Source | None, short_form("train", Path | Source | None)] = None
    """The rows to imitate, as a path or with the keys of data.train; null is data.train with its answers."""
    batch_size: Count | None = None
    """Expert rows per step; null is trainer.batch_size."""
    peak: Share = 0.9
    """The expert term's share of the loss after warmup."""
    valley: Share = 0.05
    """That share once it has decayed."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """Steps over which the share rises from 0."""
    decay: Count = 200
    """Steps over which it then falls, by a cosine."""
    phi: bool = False
    """Weight each expert token by p (1 - p), where p is the policy's probability for it."""


class Grpo(Samples):
    learning_rates = (1e-5, 1e-6)

    type: Literal["grpo"]
    """The training method."""
    loss: GrpoLoss = GrpoLoss.DAPO
    """For grpo: dapo by default; they differ in what they divide by."""
    rewards: Annotated[list[WrittenReward], Field(min_length=1)]
    """For grpo: a list, each a name, file.py:function, or a mapping with a type."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """For grpo: samples of each prompt."""
    beta: Weight = 0
    """For grpo: the weight of the KL from the reference; 0 by default."""
    reference: NamedModel | None = None
    """For grpo: the model that the KL is from."""
    scale_rewards: Scaling = Scaling.GROUP
    """For grpo: divide advantages by the rewards' spread in the group, in the step, or not at all."""
    updates: Count = 1
    """For grpo: optimizer steps on each set of samples."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For grpo with several updates: a ratio is clipped at 1 minus this."""
    clip_high: Annotated[float, Field(gt=0)] = 0.2
    """For grpo with several updates: a ratio is clipped at 1 plus this."""
    ratio: Ratio = Ratio.TOKEN
    """For grpo with several updates: each token's own ratio, or its sequence's geometric mean."""
    mask_cut_off: bool = False
    """For grpo: do not train on a sample that reached the length limit without stopping."""
    chord: Chord | None = None
    """For grpo: mix in cross-entropy on expert answers (CHORD)."""
    keep_best: GrpoMetric | None = None
    """Also keep the checkpoint that is best by this evaluation metric, and save it as the model."""

    @property
    def task(self) -> Task:
        return Task.REWARDED

    @property
    def updates_per_batch(self) -> int:
        return self.updates
