"""Full fine-tuning without an fp32 copy of the weights, for `optimizer.compact`.

    weights      2 bytes    bf16. The optimizer updates one at a time in fp32, which is then rounded stochastically
    gradients    3 bytes    summed over the micro-batches with 16 significant bits, where bf16 has 8
    AdamW        2 bytes    both moments in 8 bits

The rounding is seeded by the run's seed, the step and the weight. So all ranks round alike, and so does a resumed run.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ftcli.engines.base import Engine, Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.model.stochastic import round_stochastically


class GradientSum:
    """The sum of one weight's gradients, as the upper three bytes of an fp32 number.

    In bf16, a sum would stop growing once it was 256 times as large as what is added.
    """

    def __init__(self, first: Tensor) -> None:
        self._upper = first.contiguous()  # in the weight's type. An fp32 sum needs nothing more
        self._third: Tensor | None = None  # the byte after a bf16 number's two

    def total(self) -> Tensor:
        """Returns the sum as a new fp32 tensor."""
        total = self._upper.to(torch.float32, copy=True)
        if self._third is not None:
            total.view(-1).view(torch.uint8)[1::4] = self._third
        return total

    def set(self, total: Tensor) -> None:
        """Replaces the sum with `total`, which is overwritten."""
        if self._upper.dtype == torch.float32:
            self._upper = total
            return
        # This rounds to the nearest, and a tie to the even. It would turn some NaNs into zeros, but no infinity.
        flat = total.nan_to_num_(math.inf, math.inf, -math.inf).view(-1)
        is_odd = flat.view(torch.uint8)[1::4] & 1
        flat.view(torch.int32).add_(is_odd.add_(0x7F))
        self._upper = flat.view(torch.bfloat16)[1::2].clone().view(total.shape)
        self._third = flat.view(torch.uint8)[1::4].clone()


class CompactEngine(DdpEngine):
    """An engine that keeps the whole model on each rank, in bf16, and updates one weight at a time."""

    def __init__(self, setup: Setup, seed: int) -> None:
        setup.scorer.to(setup.ranks.device)
        Engine.__init__(self, setup)  # not DDP's, whose buckets would sum in bf16
        self._seed = seed
        self._updates = 0
        self._sums: dict[Tensor, GradientSum] = {}
        # Python's collector cannot see a cycle that passes through torch's hooks, so they must not hold the engine.
        hook = partial(CompactEngine._take_gradient, weakref.proxy(self))
        for parameter in self.trained.values():
            parameter.register_post_accumulate_grad_hook(hook)

    def _take_gradient(self, parameter: Tensor) -> None:
        """Moves a pass's gradient into the step's sum, so that autograd never adds to it."""
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        earlier = self._sums.get(parameter)
        if earlier:
            earlier.set(earlier.total().add_(gradient))
        else:
            self._sums[parameter] = GradientSum(gradient)

    def _sum_of(self, parameter: Tensor) -> GradientSum:
        """Returns a weight's sum. It is zero, and not skipped, if no pass has reached the weight."""
        if parameter not in self._sums:
            self._sums[parameter] = GradientSum(torch.zeros_like(parameter))
        return self._sums[parameter]

    def begin_passes(self) -> None:
        self._sums.clear()

    def end_passes(self) -> None:
        if self.ranks.size == 1:
            return
        for gradient in map(self._sum_of, self.trained.values()):
            total = gradient.total()
            dist.all_reduce(total)
            gradient.set(total)

    def _step(self, loss_scale: float) -> float:
        norms = [torch.linalg.vector_norm(self._sum_of(parameter).total()) for parameter in self.trained.values()]
        norm = self._norm(norms) / loss_scale
        if math.isfinite(norm):
            self._updates += 1
            factor = self._clip_factor(norm) / loss_scale
            for index, parameter in enumerate(self.trained.values()):
                seed = np.random.SeedSequence([self._seed, self._updates, index]).generate_state(1)[0]
                self._update(parameter, self._sums.pop(parameter).total().mul_(factor), int(seed))
        self._sums.clear()
        return norm

    def _update(self, parameter: Tensor, gradient: Tensor, seed: int) -> None:
        """Has the optimizer step one weight in fp32. It skips the others, which have no gradient meanwhile."""
        stored = parameter.data
        parameter.data = stored.float()
        try:
            parameter.grad = gradient
            del gradient
            self.optimizer.step()
            parameter.grad = None
            if stored.dtype != torch.float32:  # a model may keep a few weights in fp32
                stored.copy_(round_stochastically(parameter.data, stored.dtype, seed))
        finally:
            parameter.data = stored

    def restore(self, read: Callable[[str, slice], Tensor], step: int) -> None:
        super().restore(read, step)
        self._updates = step
