"""Runs terms through the model a micro-batch at a time, and adds up their losses and metrics.

A training step, an evaluation during training and `ftcli evaluate` all go through `run_terms`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ftcli.engines.ranks import Ranks
from ftcli.trainers.base import Term
from ftcli.training.micro_batches import MicroBatchRunner

Metrics = dict[str, float]
Backward = Callable[[Tensor, float], None]  # takes a micro-batch's summed loss, and what to multiply it by


@dataclass
class Totals:
    """What some terms add up to."""

    sums: Counter[tuple[int, str]] = field(default_factory=Counter)  # by the term's index and the metric's name
    means: Counter[tuple[int, str]] = field(default_factory=Counter)  # the same, each over its term's count
    tokens: Counter[str] = field(default_factory=lambda: Counter(scored_tokens=0, computed_tokens=0))
    non_finite: list[str] = field(default_factory=list)  # the records of micro-batches whose loss is not finite

    def report(self, terms: Sequence[Term], training: bool) -> Metrics:
        """The metrics to log. In training, `loss` is that of all the terms together."""
        metrics: Metrics = {}
        losses = []
        for index, term in enumerate(terms):
            means = {name: float(value) for (owner, name), value in self.means.items() if owner == index}
            metrics |= term.objective.report(means, training)
            losses.append(term.coefficient * means.get("loss", 0.0))
        return metrics | {"loss": sum(losses)} if training else metrics


def run_terms(
    runner: MicroBatchRunner, terms: Sequence[Term], backward: Backward | None = None, measure_logits: bool = False
) -> Totals:
    """This rank's micro-batches. `measure_logits` has their largest attention logits noted, for QK-Clip."""
    own = Totals()
    parts = []
    for index, term in enumerate(terms):
        if not term.examples:
            continue
        share = 1 / term.objective.count(term.examples)
        for examples, real in runner.micro_batches(term.examples):
            batch = runner.packer.batch(examples)
            with runner.scorer.max_logits.measuring(real and measure_logits):
                sums = term.objective.sums(runner.score, batch)
            if backward:
                backward(sums["loss"], term.coefficient * share * real)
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
        own.sums.update({(index, name): value for name, value in read.items()})
        own.means.update({(index, name): value * share for name, value in read.items()})
        if not math.isfinite(read["loss"]):
            own.non_finite += [example.source for example in examples]
    return own


@torch.no_grad()
def evaluate_term(runner: MicroBatchRunner, term: Term) -> Totals:
    """The term on all ranks, without dropout or gradients."""
    runner.scorer.eval()
    own = runner.within_memory(partial(run_terms, runner, [term]), [term.examples])
    return sum_over_ranks(own, runner.ranks)


def sum_over_ranks(own: Totals, ranks: Ranks) -> Totals:
    """Every rank's totals together, on every rank."""
    totals = Totals()
    for other in ranks.gather(own):
        totals.sums.update(other.sums)
        totals.means.update(other.means)
        totals.tokens.update(other.tokens)
        totals.non_finite += other.non_finite
    return totals
