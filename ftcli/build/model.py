"""Builds the models in memory: the policy, which trains, and frozen ones such as a reference or a teacher."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ftcli.build.packer import build_packer
from ftcli.build.placing import load_for
from ftcli.build.run_models import RunModels
from ftcli.build.tokenizer import image_processor_for
from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.encode.tokens import Tokens
from ftcli.data.packing import Layout, Packer
from ftcli.engines.base import Engine
from ftcli.engines.ranks import Ranks
from ftcli.forward.activation_memory import offload_inputs
from ftcli.forward.image_check import check_images
from ftcli.forward.probe import PROBE_TEXT, probe_examples
from ftcli.forward.scorer import Scorer
from ftcli.forward.self_check import Verdict, self_check
from ftcli.forward.team_check import join_team
from ftcli.model.adapter import add_lora, continue_lora, stand_ins_for_zeros, untrained_rows
from ftcli.model.base import ModelInfo
from ftcli.model.expert_lora import expert_adapters, is_low_rank_capable
from ftcli.model.loading import train_text_weights
from ftcli.model.precision import DTYPES, tf32
from ftcli.model.quantised import SETTINGS
from ftcli.model.structure import checkpoint_activations, has_module_per_expert
from ftcli.model.summary import what_trains
from ftcli.model.vision import require_separate_tower, trained_whole, what_trains_of_vision
from ftcli.observer import Observer
from ftcli.optim.two_stage import WEIGHT
from ftcli.recipe.compatibility import MODULE_PER_EXPERT, require_compatible
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp, Recipe
from ftcli.recipe.trainers import TrainVision
from ftcli.recipe.values import size_in_bytes
from ftcli.training.runner import ModelRunner

_OF_VISION = {
    TrainVision.NONE: "The vision tower and the projector are frozen. trainer.train_vision trains them",
    TrainVision.PROJECTOR: "The projector trains, and the vision tower is frozen",
    TrainVision.TOWER: "The vision tower and the projector train",
}


def build_policy(recipe: Recipe, models: RunModels, ranks: Ranks, observer: Observer) -> tuple[Any, Any | None]:
    """The model and peft's wrapper. Weights that train are fp32; a frozen base is in the type that it computes in."""
    base = models.base
    dtype = DTYPES[recipe.trainer.precision] if recipe.adapter else torch.float32
    model = load_for(recipe.engine, base, dtype, recipe.adapter, ranks)
    markers = models.merger.renderer.marker_ids if models.has_chats else models.stop_ids
    adapter, rows = make_trainable(model, recipe, base, models.stop_ids[0], markers, ranks)
    if recipe.trainer.recomputes:
        checkpoint_activations(model)
    if recipe.trainer.activation_checkpointing == "offloaded":
        offload_inputs(model, ranks.device)
    if stored := base.dequantised_from:
        keep = f". base_model.quantization: {stored} would keep it so" * (stored in SETTINGS and bool(recipe.adapter))
        observer.note(f"The checkpoint is quantised as {stored}, and is held at full size for training{keep}")
    spelt = [models.merger.tokens.spelling(row) for row in rows]
    for line in what_trains(model, spelt, is_balanced=bool(recipe.trainer.router_balancing)):
        observer.note(line)
    if base.sees_images:
        observer.note(_OF_VISION[what_trains_of_vision(model)])
    if not all(map(is_low_rank_capable, expert_adapters(model))):
        observer.warn("These experts are of an unusual kind, so LoRA makes a full-size copy of them in every pass")
    return model, adapter


def make_trainable(
    model: Any, recipe: Recipe, base: ModelInfo, stop_id: int, markers: list[int], ranks: Ranks
) -> tuple[Any | None, list[int]]:
    """Returns peft's wrapper, and the tokens whose embedding rows a new adapter trains."""
    if not recipe.adapter:
        train_text_weights(model, trained_whole(model, recipe.trainer.train_vision, has_adapter=False))
        return None, []
    rows = [] if base.scalar else ranks.from_first(lambda: untrained_rows(model, base, stop_id, markers))
    rows = sorted({*rows, *base.new_token_ids})
    torch.manual_seed(recipe.trainer.seed)
    if isinstance(recipe.adapter, ContinuedLora):
        return continue_lora(model, base, recipe.adapter, rows), []
    return add_lora(model, base, recipe.adapter, rows, recipe.trainer.train_vision), rows


