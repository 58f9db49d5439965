"""Peak memory on one device, by what it holds."""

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
from ftcli.model.precision import DTYPES
from ftcli.recipe import optimizers
from ftcli.recipe.models import Quantization
from ftcli.recipe.schema import DeepSpeed, Fsdp, Offload, Recipe
from ftcli.recipe.trainers import Common, Precision

# A fixed cost, and the share of the activations that the allocator wastes. Only the CPU's are measured.
_OVERHEAD = {"cpu": (0.55e9, 0.35), "cuda": (1e9, 0.1), "mps": (0.5e9, 0.1)}
_QUANTISED_BYTES = {Quantization.NF4: 0.516, Quantization.INT8: 1.0}  # for a weight, with its share of the scales
_NF4_SCALES = 0.016  # that share, which is not sharded


PARTS = ("weights", "gradients", "optimizer", "activations", "overhead")


class Offloaded(NamedTuple):
    """The bytes that one GPU keeps in its machine's CPU memory."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class Estimate:
    """The bytes on one device, at the peak of a step."""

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
        """The part that is counted, not modelled."""
        return self.weights + self.gradients + self.optimizer


class Resident(NamedTuple):
    """A frozen model that stays in memory."""

    model: ParameterCount
    quantization: Quantization | None
    is_reference: bool  # and so is stored as the policy is: in fp32, if every weight trains


def estimate(
    recipe: Recipe,
    model: ParameterCount,
    frozen_models: Sequence[Resident],
    on: Devices,
    loads: Sequence[Load],
    images: ImageSizes | None = None,
) -> Estimate:
    """The recipe has no `auto` left in it."""
    size = DTYPES[recipe.trainer.precision].itemsize
    engine = recipe.engine
    stage = engine.zero_stage if isinstance(engine, DeepSpeed) else 3 * (engine.type == "fsdp")
    offload = engine.offload if isinstance(engine, DeepSpeed | Fsdp) and on.kind != "cpu" else Offload.NONE
    shards = engine.shards(on.count) if isinstance(engine, Fsdp) else on.count
    zero_bf16 = isinstance(engine, DeepSpeed) and stage > 1 and size == 2 and not recipe.adapter

    def spread(amount: float, from_stage: int) -> float:
        return amount / shards if stage >= from_stage else amount

    frozen = _frozen(model, size if recipe.adapter else 4, recipe.base_model.quantization)
    weights = spread(frozen + model.trained * (2 if zero_bf16 else 4), 3)
    gradients = spread(4 * model.trained, 2)
    optimizer = spread(_optimizer(recipe, model), 1)
    offloaded = Offloaded()
    if offload == Offload.ALL:
        offloaded = Offloaded(weights)
        weights = 0
    if isinstance(engine, Fsdp) and offload == Offload.ALL:
        offloaded = offloaded._replace(gradients=gradients, optimizer=optimizer)
        gradients = optimizer = 0
    if stage == 3:
        weights += size * model.in_use + _NF4_SCALES * model.quantisable * bool(recipe.base_model.quantization)
        gradients += 4 * model.in_use * (not recipe.adapter)
    elif size == 2 and not zero_bf16:
        weights += 2 * model.trained  # autocast's copies
    if isinstance(engine, DeepSpeed):
        shard = 4 * model.trained / on.count
        if offload == Offload.NONE:  # a master copy of its shard, and a flat one of that shard's gradient
            optimizer += shard
            gradients += shard
        else:
            offloaded = offloaded._replace(gradients=shard, optimizer=optimizer + shard)
            optimizer = 0
            gradients -= shard * (stage > 1)
        gradients += 4 * min(2 * model.trained, 1e8)  # its buckets
    for other, quantization, is_reference in frozen_models:
        stored = 4 if is_reference and not recipe.adapter else size
        whole = _frozen(other, stored, quantization) + stored * other.trained
        weights += whole / shards + size * other.in_use if stage == 3 and not quantization else whole
    fixed, wasted = _OVERHEAD[on.kind]
    sizes = Activations(model, size, on_cpu=on.kind == "cpu")
    activations = _activations(recipe, sizes, on, loads)
    if images:
        recompute = recipe.trainer.recomputes
        activations += images.activations(
            max(load.image_tokens for load in loads), size, model.trains_vision, recompute
        )
        fixed += images.in_cpu_memory(size, model.trains_vision) * (on.kind == "cpu")
    if recipe.trainer.sampling_options:
        teachers = [other.model for other in frozen_models if "teacher" in recipe.trainer.frozen_models()]
        samplers = [replace(sizes, model=sampler) for sampler in (model, *teachers)]
        free = on.capacity - weights - optimizer - fixed
        merged = _merged_weights(recipe, model)
        activations = max(activations, *(merged + _cache(recipe.trainer, one, on, loads, free) for one in samplers))
    if recipe.trainer.activation_checkpointing == "offloaded" and on.kind == "cuda":  # elsewhere they go to a file
        tokens = max(load.tokens for load in loads) // engine.sequence_parallel
        offloaded = offloaded._replace(activations=sizes.layer_inputs(tokens))
    return Estimate(weights, gradients, optimizer, activations, fixed + wasted * activations, offloaded)


def loading_peak(recipe: Recipe, model: ParameterCount, on: Devices) -> float:
    """What a quantised model takes before it is sharded; nothing for any other."""
    kind = recipe.base_model.quantization
    return _frozen(model, DTYPES[recipe.trainer.precision].itemsize, kind) + _OVERHEAD[on.kind][0] if kind else 0


def _frozen(model: ParameterCount, size: int, quantization: Quantization | None) -> float:
    return size * model.frozen - (model.quantisable * (size - _QUANTISED_BYTES[quantization]) if quantization else 0)


def _optimizer(recipe: Recipe, model: ParameterCount) -> float:
    """On DeepSpeed, an optimizer that needs whole tensors keeps a direction as well; see TwoStage."""
    options = recipe.optimizer
    direction = 4 * isinstance(recipe.engine, DeepSpeed)
    match options:
        case optimizers.AdamW():
            return 8 * model.trained
        case optimizers.AdamW8bit():
            return 2.03 * (model.trained - model.embeddings) + 8 * model.embeddings
        case optimizers.Adafactor():
            return direction * model.trained
        case optimizers.Sgd():
            return 4 * model.trained * bool(options.momentum)
        case optimizers.Muon() | optimizers.MuonClip():
            return (4 + direction) * model.matrices + 8 * (model.trained - model.matrices)
        case _:
            assert_never(options)


def _activations(recipe: Recipe, model: Activations, on: Devices, loads: Sequence[Load]) -> float:
    """The larger of a training pass and the update of the largest tensor."""
    options = recipe.trainer
    copies = options.logit_copies
    if on.kind == "cpu" and not model.model.head:  # which reads them in small pieces
        copies //= 4
    savings = Savings(
        recompute=options.recomputes,
        tile=TILE[on.kind] if options.tiles and model.model.can_tile else None,
        offload=options.activation_checkpointing == "offloaded",
        team=recipe.engine.sequence_parallel,
    )
    sizes = [model.training(load, savings, copies) for load in loads]
    return max(*sizes, 8 * model.model.largest * (recipe.optimizer.type == "adafactor"))


def _merged_weights(recipe: Recipe, model: ParameterCount) -> int:
    """The copy with the adapter added in, which the sampler makes where that is exact and small."""
    is_exact = recipe.trainer.precision == Precision.FP32 and not recipe.base_model.quantization
    copy = 4 * model.quantisable
    return copy if recipe.adapter and is_exact and recipe.engine.type == "ddp" and copy <= MERGED_AT_MOST else 0


def _cache(options: Common, model: Activations, on: Devices, loads: Sequence[Load], free: float) -> float:
    """A generation batch's keys and values: those of all of a step's samples, or as many as there is room for."""
    prompts = -(-options.batch_size // on.count)
    each = max(1, options.samples_per_prompt)
    wanted = model.cache(prompts * (each * options.longest_sample + max(load.prompt for load in loads)))
    room = CACHE_SHARE * free if on.kind == "cuda" else model.cache(CACHE_BUDGETS * int(options.micro_batch_tokens))
    return min(wanted, room)
