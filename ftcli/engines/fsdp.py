"""FSDP2: each rank keeps some rows of every weight, and a layer is gathered only for its pass.

Each layer is one of FSDP's units. The Scorer is the root unit, which holds the embedding and the head for the whole
pass. So the chunked head makes no collective call, however many chunks a rank has.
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

from ftcli.engines.base import Engine, Read, Setup, Sharding, filler
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks, slice_of_elements, slice_of_rows
from ftcli.forward.scorer import Scorer
from ftcli.model.quantised import make_shardable
from ftcli.model.structure import blocks, text_blocks
from ftcli.optim.two_stage import WEIGHT
from ftcli.recipe.schema import Fsdp, Offload
from ftcli.runs.checkpoints import Shard


def shard(scorer: Scorer, ranks: Ranks, options: Fsdp) -> Sharding:
    """Shards the Scorer's weights over the ranks, in place, and returns the way to gather them again."""
    make_shardable(scorer.model, ranks.device)
    mesh = _mesh(ranks, options.shards(ranks.size))
    policy = MixedPrecisionPolicy(scorer.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = OffloadPolicy()
    if options.offload == Offload.ALL:
        offload = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
    fill = filler(scorer, ranks)
    fill(scorer.buffers())
    # fully_shard cannot split a scalar; frozen, it can simply stay whole.
    scalars = {p for p in scorer.parameters() if p.ndim == 0 and not p.requires_grad}
    for unit in (*blocks(scorer.model), scorer):  # one at a time, so that no device ever holds the whole model
        fill([p for p in unit.parameters() if not isinstance(p, DTensor)])
        fully_shard(unit, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=scalars)
    # Only the decoder's layers are sure to run in this order. A gather that is not used would later be stale.
    layers: list[Any] = [block for block in text_blocks(scorer.model) if isinstance(block, GradientCheckpointingLayer)]
    for layer, following in pairwise(layers):  # FSDP does the same in the backward pass by itself
        layer.set_modules_to_forward_prefetch([following])
    size = sum(p.numel() * min(p.itemsize, scorer.compute_dtype.itemsize) for p in scorer.parameters())
    return Sharding(size, partial(_gathered, scorer))


def _mesh(ranks: Ranks, shards: int) -> DeviceMesh:
    """Returns a mesh in which each `shards` consecutive ranks hold one copy of the model between them.

    Launchers put consecutive ranks on one machine, so the frequent gathers stay off the network.
    """
    if shards == ranks.size:
        return init_device_mesh(ranks.device.type, (shards,))
    return init_device_mesh(ranks.device.type, (ranks.size // shards, shards), mesh_dim_names=("replicate", "shard"))


@contextmanager
def _gathered(scorer: Any) -> Iterator[None]:
    """Keeps every weight gathered, so that ranks can run different numbers of forward passes."""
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
    """An engine that shards weights, gradients and optimizer state with FSDP2. The update is DDP's, on shards."""

    lockstep = True

    def __init__(self, setup: Setup, options: Fsdp) -> None:
        self.sharding = shard(setup.scorer, setup.ranks, options)
        self._shard_count = options.shards(setup.ranks.size)
        Engine.__init__(self, setup)  # not DDP's, since FSDP places the weights and reduces the gradients

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP averages over ranks, and the sum is wanted

    def _norm(self, gradients: list[Tensor]) -> float:
        local_norm = float(nn.utils.get_total_norm([cast(DTensor, gradient).to_local() for gradient in gradients]))
        # The first ranks hold one copy of the gradient between them. Any others hold replicas, which must not count.
        return math.hypot(*self.ranks.gather(local_norm)[: self._shard_count])

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        held = self._held(tensor, slot).to(self.ranks.device)  # NCCL cannot gather an offloaded shard
        return held.full_tensor() if isinstance(held, DTensor) else held

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        self._load(parameter, slot, lambda elements: value.flatten()[elements])

    def add(self, parameter: Tensor, change: Tensor) -> None:
        local = self._local_for_writing(parameter, WEIGHT)
        local.add_(change.flatten()[self._slice(parameter)].view_as(local).to(local.device))

    def _shard(self, parameter: Tensor, slot: str) -> Shard:
        """Returns what this rank saves of a slot. The replicas of a shard each save a piece of it."""
        local = self._local(parameter, slot).flatten()
        replica = self.ranks.rank // self._shard_count
        piece = slice_of_elements(local.shape, replica, self.ranks.size // self._shard_count)
        return Shard(local[piece], self._slice(parameter).start + piece.start, parameter.numel())

    def _load(self, parameter: Tensor, slot: str, read: Read) -> None:
        local = self._local_for_writing(parameter, slot)
        local.copy_(read(self._slice(parameter)).view_as(local))

    def _slice(self, parameter: Tensor) -> slice:
        """Returns the elements of the flattened parameter that this rank holds."""
        return slice_of_rows(parameter.shape, self.ranks.rank % self._shard_count, self._shard_count)

    def _local(self, parameter: Tensor, slot: str) -> Tensor:
        return cast(DTensor, self._held(parameter, slot)).to_local()

    def _local_for_writing(self, parameter: Tensor, slot: str) -> Tensor:
        # After a pass with no backward, the root unit still holds gathered copies, which the write would leave stale.
        cast(Any, self.scorer).reshard()
        return self._local(parameter, slot)
