"""Defines the recipe's `trainer` section, with a class for each trainer.

Besides its keys, each class declares what the trainer needs: its kind of data, frozen models, samples and rewards.
The rest of ftcli asks that, and not which trainer runs. `Common` lists the declarations, with their defaults.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field

from ftcli.recipe import template
from ftcli.recipe.agents import AgentOptions, McpServer, Tool, WrittenAgent
from ftcli.recipe.data import HEAD_TASKS, Source, Task
from ftcli.recipe.marks import Mark
from ftcli.recipe.models import BaseModel, NamedModel
from ftcli.recipe.rewards import ClassName, Model, WrittenReward
from ftcli.recipe.sampling import Sampling, SamplingEngine, TrainingSampling
from ftcli.recipe.values import (
    AbsolutePath,
    Count,
    Duration,
    Epochs,
    PublicText,
    Seconds,
    Section,
    Text,
    WebAddress,
    default_type,
    short_form,
)


class SftLoss(StrEnum):
    """Lists the losses of sft."""

    CROSS_ENTROPY = "next_token_softmax_cross_entropy"


class DpoLoss(StrEnum):
    """Lists the losses of dpo."""

    SIGMOID = "sigmoid"
    HINGE = "hinge"
    IPO = "ipo"
    ROBUST = "robust"
    APO_ZERO = "apo_zero"
    APO_DOWN = "apo_down"
    SIMPO = "simpo"
    ORPO = "orpo"


class KtoLoss(StrEnum):
    """Lists the losses of kto."""

    KTO = "kto"


class RewardLoss(StrEnum):
    """Lists the losses of a reward model."""

    BRADLEY_TERRY = "bradley_terry"


class GkdLoss(StrEnum):
    """Lists the losses of gkd."""

    JSD = "generalised_jsd"


class GrpoLoss(StrEnum):
    """Lists the losses of grpo."""

    GRPO = "grpo"
    DAPO = "dapo"
    DR_GRPO = "dr_grpo"
    CISPO = "cispo"
    SCORE_CENTERING = "score_centering"


class Correction(StrEnum):
    """Says how a token is weighted for the gap between the sampler that drew it and the policy that trains on it."""

    AUTO = "auto"
    NONE = "none"
    TRUNCATE = "truncate"
    MASK = "mask"


class Problem(StrEnum):
    """Says what a classifier gives for a text: one label, any number of labels, or a number."""

    AUTO = "auto"
    SINGLE_LABEL = "single_label"
    MULTI_LABEL = "multi_label"
    REGRESSION = "regression"


class RerankLoss(StrEnum):
    """Lists the losses of rerank."""

    POINTWISE = "pointwise"
    LISTWISE = "listwise"


class EmbedLoss(StrEnum):
    """Lists the losses of embed."""

    INFONCE = "infonce"


class Pooling(StrEnum):
    """Says how the hidden states of a text's tokens become its vector."""

    AUTO = "auto"
    MEAN = "mean"
    WEIGHTED_MEAN = "weighted_mean"
    FIRST_TOKEN = "first_token"
    LAST_TOKEN = "last_token"


class Scaling(StrEnum):
    """Says over which rewards the standard deviation is taken that divides an advantage."""

    GROUP = "group"
    BATCH = "batch"
    NONE = "none"


class Ratio(StrEnum):
    """Says whether the importance ratio is taken for each token or for its whole sequence."""

    TOKEN = "token"
    SEQUENCE = "sequence"


class Precision(StrEnum):
    """Names a floating-point type."""

    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"


# The types that weights can be saved in.
SaveType = Literal[Precision.AUTO, Precision.FP32, Precision.BF16, Precision.FP16]


class ServedFormat(StrEnum):
    """Names a quantised format whose rounding needs no search: two of llama.cpp's, and two of compressed-tensors'."""

    Q4_0 = "q4_0"
    Q8_0 = "q8_0"
    INT4 = "int4"
    FP8 = "fp8"

    @property
    def is_gguf(self) -> bool:
        return self in (ServedFormat.Q4_0, ServedFormat.Q8_0)


class TrainVision(StrEnum):
    """Says which of the weights that images pass through are trained."""

    NONE = "none"
    PROJECTOR = "projector"
    TOWER = "tower"


Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Chord(Section):
    """Mixes cross-entropy on expert answers into grpo's loss."""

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


