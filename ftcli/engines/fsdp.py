"""FSDP2: each layer is a unit, gathered for its own pass. The Scorer is the root unit, which holds the embedding and
the head for the whole pass, so the chunked head makes no collective call however many chunks a rank has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ftcli.engines.base import Engine, Setup, Sharding, fill, require_fixed_route
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks
from ftcli.forward.scorer import Scorer
from ftcli.model.weight_roles import blocks
from ftcli.optim.two_stage import WEIGHT


def shard(scorer: Scorer, ranks: Ranks) -> Sharding:
    """Spreads the first rank's weights over all of them."""
    require_fixed_route(scorer)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    policy = MixedPrecisionPolicy(scorer.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fill(scorer.buffers(), ranks)
    # fully_shard cannot split a scalar; frozen, it can simply stay whole.
    scalars = {p for p in scorer.parameters() if p.ndim == 0 and not p.requires_grad}
    for unit in (*blocks(scorer.model), scorer):  # one at a time, so that no device ever holds the whole model
        fill([p for p in unit.parameters() if not isinstance(p, DTensor)], ranks)
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    size = sum(parameter.numel() for parameter in scorer.parameters()) * scorer.compute_dtype.itemsize
    return Sharding(size, partial(_gathered, scorer))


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

    def __init__(self, setup: Setup) -> None:
        self.sharding = shard(setup.scorer, setup.ranks)
        Engine.__init__(self, setup)

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP averages over ranks

    def _reduce(self, gradients: list[Tensor]) -> float:
        return float(_whole(nn.utils.get_total_norm(gradients)))

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        return _whole(super().read(tensor, slot))

    def _own_part(self, parameter: Tensor, value: Tensor) -> Tensor:
        assert isinstance(self.scorer, FSDPModule) and isinstance(parameter, DTensor)
        self.scorer.reshard()  # after a pass with no backward, the root still holds gathered copies
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
