"""The whole model on every device, with gradients summed once a step. One process is the trivial case."""

import math

import torch
from torch import Tensor, nn

from ftcli.engines.base import Engine, Setup
from ftcli.engines.reducer import Reducer
from ftcli.optim.two_stage import WEIGHT


class DdpEngine(Engine):
    """Data parallelism: each rank has the whole model."""

    lockstep = False
    needs_gradients = False
    _reducer: Reducer | None = None

    def __init__(self, setup: Setup) -> None:
        setup.scorer.to(setup.ranks.device)
        super().__init__(setup)
        if self.ranks.size > 1:
            self._reducer = Reducer(list(self.trained.values()))

    def begin_passes(self) -> None:
        self.optimizer.zero_grad()  # an attempt that ran out of memory leaves part of a gradient

    def expect_last_pass(self) -> None:
        if self._reducer:
            self._reducer.expect_last_pass()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def end_passes(self) -> None:
        if self._reducer:
            self._reducer.finish()

    def _step(self, loss_scale: float) -> float:
        gradients = []
        for parameter in self.trained.values():
            if parameter.grad is None:  # zero, not skipped: momentum and decay must not depend on who saw which row
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        norm = self._norm(gradients) / loss_scale
        if math.isfinite(norm):
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
            if clip != loss_scale:
                torch._foreach_mul_(gradients, clip / loss_scale)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _norm(self, gradients: list[Tensor]) -> float:
        return float(nn.utils.get_total_norm(gradients))

    def _held(self, tensor: Tensor, slot: str) -> Tensor:
        return (tensor if slot == WEIGHT else self.optimizer.state[tensor][slot]).detach()

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        return self._held(tensor, slot)

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        held = self._held(parameter, slot)
        held.copy_(value.reshape_as(held))

    def add(self, parameter: Tensor, change: Tensor) -> None:
        parameter.detach().add_(change)