class TeacherServer(Section):
    """Names a vLLM or llama.cpp server that runs the teacher."""

    url: WebAddress
    """The server, such as http://localhost:8000. It is sent the prompts and the answers."""
    model: PublicText | None = None
    """The teacher's name there; null is the server's only model."""
    api_key_variable: Text | None = None
    """The environment variable that holds the server's key; null sends none."""
    timeout: Seconds = 600
    """Seconds for one request, after which it is tried again."""


class Common(Section):
    """Holds the keys that every trainer has, and the properties by which a trainer declares what it needs."""

    learning_rates: ClassVar[tuple[float, float]] = (2e-4, 1e-5)  # the default with an adapter, and without
    own_metrics: ClassVar[tuple[str, ...]] = ("loss",)  # of its evaluations, which keep_best may name
    has_dropout: ClassVar[bool] = False
    logit_copies: ClassVar[int] = 4  # how many tensors the size of a chunk's logits the loss holds at once
    keeps_reference: ClassVar[bool] = False  # in memory; else the reference scores the data once, before training

    epochs: Annotated[float, Field(gt=0)] = 1
    """Passes over the data; may be a fraction."""
    max_steps: Count | None = None
    """The number of optimizer steps; overrides epochs."""
    batch_size: Count = 16
    """Records per optimizer step, over all processes."""
    train_vision: TrainVision = TrainVision.NONE
    """With images: also train the projector, or that and the vision tower. With an adapter, the tower gets LoRA."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """Tokens per forward pass. It sets memory use and never changes the result; a longer record runs alone."""
    activation_checkpointing: Literal["auto", "tiled", "offloaded"] | bool = "auto"
    """Recompute layers in the backward pass; auto does where needed. tiled and offloaded save more on long rows."""
    precision: Precision = Precision.AUTO
    """The arithmetic; auto is the fastest of fp32, bf16 and fp16 here. fp8 is bf16 with the large products in FP8."""
    quantize_for: ServedFormat | None = None
    """Train with the weights rounded as this format has them: q4_0 or q8_0 for llama.cpp, int4 or fp8 for vLLM."""
    router_balancing: Annotated[float, Field(ge=0)] = 0
    """The weight of a loss that spreads tokens evenly over the experts, in full fine-tuning; 0.001 is usual."""
    tf32: bool = False
    """With precision fp32 on a recent NVIDIA GPU: faster matrix products, with factors rounded to 10 bits."""
    save_dtype: SaveType = Precision.AUTO
    """The saved weights' type; auto is fp32 for adapters and fp32 runs, else that of the base checkpoint."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the row order, the adapter's first weights and dropout."""
    eval_every: Count | Epochs | None = None
    """Steps, or epochs, between evaluations. Evaluation also runs before the first step and after the last."""
    save_every: Count | Epochs | Duration | None = "15min"
    """Steps, epochs or time between checkpoints; null saves one only when the run is stopped."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: PublicText | None = None
    """Save the step that is best by this metric as the model: the trainer's own, such as loss, or one like macro_f1."""
    early_stopping: Count | None = None
    """Finish after this many evaluations in a row that do not beat the best. Needs keep_best."""
    measure_drift: bool = True
    """Report how far a model that writes text has moved from its base, as a KL divergence on general prompts."""
    max_drift: Annotated[float, Field(gt=0)] | None = None
    """Hold that drift under this many nats a token, by distilling from the base on other general prompts."""
    drift_prompts: Annotated[Source | None, short_form("train", Path | Source | None)] = None
    """The general prompts, as a path or with the keys of data.train; null is ftcli's model-written set."""

    @property
    def recomputes(self) -> bool:
        """Returns whether activations are checkpointed. It is false for auto, until the memory plan replaces that."""
        return self.activation_checkpointing is True or self.tiles

    @property
    def tiles(self) -> bool:
        """Returns whether the MLPs compute a tile of tokens at a time, to save memory."""
        return self.activation_checkpointing in ("tiled", "offloaded")

    @property
    def task(self) -> Task:
        """Returns the kind of rows that the trainer needs."""
        return Task.ANSWERS

    @property
    def parsed_as(self) -> Task:
        """Returns the kind of rows that records are parsed as, which may hold more than `task` needs."""
        return self.task

    @property
    def trains_head(self) -> bool:
        """Returns whether the model is to give labels, rankings or vectors for plain texts."""
        return self.task in HEAD_TASKS

    @property
    def generates(self) -> bool:
        """Returns whether the model is to write text."""
        return not self.trains_head and self.task != Task.SCORED_PAIRS

    @property
    def has_drift(self) -> bool:
        """Returns whether the run measures its drift from the base."""
        return self.generates and self.measure_drift

    @property
    def separates_sequences(self) -> bool:
        """Returns whether a record's sequences go into micro-batches one by one, so that no pass need hold them all."""
        return False

    @property
    def updates_per_batch(self) -> int:
        """Returns how many optimizer steps are taken on each batch of records."""
        return 1

    @property
    def needs_reference(self) -> bool:
        """Returns whether the loss compares the policy with a reference model."""
        return False

    @property
    def sampling_options(self) -> Sampling | None:
        """Returns how the trainer draws samples, or None if it has no such keys."""
        return None

    @property
    def server_options(self) -> TrainingSampling | None:
        """Returns the sampling section if a vLLM server draws the samples, and otherwise None."""
        return None

    @property
    def agent_options(self) -> AgentOptions | None:
        """Returns the tools, the environment or the user's agent, or None if samples have one turn."""
        return None

    @property
    def steps_ahead(self) -> int:
        """Returns how many steps before its own a step's sampling may begin."""
        return 0

    @property
    def replays_routing(self) -> bool:
        """Returns whether training takes each token's experts from the sampler."""
        return False

    @property
    def samples_per_prompt(self) -> int:
        """Returns how many samples of each record a step may draw."""
        return 0

    @property
    def longest_sample(self) -> int:
        """Returns the most tokens that a sample may add to its prompt."""
        return self.sampling_options.max_new_tokens if self.sampling_options else 0

    @property
    def reward_specs(self) -> list[WrittenReward]:
        """Returns the rewards that score the trainer's samples."""
        return []

    @property
    def expert_mixing(self) -> Chord | None:
        """Returns the options of CHORD, which mixes in cross-entropy on expert answers, or None without it."""
        return None

    def frozen_models(self) -> dict[str, BaseModel]:
        """Returns the models that the trainer uses and does not train, by their keys within this section."""
        return {}

    def with_frozen_models(self, models: dict[str, BaseModel]) -> Self:
        """Returns a copy with its frozen models replaced. `models` has the keys that `frozen_models` returns."""
        return self.model_copy(update=models)

    def resolved(self) -> Self:
        """Returns a copy in which the defaults that depend on other keys are written out."""
        return self


