"""Runs terms through the model a micro-batch at a time, and adds up their losses and metrics.

A training step, an evaluation during training and `ftcli evaluate` all go through `queue_terms`.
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
from ftcli.engines.ranks import Ranks
from ftcli.forward.context import ForwardContext, Measurements
from ftcli.forward.scorer import Scorer
from ftcli.forward.transfer import Download, Stopwatch
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import SEQUENCE_LOSSES, Term

Metrics = dict[str, float]


class SequenceLoss(NamedTuple):
    """The loss of one sequence. For sft it is the mean over the sequence's targets."""

    source: str
    loss: float
    targets: int


@dataclass
class Totals:
    """What some terms add up to."""

    sums: Counter[tuple[int, str]] = field(default_factory=Counter)  # by the term's index and the metric's name
    means: Counter[tuple[int, str]] = field(default_factory=Counter)  # the same, each over its term's count
    tokens: Counter[str] = field(default_factory=lambda: Counter(scored_tokens=0, computed_tokens=0))
    non_finite: list[str] = field(default_factory=list)  # the records of micro-batches whose loss is not finite
    seconds: list[float] = field(default_factory=list)  # that each rank's passes took
    extra_losses: Counter[str] = field(default_factory=Counter)  # of extensions, without their coefficients
    measurements: Measurements = field(default_factory=Measurements)
    sequence_losses: list[SequenceLoss] = field(default_factory=list)  # if the objective gives them

    def report(self, terms: Sequence[Term], training: bool) -> Metrics:
        """Returns the metrics to log. In training, `loss` is that of all the terms together."""
        metrics: Metrics = {}
        losses = []
        for index, term in enumerate(terms):
            means = {name: float(value) for (owner, name), value in self.means.items() if owner == index}
            metrics |= term.objective.report(means, training)
            losses.append(term.coefficient * means.get("loss", 0.0))
        if training:
            metrics |= {**self.extra_losses, "loss": sum(losses)}
        return metrics

    def over_ranks(self, ranks: Ranks) -> "Totals":
        """Returns the totals of all ranks together, on every rank."""
        totals = Totals()
        for other in ranks.gather(self):
            totals.sums.update(other.sums)
            totals.means.update(other.means)
            totals.tokens.update(other.tokens)
            totals.non_finite += other.non_finite
            totals.seconds += other.seconds
            totals.extra_losses.update(other.extra_losses)
            totals.measurements.add(other.measurements)
            totals.sequence_losses += other.sequence_losses
        return totals


class _PassResult(NamedTuple):
    """What one pass gave, still on the device."""

    term: int  # its index
    share: float  # one over the term's count
    examples: Sequence[Example]
    sums: dict[str, Tensor]  # the objective's. Empty if another rank reports them
    extra_losses: dict[str, Tensor]
    sequence_losses: Tensor | None


class QueuedTotals:
    """Totals whose values are on their way from the device. They come in one copy, so the host waits only once."""

    def __init__(self, counts: Totals, results: list[_PassResult], watch: Stopwatch) -> None:
        self._totals = counts
        self._watch = watch.stop()
        self._results = results
        values = [
            value.float() for result in results for value in (*result.sums.values(), *result.extra_losses.values())
        ]
        self.values = torch.stack(values) if values else torch.zeros(0, device=watch.device)  # every sum of every pass
        by_sequence = [result.sequence_losses.float() for result in results if result.sequence_losses is not None]
        counts.measurements = counts.measurements.on_the_way_to_cpu()
        self._download = Download(torch.cat([self.values, *by_sequence]))  # last, so the measurements arrive before it

    def read(self) -> Totals:
        """Waits for the values, and returns the totals. Call it once."""
        totals = self._totals
        numbers = iter(self._download.tolist())
        totals.seconds.append(self._watch.seconds())
        for result in self._results:
            sums = {(result.term, name): next(numbers) for name in result.sums}
            totals.sums.update(sums)
            totals.means.update({key: value * result.share for key, value in sums.items()})
            totals.extra_losses.update({name: next(numbers) for name in result.extra_losses})
            if not math.isfinite(sums.get((result.term, "loss"), 0.0)):
                totals.non_finite += [example.source for example in result.examples]
        with_losses = [result for result in self._results if result.sequence_losses is not None]
        for example in (example for result in with_losses for example in result.examples):
            for sequence in example.sequences:
                totals.sequence_losses.append(SequenceLoss(example.source, next(numbers), sequence.targets))
        return totals


