"""Loads a model in the way that its engine needs: whole on the device, as this rank's shards, or through the first."""

import json
from functools import partial
from typing import Any

import torch

from ftcli.engines.ranks import Ranks, slice_of_elements, slice_of_rows
from ftcli.model.base import ModelInfo
from ftcli.model.loading import load_model, meta_model_like, parameter_shapes
from ftcli.model.rank_shards import RankSlice, load_rank_shards
from ftcli.recipe.models import ContinuedLora, Lora
from ftcli.recipe.schema import Ddp, DeepSpeed, Fsdp


def load_for(
    engine: Ddp | Fsdp | DeepSpeed,
    base: ModelInfo,
    dtype: torch.dtype,
    adapter: Lora | ContinuedLora | None,
    ranks: Ranks,
) -> Any:
    """Where no rank can do with its shards, the first loads the model on the CPU, and the others' are hollow."""
    if isinstance(engine, Ddp) or base.spec.quantization:  # weights are quantised on the device, and whole
        return load_model(base, dtype, ranks.device)
    if ranks.size > 1 and (own := _own_span(engine, ranks)) and not (base.dequantised_from or _reads_base(adapter)):
        return load_rank_shards(base, dtype, own)
    model: Any = load_model(base, dtype) if ranks.first else None
    shapes = ranks.from_first(lambda: parameter_shapes(model))
    return model if ranks.first else meta_model_like(base, dtype, shapes)


def _own_span(engine: Fsdp | DeepSpeed, ranks: Ranks) -> RankSlice | None:
    if isinstance(engine, Fsdp):
        shards = engine.shards(ranks.size)
        return partial(slice_of_rows, rank=ranks.rank % shards, size=shards)
    return partial(slice_of_elements, rank=ranks.rank, size=ranks.size) if engine.zero_stage == 3 else None


def _reads_base(adapter: Lora | ContinuedLora | None) -> bool:
    """Whether attaching it needs the values of the weights that it adapts, as DoRA and PiSSA do."""
    if not isinstance(adapter, ContinuedLora):
        return bool(adapter and adapter.dora)
    config = json.loads((adapter.path / "adapter_config.json").read_bytes())
    return bool(config.get("use_dora")) or config.get("init_lora_weights", True) not in (True, False, "gaussian")
