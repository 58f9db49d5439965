"""One optimizer step, and one evaluation.

    loss = sum over terms of coefficient * (sum over micro-batches of the objective's sum) / count

Each term's count is taken over the whole step before any forward pass, and the engine sums the gradients. So neither
the micro-batches nor the number of ranks can change the result.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ftcli.engines.base import Engine
from ftcli.errors import RunError, listing
from ftcli.optim.qk_clip import QkClip
from ftcli.trainers.base import Term
from ftcli.training.micro_batches import MicroBatchRunner

Metrics = dict[str, float]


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
        """Halves the scale, if it is not yet the smallest."""
        if self.factor <= 1:
            return False
        self.value = self.value / 2
        self.calm_steps = 0
        return True

    def succeed(self) -> None:
        """After a step whose gradient was finite. Many in a row double the scale."""
        self.calm_steps += 1
        if self.calm_steps == self.GROW_AFTER:
            self.value = min(self.value * 2, 2.0**24)
            self.calm_steps = 0


@dataclass
class _Totals:
    means: Counter[tuple[int, str]] = field(default_factory=Counter)  # by term and name
    tokens: Counter[str] = field(default_factory=lambda: Counter(scored_tokens=0, computed_tokens=0))
    non_finite: list[str] = field(default_factory=list)  # the records of micro-batches whose loss is not finite

    def report(self, terms: Sequence[Term], training: bool) -> Metrics:
        means = [
            {name: float(value) for (i, name), value in self.means.items() if i == index} for index in range(len(terms))
        ]
        metrics: Metrics = {}
        for term, own in zip(terms, means, strict=True):
            metrics |= term.objective.report(own, training)
        if training:
            metrics["loss"] = sum(
                term.coefficient * own.get("loss", 0.0) for term, own in zip(terms, means, strict=True)
            )
        return metrics


@dataclass
class Stepper:
    """Takes an optimizer step on a trainer's terms, or evaluates one."""

    engine: Engine
    runner: MicroBatchRunner
    seed: int
    loss_scale: LossScale
    clip: QkClip | None = None

    def train(self, step: int, terms: Sequence[Term], learning_rate: float) -> Metrics:
        """Takes the step and returns its metrics. In fp16, a step that overflows is tried again at half the scale."""
        while True:
            own = self.runner.fitting(partial(self._attempt, step, terms), [term.examples for term in terms])
            totals = self._over_ranks(own)
            if totals.non_finite:
                raise _not_finite(f"Step {step}: the loss", totals.non_finite)
            norm = self.engine.step(learning_rate, self.loss_scale.factor)
            if math.isfinite(norm):
                break
            if not self.loss_scale.back_off():
                raise _not_finite(f"Step {step}: the gradient", [e.source for term in terms for e in term.examples])
        self.loss_scale.succeed()
        totals.tokens["computed_tokens"] += self.runner.measured_tokens  # in planning this step
        metrics = totals.report(terms, training=True) | (self.clip.apply(self.engine) if self.clip else {})
        return {**metrics, "grad_norm": norm, "learning_rate": learning_rate, **totals.tokens}

    def _attempt(self, step: int, terms: Sequence[Term]) -> _Totals:
        """The step's gradient, from a clean start."""
        scorer = self.engine.scorer.train()
        scorer.max_logits.largest.clear()
        if not self.engine.lockstep:  # an attempt that ran out of memory leaves part of one
            self.engine.optimizer.zero_grad()
        # Dropout depends on the step and the rank alone, so there is no random state to save.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.engine.ranks.rank]).generate_state(1)[0]))
        return self._run(terms, backward=True)

    @torch.no_grad()
    def evaluate(self, step: int, term: Term) -> Metrics:
        """The term's metrics, without dropout or gradients."""
        self.engine.scorer.eval()
        totals = self._over_ranks(self.runner.fitting(partial(self._run, [term], backward=False), [term.examples]))
        if totals.non_finite:
            raise _not_finite(f"Evaluation after step {step}: the loss", totals.non_finite)
        return totals.report([term], training=False)

    def _run(self, terms: Sequence[Term], backward: bool) -> _Totals:
        """This rank's micro-batches."""
        own = _Totals()
        parts = []
        if backward and self.engine.lockstep and not any(term.examples for term in terms):
            self.engine.backward_nothing()  # such an engine cannot step without one
        for index, term in ((index, term) for index, term in enumerate(terms) if term.examples):
            share = 1 / term.objective.count(term.examples)
            for examples, real in self.runner.micro_batches(term.examples):
                batch = self.runner.packer.batch(examples)
                with self.engine.scorer.max_logits.measuring(backward and real and self.clip is not None):
                    sums = term.objective.sums(self.engine.score, batch)
                if backward:
                    self.engine.backward(sums["loss"] * (term.coefficient * share * real * self.loss_scale.factor))
                # The graph goes before the next pass, or its nodes would break up the freed activations.
                sums = {name: value.detach() for name, value in sums.items()}
                if real:
                    parts.append((index, examples, share, sums))
                    own.tokens.update(scored_tokens=len(batch.targets.ids), computed_tokens=batch.input_ids.size)
        # Read only now, and in one copy, so that the device is not kept waiting above.
        values = [value.float() for *_, sums in parts for value in sums.values()]
        numbers = iter(torch.stack(values).tolist() if values else ())
        for index, examples, share, sums in parts:
            read = dict(zip(sums, numbers, strict=False))
            own.means.update({(index, name): value * share for name, value in read.items()})
            if not math.isfinite(read["loss"]):
                own.non_finite += [example.source for example in examples]
        return own

    def _over_ranks(self, own: _Totals) -> _Totals:
        totals = _Totals()
        for other in self.engine.ranks.gather(own):
            totals.means.update(other.means)
            totals.tokens.update(other.tokens)
            totals.non_finite += other.non_finite
        return totals


def _not_finite(what: str, sources: list[str]) -> RunError:
    fix = "No such update was applied. Lower optimizer.learning_rate, use bf16 or fp32, or look at these records."
    return RunError(f"{what} is not finite, on {listing(list(dict.fromkeys(sources)), 16)}.\n  {fix}")
