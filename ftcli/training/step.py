"""One optimizer step.

    loss = sum over terms of coefficient * (sum over micro-batches of the objective's sum) / count

Extensions may add further losses, such as router balancing, which are logged apart from `loss`.

Each term's count is taken over the whole step before any forward pass, and the engine sums the gradients. So neither
the micro-batches nor the number of ranks can change the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ftcli.engines.base import Engine
from ftcli.errors import NotFiniteError, listing
from ftcli.forward.transfer import Download
from ftcli.optim.two_stage import WEIGHT
from ftcli.training.runner import ModelRunner
from ftcli.training.terms import (
    Metrics,
    QueuedTotals,
    SequenceLoss,
    Totals,
    dry_run,
    evaluate_term,
    queue_terms,
    step_tokens,
)
from ftcli.training.trainer import Term


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    enabled: bool
    value: float = 2.0**16
    calm_steps: int = 0
    GROW_AFTER = 1000

    @property
    def factor(self) -> float:
        """What the loss is multiplied by."""
        return self.value if self.enabled else 1.0

    def back_off(self) -> bool:
        """Halves the scale after an overflow. Returns False, and does nothing, if it is the smallest already."""
        if self.factor <= 1:
            return False
        self.value = self.value / 2
        self.calm_steps = 0
        return True

    def succeed(self) -> None:
        """Notes a step whose gradient was finite. Many such steps in a row double the scale."""
        self.calm_steps += 1
        if self.calm_steps == self.GROW_AFTER:
            self.value = min(self.value * 2, 2.0**24)
            self.calm_steps = 0


@dataclass
class Stepper:
    """Takes an optimizer step on a trainer's terms, or evaluates a term."""

    engine: Engine
    runner: ModelRunner
    seed: int
    loss_scale: LossScale
    runs_ahead: bool = False  # see `start`
    on_losses: Callable[[int, list[SequenceLoss]], None] = lambda step, losses: None  # of each step that is applied

    def start(self, step: int, terms: Sequence[Term], learning_rate: float) -> Callable[[], Metrics]:
        """Starts the step, and returns a function that waits for its metrics, or raises if the step was not finite.

        Where `runs_ahead`, nothing has been read from the device yet, so the next step can be queued behind this step.
        """
        if not self.runs_ahead:
            metrics = self.train(step, terms, learning_rate)
            return lambda: metrics
        self._begin(terms)
        queued = self._passes(step, terms)
        download = Download(self.engine.queue_step(learning_rate, queued.values))
        measured_tokens = self.runner.measured_tokens

        def read() -> Metrics:
            totals = queued.read()
            _require_finite_loss(step, totals)
            norm = download.tolist()
            if not math.isfinite(norm):
                raise _gradient_error(step, terms)
            return self._metrics(step, terms, totals, norm, learning_rate, measured_tokens)

        return read

    def train(self, step: int, terms: Sequence[Term], learning_rate: float) -> Metrics:
        """Takes the step and returns its metrics. In fp16, a step that overflows is tried again at half the scale."""
        self._begin(terms)
        while True:
            totals = self._passes(step, terms).read().over_ranks(self.engine.ranks)
            _require_finite_loss(step, totals)
            norm = self.engine.step(learning_rate, self.loss_scale.factor)
            if math.isfinite(norm):
                break
            if not self.loss_scale.back_off():
                raise _gradient_error(step, terms)
        return self._metrics(step, terms, totals, norm, learning_rate, self.runner.measured_tokens)

    def _begin(self, terms: Sequence[Term]) -> None:
        for extension in self.runner.scorer.extensions:
            extension.begin_step(step_tokens(terms), partial(dry_run, self.runner, terms))

    def _passes(self, step: int, terms: Sequence[Term]) -> QueuedTotals:
        groups = [term.examples for term in terms if term.examples]
        queued = self.runner.within_memory(partial(self._gradient, step, terms), groups, self.engine.end_passes)
        if step == 1:  # the first update makes the optimizer's state, for which it may need the graphs' memory
            self.runner.scorer.optimizations.replay.release()
        return queued

    def _gradient(self, step: int, terms: Sequence[Term]) -> QueuedTotals:
        """Computes this rank's part of the step's gradient from a clean start, and returns its totals."""
        self.engine.scorer.train()
        self.engine.begin_passes()
        # Dropout depends on the step and the rank alone, so there is no random state to save.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.engine.ranks.rank]).generate_state(1)[0]))
        if self.engine.lockstep and not any(term.examples for term in terms):
            self.engine.backward_nothing()  # DeepSpeed needs one to step, and fsdp to release what it has gathered
        return queue_terms(self.runner, terms, self._backward, self.engine.expect_last_pass)

    def _metrics(
        self, step: int, terms: Sequence[Term], totals: Totals, norm: float, learning_rate: float, measured_tokens: int
    ) -> Metrics:
        """Ends a step that was applied, and returns its metrics. `measured_tokens` were computed in planning it."""
        self.loss_scale.succeed()
        self.on_losses(step, totals.sequence_losses)
        metrics = totals.report(terms, training=True)
        for extension in self.runner.scorer.extensions:
            metrics |= extension.end_step(totals.measurements, self._update_parameter)
        if self.engine.ranks.size > 1 and not self.engine.lockstep:  # sharded engines wait within the passes
            metrics["waiting_seconds"] = max(totals.seconds) - sum(totals.seconds) / len(totals.seconds)
        totals.tokens["computed_tokens"] += measured_tokens
        return {**metrics, "grad_norm": norm, "learning_rate": learning_rate, **totals.tokens}

    def _backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.loss_scale.factor)

    def _update_parameter(self, parameter: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        self.engine.write(parameter, WEIGHT, change(self.engine.read(parameter)))

    def evaluate(self, step: int, term: Term) -> Metrics:
        """Returns the term's metrics, without dropout or gradients. Raises if its loss is not finite."""
        totals = evaluate_term(self.runner, term)
        if totals.non_finite:
            raise _not_finite(f"Evaluation after step {step}: the loss", totals.non_finite, outcome="")
        return totals.report([term], training=False)


def _require_finite_loss(step: int, totals: Totals) -> None:
    if totals.non_finite:
        raise _not_finite(f"Step {step}: the loss", totals.non_finite)


def _gradient_error(step: int, terms: Sequence[Term]) -> NotFiniteError:
    return _not_finite(f"Step {step}: the gradient", [example.source for term in terms for example in term.examples])


def _not_finite(what: str, sources: list[str], outcome: str = "No such update was applied. ") -> NotFiniteError:
    fix = f"{outcome}Lower optimizer.learning_rate, use bf16 or fp32, or look at these records."
    return NotFiniteError(f"{what} is not finite, on {listing(list(dict.fromkeys(sources)), 16)}.\n  {fix}")
