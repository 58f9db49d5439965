"""Estimates the peak memory on one device, as weights, gradients, optimizer state, activations and overhead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

from ftcli.forward.activation_memory import TILE
from ftcli.forward.fused.lora import MERGED_AT_MOST
from ftcli.generation.batching import CACHE_BUDGETS, CACHE_SHARE
from ftcli.memory.activations import Activations, Savings
from ftcli.memory.device import Devices
from ftcli.memory.images import ImageSizes
from ftcli.memory.parameter_count import ParameterCount
from ftcli.memory.workload import Load
from ftcli.model.packed.products import UNPACKED_AT_ONCE
from ftcli.model.packed.weights import packed_bytes
from ftcli.model.precision import DTYPES
from ftcli.model.structure import setting
from ftcli.optim.optimizers import needs_32_bits
from ftcli.recipe import optimizers
from ftcli.recipe.models import BaseModel, Quantization
from ftcli.recipe.schema import DeepSpeed, Fsdp, Offload, Recipe
from ftcli.recipe.trainers import Common, Precision

# A fixed cost, and the share of the activations that the allocator wastes. Only the CPU's are measured.
_OVERHEAD = {"cpu": (0.55e9, 0.35), "cuda": (1e9, 0.1), "mps": (0.5e9, 0.1)}
_QUANTISED_BYTES = {Quantization.NF4: 0.516, Quantization.INT8: 1.0}  # for a weight, with its share of the scales
_NF4_SCALES = 0.016  # that share, which is not sharded


PARTS = ("weights", "gradients", "optimizer", "activations", "overhead")


class Offloaded(NamedTuple):
    """Holds the bytes that one GPU keeps in its machine's CPU memory."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class Estimate:
    """Holds the bytes on one device at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    overhead: float
    offloaded: Offloaded

    @property
    def total(self) -> float:
        return self.state + self.activations + self.overhead

    @property
    def state(self) -> float:
        """Returns the bytes of the weights, gradients and optimizer. These are counted, where the rest is modelled."""
        return self.weights + self.gradients + self.optimizer


class Resident(NamedTuple):
    """A frozen model that stays in memory."""

    model: ParameterCount
    spec: BaseModel
    is_reference: bool  # and so is stored as the policy is: in fp32, if every weight trains


class _State(NamedTuple):
    """Holds the bytes that stay on a device between passes, and those that are offloaded from it."""

    weights: float
    gradients: float
    optimizer: float
    offloaded: Offloaded


def estimate(
    recipe: Recipe,
    model: ParameterCount,
    frozen_models: Sequence[Resident],
    on: Devices,
    loads: Sequence[Load],
    images: ImageSizes | None = None,
) -> Estimate:
    """Returns the peak memory of a step on each device, for the heaviest of the micro-batches in `loads`.

    The recipe must have no `auto` left in it.
    """
    size = DTYPES[recipe.trainer.precision].itemsize
    weights, gradients, optimizer, offloaded = _policy_state(recipe, model, on, size)
    for resident in frozen_models:
        weights += _resident_weights(recipe, resident, on, size)

    fixed, wasted = _OVERHEAD[on.kind]
    sizes = Activations(model, size, on_cpu=on.kind == "cpu")
    activations = _activations(recipe, sizes, on, loads) + _unpacking(recipe, model, on, size)
    if images:
        image_tokens = max(load.image_tokens for load in loads)
        activations += images.activations(image_tokens, size, model.trains_vision, recipe.trainer.recomputes)
        if on.kind == "cpu":
            fixed += images.in_cpu_memory(size, model.trains_vision)

    if recipe.trainer.sampling_options:  # sampling and training take turns, so the larger of the two counts
        samplers = [model]
        if "teacher" in recipe.trainer.frozen_models():
            samplers += [resident.model for resident in frozen_models]
        free = on.capacity - weights - optimizer - fixed
        cache = max(_cache(recipe.trainer, replace(sizes, model=sampler), on, loads, free) for sampler in samplers)
        activations = max(activations, _merged_weights(recipe, model) + cache)

    if recipe.trainer.activation_checkpointing == "offloaded" and on.kind == "cuda":  # elsewhere they go to a file
        tokens = max(load.tokens for load in loads) // recipe.engine.sequence_parallel
        offloaded = offloaded._replace(activations=sizes.layer_inputs(tokens))
    return Estimate(weights, gradients, optimizer, activations, fixed + wasted * activations, offloaded)


def _sharding(recipe: Recipe, on: Devices) -> tuple[int, int]:
    """Returns the ZeRO stage that the engine amounts to, and the number of shards.

    Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights too.
    """
    if isinstance(recipe.engine, DeepSpeed):
        return recipe.engine.zero_stage, on.count
    if isinstance(recipe.engine, Fsdp):
        return 3, recipe.engine.shards(on.count)
    return 0, on.count


def _policy_state(recipe: Recipe, model: ParameterCount, on: Devices, size: int) -> _State:
    """Counts the bytes of the model that trains. `size` is the bytes of an element in the type that it computes in."""
    engine = recipe.engine
    stage, shards = _sharding(recipe, on)
    offload = Offload.NONE
    if isinstance(engine, DeepSpeed | Fsdp) and on.kind != "cpu":
        offload = engine.offload
    trains_in_bf16 = isinstance(engine, DeepSpeed) and stage > 1 and size == 2 and not recipe.adapter

    def sharded(amount: float, from_stage: int) -> float:
        if stage >= from_stage:
            return amount / shards
        return amount

    is_compact = recipe.optimizer.compact is True
    frozen_size = 4 if recipe.has_fp32_weights else size
    trained_size = 2 if trains_in_bf16 or is_compact else 4
    frozen = frozen_bytes(model, recipe.base_model, frozen_size, recipe.keeps_base_packed)
    weights = sharded(frozen + model.trained * trained_size, from_stage=3)
    if recipe.trainer.quantize_for:  # the unrounded weights
        weights += frozen_size * (model.quantisable + model.experts) if recipe.adapter else trained_size * model.trained
    gradients = sharded((3 if is_compact else 4) * model.trained, from_stage=2)
    optimizer = sharded(_optimizer(recipe, model), from_stage=1)

    offloaded = Offloaded()
    if offload == Offload.ALL:
        offloaded = Offloaded(weights)
        weights = 0
        if isinstance(engine, Fsdp):
            offloaded = offloaded._replace(gradients=gradients, optimizer=optimizer)
            gradients = optimizer = 0

    if stage == 3:  # the layers in use are gathered whole
        scales = _NF4_SCALES * model.quantisable if recipe.base_model.quantization else 0
        weights += _gathered(model, size, frozen) + scales
        if not recipe.adapter:
            gradients += 4 * model.in_use
    elif size == 2 and trained_size == 4:
        weights += 2 * model.trained  # autocast's copies

    if isinstance(engine, DeepSpeed):
        shard = 4 * model.trained / on.count
        if offload == Offload.NONE:  # a master copy of its shard, and a flat copy of that shard's gradient
            optimizer += shard
            gradients += shard
        else:
            offloaded = offloaded._replace(gradients=shard, optimizer=optimizer + shard)
            optimizer = 0
            if stage > 1:
                gradients -= shard
        gradients += 4 * min(2 * model.trained, 1e8)  # its buckets
    return _State(weights, gradients, optimizer, offloaded)


def _resident_weights(recipe: Recipe, resident: Resident, on: Devices, size: int) -> float:
    """Returns the bytes that a frozen model takes on each device."""
    model = resident.model
    stage, shards = _sharding(recipe, on)
    stored_size = size
    if resident.is_reference and recipe.has_fp32_weights:
        stored_size = 4
    keeps_packed = not (resident.spec.unpack or (resident.is_reference and recipe.trainer.quantize_for))
    frozen = frozen_bytes(model, resident.spec, stored_size, keeps_packed)
    whole = frozen + stored_size * model.trained
    if stage == 3 and not resident.spec.quantization:
        return whole / shards + _gathered(model, size, frozen)
    return whole


def _gathered(model: ParameterCount, size: int, frozen: float) -> float:
    """Returns the bytes of the weights that a sharded model holds whole at once. All frozen ones take `frozen`."""
    if frozen >= size * model.frozen:
        return size * model.in_use
    in_layers = model.in_use - model.token_tables  # these are gathered packed
    in_layers_share = (frozen - size * model.token_tables) / (model.frozen - model.token_tables)
    return size * model.token_tables + in_layers * in_layers_share


def scoring_weights(recipe: Recipe, resident: Resident, on: Devices) -> float:
    """Returns the bytes of a frozen model that has a device to itself. It keeps no activations."""
    size = DTYPES[recipe.trainer.precision].itemsize
    return _resident_weights(recipe, resident, on, size) + _OVERHEAD[on.kind][0]


def loading_peak(recipe: Recipe, model: ParameterCount, on: Devices) -> float:
    """Returns the bytes on a device while a model is quantised there, before any sharding. Otherwise it is 0."""
    spec = recipe.base_model
    if not (spec.quantization or (spec.quantize_embeddings and recipe.engine.type == "ddp")):
        return 0
    size = DTYPES[recipe.trainer.precision].itemsize
    unpacked = 0.0  # what is whole until it is packed
    if spec.quantization and spec.quantize_experts and model.experts:  # the experts apart, and stacked
        unpacked += 2 * size * model.largest_in_blocks
    if spec.quantize_embeddings:  # all of them, until the first is packed
        first = setting(model.config, "vocab_size") * setting(model.config, "hidden_size")
        unpacked += size * model.token_tables - (model.token_tables - first) * packed_bytes(Quantization.INT8, size)
    return frozen_bytes(model, spec, size, recipe.keeps_base_packed) + unpacked + _OVERHEAD[on.kind][0]


def frozen_bytes(model: ParameterCount, spec: BaseModel, size: int, keeps_packed: bool) -> float:
    """Returns the bytes of a model's frozen weights, at `size` bytes for each that is not quantised.

    `keeps_packed` says that the weights which the checkpoint has in 4 or 8 bits stay so.
    """
    small: list[tuple[int, float]] = []  # numbers of weights, and their bytes
    if spec.quantization:
        small.append((model.quantisable, model.quantisable * _QUANTISED_BYTES[spec.quantization]))
        if spec.quantize_experts:
            small.append((model.experts, model.experts * packed_bytes(spec.quantization, size)))
    if spec.quantize_embeddings:
        small.append((model.token_tables, model.token_tables * packed_bytes(Quantization.INT8, size)))
    if keeps_packed:
        small.append(model.stored_packed)
    return size * model.frozen - sum(size * count - held for count, held in small)


def _unpacking(recipe: Recipe, model: ParameterCount, on: Devices, size: int) -> float:
    """Returns the bytes of the piece of a packed weight that is unpacked at a time, with its codes."""
    spec = recipe.base_model
    is_packed = (recipe.keeps_base_packed and model.stored_packed.weights) or (spec.quantization and model.experts)
    largest = max(model.largest_in_blocks * bool(is_packed), model.token_tables * spec.quantize_embeddings)
    return min(largest, UNPACKED_AT_ONCE[on.kind]) * (size + 3)


def _optimizer(recipe: Recipe, model: ParameterCount) -> float:
    """Returns the bytes of the optimizer's state, before any sharding."""
    options = recipe.optimizer
    # On DeepSpeed, an optimizer that needs whole tensors keeps a direction as well; see TwoStage.
    direction = 4 if isinstance(recipe.engine, DeepSpeed) else 0
    match options:
        case optimizers.AdamW() if not recipe.has_8bit_moments:
            return 8 * model.trained
        case optimizers.AdamW() | optimizers.AdamW8bit():
            in_32_bits = model.embeddings * needs_32_bits(setting(model.config, "hidden_size"), options)
            return 2.03 * (model.trained - in_32_bits) + 8 * in_32_bits
        case optimizers.Adafactor():
            return direction * model.trained
        case optimizers.Sgd():
            return 4 * model.trained if options.momentum else 0
        case optimizers.Muon() | optimizers.MuonClip():
            return (4 + direction) * model.matrices + 8 * (model.trained - model.matrices)
        case _:
            assert_never(options)