class Sft(Common):
    """Fine-tunes on the rows' answers, with cross-entropy."""

    learning_rates = (4e-4, 4e-5)  # at a width of 2,048; see optim/default_rate.py
    has_dropout = True
    own_metrics = ("loss", "perplexity", "token_accuracy")

    type: Literal["sft"] = "sft"
    """The training method."""
    loss: SftLoss = SftLoss.CROSS_ENTROPY
    """For sft: the loss, averaged over the step's trained tokens."""


class _Preference(Common):
    own_metrics = ("loss", "accuracy", "margin")

    @property
    def task(self) -> Task:
        return Task.PAIRS


class Referring(_Preference):
    """Holds the keys of dpo and kto, which measure the policy against a reference."""

    learning_rates = (1e-5, 1e-6)

    beta: Annotated[float, Field(gt=0)] = 0.1
    """For dpo and kto: the scale of the rewards. Higher keeps the model nearer its reference."""
    reference: NamedModel | None = None
    """For dpo, kto and grpo: a model with the same tokenizer to measure against; null is the policy before training."""

    @property
    def needs_reference(self) -> bool:
        return True

    def frozen_models(self) -> dict[str, BaseModel]:
        return {"reference": self.reference} if self.reference else {}


class Dpo(Referring):
    """Trains on chosen and rejected answers, by direct preference optimisation or one of its relatives."""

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

    def resolved(self) -> Self:
        defaults = {}
        if self.target_margin is None and self.loss == DpoLoss.SIMPO:
            defaults["target_margin"] = 0.5
        if self.sft_weight is None:
            defaults["sft_weight"] = 1.0 if self.loss == DpoLoss.ORPO else 0.0
        return self.model_copy(update=defaults)


