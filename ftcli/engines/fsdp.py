"""FSDP2: each layer is a unit, gathered for its own pass. The Scorer is the root unit, which holds the embedding and
the head for the whole pass, so the chunked head makes no collective call however many chunks a rank has.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ftcli.engines.base import WEIGHT, Engine, Setup, fill, require_fixed_route
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks
from ftcli.model.scorer import Scorer


def shard(scorer: Scorer, ranks: Ranks) -> None:
    """Spreads the first rank's weights over all of them."""
    require_fixed_route(scorer)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    policy = MixedPrecisionPolicy(scorer.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fill(scorer.buffers(), ranks)
    # fully_shard cannot split a scalar; frozen, it can simply stay whole.
    scalars = {p for p in scorer.parameters() if p.ndim == 0 and not p.requires_grad}
    for unit in (*_layers(scorer.model), scorer):  # one at a time, so that no device ever holds the whole model
        fill([p for p in unit.parameters() if not isinstance(p, DTensor)], ranks)
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=scalars)


class FsdpEngine(DdpEngine):
    """The update is ddp's, on shards."""

    lockstep = True

    def __init__(self, setup: Setup) -> None:
        shard(setup.scorer, setup.ranks)
        Engine.__init__(self, setup)

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP averages over ranks

    def _reduce(self, gradients: list[Tensor]) -> float:
        return float(_whole(nn.utils.get_total_norm(gradients)))

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        return _whole(super().read(tensor, slot))

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        assert isinstance(self.scorer, FSDPModule) and isinstance(parameter, DTensor)
        self.scorer.reshard()  # after a pass with no backward, the root still holds gathered copies
        piece = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        super().read(parameter, slot).copy_(piece)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _layers(model: Any) -> list[nn.Module]:
    """The blocks of the model's layer stacks. One that shares a weight with another part stays in the root."""
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    outermost = [stack for name, stack in stacks if not any(name.startswith(f"{other}.") for other, _ in stacks)]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = [block for stack in outermost for block in stack if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for block in blocks if all(uses[parameter] == 1 for parameter in block.parameters())]
