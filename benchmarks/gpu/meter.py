"""Times a tool's steps. Every tool goes through the same sequence:

1. Whole epochs beside the other jobs, until an epoch compiles nothing. Every later epoch has the same shapes.
2. With the machine to itself: a step to settle, whole epochs on the clock, and a step under the profiler.

A context case takes only two steps, and the second is on the clock.
"""

import json
import sys
import time
from collections.abc import Generator
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters

from benchmarks.gpu import kernel_profile
from benchmarks.gpu.cases import OPERATIONS, Task
from benchmarks.gpu.stages import Stage, alone, enter, save_figures
from benchmarks.peers.job import GROUP, peak_resident

STEPS = 100_000  # what each tool is asked for. The meter ends the process long before
_TIMED_SECONDS = 2  # at the least, except in a rehearsal


class Step(NamedTuple):
    """What a tool says of a step that it has taken."""

    loss: float
    gradient_norm: float
    sample_length: float = 0  # the mean, in grpo
    computed_tokens: int | None = None  # if the tool computes fewer tokens than the rows have


class Meter:
    """Is told of each step, and exits the process when it has its figures."""

    def __init__(self, task: Task, *packages: str) -> None:
        self.task = task
        self.figures: dict[str, Any] = {"versions": {name: version(name) for name in ("torch", *packages)}}
        self._steps: list[Step] = []
        self._sequence = self._single_step() if task.case.is_context else self._warm_and_timed_steps()

    def start(self) -> None:
        """Waits for the memory that steps need. The tool calls it when its model is loaded."""
        next(self._sequence)

    def step(self, step: Step) -> None:
        self._steps.append(step)
        print(f"Step {len(self._steps)}: {step}")
        try:
            next(self._sequence)
        except StopIteration:
            sys.exit(0)

    def _now(self) -> float:
        """Returns the time when the GPU has done all that it was given. ftcli keeps it a step ahead of the metrics."""
        if self.task.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    # In the methods below, each `yield` lets the tool take a step.

    def _first_step(self) -> Generator[None]:
        enter(Stage.TRAIN)
        yield
        enter(Stage.FIRST_STEP)

    def _warm_and_timed_steps(self) -> Generator[None]:
        yield from self._first_step()
        while (yield from self._epoch()):
            pass

        profiler = kernel_profile.profiler()
        with alone():
            yield  # the suspended jobs' queued kernels finish meanwhile
            yield from self._timed_epochs()
            with profiler:
                yield
                self._now()
        self.figures["profile"] = kernel_profile.summary(profiler)
        save_figures(self.figures)

    def _epoch(self) -> Generator[None, None, bool]:
        """Takes a step on each of the workload's batches, and returns whether torch.compile made a graph meanwhile."""
        graphs = counters["stats"]["unique_graphs"]
        for _ in range(self.task.workload.epoch_steps):
            yield
        return counters["stats"]["unique_graphs"] > graphs

    def _timed_epochs(self) -> Generator[None]:
        """Starts the clock again if a tool compiles late, as Unsloth may once it has timed its own steps."""
        first_timed = len(self._steps)
        started = self._now()
        while True:
            has_compiled = yield from self._epoch()
            if has_compiled:
                first_timed = len(self._steps)
                started = self._now()
            elif time.perf_counter() - started >= _TIMED_SECONDS or self.task.rehearse:
                self._save(self._steps[first_timed:], self._now() - started)
                return

    def _single_step(self) -> Generator[None]:
        yield from self._first_step()
        with alone():
            started = self._now()
            yield
            self._save(self._steps[1:], self._now() - started)

    def _save(self, timed: list[Step], seconds: float) -> None:
        self.figures |= {
            "step_seconds": seconds / len(timed),
            **self._work_per_step(timed),
            "peak_bytes": torch.cuda.max_memory_reserved() if self.task.on_gpu else peak_resident(),
            "losses": [step.loss for step in self._steps],
            "gradient_norms": [step.gradient_norm for step in self._steps],
        }
        if self.task.on_gpu:  # some tools size their work by it
            self.figures["free_bytes"] = torch.cuda.mem_get_info()[0]
        save_figures(self.figures)

    def _work_per_step(self, timed: list[Step]) -> dict[str, float]:
        """Returns the mean step's tokens without padding, and the operations in its base products."""
        task = self.task
        workload = task.workload
        if workload.trainer == "grpo":
            sample_length = sum(step.sample_length for step in timed) / len(timed)
            return {"step_tokens": sample_length * workload.batch_size * GROUP}

        lines = (task.workload_folder(task.case.workload) / "tokens.jsonl").read_bytes().splitlines()
        if workload.is_context:
            del lines[0]
        steps = len(lines) / workload.batch_size
        weights = [sequence["weights"] for line in lines for sequence in json.loads(line)["sequences"]]
        tokens = sum(map(len, weights)) / steps
        scored = sum(map(sum, weights)) / steps
        computed = sum(step.computed_tokens or tokens for step in timed) / len(timed)
        operations = json.loads((task.model_folder(task.case.model) / OPERATIONS).read_bytes())
        forward = operations["token"] * computed + operations["scored_token"] * scored
        passes = 3 if task.case.method == "full" else 2  # a frozen weight's gradient is not computed
        return {"step_tokens": tokens, "computed_tokens": computed, "step_operations": passes * forward}
