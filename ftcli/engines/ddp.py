"""The whole model on every device, with gradients summed once a step. One process is the trivial case.

Summing at the end, not during the backward pass, lets ranks run different numbers of micro-batches, or none.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ftcli.data.packing import runs_of
from ftcli.engines.base import Engine, Setup
from ftcli.optim.two_stage import WEIGHT

_BUCKET = 1 << 24  # elements in one all-reduce


class DdpEngine(Engine):
    """Data parallelism: each rank has the whole model."""

    lockstep = False

    def __init__(self, setup: Setup) -> None:
        setup.scorer.to(setup.ranks.device)
        super().__init__(setup)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def _step(self, loss_scale: float) -> float:
        gradients = []
        for parameter in self.trained.values():
            if parameter.grad is None:  # zero, not skipped: momentum and decay must not depend on who saw which row
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        norm = self._reduce(gradients) / loss_scale
        if math.isfinite(norm):
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
            if clip != loss_scale:
                torch._foreach_mul_(gradients, clip / loss_scale)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _reduce(self, gradients: list[Tensor]) -> float:
        """Completes the sum over ranks, and returns its norm."""
        for bucket in runs_of(gradients, Tensor.numel, _BUCKET) if self.ranks.size > 1 else ():
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(flat)
            for gradient, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(part.view_as(gradient))
        return float(nn.utils.get_total_norm(gradients))

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        return (tensor if slot == WEIGHT else self.optimizer.state[tensor][slot]).detach()

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        DdpEngine.read(self, parameter, slot).copy_(self._own_part(parameter, value))

    def add(self, parameter: Tensor, change: Tensor) -> None:
        parameter.detach().add_(self._own_part(parameter, change))

    def _own_part(self, parameter: Tensor, value: Tensor) -> Tensor:
        return value
