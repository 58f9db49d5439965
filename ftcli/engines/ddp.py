"""Data parallelism: every rank has the whole model, and gradients are summed once a step.

A run in one process uses this engine too. torch's DistributedDataParallel is not used, because it needs every rank to
end a step with a backward pass, and here a rank may have no micro-batch at all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ftcli.data.packing import runs_of
from ftcli.engines.base import Engine, Setup
from ftcli.optim.two_stage import WEIGHT

BUCKET = 1 << 23  # elements in one all-reduce


class Reducer:
    """Sums gradients over the ranks, in buckets that are sent while the step's last backward pass still runs.

    Every rank sends the same buckets in the same order, but not at the same moment. So ranks may run different numbers
    of passes, or none. A bucket whose gradients the last pass does not reach is sent at the end.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # A backward pass reaches the last parameters first.
        self._buckets = list(runs_of(reversed(parameters), Tensor.numel, BUCKET))
        self._sent: list[Any] = []  # a handle for each all-reduce that has been started
        self._final: set[Tensor] | None = None  # in the last pass, the parameters that it is done with
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def expect_last_pass(self) -> None:
        """Lets the next backward pass send each bucket as soon as its gradients are ready."""
        self._final = set()

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._final is None:
            return
        assert parameter not in self._final, "a gradient has changed after the step's last pass"
        self._final.add(parameter)
        # Collectives are matched by their order, so a bucket that is ready waits for those before it.
        while len(self._sent) < len(self._buckets) and self._final.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in bucket])
        # The gradients become views of the buffer, so the sum arrives in them without a copy.
        for parameter, piece in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            parameter.grad = piece.view_as(parameter)
        self._sent.append(dist.all_reduce(flat, async_op=True))

    def finish(self) -> None:
        """Sends the remaining buckets, and waits until each gradient is the sum over all ranks. Every rank calls it."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for work in self._sent:
            work.wait()
        self._sent = []
        self._final = None


class DdpEngine(Engine):
    """An engine that keeps the whole model and the whole optimizer on each rank."""

    lockstep = False
    needs_gradients = False
    _reducer: Reducer | None = None
    _has_failed: Tensor | None = None  # on the device: whether a queued step was not finite

    def __init__(self, setup: Setup) -> None:
        setup.scorer.to(setup.ranks.device)
        super().__init__(setup)
        if self.ranks.size > 1:
            self._reducer = Reducer(list(self.trained.values()))
        else:
            self.can_queue_steps = type(self.optimizer) is torch.optim.AdamW and self.ranks.device.type == "cuda"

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

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.trained.values():
            if parameter.grad is None:  # zero, not skipped: momentum and decay must not depend on who saw which row
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def _step(self, loss_scale: float) -> float:
        gradients = self._gradients()
        norm = self._norm(gradients) / loss_scale
        if math.isfinite(norm):
            clip = self._clip_factor(norm)
            if clip != loss_scale:
                torch._foreach_mul_(gradients, clip / loss_scale)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _clip_factor(self, norm: float) -> float:
        return min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0

    def queue_step(self, learning_rate: float, losses: Tensor) -> Tensor:
        norm = nn.utils.get_total_norm(self._gradients())
        fails = ~(norm + losses.sum()).isfinite()
        self._has_failed = fails if self._has_failed is None else self._has_failed | fails
        # Fused AdamW reads these two on the device: what to divide the gradient by, and whether to skip the update.
        divisor = ((norm + 1e-6) / self.max_grad_norm).clamp(min=1) if self.max_grad_norm else None
        vars(self.optimizer).update(grad_scale=divisor, found_inf=self._has_failed.float())
        with self._updating(learning_rate):
            self.optimizer.step()
        vars(self.optimizer).update(grad_scale=None, found_inf=None)
        self.optimizer.zero_grad()
        return norm

    def restore(self, read: Callable[[str, slice], Tensor], step: int) -> None:
        super().restore(read, step)
        self._has_failed = None

    def _norm(self, gradients: list[Tensor]) -> float:
        return float(nn.utils.get_total_norm(gradients))

    def _held(self, tensor: Tensor, slot: str) -> Tensor:
        """Returns the tensor in which this rank stores a slot, not a copy."""
        if slot == WEIGHT:
            return (self.rounded.unrounded(tensor) if self.rounded else tensor).detach()
        held: Tensor = self.optimizer.state[tensor][slot]
        return held.detach()

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        return self._held(tensor, slot)

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        held = self._held(parameter, slot)
        held.copy_(value.reshape_as(held))
        if self.rounded and slot == WEIGHT:
            self.rounded.renew([parameter])

    def add(self, parameter: Tensor, change: Tensor) -> None:
        parameter.detach().add_(change)
