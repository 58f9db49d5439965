"""Runs terms through the model a micro-batch at a time, and adds up their losses and metrics.

A training step, an evaluation during training and `ftcli evaluate` all go through `run_terms`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.engines.ranks import Ranks
from ftcli.training.balancing import Balancing, load_metrics
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Term

Metrics = dict[str, float]
_ROUTER_LOSS = "router_loss"


@dataclass
class Totals:
    """What some terms add up to."""

    sums: Counter[tuple[int, str]] = field(default_factory=Counter)  # by the term's index and the metric's name
    means: Counter[tuple[int, str]] = field(default_factory=Counter)  # the same, each over its term's count
    tokens: Counter[str] = field(default_factory=lambda: Counter(scored_tokens=0, computed_tokens=0))
    non_finite: list[str] = field(default_factory=list)  # the records of micro-batches whose loss is not finite
    expert_counts: list[Tensor] = field(default_factory=list)  # to be summed: each expert's tokens, [layers, experts]
    seconds: list[float] = field(default_factory=list)  # that each rank's passes took
    router_loss: list[float] = field(default_factory=list)  # to be summed

    def report(self, terms: Sequence[Term], training: bool) -> Metrics:
        """The metrics to log. In training, `loss` is that of all the terms together."""
        metrics: Metrics = {}
        losses = []
        for index, term in enumerate(terms):
            means = {name: float(value) for (owner, name), value in self.means.items() if owner == index}
            metrics |= term.objective.report(means, training)
            losses.append(term.coefficient * means.get("loss", 0.0))
        if self.expert_counts:
            metrics |= load_metrics(torch.stack(self.expert_counts).sum(0))
        if self.router_loss:
            metrics[_ROUTER_LOSS] = sum(self.router_loss)
        return metrics | {"loss": sum(losses)} if training else metrics


class _MicroBatchResult(NamedTuple):
    term: int  # its index
    share: float  # one over the term's count
    examples: Sequence[Example]
    tokens: dict[str, int]  # scored and computed
    sums: dict[str, Tensor]
    expert_counts: Tensor | None


def run_terms(
    runner: ModelRunner,
    terms: Sequence[Term],
    backward: Callable[[Tensor], None] | None = None,
    measure_logits: bool = False,
    balancing: Balancing | None = None,
    before_last_pass: Callable[[], None] = lambda: None,
) -> Totals:
    """This rank's micro-batches. `measure_logits` has their largest attention logits noted, for QK-Clip."""
    done = []
    for index, term in enumerate(terms):
        if not term.examples:
            continue
        share = 1 / term.objective.count(term.examples)
        for batch, real, computed, is_last in runner.micro_batches(term.examples):
            with runner.scorer.max_logits.measuring(real and measure_logits):
                sums, expert_counts = _forward(
                    runner, term, batch, is_training=backward is not None, balancing=balancing
                )
            if is_last and not any(later.examples for later in terms[index + 1 :]):
                before_last_pass()
            if backward:
                loss = sums["loss"] * (term.coefficient * share * real)
                backward(loss + sums[_ROUTER_LOSS] * (balancing.coefficient * real) if balancing else loss)
                del loss
            # The graph goes before the next pass, or its nodes would break up the freed activations.
            sums = {name: value.detach() for name, value in sums.items()}
            if real and runner.reports:
                tokens = {"scored_tokens": len(batch.targets.ids), "computed_tokens": computed}
                done.append(_MicroBatchResult(index, share, batch.examples, tokens, sums, expert_counts))
    return _added_up(done)


def _forward(
    runner: ModelRunner, term: Term, batch: Batch, is_training: bool, balancing: Balancing | None
) -> tuple[dict[str, Tensor], Tensor | None]:
    """The objective's sums, with any balancing loss among them, and the tokens that each expert was given."""
    if not (is_training and runner.scorer.routing.experts) or runner.scorer.team:
        return term.objective.sums(runner.score, batch), None
    with runner.scorer.routing.watching(batch, with_logits=balancing is not None) as routes:
        sums = term.objective.sums(runner.score, batch)
    return sums | ({_ROUTER_LOSS: balancing.loss(routes)} if balancing else {}), routes.counts()


def _added_up(done: list[_MicroBatchResult]) -> Totals:
    """The results are read only now, and in one copy, so that the device was not kept waiting before."""
    own = Totals()
    values = [value.float() for one in done for value in one.sums.values()]
    numbers = iter(torch.stack(values).tolist() if values else ())
    for index, share, examples, tokens, sums, _ in done:
        read = dict(zip(sums, numbers, strict=False))
        if _ROUTER_LOSS in read:
            own.router_loss.append(read.pop(_ROUTER_LOSS))
        own.sums.update({(index, name): value for name, value in read.items()})
        own.means.update({(index, name): value * share for name, value in read.items()})
        own.tokens.update(tokens)
        if not math.isfinite(read["loss"]):
            own.non_finite += [example.source for example in examples]
    if counts := [one.expert_counts for one in done if one.expert_counts is not None]:
        own.expert_counts.append(torch.stack(counts).sum(0).cpu())
    return own


@torch.no_grad()
def evaluate_term(runner: ModelRunner, term: Term) -> Totals:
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
        totals.expert_counts += other.expert_counts
        totals.router_loss += other.router_loss
        totals.seconds += other.seconds
    return totals