class Kto(Referring):
    """Trains on answers that are labelled good or bad, by Kahneman-Tversky optimisation."""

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
    """Trains a reward model on chosen and rejected answers."""

    logit_copies = 0

    type: Literal["reward"]
    """The training method."""
    loss: RewardLoss = RewardLoss.BRADLEY_TERRY
    """For reward: bradley_terry."""
    centring: Weight = 0
    """For reward: the weight of (chosen + rejected)^2, which keeps rewards around zero; 0.01 is usual."""

    @property
    def task(self) -> Task:
        return Task.SCORED_PAIRS


CLASS_METRICS = {  # of each problem, with the one that a sweep ranks by first
    Problem.SINGLE_LABEL: ("accuracy", "macro_f1", "calibration_error", "loss"),
    Problem.MULTI_LABEL: ("micro_f1", "macro_f1", "accuracy", "calibration_error", "loss"),
    Problem.REGRESSION: ("rmse", "mae", "pearson", "spearman", "loss"),
}
RETRIEVAL_METRICS = ("ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10")


def _all_different(items: list[Any] | None) -> list[Any] | None:
    if items and len(set(items)) < len(items):
        raise ValueError("lists an item twice. Keep one.")
    return items


class _Head(Common):
    learning_rates = (5e-4, 2e-5)
    logit_copies = 0


class Classify(_Head):
    """Trains transformers' sequence-classification head to give a text's label, its labels or a number."""

    has_dropout = True
    own_metrics = tuple(dict.fromkeys(["loss", *(name for names in CLASS_METRICS.values() for name in names)]))

    type: Literal["classify"]
    """The training method."""
    problem: Problem = Problem.AUTO
    """For classify: auto is multi_label if rows have lists, regression if they have fractions, else single_label."""
    labels: Annotated[Annotated[list[Text], Field(min_length=2)] | None, AfterValidator(_all_different)] = None
    """For classify: every label, in the order of the head's outputs; null is those of the training rows, sorted."""
    class_weights: Literal["balanced"] | dict[Text, Annotated[float, Field(gt=0)]] | None = None
    """For classify: balanced weighs rare labels up; or weights by label, as in {fraud: 10}, where the rest have 1."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    """For classify: the share of each target that is spread evenly over the labels; 0.1 is usual."""

    @property
    def task(self) -> Task:
        return Task.CLASSES

    @property
    def knows_outputs(self) -> bool:
        """Returns whether these keys say what the head gives, without a look at the rows."""
        return self.problem == Problem.REGRESSION or (self.problem != Problem.AUTO and bool(self.labels))


class Rerank(_Head):
    """Trains a cross-encoder, which reads a query with one passage and scores how well the passage answers it."""

    own_metrics = (*RETRIEVAL_METRICS, "loss")

    type: Literal["rerank"]
    """The training method."""
    loss: RerankLoss = RerankLoss.POINTWISE
    """For rerank: pointwise, the default, judges each passage alone; listwise compares the passages of a row."""

    @property
    def task(self) -> Task:
        return Task.RANKED

    @property
    def separates_sequences(self) -> bool:
        return self.loss == RerankLoss.POINTWISE


class Embed(_Head):
    """Trains a model to give each text a vector, so that a query's is nearest to those of its positive passages."""

    learning_rates = (2e-4, 2e-5)
    own_metrics = (*RETRIEVAL_METRICS, "loss")

    type: Literal["embed"]
    """The training method."""
    loss: EmbedLoss = EmbedLoss.INFONCE
    """For embed: infonce, in which every other passage of the step is a negative."""
    temperature: Annotated[float, Field(gt=0)] = 0.05
    """For embed: cosine similarities are divided by this in the loss; 0.05 by default."""
    matryoshka: Annotated[list[Count], AfterValidator(_all_different)] = Field(default_factory=list)
    """For embed: shorter sizes that a vector may be cut to, such as [64, 128]. Each adds its loss."""
    pooling: Pooling = Pooling.AUTO
    """For embed: auto is the base model's pooling; without one, mean for an encoder and last_token for a decoder."""
    query_prompt: Annotated[str, Mark.PUBLIC] | None = None
    """For embed: text that goes before every query, such as "query: "; null is the base model's."""
    passage_prompt: Annotated[str, Mark.PUBLIC] | None = None
    """For embed: text that goes before every passage; null is the base model's."""

    @property
    def task(self) -> Task:
        return Task.EMBEDDED

    @property
    def separates_sequences(self) -> bool:
        return True


