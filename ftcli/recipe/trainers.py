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
    """The expert rows to imitate, as a path or as a mapping with the keys of data.train. null uses data.train and its
    answers."""
    batch_size: Count | None = None
    """The number of expert rows in each step. null uses trainer.batch_size."""
    peak: Share = 0.9
    """The expert loss's share of the total loss at the end of warmup."""
    valley: Share = 0.05
    """The expert loss's share of the total loss at the end of the decay."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """The number of steps over which the expert loss's share rises from 0 to peak."""
    decay: Count = 200
    """The number of steps over which the expert loss's share falls from peak to valley, on a cosine curve."""
    phi: bool = False
    """Weight each expert token by p (1 - p), where p is the policy's probability for it."""


class TeacherServer(Section):
    """Names a vLLM or llama.cpp server that runs the teacher."""

    url: WebAddress
    """The URL of the teacher's server, such as http://localhost:8000. The prompts and answers are sent to it."""
    model: PublicText | None = None
    """The name of the teacher model on the server. null uses the server's only model."""
    api_key_variable: Text | None = None
    """The environment variable that holds the server's API key. null sends no key."""
    timeout: Seconds = 600
    """The time limit in seconds for one request. A request that takes longer is retried."""


class Common(Section):
    """Holds the keys that every trainer has, and the properties by which a trainer declares what it needs."""

    learning_rates: ClassVar[tuple[float, float]] = (2e-4, 1e-5)  # the default with an adapter, and without
    own_metrics: ClassVar[tuple[str, ...]] = ("loss",)  # of its evaluations, which keep_best may name
    has_dropout: ClassVar[bool] = False
    logit_copies: ClassVar[int] = 4  # how many tensors the size of a chunk's logits the loss holds at once
    keeps_reference: ClassVar[bool] = False  # in memory; else the reference scores the data once, before training

    epochs: Annotated[float, Field(gt=0)] = 1
    """The number of passes over the training data. It may be a fraction."""
    max_steps: Count | None = None
    """The number of optimizer steps in the run. It overrides epochs."""
    batch_size: Count = 16
    """The number of rows in each optimizer step, summed over all processes."""
    train_vision: TrainVision = TrainVision.NONE
    """Which vision weights are trained. projector trains the projector, and tower trains the projector and the vision
    tower. With an adapter, the tower gets LoRA."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """The number of tokens in each forward pass. It sets memory use and never changes the result. A longer row gets a
    pass to itself."""
    activation_checkpointing: Literal["auto", "tiled", "offloaded"] | bool = "auto"
    """Save memory by recomputing layers in the backward pass. auto does so when memory is short. For long rows, tiled
    also runs each MLP on a slice of tokens at a time, and offloaded also moves layer inputs off the device."""
    precision: Precision = Precision.AUTO
    """The floating-point type for computing. auto picks the fastest of fp32, bf16 and fp16 on this device. fp8 is bf16
    with the large matrix products in FP8."""
    quantize_for: ServedFormat | None = None
    """Quantisation-aware training: train with the weights rounded to the format that you will serve. Use q4_0 or q8_0
    for llama.cpp, and int4 or fp8 for vLLM."""
    router_balancing: Annotated[float, Field(ge=0)] = 0
    """For full fine-tuning of a mixture of experts: the weight of the loss that spreads tokens evenly over the experts.
    0.001 is a usual value."""
    tf32: bool = False
    """With precision fp32 on a recent NVIDIA GPU: speed up matrix products with TF32, which rounds their inputs to a
    10-bit mantissa."""
    save_dtype: SaveType = Precision.AUTO
    """The type of the saved weights. auto uses fp32 for adapters and for fp32 runs, and otherwise the base checkpoint's
    type."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for the row order, the adapter's initial weights and dropout."""
    eval_every: Count | Epochs | None = None
    """The number of steps or epochs between evaluations. Evaluation also runs before the first step and after the last
    step."""
    save_every: Count | Epochs | Duration | None = "15min"
    """The steps, epochs or time between checkpoints. null saves a checkpoint only when the run is stopped."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: PublicText | None = None
    """Save the step that scores best on this metric as the final model. Name a metric of the trainer, such as loss, or
    of the answers, such as macro_f1."""
    early_stopping: Count | None = None
    """End the run after this many evaluations in a row without a new best score. It needs keep_best."""
    measure_drift: bool = True
    """Report the drift: the KL divergence between the trained model and its base model on general prompts. It applies
    only to models that generate text."""
    max_drift: Annotated[float, Field(gt=0)] | None = None
    """Keep the drift from the base model under this many nats per token. ftcli does so by distilling from the base
    model, on different general prompts than it measures on."""
    drift_prompts: Annotated[Source | None, short_form("train", Path | Source | None)] = None
    """The general prompts for the drift, as a path or as a mapping with the keys of data.train. null uses ftcli's
    built-in, model-written prompts."""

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
    """For sft: the loss is cross-entropy, averaged over the step's trained tokens."""


