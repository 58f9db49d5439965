"""Measures how fast a run is: its tokens a second, its share of the matrix rate, and the device's idle time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from ftcli.model.structure import expert_count, experts_per_token, head_of, shape_of, text_blocks

_LARGEST_MATRIX = 8192
_LONG_ENOUGH = 0.004  # seconds for one product, beside which starting it does not count
_ASK_GPU_EVERY = 0.2  # seconds. The driver's figure covers at least the last sixth of a second


class ForwardCost(NamedTuple):
    """The floating-point operations of a forward pass, without attention and LoRA. So they are a lower bound."""

    per_token: float  # in the layers' linear maps
    per_target: float  # in the head

    @classmethod
    def of(cls, model: Any) -> "ForwardCost":
        """Counts them from the model's shapes. Of its routed experts, only those that a token is given to count."""
        chosen = experts_per_token(model.config) / expert_count(model.config) if expert_count(model.config) else 1
        weights = 0.0
        for block in text_blocks(model):
            for name, parameter in block.named_parameters():
                if len(shape_of(parameter)) > 1 and "lora_" not in name:
                    is_routed = "experts." in name and "shared_expert" not in name
                    weights += shape_of(parameter).numel() * (chosen if is_routed else 1)
        head = head_of(model)
        return cls(2 * weights, 2 * shape_of(head.weight).numel() if head else 0)

    def operations(self, tokens: float, targets: float) -> float:
        return self.per_token * tokens + self.per_target * targets


def matrix_rates(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> list[float]:
    """Multiplies square matrices for about `seconds` after a warm-up. Returns each product's operations a second."""
    rng = torch.Generator().manual_seed(0)
    block = min(size, 512)
    matrix = torch.randn(block, block, generator=rng).to(device, dtype).repeat(size // block, size // block)
    product = torch.empty_like(matrix)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < seconds:
        started = time.perf_counter()
        float(torch.mm(matrix, matrix, out=product)[0, 0])
        times.append(time.perf_counter() - started)
    return [2 * size**3 / taken for taken in times[1:]]


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the device's operations a second on a large product. Measuring that takes about a tenth of a second."""
    size = 256
    while size < _LARGEST_MATRIX and 2 * size**3 / matrix_rates(device, dtype, size, 0)[0] < _LONG_ENOUGH:
        size *= 2
    return median(matrix_rates(device, dtype, size, seconds=0.05))


@dataclass
class Speedometer:
    """Turns a step's counts and time into its metrics of speed."""

    cost: ForwardCost
    backward_cost: int  # in forward passes: 1 under an adapter, whose frozen weights need no gradient, and else 2
    rate: float  # the operations a second of all the devices together, on large products
    device: torch.device
    _busy: list[float] = field(default_factory=list)  # the GPU's shares that no step has reported yet
    _clocks: tuple[float, float] = (0.0, 0.0)  # the process's time and the wall's, at the latest report

    def metrics(self, seconds: float, tokens: float, targets: float, measured_tokens: float) -> dict[str, float]:
        """Returns a step's metrics. Of its computed `tokens`, the `measured_tokens` had no backward pass."""
        forward = self.cost.operations(tokens, targets)
        backward = self.backward_cost * self.cost.operations(tokens - measured_tokens, targets)
        metrics = {"tokens_per_second": tokens / seconds, "matrix_share": (forward + backward) / seconds / self.rate}
        busy = self._busy_share()
        return metrics if busy is None else metrics | {"idle_share": max(0.0, 1 - busy)}

    def _busy_share(self) -> float | None:
        """Returns the share of the time since the latest report in which the device worked, if that is known."""
        if self.device.type == "cpu":
            (used, began), self._clocks = self._clocks, (time.process_time(), time.perf_counter())
            return (self._clocks[0] - used) / (self._clocks[1] - began) / torch.get_num_threads()
        shares = self._busy[:]
        del self._busy[: len(shares) - 1]  # the latest also stands for a step that is too short to get another
        return fmean(shares) if shares else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile, keeps asking a GPU's driver in what share of the time a kernel was running."""
        done = threading.Event()

        def ask() -> None:
            with suppress(Exception):  # the driver does not say under MIG, or in some containers
                while not done.wait(_ASK_GPU_EVERY):
                    self._busy.append(torch.cuda.utilization(self.device) / 100)

        if self.device.type == "cuda":
            threading.Thread(target=ask, daemon=True).start()
        self.restart()
        try:
            yield
        finally:
            done.set()

    def restart(self) -> None:
        """Forgets how busy the device has been, as after an evaluation or a save."""
        self._busy.clear()
        self._clocks = time.process_time(), time.perf_counter()