class Samples(Common):
    """Holds the keys of gkd and grpo, which can draw samples."""

    sampling: TrainingSampling = Field(default_factory=TrainingSampling)
    """For gkd and grpo: how samples are drawn. The model's own generation settings are not used."""

    @property
    def sampling_options(self) -> Sampling:
        return self.sampling.drawing

    @property
    def server_options(self) -> TrainingSampling | None:
        return self.sampling if self.sampling.engine == SamplingEngine.VLLM else None

    @property
    def steps_ahead(self) -> int:
        return int(self.sampling.ahead)


class Gkd(Samples):
    """Trains a student to match a teacher, by generalised knowledge distillation."""

    logit_copies = 10
    own_metrics = ("loss", "divergence")

    type: Literal["gkd"]
    """The training method."""
    loss: GkdLoss = GkdLoss.JSD
    """For gkd: generalised_jsd."""
    teacher: NamedModel | None = None
    """For gkd: the model to learn from; null is the student before training, which then needs a context."""
    teacher_context: Text | None = None
    """For gkd: a template for text that only the teacher is given, such as "The answer is {answer}."."""
    teacher_context_file: AbsolutePath | None = None
    """For gkd: a file of text that only the teacher is given, as it is written and before teacher_context."""
    teacher_tokenizer: Literal["student", "own"] = "student"
    """For gkd: the teacher reads the student's tokens; or the same text, in its own tokenizer and chat template."""
    teacher_server: TeacherServer | None = None
    """For gkd: ask this server for the teacher's scores. Of teacher, only the config and the tokenizer are read."""
    teacher_stored: bool = False
    """For gkd: score the data's answers once, into the cache, and train without the teacher in memory."""
    teacher_top_k: Count | None = None
    """For gkd: the teacher's likeliest tokens that count singly; null is all if it can be, 20 on a server, else 64."""
    beta: Share = 0
    """For gkd: 0, the default, is KL(teacher, student); 1 is KL(student, teacher), and 0.5 is Jensen-Shannon."""
    temperature: Annotated[float, Field(gt=0)] = 1
    """For gkd: both models' logits are divided by this in the loss."""
    on_policy: Share = 0.5
    """For gkd: the share of steps whose answers the student samples."""
    teacher_samples: bool = False
    """For gkd: on the other steps, use the teacher's samples and not the data's answers."""
    sft_weight: Weight = 0
    """For gkd: the weight of cross-entropy, on the steps that the student does not sample."""

    @property
    def task(self) -> Task:
        if self.on_policy == 1 or self.teacher_samples:  # no step uses the data's answers
            return Task.PROMPTS
        return Task.ANSWERS

    @property
    def parsed_as(self) -> Task:
        return Task.REWARDED if self.context_reads_columns else self.task  # those rows keep their columns

    @property
    def samples_per_prompt(self) -> int:
        return 1 if self.on_policy or self.teacher_samples else 0

    @property
    def has_context(self) -> bool:
        """Returns whether the teacher is given text that the student is not."""
        return bool(self.teacher_context or self.teacher_context_file)

    @property
    def context_reads_columns(self) -> bool:
        """Returns whether the teacher's context differs from row to row."""
        return any(not name.startswith(template.LITERAL) for name in template.columns(self.teacher_context))

    @property
    def teacher_has_prompts(self) -> bool:
        """Returns whether the teacher's prompts are other tokens than the student's."""
        return self.has_context or self.teacher_tokenizer == "own"

    @property
    def keeps_teacher(self) -> bool:
        """Returns whether the teacher's weights are in memory while the student trains."""
        return not (self.teacher_server or self.teacher_stored)

    @property
    def top_k(self) -> int | None:
        """Returns how many of the teacher's tokens count singly; or None if all do, in the student's micro-batches."""
        if self.teacher_top_k:
            return self.teacher_top_k
        if self.teacher_server:
            return 20  # the most that vLLM gives, unless it is started otherwise
        return 64 if self.teacher_stored or self.teacher_has_prompts else None

    def frozen_models(self) -> dict[str, BaseModel]:
        return {"teacher": self.teacher} if self.teacher else {}

    def resolved(self) -> Self:
        return self.model_copy(update={"teacher_top_k": self.top_k})


