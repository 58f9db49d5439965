"""Builds the models in memory: the policy, which trains, and frozen ones such as a reference or a teacher."""

from typing import Any

import torch

from ftcli.build.placing import load_for
from ftcli.build.run_models import RunModels
from ftcli.build.runner import build_frozen_runner
from ftcli.data.encode.tokens import Tokens
from ftcli.engines.ranks import Ranks
from ftcli.forward.activation_memory import offload_inputs
from ftcli.model.adapter import add_lora, continue_lora, untrained_rows
from ftcli.model.base import ModelInfo
from ftcli.model.expert_lora import expert_adapters, is_low_rank_capable
from ftcli.model.loading import train_text_weights
from ftcli.model.precision import DTYPES
from ftcli.model.quantised import SETTINGS
from ftcli.model.quantize_for import round_once
from ftcli.model.structure import checkpoint_activations
from ftcli.model.summary import what_trains
from ftcli.model.unpacking import PACKED_KINDS
from ftcli.model.vision import trained_whole, what_trains_of_vision
from ftcli.observer import Observer
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp, Recipe
from ftcli.recipe.trainers import TrainVision
from ftcli.training.runner import ModelRunner

_OF_VISION = {
    TrainVision.NONE: "The vision tower and the projector are frozen. trainer.train_vision trains them",
    TrainVision.PROJECTOR: "The projector trains, and the vision tower is frozen",
    TrainVision.TOWER: "The vision tower and the projector train",
}


def load_base(recipe: Recipe, models: RunModels, ranks: Ranks) -> Any:
    """Loads the model that is to train, without its adapter.

    Weights that train are fp32, unless the optimizer is compact. The others are in the type that it computes in.
    """
    dtype = torch.float32 if recipe.has_fp32_weights else DTYPES[recipe.trainer.precision]
    return load_for(recipe.engine, models.base, dtype, recipe.adapter, ranks, recipe.keeps_base_packed)


def build_policy(
    model: Any, recipe: Recipe, models: RunModels, ranks: Ranks, observer: Observer
) -> tuple[Any, Any | None]:
    """Makes the loaded base model trainable, and returns it with peft's wrapper if it has an adapter."""
    base = models.base
    markers = models.merger.renderer.marker_ids if models.has_chats else models.stop_ids
    adapter, rows = make_trainable(model, recipe, base, models.stop_ids, markers, ranks)
    if recipe.trainer.recomputes:
        checkpoint_activations(model)
    if recipe.trainer.activation_checkpointing == "offloaded":
        offload_inputs(model, ranks.device)
    stored = base.dequantised_from
    if stored in PACKED_KINDS and recipe.keeps_base_packed:
        observer.note(
            f"The checkpoint's {stored} weights stay quantised in memory. "
            "base_model.unpack: true is faster, but takes more memory"
        )
    elif stored:
        note = f"The checkpoint is quantised as {stored}, and is held at full size for training"
        if stored in SETTINGS and recipe.adapter:
            note += f". base_model.quantization: {stored} would keep it so"
        observer.note(note)
    spelt = [models.merger.tokens.spelling(row) for row in rows]
    for line in what_trains(model, spelt, is_balanced=bool(recipe.trainer.router_balancing)):
        observer.note(line)
    if recipe.trainer.quantize_for:
        observer.note(f"The model computes with its weights rounded to {recipe.trainer.quantize_for}, as it is served")
    if base.sees_images:
        observer.note(_OF_VISION[what_trains_of_vision(model)])
    if not all(map(is_low_rank_capable, expert_adapters(model))):
        observer.warn("These experts are of an unusual kind, so LoRA makes a full-size copy of them in every pass")
    return model, adapter


def make_trainable(
    model: Any, recipe: Recipe, base: ModelInfo, stop_ids: list[int], markers: list[int], ranks: Ranks
) -> tuple[Any | None, list[int]]:
    """Returns peft's wrapper, and the tokens whose embedding rows a new adapter trains."""
    if not recipe.adapter:
        train_text_weights(model, trained_whole(model, recipe.trainer.train_vision, has_adapter=False))
        return None, []
    rows = [] if base.head else ranks.from_first(lambda: untrained_rows(model, base, stop_ids[0], markers))
    rows = sorted({*rows, *base.new_token_ids})
    torch.manual_seed(recipe.trainer.seed)
    if isinstance(recipe.adapter, ContinuedLora):
        return continue_lora(model, base, recipe.adapter, rows), []
    return add_lora(model, base, recipe.adapter, rows, recipe.trainer.train_vision), rows


def build_frozen(
    base: ModelInfo, recipe: Recipe, tokens: Tokens, ranks: Ranks, observer: Observer, like_policy: bool
) -> ModelRunner:
    """Loads a model that does not train, and returns its runner. `like_policy` stores its weights as the policy's.

    Where the engine shards weights, FSDP2 shards these too. It needs no optimizer, and works beside DeepSpeed.
    """
    engine = recipe.engine
    dtype = DTYPES[recipe.trainer.precision]
    stored = torch.float32 if like_policy and recipe.has_fp32_weights else dtype  # so it rounds as the policy does
    sharded = isinstance(engine, Fsdp) or (isinstance(engine, DeepSpeed) and engine.zero_stage == 3)
    sharded = sharded and not base.spec.quantization
    fsdp = engine if isinstance(engine, Fsdp) else Fsdp(type="fsdp")
    adapter = recipe.adapter if base.key == "base_model" and isinstance(recipe.adapter, ContinuedLora) else None
    served = recipe.trainer.quantize_for if base.key == "base_model" else None  # then it is the policy of step 0
    model = load_for(fsdp if sharded else Ddp(), base, stored, adapter, ranks, not (base.spec.unpack or served))
    if adapter:
        continue_lora(model, base, adapter, [])
    if served:
        round_once(model, served, stored, lambda weight: weight.to(stored))
    return build_frozen_runner(model, base, recipe, tokens, ranks, observer, shard_with=fsdp if sharded else None)
