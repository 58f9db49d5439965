"""Loads a model in the way that its engine needs: whole on the device, as this rank's shards, or through the first."""

import json
from functools import partial
from typing import Any

import torch

from ftcli.engines.ranks import Ranks, slice_of_elements, slice_of_rows
from ftcli.model.base import ModelInfo
from ftcli.model.loading import load_model, meta_model_like, parameter_shapes
from ftcli.model.packed.weights import pack_like, packed_shapes
from ftcli.model.rank_shards import RankSlice, load_rank_shards
from ftcli.recipe.models import ContinuedLora, Lora
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp


def load_for(
    engine: Ddp | Fsdp | DeepSpeed,
    base: ModelInfo,
    dtype: torch.dtype,
    adapter: Lora | ContinuedLora | None,
    ranks: Ranks,
    keeps_packed: bool = False,
) -> Any:
    """Returns the model, with the weights that this rank must have before its engine takes it over.

    Under a sharded engine each rank reads only its shards, if that is possible. Otherwise the first rank loads the
    whole model on the CPU, and the other ranks' models are on the meta device until the engine fills them.
    """
    if isinstance(engine, Ddp) or base.spec.quantization:  # weights are quantised on the device, and whole
        return load_model(base, dtype, ranks.device, keeps_packed)
    rank_slice = _rank_slice(engine, ranks)
    if ranks.size > 1 and rank_slice and not (base.dequantised_from or base.spec.is_rounded or _reads_base(adapter)):
        return load_rank_shards(base, dtype, rank_slice)
    model: Any = None
    if ranks.first:
        model = load_model(base, dtype, keeps_packed=keeps_packed)
    shapes, packed = ranks.from_first(lambda: (parameter_shapes(model), packed_shapes(model)))
    if not ranks.first:
        model = meta_model_like(base, dtype, shapes)
        pack_like(model, packed)
    return model


def _rank_slice(engine: Fsdp | DeepSpeed, ranks: Ranks) -> RankSlice | None:
    """Returns what gives this rank's slice of a parameter, or None if the engine keeps parameters whole."""
    if isinstance(engine, Fsdp):
        shards = engine.shards(ranks.size)
        return partial(slice_of_rows, rank=ranks.rank % shards, size=shards)
    if engine.zero_stage == 3:
        return partial(slice_of_elements, rank=ranks.rank, size=ranks.size)
    return None


def _reads_base(adapter: Lora | ContinuedLora | None) -> bool:
    """Returns whether attaching the adapter needs the values of the weights that it adapts, as DoRA and PiSSA do."""
    if not isinstance(adapter, ContinuedLora):
        return bool(adapter and adapter.dora)
    config = json.loads((adapter.path / "adapter_config.json").read_bytes())
    return bool(config.get("use_dora")) or config.get("init_lora_weights", True) not in (True, False, "gaussian")