class _Preference(Common):
    own_metrics = ("loss", "accuracy", "margin")

    @property
    def task(self) -> Task:
        return Task.PAIRS


class Referring(_Preference):
    """Holds the keys of dpo and kto, which measure the policy against a reference."""

    learning_rates = (1e-5, 1e-6)

    beta: Annotated[float, Field(gt=0)] = 0.1
    """For dpo and kto: the scale of the implicit rewards. A higher value keeps the model closer to the reference
    model."""
    reference: NamedModel | None = None
    """For dpo, kto and grpo: the reference model, which must have the same tokenizer. null uses the model as it was
    before training."""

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
    """For dpo: the default is sigmoid. simpo and orpo use no reference model."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """For dpo's sigmoid, robust and simpo losses: the fraction of pairs that are assumed to be mislabelled."""
    target_margin: Weight | None = None
    """For simpo: the margin by which the chosen answer's reward should exceed the rejected answer's reward. null means
    0.5."""
    sft_weight: Weight | None = None
    """For dpo: the weight of an added cross-entropy loss on the chosen answers. null means 1 for orpo, and 0
    otherwise."""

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
    """For kto: the only loss is kto."""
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
    """For reward: the only loss is bradley_terry."""
    centring: Weight = 0
    """For reward: the weight of the penalty (chosen reward + rejected reward)^2, which keeps rewards near zero. 0.01 is
    a usual value."""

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
    """For classify: the kind of prediction. auto chooses multi_label if the labels are lists, regression if they are
    fractional numbers, and single_label otherwise."""
    labels: Annotated[Annotated[list[Text], Field(min_length=2)] | None, AfterValidator(_all_different)] = None
    """For classify: every label, in the order of the head's outputs. null uses the training rows' labels, sorted."""
    class_weights: Literal["balanced"] | dict[Text, Annotated[float, Field(gt=0)]] | None = None
    """For classify: the loss weight of each label. balanced gives rare labels more weight. In a mapping such as {fraud:
    10}, unlisted labels have weight 1."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    """For classify: the fraction of each target's probability that is spread evenly over the labels. 0.1 is a usual
    value."""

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
    """For rerank: pointwise, the default, scores each passage separately, and listwise compares the passages of a
    row."""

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
    """For embed: the only loss is infonce, which uses every other passage in the step as a negative."""
    temperature: Annotated[float, Field(gt=0)] = 0.05
    """For embed: the loss divides cosine similarities by this value, which is 0.05 by default."""
    matryoshka: Annotated[list[Count], AfterValidator(_all_different)] = Field(default_factory=list)
    """For embed: smaller dimensions that the vectors can be truncated to, such as [64, 128]. The loss is also computed
    at each of these sizes."""
    pooling: Pooling = Pooling.AUTO
    """For embed: how token states become one vector. auto uses the base model's pooling. If the model defines none,
    auto uses mean for an encoder and last_token for a decoder."""
    query_prompt: Annotated[str, Mark.PUBLIC] | None = None
    """For embed: the text to put before every query, such as "query: ". null uses the base model's query prompt."""
    passage_prompt: Annotated[str, Mark.PUBLIC] | None = None
    """For embed: the text to put before every passage. null uses the base model's passage prompt."""

    @property
    def task(self) -> Task:
        return Task.EMBEDDED

    @property
    def separates_sequences(self) -> bool:
        return True


