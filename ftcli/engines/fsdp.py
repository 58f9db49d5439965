"""FSDP2: each layer is a unit, gathered for its own pass. The Scorer is the root unit, which holds the embedding and
the head for the whole pass, so the chunked head makes no collective call however many chunks a rank has.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ftcli.engines.base import Engine, Read, Setup, Sharding, filler, require_fixed_route
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks, slice_of_elements, slice_of_rows
from ftcli.forward.scorer import Scorer
from ftcli.model.quantised import make_shardable
from ftcli.model.structure import blocks, text_blocks
from ftcli.optim.two_stage import WEIGHT
from ftcli.recipe.schema import Fsdp, Offload
from ftcli.runs.checkpoints import Shard


def shard(scorer: Scorer, ranks: Ranks, options: Fsdp) -> Sharding:
    """Leaves each rank its shard of every weight."""
    require_fixed_route(scorer)
    make_shardable(scorer.model)
    mesh = _mesh(ranks, options.shards(ranks.size))
    policy = MixedPrecisionPolicy(scorer.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    on_cpu = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
    offload = on_cpu if options.offload == Offload.ALL else OffloadPolicy()
    fill = filler(scorer, ranks)
    fill(scorer.buffers())
    # fully_shard cannot split a scalar; frozen, it can simply stay whole.
    scalars = {p for p in scorer.parameters() if p.ndim == 0 and not p.requires_grad}
    for unit in (*blocks(scorer.model), scorer):  # one at a time, so that no device ever holds the whole model
        fill([p for p in unit.parameters() if not isinstance(p, DTensor)])
        fully_shard(unit, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=scalars)
    # Only the decoder's layers are sure to run in this order. A gather that is not used would later be stale.
    layers: list[Any] = [one for one in text_blocks(scorer.model) if isinstance(one, GradientCheckpointingLayer)]
    for layer, following in pairwise(layers):  # FSDP does the same in the backward pass by itself
        layer.set_modules_to_forward_prefetch([following])
    size = sum(p.numel() * min(p.itemsize, scorer.compute_dtype.itemsize) for p in scorer.parameters())
    return Sharding(size, partial(_gathered, scorer))


def _mesh(ranks: Ranks, shards: int) -> DeviceMesh:
    """Consecutive ranks, which launchers put on one machine, hold one copy of the model between them."""
    if shards == ranks.size:
        return init_device_mesh(ranks.device.type, (shards,))
    return init_device_mesh(ranks.device.type, (ranks.size // shards, shards), mesh_dim_names=("replicate", "shard"))


@contextmanager
def _gathered(scorer: Any) -> Iterator[None]:
    layers: list[Any] = blocks(scorer.model)
    scorer.unshard()
    for layer in layers:
        layer.set_reshard_after_forward(False, recurse=False)
        layer.unshard()
    try:
        yield
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True, recurse=False)
            layer.reshard()


class FsdpEngine(DdpEngine):
    """The update is ddp's, on shards."""

    lockstep = True

    def __init__(self, setup: Setup, options: Fsdp) -> None:
        self.sharding = shard(setup.scorer, setup.ranks, options)
        self._shard_count = options.shards(setup.ranks.size)
        Engine.__init__(self, setup)

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP averages over ranks

    def _norm(self, gradients: list[Tensor]) -> float:
        own = float(nn.utils.get_total_norm([cast(DTensor, gradient).to_local() for gradient in gradients]))
        return math.hypot(*self.ranks.gather(own)[: self._shard_count])

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        held = self._held(tensor, slot).to(self.ranks.device)
        return held.full_tensor() if isinstance(held, DTensor) else held

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        self._load(parameter, slot, value.flatten().__getitem__)

    def add(self, parameter: Tensor, change: Tensor) -> None:
        own = self._to_change(parameter, WEIGHT)
        own.add_(change.flatten()[self._slice(parameter)].view_as(own).to(own.device))

    def _shard(self, parameter: Tensor, slot: str) -> Shard:
        """The replicas of a shard each save a piece of it."""
        own = self._own(parameter, slot).flatten()
        piece = slice_of_elements(own.shape, self.ranks.rank // self._shard_count, self.ranks.size // self._shard_count)
        return Shard(own[piece], self._slice(parameter).start + piece.start, parameter.numel())

    def _load(self, parameter: Tensor, slot: str, read: Read) -> None:
        own = self._to_change(parameter, slot)
        own.copy_(read(self._slice(parameter)).view_as(own))

    def _slice(self, parameter: Tensor) -> slice:
        return slice_of_rows(parameter.shape, self.ranks.rank % self._shard_count, self._shard_count)

    def _own(self, parameter: Tensor, slot: str) -> Tensor:
        return cast(DTensor, self._held(parameter, slot)).to_local()

    def _to_change(self, parameter: Tensor, slot: str) -> Tensor:
        cast(Any, self.scorer).reshard()  # after a pass with no backward, the root still holds gathered copies
        return self._own(parameter, slot)