class Grpo(Samples):
    """Trains on rewarded samples, by group-relative policy optimisation."""

    learning_rates = (1e-5, 1e-6)
    keeps_reference = True
    own_metrics = ("reward",)

    type: Literal["grpo"]
    """The training method."""
    loss: GrpoLoss = GrpoLoss.DAPO
    """For grpo: dapo by default; see docs/how-to/sampling.md."""
    rewards: list[WrittenReward] = Field(default_factory=list)
    """For grpo: a list, each a name, file.py:function, or a mapping with a type. An environment may give one too."""
    agent: WrittenAgent = None
    """For grpo: your own agent, as file.py:function or a mapping with a command; see docs/how-to/own-agent.md."""
    tools: list[Tool] = Field(default_factory=list)
    """For grpo: what the model may call, each file.py:function or an MCP server; see docs/how-to/agents.md."""
    environment: ClassName | None = None
    """For grpo: file.py:Class. Each rollout has an instance, reset from its row, whose methods are tools."""
    max_turns: Count = 8
    """For grpo with tools or an environment: the most times that the model speaks in a rollout."""
    tool_timeout: Seconds = 30
    """For grpo with tools or an environment: seconds for one call."""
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
    correction: Correction = Correction.AUTO
    """For grpo: how to weight tokens for the sampler's gap. auto is truncate, or none if the sampler is the policy."""
    replay_routing: bool = False
    """For grpo on a mixture of experts: give each token in training to the experts that the sampler gave it to."""
    mask_cut_off: bool = False
    """For grpo: do not train on a sample that reached the length limit without stopping."""
    resample: Annotated[int, Field(ge=0)] = 0
    """For grpo: replace groups whose rewards are all equal by other prompts' groups, at most this many times a step."""
    chord: Chord | None = None
    """For grpo: mix in cross-entropy on expert answers (CHORD)."""

    @property
    def task(self) -> Task:
        return Task.REWARDED

    @property
    def updates_per_batch(self) -> int:
        return self.updates

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    @property
    def samples_per_prompt(self) -> int:
        return self.group_size

    @property
    def reward_specs(self) -> list[WrittenReward]:
        return self.rewards

    @property
    def agent_options(self) -> AgentOptions | None:
        if not (self.tools or self.environment or self.agent):
            return None
        functions = [tool for tool in self.tools if isinstance(tool, str)]
        servers = tuple(tool for tool in self.tools if isinstance(tool, McpServer))
        return AgentOptions(functions, self.environment, self.max_turns, self.tool_timeout, servers, self.agent)

    @property
    def chosen_correction(self) -> Correction:
        """Returns `correction`, with auto decided by whether the samples may come from other weights or arithmetic."""
        if self.correction != Correction.AUTO:
            return self.correction
        is_off_policy = self.server_options or self.sampling.ahead or self.loss == GrpoLoss.SCORE_CENTERING
        return Correction.TRUNCATE if is_off_policy else Correction.NONE

    @property
    def replays_routing(self) -> bool:
        return self.replay_routing

    @property
    def expert_mixing(self) -> Chord | None:
        return self.chord

    def frozen_models(self) -> dict[str, BaseModel]:
        models = {}
        if self.reference:
            models["reference"] = self.reference
        for index, reward in enumerate(self.rewards):
            if isinstance(reward, Model):
                models[f"rewards.{index}"] = reward
        return models

    def with_frozen_models(self, models: dict[str, BaseModel]) -> Self:
        rewards = [models.get(f"rewards.{index}", reward) for index, reward in enumerate(self.rewards)]
        return self.model_copy(update={"reference": models.get("reference"), "rewards": rewards})


HeadOptions = Classify | Rerank | Embed
Trainer = Annotated[
    Sft | Dpo | Kto | Reward | Gkd | Grpo | HeadOptions, Field(discriminator="type"), default_type("sft")
]
