"""Lists the pairs of features that cannot be used together, and checks a run against that table.

Most features show in the recipe's keys or in a local model's config, so `validate` refuses them. Code that finds a
feature later, in the data or the loaded model, passes it to `require_compatible`.

docs/reference/compatibility.md is generated from the table by `make generated`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from operator import not_
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.errors import InputError
from ftcli.recipe.conflicts import Conflict
from ftcli.recipe.data import HeldOut, Task
from ftcli.recipe.machine import launched_world
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Gkd
from ftcli.recipe.values import Section, epochs_in


class Feature(NamedTuple):
    """Names something that a run may use. It is in use if `is_on` accepts the value at one of its keys."""

    name: str
    keys: str  # separated by spaces, and without the numbers of list items
    is_on: Callable[[Any], object] = bool


class Limit(StrEnum):
    """Says whose limit keeps two features apart. No implementation could lift a limit of the method."""

    METHOD = "the method"
    FTCLI = "ftcli"
    BITSANDBYTES = "bitsandbytes"
    DEEPSPEED = "DeepSpeed"
    PEFT = "peft"
    PYTORCH = "PyTorch"
    VLLM = "vLLM"


class Incompatibility(NamedTuple):
    """Describes two features that are refused together. The reason is shown after the key of the first."""

    first: Feature
    second: Feature
    limit: Limit
    reason: str
    fix: str


def _is(*values: object) -> Callable[[Any], bool]:
    return lambda value: value in values


# For a feature that no key's value shows. Its key says only where a refusal is reported.
_FOUND_ELSEWHERE = _is()

# Adapters and quantisation
FULL_TUNING = Feature("full fine-tuning", "adapter", not_)
ADAPTER = Feature("an adapter", "adapter")
ADAPTER_DROPOUT = Feature("an adapter's dropout", "adapter.dropout")
SAVED_ADAPTER = Feature("a saved adapter", "adapter.path")
DORA = Feature("DoRA", "adapter.dora")
EXPERT_LORA = Feature("LoRA on experts", "adapter.experts")
WHOLE_MODULES = Feature("modules that an adapter trains whole", "adapter.modules_to_save")
TOKEN_ROWS = Feature("embedding rows that an adapter trains", "adapter", _FOUND_ELSEWHERE)
EMBEDDING_LORA = Feature("LoRA on the embedding or head", "adapter.target_modules", _FOUND_ELSEWHERE)
UNGATED_EXPERT_LORA = Feature("LoRA on experts that have no fused gate", "adapter.experts", _FOUND_ELSEWHERE)
RENAMED_EXPERT_LORA = Feature("LoRA on experts that transformers renames", "adapter.experts", _FOUND_ELSEWHERE)
FP32_ADAPTER_ON_GPU = Feature("an adapter in fp32 on a GPU", "trainer.precision", _FOUND_ELSEWHERE)
QUANTISATION = Feature("quantisation", "base_model.quantization")
INT8 = Feature("int8", "base_model.quantization", _is("int8"))
INT8_EMBEDDINGS = Feature("embeddings in 8 bits", "base_model.quantize_embeddings")
ROUNDED_BASE = Feature("a base that ftcli quantises", "base_model.quantization base_model.quantize_embeddings")
QUANTIZE_FOR = Feature("training for a quantised format", "trainer.quantize_for")
FOR_GGUF = Feature("training for q4_0 or q8_0", "trainer.quantize_for", _FOUND_ELSEWHERE)
SHARDED_NF4 = Feature("nf4 on fsdp", "engine.type", _FOUND_ELSEWHERE)

# Models
HYBRID = Feature("a model with recurrent or convolutional layers", "base_model", _FOUND_ELSEWHERE)
MODULE_PER_EXPERT = Feature("a model with a module per expert", "base_model", _FOUND_ELSEWHERE)
GROWN_EMBEDDINGS = Feature("new tokens that need new embeddings", "base_model", _FOUND_ELSEWHERE)
DEQUANTISED = Feature("a checkpoint that is dequantised", "base_model", _FOUND_ELSEWHERE)

# Trainers and optimizers
KTO = Feature("kto", "trainer.type", _is("kto"))
REWARD_MODEL = Feature("a reward model", "trainer.type", _is("reward"))
ANY_HEAD = Feature("a model that writes no text", "trainer.type", _is("reward", "classify", "rerank", "embed"))
EMBED = Feature("embed", "trainer.type", _is("embed"))
GKD = Feature("gkd", "trainer.type", _is("gkd"))
GRPO = Feature("grpo", "trainer.type", _is("grpo"))
ON_POLICY = Feature("gkd on the student's samples", "trainer.on_policy")
AGENT = Feature("an agent", "trainer.tools trainer.environment trainer.agent")
ROUTING_REPLAY = Feature("routing replay", "trainer.replay_routing")
CHORD_ON_TRAINING_ROWS = Feature(
    "CHORD on the training rows", "trainer.chord", lambda chord: chord and not chord.expert
)
SEVERAL_UPDATES = Feature("several updates on each set of samples", "trainer.updates", lambda updates: updates > 1)
ROUTER_BALANCING = Feature("router balancing", "trainer.router_balancing")
FP16 = Feature("fp16", "trainer.precision", _is("fp16"))
FP8 = Feature("fp8", "trainer.precision", _is("fp8"))
LOG_RATIOS = Feature("dpo with a reference, kto or grpo", "trainer.type", _FOUND_ELSEWHERE)
LENGTH_IN_EPOCHS = Feature("a run that is counted in epochs", "trainer.max_steps", not_)
INTERVAL_IN_EPOCHS = Feature(
    "an interval in epochs", "trainer.eval_every trainer.save_every", lambda interval: epochs_in(str(interval))
)
CHOICES = Feature("evaluating by choices", "evaluation.choices")
RATE_RACE = Feature("a race of learning rates", "optimizer.learning_rate", _is("auto"))
GKD_OR_GRPO = Feature("gkd or grpo", "trainer.type", _is("gkd", "grpo"))
MUON_CLIP = Feature("muon_clip", "optimizer.type", _is("muon_clip"))
ADAMW_8BIT = Feature("adamw_8bit", "optimizer.type", _is("adamw_8bit"))
WHOLE_TENSOR_OPTIMIZER = Feature("adafactor or muon", "optimizer.type", _is("adafactor", "muon", "muon_clip"))
COMPACT = Feature("compact full fine-tuning", "optimizer.compact", _is(True))
NOT_BF16 = Feature("fp32 or fp16", "trainer.precision", _is("fp32", "fp16"))

# Teachers
TEACHER_SAMPLES = Feature("the teacher's samples", "trainer.teacher_samples")
DATA_ANSWERS = Feature("gkd on the data's answers", "trainer.on_policy", _FOUND_ELSEWHERE)
LOSS_TEMPERATURE = Feature("a temperature in gkd's loss", "trainer.temperature", lambda value: value != 1)
SERVED_TEACHER = Feature("a served teacher", "trainer.teacher_server")
STORED_TEACHER = Feature("a stored teacher", "trainer.teacher_stored")
OWN_TOKENIZER = Feature("a teacher with its own tokenizer", "trainer.teacher_tokenizer", _is("own"))
CONTEXT = Feature("a teacher's context", "trainer.teacher_context trainer.teacher_context_file")
ROW_CONTEXT = Feature("a teacher's context from columns", "trainer.teacher_context", _FOUND_ELSEWHERE)

# Sampling
GREEDY = Feature("greedy sampling", "trainer.sampling", lambda options: not options.temperature or options.top_k == 1)
EXTREME_TEMPERATURE = Feature(
    "a temperature below 0.01 or above 2", "trainer.sampling.temperature", lambda value: 0 < value < 0.01 or value > 2
)
VLLM = Feature("sampling with vLLM", "trainer.sampling.engine", _is("vllm"))
STARTED_VLLM = Feature("a vLLM server that ftcli starts", "trainer.sampling.gpus")
SAMPLING_AHEAD = Feature("sampling ahead", "trainer.sampling.ahead")

# Data
STREAM = Feature("a stream", "data.train.streaming")
CACHED_SOURCE = Feature("a training source that does not stream", "data.train.streaming", not_)
ROW_LIMIT = Feature("a sample of the training rows", "data.train.limit")
FIRST_ROWS = Feature("the first training rows", "data.train.first")
HOLD_OUT = Feature("a hold-out", "data.eval", lambda rows: isinstance(rows, HeldOut))
DEDUPLICATION = Feature("deduplication", "data.deduplicate")
IMAGES = Feature("images", "data.images data.train.images data.eval.images")
TRAINING_IMAGES = Feature("images in the training rows", "data.images data.train.images")
RAW_TEXT_ROWS = Feature("raw text", "data.text data.train.text data.eval.text")
SYSTEM_MESSAGE = Feature("a system message", "data.system data.train.system data.eval.system")
TRAINED_PROMPTS = Feature("training on the prompts", "preprocessing.train_on", _is("everything"))
NO_TEMPLATE = Feature("no chat template", "preprocessing.chat_template", _is("none"))
TEXT_TEMPLATE = Feature("no chat template, or chatml_tools", "preprocessing.chat_template", _is("none", "chatml_tools"))

# Engines
SHARDING = Feature("fsdp or deepspeed", "engine.type", _is("fsdp", "deepspeed"))
FSDP = Feature("fsdp", "engine.type", _is("fsdp"))
DEEPSPEED = Feature("deepspeed", "engine.type", _is("deepspeed"))
WHOLE_WEIGHTS_ZERO = Feature("ZeRO stage 1 or 2", "engine.zero_stage", _is(1, 2))
SHARDED_GRADIENTS_ZERO = Feature("ZeRO stage 2 or 3", "engine.zero_stage", _is(2, 3))
ZERO_3 = Feature("ZeRO stage 3", "engine.zero_stage", _is(3))
OFFLOADED_OPTIMIZER = Feature("offloading only the optimizer", "engine.offload", _is("optimizer"))
OFFLOADED_WEIGHTS = Feature("offloading the weights", "engine.offload", _is("all"))
COMPILE = Feature("compiling", "engine.compile", _is(True))
SEQUENCE_PARALLEL = Feature("sequence parallelism", "engine.sequence_parallel", lambda size: size > 1)
MPS = Feature("an Apple GPU", "engine.device", _is("mps"))
SEVERAL_PROCESSES = Feature(
    "several processes", "engine.processes", lambda count: count not in ("auto", 1) or launched_world() not in (None, 1)
)
SEVERAL_MACHINES = Feature("several machines", "engine.processes", _FOUND_ELSEWHERE)

# Reasons and fixes that several rows share
_ONLY_NF4 = (
    "a quantised model can be sharded only by fsdp, and only as nf4 with plain LoRA",
    "Use the ddp engine, or remove base_model.quantization.",
)
_ROUTES_DIFFER = (
    "this model has a module per expert, and ranks that route differently would hang",
    "Use the ddp engine, or deepspeed with zero_stage 1.",
)
_NOT_ON_EXPERTS = (
    "does not work on experts, where LoRA is added to the weights",
    "Remove it, or remove adapter.experts.",
)
_ONE_PROCESS = "mps runs one process, on the ddp engine", "Write auto or cpu."
_UNFIT_FOR_VLLM = "makes an adapter that vLLM does not take", "Remove it, or sample with the ftcli engine."
_EXPORT_FIRST = "Sample with the ftcli engine; or train these weights in a first run, and start from its export."
_ANSWERS_FIRST = "Remove it. To learn from the teacher's answers, write them with ftcli generate, and train on those."
_OTHER_PROMPTS = "trains on the prompts, and the teacher's prompts differ from the student's", "Remove it."
_STEPS_END_A_STREAM = "Remove it; trainer.max_steps limits how much of a stream is read."

# fmt: off
# A stream's reader also refuses each row that has an image, as it comes.
STREAMED_IMAGES = Incompatibility(TRAINING_IMAGES, STREAM, Limit.FTCLI,
    "rows with images cannot be streamed", "Remove streaming.")

INCOMPATIBLE = (
    # Adapters and quantisation
    Incompatibility(QUANTISATION, FULL_TUNING, Limit.METHOD,
        "freezes the weights, so nothing would train", "Add adapter: {type: lora}, or remove this key."),
    Incompatibility(DEEPSPEED, QUANTISATION, Limit.FTCLI, *_ONLY_NF4),
    Incompatibility(FSDP, INT8, Limit.FTCLI, "fsdp cannot shard int8 weights", "Use nf4 with fsdp, or the ddp engine."),
    Incompatibility(SHARDED_NF4, DORA, Limit.FTCLI, *_ONLY_NF4),
    Incompatibility(INT8_EMBEDDINGS, FULL_TUNING, Limit.METHOD,
        "is for frozen embeddings, and here they train", "Add adapter: {type: lora}, or remove this key."),
    Incompatibility(INT8_EMBEDDINGS, DEEPSPEED, Limit.FTCLI,
        "quantises weights, which deepspeed does not support", "Remove it, or use the ddp or fsdp engine."),
    Incompatibility(INT8_EMBEDDINGS, VLLM, Limit.VLLM,
        "quantises weights that vLLM would load unquantised", "Remove it, or sample with the ftcli engine."),
    Incompatibility(ROUNDED_BASE, QUANTIZE_FOR, Limit.FTCLI,
        "cannot be used with trainer.quantize_for, which holds the weights at full size", "Remove one of the two."),
    Incompatibility(QUANTIZE_FOR, SHARDING, Limit.FTCLI,
        "needs the whole model on each device", "Remove it, or use the ddp engine."),
    Incompatibility(QUANTIZE_FOR, DORA, Limit.FTCLI, "works only with plain LoRA", "Remove one of the two."),
    Incompatibility(QUANTIZE_FOR, EMBEDDING_LORA, Limit.FTCLI,
        "does not work with LoRA on the embedding or head", "List these layers in adapter.modules_to_save instead."),
    Incompatibility(QUANTIZE_FOR, ANY_HEAD, Limit.FTCLI, "is for models that write text", "Remove it."),
    Incompatibility(QUANTIZE_FOR, VLLM, Limit.FTCLI,
        "rounds weights that vLLM would be sent unrounded", "Sample with the ftcli engine."),
    Incompatibility(ADAPTER_DROPOUT, EXPERT_LORA, Limit.PEFT, *_NOT_ON_EXPERTS),
    Incompatibility(DORA, EXPERT_LORA, Limit.PEFT, *_NOT_ON_EXPERTS),
    Incompatibility(ROUTER_BALANCING, ADAPTER, Limit.METHOD,
        "is for routers, which an adapter leaves frozen", "Remove it, or remove adapter."),
    Incompatibility(SAVED_ADAPTER, EMBED, Limit.FTCLI,
        "names the layers of a language model, which embed does not load",
        "Export its run, and give the export as base_model."),
    Incompatibility(RATE_RACE, GKD_OR_GRPO, Limit.FTCLI,
        "auto is not supported for gkd or grpo", "Write a number, or compare rates with ftcli sweep."),
    Incompatibility(MUON_CLIP, ADAPTER, Limit.METHOD,
        "muon_clip scales the model's own weights, which an adapter leaves frozen", "Write muon, or remove adapter."),

    # Precision
    Incompatibility(FP8, QUANTISATION, Limit.FTCLI,
        "fp8 needs weights that are not quantised", "Write bf16, or remove the quantisation."),
    Incompatibility(FP8, LOG_RATIOS, Limit.METHOD,
        "fp8's rounding would drown the differences in log-probability that this trainer learns from", "Write bf16."),
    Incompatibility(COMPACT, ADAPTER, Limit.METHOD,
        "is for full fine-tuning, and an adapter's state is small already", "Remove it, or remove adapter."),
    Incompatibility(COMPACT, NOT_BF16, Limit.METHOD,
        "needs a run that computes in bf16", "Remove it, or set trainer.precision to bf16."),
    Incompatibility(COMPACT, WHOLE_TENSOR_OPTIMIZER, Limit.FTCLI,
        "works only with adamw and sgd", "Remove it, or change optimizer.type."),
    Incompatibility(COMPACT, SHARDING, Limit.FTCLI,
        "needs the whole model on each device", "Remove it, or use the ddp engine."),

    # Engines
    Incompatibility(ADAMW_8BIT, SHARDING, Limit.BITSANDBYTES,
        "adamw_8bit rounds its state in blocks, which shards would cut differently",
        "Write adamw or adafactor, or use the ddp engine."),
    Incompatibility(FP16, DEEPSPEED, Limit.FTCLI,
        "fp16 does not work with deepspeed", "Use bf16 or fp32, or the fsdp engine."),
    Incompatibility(COMPILE, ZERO_3, Limit.DEEPSPEED,
        "does not work at zero_stage 3, which gathers weights by hooks within a layer", "Remove it, or use fsdp."),
    Incompatibility(OFFLOADED_OPTIMIZER, FSDP, Limit.PYTORCH,
        "fsdp offloads all or nothing", "Set it to all, or use deepspeed."),
    Incompatibility(OFFLOADED_WEIGHTS, WHOLE_WEIGHTS_ZERO, Limit.DEEPSPEED,
        "can offload weights only at zero_stage 3", "Set it to optimizer, or use stage 3."),
    Incompatibility(FSDP, MODULE_PER_EXPERT, Limit.PYTORCH, *_ROUTES_DIFFER),
    Incompatibility(SHARDED_GRADIENTS_ZERO, MODULE_PER_EXPERT, Limit.DEEPSPEED, *_ROUTES_DIFFER),
    Incompatibility(MPS, SHARDING, Limit.PYTORCH, *_ONE_PROCESS),
    Incompatibility(MPS, SEVERAL_PROCESSES, Limit.PYTORCH, *_ONE_PROCESS),
    Incompatibility(SEQUENCE_PARALLEL, HYBRID, Limit.FTCLI,
        "the model cannot split a sequence across processes: it has recurrent or convolutional layers",
        "Remove the key, and set trainer.activation_checkpointing to offloaded."),

    # Images
    Incompatibility(IMAGES, REWARD_MODEL, Limit.FTCLI, "reward cannot train on images", "Use sft, dpo, kto or grpo."),
    Incompatibility(FOR_GGUF, IMAGES, Limit.FTCLI,
        "is for a GGUF file, which would have no vision tower", "Write int4 or fp8."),
    Incompatibility(IMAGES, GKD, Limit.FTCLI, "gkd cannot train on images", "Use sft, dpo, kto or grpo."),
    Incompatibility(IMAGES, AGENT, Limit.FTCLI,
        "an agent cannot be given images", "Remove the tools, the environment or the agent."),
    Incompatibility(IMAGES, SEQUENCE_PARALLEL, Limit.FTCLI,
        "an image's tokens cannot be split across processes", "Remove engine.sequence_parallel."),
    Incompatibility(IMAGES, VLLM, Limit.FTCLI, "vLLM is not sent images", "Sample with the ftcli engine."),
    Incompatibility(IMAGES, TEXT_TEMPLATE, Limit.METHOD,
        "images need a chat template that has a place for them", "Remove preprocessing.chat_template."),

    # Streams
    STREAMED_IMAGES,
    Incompatibility(STREAM, KTO, Limit.FTCLI,
        "does not work with kto, which needs all the rows before step 1",
        "Remove it, and set limit if there are too many."),
    Incompatibility(STREAM, LENGTH_IN_EPOCHS, Limit.METHOD,
        "needs trainer.max_steps, since a stream's length is unknown", "Set it."),
    Incompatibility(INTERVAL_IN_EPOCHS, STREAM, Limit.METHOD,
        "is in epochs, and a stream has none", "Write a number of steps."),
    Incompatibility(ROW_LIMIT, STREAM, Limit.METHOD,
        "needs all the rows to sample from, so it does not work on a stream", _STEPS_END_A_STREAM),
    Incompatibility(FIRST_ROWS, STREAM, Limit.FTCLI, "does not work on a stream", _STEPS_END_A_STREAM),
    Incompatibility(CACHED_SOURCE, STREAM, Limit.FTCLI,
        "does not stream, and another source does", "Stream all training sources, or none."),
    Incompatibility(HOLD_OUT, STREAM, Limit.FTCLI, "cannot hold rows out of a stream", "Give a file to evaluate on."),
    Incompatibility(DEDUPLICATION, STREAM, Limit.FTCLI, "does not work on a stream", "Remove it."),
    Incompatibility(CHORD_ON_TRAINING_ROWS, STREAM, Limit.FTCLI,
        "cannot take its expert rows from a stream", "Name a source that does not stream in trainer.chord.expert."),

    # Prompts and samples
    Incompatibility(SYSTEM_MESSAGE, NO_TEMPLATE, Limit.METHOD,
        "cannot be used without a chat template", "Put the text in data.prompt."),
    Incompatibility(AGENT, NO_TEMPLATE, Limit.METHOD,
        "tools and environments need a chat template, and there is none",
        "Set preprocessing.chat_template to chatml_tools."),
    Incompatibility(CHOICES, AGENT, Limit.METHOD,
        "cannot be used with an agent, whose answers come from its rollouts", "Leave the choices out."),
    Incompatibility(ON_POLICY, RAW_TEXT_ROWS, Limit.METHOD, "raw text has no prompt to sample from", "Set it to 0."),
    Incompatibility(GREEDY, GRPO, Limit.METHOD,
        "is greedy, so a group's samples would all be alike", "Set temperature above 0, and top_k above 1 or to null."),
    Incompatibility(SAMPLING_AHEAD, SEVERAL_UPDATES, Limit.FTCLI,
        "cannot be used with trainer.updates above 1", "Remove one of them."),
    Incompatibility(ROUTING_REPLAY, SEQUENCE_PARALLEL, Limit.FTCLI,
        "cannot be used with engine.sequence_parallel, which splits a sequence across processes",
        "Remove one of the two."),

    # Teachers
    Incompatibility(STORED_TEACHER, ON_POLICY, Limit.METHOD,
        "cannot score samples that are not drawn yet", "Set trainer.on_policy to 0, or use trainer.teacher_server."),
    Incompatibility(TEACHER_SAMPLES, STORED_TEACHER, Limit.FTCLI, "needs the teacher in memory", _ANSWERS_FIRST),
    Incompatibility(TEACHER_SAMPLES, SERVED_TEACHER, Limit.FTCLI, "needs the teacher in memory", _ANSWERS_FIRST),
    Incompatibility(TEACHER_SAMPLES, OWN_TOKENIZER, Limit.FTCLI, "needs the student's tokenizer", _ANSWERS_FIRST),
    Incompatibility(STORED_TEACHER, STREAM, Limit.METHOD,
        "needs all the rows before step 1", "Remove streaming, and set limit if there are too many."),
    Incompatibility(STORED_TEACHER, SERVED_TEACHER, Limit.METHOD,
        "cannot be used with trainer.teacher_server: the cache is keyed by the teacher's weights",
        "Remove one of the two."),
    Incompatibility(LOSS_TEMPERATURE, SERVED_TEACHER, Limit.METHOD,
        "needs the teacher's whole distribution, and a server gives its top k", "Remove it."),
    Incompatibility(TRAINED_PROMPTS, CONTEXT, Limit.METHOD, *_OTHER_PROMPTS),
    Incompatibility(TRAINED_PROMPTS, OWN_TOKENIZER, Limit.METHOD, *_OTHER_PROMPTS),
    Incompatibility(CONTEXT, RAW_TEXT_ROWS, Limit.FTCLI,
        "raw text has no prompt to put the teacher's context in", "Remove it."),
    Incompatibility(ROW_CONTEXT, DATA_ANSWERS, Limit.FTCLI,
        "can name columns only if every answer is sampled",
        "Set trainer.on_policy to 1, or trainer.teacher_samples to true."),
    Incompatibility(DEDUPLICATION, ROW_CONTEXT, Limit.FTCLI,
        "would treat rows that differ only in the teacher's context as duplicates", "Remove it."),

    # vLLM
    Incompatibility(EXTREME_TEMPERATURE, VLLM, Limit.VLLM,
        "is outside what vLLM takes", "Write a number from 0.01 to 2."),
    Incompatibility(QUANTISATION, VLLM, Limit.FTCLI,
        "would make the model differ from vLLM's", "Remove it, or sample with the ftcli engine."),
    Incompatibility(DORA, VLLM, Limit.VLLM, *_UNFIT_FOR_VLLM),
    Incompatibility(WHOLE_MODULES, VLLM, Limit.VLLM, *_UNFIT_FOR_VLLM),
    Incompatibility(VLLM, TOKEN_ROWS, Limit.VLLM,
        "the adapter trains the embeddings of new or untrained tokens, which vLLM does not take", _EXPORT_FIRST),
    # With LoRA on the head, vLLM no longer scores a prompt, which the check of its weights needs.
    Incompatibility(VLLM, EMBEDDING_LORA, Limit.VLLM,
        "the adapter is on the embedding or head, which vLLM does not take", _EXPORT_FIRST),
    Incompatibility(VLLM, UNGATED_EXPERT_LORA, Limit.VLLM,
        "the adapter is on experts that have no fused gate, which vLLM does not take", _EXPORT_FIRST),
    Incompatibility(VLLM, RENAMED_EXPERT_LORA, Limit.VLLM,
        "the adapter names its experts differently from the checkpoint, which vLLM does not take", _EXPORT_FIRST),
    Incompatibility(VLLM, GROWN_EMBEDDINGS, Limit.FTCLI,
        "the model in training has more embeddings than the one that vLLM loads", _EXPORT_FIRST),
    Incompatibility(VLLM, DEQUANTISED, Limit.FTCLI,
        "the model in training is dequantised, unlike the one that vLLM loads",
        "Sample with the ftcli engine; or export a short run, and start from that."),
    Incompatibility(FP32_ADAPTER_ON_GPU, STARTED_VLLM, Limit.VLLM,
        "vLLM runs adapters only in half precision", "Write bf16 or fp16."),
    Incompatibility(STARTED_VLLM, SEVERAL_MACHINES, Limit.FTCLI,
        "the ranks are on several machines", "Start vLLM, and give its url."),
)
# fmt: on

# How a config.json shows recurrent or convolutional layers: in its list of layers, or else by a kernel's size.
_MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
_MIXER_KERNELS = {"mamba_d_conv", "linear_conv_kernel_dim", "conv_L_cache", "conv_kernel", "conv1d_width"}


def incompatibilities(
    recipe: Recipe, found: Iterable[Feature] = (), rows: Iterable[Incompatibility] = INCOMPATIBLE
) -> Iterator[Conflict]:
    """Yields a conflict for each row whose two features are both in use.

    `found` adds features that the recipe does not show, such as images in the data.
    """
    values = list(_values_in(recipe))
    extra = _implied_features(recipe) | {feature: feature.keys.split()[:1] for feature in found}

    def keys_of(feature: Feature) -> list[str]:
        keys = [key for key, name, value in values if name in feature.keys.split() and feature.is_on(value)]
        return keys or extra.get(feature, [])

    for row in rows:
        for key in keys_of(row.first):
            other_keys = tuple(keys_of(row.second))
            if other_keys:
                yield Conflict(key, row.reason, row.fix, depends_on=other_keys)


def require_compatible(recipe: Recipe, feature: Feature, opening: str | None = None) -> None:
    """Raises InputError if the recipe cannot be used with a feature that was found in the data, model or machine.

    `opening` takes the place of the refused key at the start of the message.
    """
    rows = [row for row in INCOMPATIBLE if feature in (row.first, row.second)]
    for conflict in incompatibilities(recipe, [feature], rows):
        if opening:
            raise InputError(f"{opening} {conflict.cause}.\n  {conflict.fix}")
        raise InputError(str(conflict))


def _values_in(section: Section, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields each key at any depth, the same key without the numbers of list items, and its value."""
    for name, value in section:
        key = prefix + name
        yield key, re.sub(r"\.\d+", "", key), value
        if isinstance(value, Section):
            yield from _values_in(value, f"{key}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _values_in(item, f"{key}.{index}.")


def _implied_features(recipe: Recipe) -> dict[Feature, list[str]]:
    """Returns the features that follow from two keys, or from a local model's or adapter's config, with their keys."""
    features = {}
    if recipe.engine.type == "fsdp" and recipe.base_model.quantization == "nf4":
        features[SHARDED_NF4] = ["engine.type"]
    if recipe.trainer.quantize_for and recipe.trainer.quantize_for.is_gguf:
        features[FOR_GGUF] = ["trainer.quantize_for"]
    if recipe.trainer.needs_reference or recipe.trainer.type == "grpo":
        features[LOG_RATIOS] = ["trainer.type"]
    if isinstance(recipe.trainer, Gkd):
        in_use = {
            ROW_CONTEXT: recipe.trainer.context_reads_columns,
            DATA_ANSWERS: recipe.trainer.task == Task.ANSWERS,
        }
        features |= {feature: [feature.keys] for feature, is_on in in_use.items() if is_on}
    features[HYBRID] = [key for key, name in recipe.models().items() if _is_hybrid(_config_in(name, "config.json"))]
    if isinstance(recipe.adapter, ContinuedLora):
        config = _config_in(recipe.adapter.path, "adapter_config.json")
        if config.get("use_dora"):
            features[DORA] = ["adapter.path"]
        if config.get("modules_to_save"):
            features[WHOLE_MODULES] = ["adapter.path"]
    return features


def _config_in(folder: str | Path, name: str) -> dict[str, Any]:
    """Returns a local folder's JSON file. It is empty for a Hub id, and for a bad file, which its loader reports."""
    if not os.path.isabs(folder):
        return {}
    try:
        return dict(json.loads(Path(folder, name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _is_hybrid(config: dict[str, Any]) -> bool:
    config = config.get("text_config") or config
    layers = config.get("layer_types") or config.get("layers_block_type")
    if layers:
        return not _MIXER_LAYERS.isdisjoint(layers)
    return not _MIXER_KERNELS.isdisjoint(config)
