"""Sums whole gradients over the ranks, in buckets that set off while the step's last backward pass still runs.

Every rank sends the same buckets in the same order, but not at the same moment. So ranks may run different numbers of
passes, or none, and a bucket whose gradients that pass does not reach simply goes at the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ftcli.data.packing import runs_of

BUCKET = 1 << 23  # elements in one all-reduce


class Reducer:
    """Call `expect_last_pass` if there is one, and then `finish` on every rank."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._buckets = list(runs_of(reversed(parameters), Tensor.numel, BUCKET))  # as the backward pass goes
        self._sent: list[Any] = []
        self._final: set[Tensor] | None = None  # in the last pass, the parameters that it is done with
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def expect_last_pass(self) -> None:
        self._final = set()

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._final is None:
            return
        assert parameter not in self._final, "a gradient has changed after the step's last pass"
        self._final.add(parameter)
        while len(self._sent) < len(self._buckets) and self._final.issuperset(self._buckets[len(self._sent)]):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in bucket])
        for parameter, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            parameter.grad = part.view_as(parameter)
        self._sent.append(dist.all_reduce(flat, async_op=True))

    def finish(self) -> None:
        """Afterwards each gradient is the sum over all ranks."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for work in self._sent:
            work.wait()
        self._sent = []
        self._final = None