class Samples(Common):
    """Holds the keys of gkd and grpo, which can draw samples."""

    sampling: TrainingSampling = Field(default_factory=TrainingSampling)
    """For gkd and grpo: how samples are generated. The model's generation_config.json is not used for these
    settings."""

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
    """For gkd: the only loss is generalised_jsd."""
    teacher: NamedModel | None = None
    """For gkd: the teacher model. null uses the student as it was before training, and then needs teacher_context or
    teacher_context_file."""
    teacher_context: Text | None = None
    """For gkd: a template for extra text that only the teacher sees, such as "The answer is {answer}." for a hint."""
    teacher_context_file: AbsolutePath | None = None
    """For gkd: a file of extra text that only the teacher sees. The text is not a template, and it goes before
    teacher_context."""
    teacher_tokenizer: Literal["student", "own"] = "student"
    """For gkd: student gives the teacher the student's tokens. own gives it the same text, encoded with the teacher's
    tokenizer and chat template."""
    teacher_server: TeacherServer | None = None
    """For gkd: get the teacher's log-probabilities from this server. ftcli then loads only the config and tokenizer of
    trainer.teacher."""
    teacher_stored: bool = False
    """For gkd: score the data's answers with the teacher once, cache the scores, and train without the teacher in
    memory."""
    teacher_top_k: Count | None = None
    """For gkd: compare this many of the teacher's most likely tokens individually, and the other tokens as one group.
    null means 20 for teacher_server, 64 for teacher_stored or a teacher with a context or another tokenizer, and
    otherwise the whole vocabulary."""
    beta: Share = 0
    """For gkd: the divergence to minimise. 0, the default, is KL(teacher, student), 1 is KL(student, teacher), and 0.5
    is Jensen-Shannon."""
    temperature: Annotated[float, Field(gt=0)] = 1
    """For gkd: both models' logits are divided by this in the loss."""
    on_policy: Share = 0.5
    """For gkd: the fraction of steps that train on answers that the student samples."""
    teacher_samples: bool = False
    """For gkd: on steps where the student does not sample, train on the teacher's samples instead of the data's
    answers."""
    sft_weight: Weight = 0
    """For gkd: the weight of an added cross-entropy loss, on steps where the student does not sample."""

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
    """For grpo: the default is dapo, and docs/how-to/sampling.md describes each loss."""
    rewards: list[WrittenReward] = Field(default_factory=list)
    """For grpo: the rewards that score each sample. Each item is a name, file.py:function, or a mapping with a type. An
    environment can also give a reward."""
    agent: WrittenAgent = None
    """For grpo: your agent program, which runs each rollout. Give file.py:function, or a mapping with a command. See
    docs/how-to/own-agent.md."""
    tools: list[Tool] = Field(default_factory=list)
    """For grpo: the tools that the model may call. Each item is file.py:function or an MCP server. See
    docs/how-to/agents.md."""
    environment: ClassName | None = None
    """For grpo: an environment class, as file.py:Class. Each rollout gets an instance, which is reset with the
    rollout's row. Its methods are tools."""
    max_turns: Count = 8
    """For grpo with tools or an environment: the maximum number of model turns in a rollout."""
    tool_timeout: Seconds = 30
    """For grpo with tools or an environment: the time limit in seconds for one call."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """For grpo: the number of samples for each prompt."""
    beta: Weight = 0
    """For grpo: the weight of the KL penalty against the reference model, which is 0 by default."""
    reference: NamedModel | None = None
    """For grpo: the reference model for the KL penalty."""
    scale_rewards: Scaling = Scaling.GROUP
    """For grpo: divide advantages by the standard deviation of the rewards in the prompt's group (group) or in the
    whole step (batch). none does not divide."""
    updates: Count = 1
    """For grpo: the number of optimizer steps on each set of samples."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For grpo with updates above 1: the probability ratio is clipped from below at 1 minus this value."""
    clip_high: Annotated[float, Field(gt=0)] = 0.2
    """For grpo with updates above 1: the probability ratio is clipped from above at 1 plus this value."""
    ratio: Ratio = Ratio.TOKEN
    """For grpo with updates above 1: token uses each token's probability ratio, and sequence uses the geometric mean of
    a sequence's ratios."""
    correction: Correction = Correction.AUTO
    """For grpo: how to correct for differences between the sampler's and the trainer's probabilities. truncate caps
    each token's importance weight, and mask drops tokens with extreme weights. auto means truncate with vLLM,
    sampling.ahead or the score_centering loss, and none otherwise."""
    replay_routing: bool = False
    """For grpo on a mixture of experts: in training, route each token to the same experts as during sampling."""
    mask_cut_off: bool = False
    """For grpo: do not train on a sample that reached the length limit without stopping."""
    resample: Annotated[int, Field(ge=0)] = 0
    """For grpo: replace each group whose rewards are all equal with a group from another prompt, at most this many
    times a step."""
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