def _activations(recipe: Recipe, model: Activations, on: Devices, loads: Sequence[Load]) -> float:
    """Returns the bytes of the heaviest training pass, or of the largest weight's update if that is more."""
    options = recipe.trainer
    copies = options.logit_copies
    if on.kind == "cpu" and not model.model.head:  # there, a frozen head's logits are read in small pieces
        copies //= 4
    savings = Savings(
        recompute=options.recomputes,
        tile=TILE[on.kind] if options.tiles and model.model.can_tile else None,
        offload=options.activation_checkpointing == "offloaded",
        sequence_parallel=recipe.engine.sequence_parallel,
    )
    sizes = [model.training(load, savings, copies) for load in loads]
    if recipe.optimizer.type == "adafactor":
        sizes.append(8 * model.model.largest)
    if recipe.optimizer.compact is True:  # the weight and its gradient in fp32, less that gradient's sum
        sizes.append(5 * model.model.largest)
    if options.quantize_for:  # a weight, its update and their rounded sum, in fp32
        sizes.append(max(12 * model.model.largest_in_blocks, 4 * model.model.largest))
    return max(sizes)


def _merged_weights(recipe: Recipe, model: ParameterCount) -> int:
    """Returns the bytes of the sampler's copy of the weights with the adapter merged, made if exact and small."""
    is_packed = recipe.base_model.quantization or (recipe.keeps_base_packed and model.stored_packed.weights)
    is_exact = recipe.trainer.precision == Precision.FP32 and not is_packed
    copy = 4 * model.quantisable
    if recipe.adapter and is_exact and recipe.engine.type == "ddp" and copy <= MERGED_AT_MOST:
        return copy
    return 0


def _cache(options: Common, model: Activations, on: Devices, loads: Sequence[Load], free: float) -> float:
    """Returns the bytes of the key-value cache: enough for a step's samples on one device, or its limit."""
    prompts = math.ceil(options.batch_size / on.count)
    samples = max(1, options.samples_per_prompt)
    wanted = model.cache(prompts * (samples * options.longest_sample + max(load.prompt for load in loads)))
    if on.kind == "cuda":
        return min(wanted, CACHE_SHARE * free)
    return min(wanted, model.cache(CACHE_BUDGETS * int(options.micro_batch_tokens)))