def build_frozen(
    base: ModelInfo, recipe: Recipe, tokens: Tokens, ranks: Ranks, observer: Observer, like_policy: bool
) -> ModelRunner:
    """Where the engine shards weights, FSDP2 shards these: it needs no optimizer, and works beside DeepSpeed."""
    engine = recipe.engine
    dtype = DTYPES[recipe.trainer.precision]
    stored = torch.float32 if like_policy and not recipe.adapter else dtype  # a reference rounds as the policy does
    sharded = isinstance(engine, Fsdp) or (isinstance(engine, DeepSpeed) and engine.zero_stage == 3)
    sharded = sharded and not base.spec.quantization
    fsdp = engine if isinstance(engine, Fsdp) else Fsdp(type="fsdp")
    adapter = recipe.adapter if base.key == "base_model" and isinstance(recipe.adapter, ContinuedLora) else None
    model = load_for(fsdp if sharded else Ddp(), base, stored, adapter, ranks)
    if adapter:
        continue_lora(model, base, adapter, [])
    processor = processor_of(model, base, recipe)
    scorer = Scorer(model.requires_grad_(False), ranks.device, dtype, warn=observer.warn_from_rank, processor=processor)
    if sharded:
        from ftcli.engines.fsdp import shard  # not every build of torch has it

        if has_module_per_expert(model):
            require_compatible(recipe, MODULE_PER_EXPERT)
        sharding = shard(scorer, ranks, fsdp)
    else:
        sharding = None
        scorer.to(ranks.device)
    return replace(build_runner(scorer, None, sharded, recipe, tokens, ranks, observer)[0], sharding=sharding)


def processor_of(model: Any, base: ModelInfo, recipe: Recipe) -> ImageProcessor | None:
    """For its Scorer. None unless the model is to be given images."""
    if not base.sees_images:
        return None
    require_separate_tower(model, base)
    return image_processor_for(recipe.preprocessing, base)


def build_runner(
    scorer: Scorer,
    engine: Engine | None,
    lockstep: bool,
    recipe: Recipe,
    tokens: Tokens,
    ranks: Ranks,
    observer: Observer,
    teacher: ModelRunner | None = None,
    samples: bool = False,
) -> tuple[ModelRunner, Verdict]:
    """A runner on the fastest path that the model is seen to allow. A frozen model has no engine.

    `samples` says that it is to sample, even if the recipe's trainer does not.
    """
    ids = list(tokens.encode(PROBE_TEXT))
    score = engine.score if engine else scorer
    if scorer.images and lockstep:
        scorer.images.tower.most_calls = lambda calls: max(ranks.gather(calls))
    with (
        tf32(False),  # TF32's rounding would hide a fault
        torch.backends.cudnn.flags(enabled=False) if scorer.images else nullcontext(),  # its convolutions use TF32 too
        _adapter_in_effect(engine) if engine else nullcontext(),
        scorer.images.tower.as_if_frozen() if scorer.images else nullcontext(),
    ):
        verdict = self_check(
            scorer,
            scorer,  # not through the engine: DeepSpeed would take the check's backward passes for those of a step
            ids,
            share=lambda value: ranks.from_first(lambda: value),
            try_flex=recipe.engine.attention == "auto",
            try_compiling=recipe.engine.compile is True,  # see memory/plan.py for auto
            samples=samples or recipe.trainer.sampling_options is not None,
            is_sharded=lockstep,
            images=check_images(scorer, tokens) if scorer.images else (),
        )
        if recipe.engine.sequence_parallel > 1 and ranks.size > 1:
            probe = Packer("tree", 0, shift=0 if scorer.scalar else 1).batch(probe_examples(ids))
            join_team(scorer, ranks.team(recipe.engine.sequence_parallel), probe)
    packer = _packer(scorer, teacher, recipe)
    if packer.layout != verdict.path.layout:
        observer.warn(f"The teacher needs {packer.layout} rows, so the student uses them too")
    capacity = None if recipe.engine.device_memory == "auto" else size_in_bytes(recipe.engine.device_memory)
    runner = ModelRunner(scorer, score, ranks, lockstep, packer, warn=observer.warn, capacity=capacity)
    return replace(runner, sharding=engine.sharding if engine else None), verdict


def _packer(scorer: Scorer, teacher: ModelRunner | None, recipe: Recipe) -> Packer:
    """A teacher reads its student's micro-batches, so their layout must be one that both were checked on."""
    readers = [scorer, teacher.scorer] if teacher else [scorer]
    layouts = {reader.path.layout for reader in readers}
    layout: Layout = scorer.path.layout if len(layouts) == 1 else "single" if "single" in layouts else "padded"
    configs = [reader.config for reader in readers]
    budget = int(recipe.trainer.micro_batch_tokens)  # see memory/plan.py
    packer = build_packer(recipe, configs, scorer.scalar, bool(scorer.mixers.modules), budget)
    carries = packer.carries_prefixes and all(reader.path.carries_prefixes for reader in readers)
    return replace(packer, layout=layout, carries_prefixes=carries)


@contextmanager
def _adapter_in_effect(engine: Engine) -> Iterator[None]:
    """A new adapter adds zero and passes no gradient back, which would hide a wrong path through it."""
    changed = []
    for parameter, value in stand_ins_for_zeros(engine.scorer.model):
        if not engine.read(parameter).any():
            engine.write(parameter, WEIGHT, value.to(engine.ranks.device))
            changed.append((parameter, value.shape))
    with engine.outside_a_step():
        yield
    for parameter, shape in changed:
        engine.write(parameter, WEIGHT, torch.zeros(shape, device=engine.ranks.device))