def step_tokens(terms: Sequence[Term]) -> int:
    """Returns how many tokens all the terms' sequences have."""
    return sum(example.tokens for term in terms for example in term.examples)


def run_terms(runner: ModelRunner, terms: Sequence[Term], backward: Callable[[Tensor], None] | None = None) -> Totals:
    """Does what `queue_terms` does, waits for the device, and returns the totals."""
    return queue_terms(runner, terms, backward).read()


def queue_terms(
    runner: ModelRunner,
    terms: Sequence[Term],
    backward: Callable[[Tensor], None] | None = None,
    before_last_backward: Callable[[], None] = lambda: None,
) -> QueuedTotals:
    """Gives the device this rank's micro-batches of the terms, without waiting. With `backward`, it trains on them.

    `before_last_backward` is called if the next backward pass is sure to be the last, and needs no other rank.
    """
    scorer = runner.scorer
    watch = Stopwatch(scorer.device)
    totals = Totals()
    results = []
    tokens = step_tokens(terms) if backward else 0
    with_examples = [(index, term) for index, term in enumerate(terms) if term.examples]
    for index, term in with_examples:
        share = 1 / term.objective.count(term.examples)
        for batch, is_real, computed_tokens, is_last in runner.micro_batches(term.examples, tokens):
            sums = term.objective.sums(runner.score, batch)
            extra_losses = {}
            if backward and scorer.context:
                is_alone = not scorer.context.finished_activations and scorer.ranks_per_batch == 1
                if is_last and index == with_examples[-1][0] and is_alone and not scorer.context.is_replayed:
                    before_last_backward()
                backward(_pass_loss(sums["loss"], term.coefficient * share, scorer.context, is_real))
                extra_losses = {name: loss.value.detach() for name, loss in scorer.context.extra_losses.items()}
                if is_real:
                    totals.measurements.add(scorer.context.measurements)
            # The graph goes before the next pass, or its nodes would break up the freed activations.
            sums = {name: value.detach() for name, value in sums.items() if runner.reports}
            sequence_losses = sums.pop(SEQUENCE_LOSSES, None)
            if is_real:
                results.append(_PassResult(index, share, batch.examples, sums, extra_losses, sequence_losses))
            if is_real and runner.reports:
                totals.tokens.update(scored_tokens=len(batch.targets.ids), computed_tokens=computed_tokens)
    return QueuedTotals(totals, results, watch)


def _pass_loss(objective_sum: Tensor, factor: float, context: ForwardContext, is_real: bool) -> Tensor:
    """Returns what one pass adds to the step's loss. A filler pass adds zero, by way of the same graph."""
    weight = float(is_real)
    loss = objective_sum * (factor * weight)
    for value, coefficient in context.extra_losses.values():
        loss = loss + value * (coefficient * weight)
    return loss


@torch.no_grad()
def evaluate_term(runner: ModelRunner, term: Term) -> Totals:
    """Returns the term's totals over all ranks, without dropout or gradients."""
    runner.scorer.eval()
    return runner.within_memory(partial(run_terms, runner, [term]), [term.examples]).over_ranks(runner.ranks)


@torch.no_grad()
def dry_run(runner: ModelRunner, terms: Sequence[Term]) -> Measurements:
    """Passes a step's examples through the model without its head, and returns all ranks' measurements."""
    groups = [term.examples for term in terms if term.examples]

    def measure() -> Totals:
        measured = Measurements()
        for examples in groups:
            for batch, is_real, *_ in runner.micro_batches(examples, step_tokens(terms)):
                context = runner.score(partial(Scorer.run_body, batch=batch))
                if is_real:
                    measured.add(context.measurements)
        return QueuedTotals(Totals(measurements=measured), [], Stopwatch(runner.scorer.device)).read()

    runner.scorer.eval()
    return runner.within_memory(measure, groups).over_ranks(runner.ranks).measurements
