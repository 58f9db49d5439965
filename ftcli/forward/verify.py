"""The self-check: before step 1, each optimization proves itself against the stock model, on this model and device.

The table's entries are tried in order, each on top of those that have passed. An entry that differs is left off.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from ftcli.errors import InputError
from ftcli.forward.extension import Extension
from ftcli.forward.probe import Probe, fault_or_failure

Undo = Callable[[], None]


@dataclass(frozen=True)
class RunFacts:
    """What decides which optimizations are worth trying. It is known before any weights are loaded."""

    config: Any  # the language model's
    extensions: Sequence[Extension] = ()
    samples: bool = True
    measures_drift: bool = False  # which samples too, but too little to repay more than the cache
    engine: str = "ddp"  # the run's, which a frozen model's batches must follow too
    is_sharded: bool = False  # this model
    dtype: torch.dtype = torch.float32  # that it computes in
    capability: tuple[int, int] = (0, 0)  # of an NVIDIA GPU
    allows_gpu_attention: bool = False  # both the recipe and the device do
    allows_compiling: bool = False
    uses_fp8: bool = False
    why_not_replay: str | None = "the model does not train"  # its training passes as CUDA graphs

    @property
    def is_on_cuda(self) -> bool:
        return self.capability > (0, 0)


@dataclass(frozen=True)
class Optimization:
    """A faster way to compute the same result. It is used only if it matches the stock model.

    Code that has the faster way takes it when `name in scorer.optimizations`. An extension that the run cannot do
    without has its check here too, with `on_fault="error"`.
    """

    name: str
    summary: str  # for the manual
    check: Callable[[Probe], str] = Probe.fault  # runs with it switched on, and returns any fault in words
    requires: tuple[str, ...] = ()  # earlier entries
    fallback_for: str = ""  # an earlier entry, which makes this one needless
    blocker: Callable[[RunFacts], str | None] = lambda run: None  # says why it cannot be used, without the weights
    install: Callable[[Probe], Undo | None] = lambda probe: None  # changes the model's modules for it
    # After a fault it is left off in silence, or with `message` as a warning, or the run is refused with `message`.
    on_fault: Literal["skip", "warn", "warn if sampling", "error"] = "skip"
    message: str = "{}"  # the fault goes between the braces
    title: str = ""  # its name in messages, if it has a race
    race: str = ""  # it is timed against doing without it, together with the earlier entries of this race

    def why_not(self, run: RunFacts, enabled: Collection[str]) -> str | None:
        """Returns why this optimization is not to be tried on top of those that are `enabled`, or None if it is."""
        for extension in run.extensions:
            if self.name in extension.blocks:
                return extension.blocks[self.name]
        for name in self.requires:
            if name not in enabled:
                return f"it needs {name}"
        if self.fallback_for in enabled:
            return f"{self.fallback_for} takes its place"
        return self.blocker(run)


@dataclass
class VerifyReport:
    """The optimizations that agreed with the stock model, and why the others are off."""

    enabled: frozenset[str] = frozenset()
    blocked: dict[str, str] = field(default_factory=dict)  # by name: why it was not tried
    faults: dict[str, str] = field(default_factory=dict)  # by name: its message
    warnings: list[str] = field(default_factory=list)  # the messages that the user is shown
    sampling_warnings: list[str] = field(default_factory=list)  # likewise, if the run samples


def expected(run: RunFacts, table: Sequence[Optimization]) -> frozenset[str]:
    """Returns the names that `verify` will switch on if every check passes. The memory plan goes by them."""
    enabled: set[str] = set()
    for optimization in table:
        if not optimization.why_not(run, enabled):
            enabled.add(optimization.name)
    return frozenset(enabled)


@torch.no_grad()
def verify(probe: Probe, run: RunFacts, table: Sequence[Optimization]) -> VerifyReport:
    """Switches the probe's Scorer to each optimization that matches the stock model, and reports on all."""
    active = probe.scorer.eval().optimizations
    probe.calibrate()
    report = VerifyReport()
    for optimization in table:
        name = optimization.name
        reason = probe.any_fault(optimization.why_not(run, report.enabled))
        if reason:
            report.blocked[name] = reason
            continue
        active.use(report.enabled)
        undo = optimization.install(probe)
        active.use(report.enabled | {name})
        fault = fault_or_failure(partial(optimization.check, probe))
        if not fault:
            report.enabled |= {name}
            continue
        if undo:
            undo()
        report.faults[name] = message = optimization.message.format(fault)
        match optimization.on_fault:
            case "error":
                raise InputError(message)
            case "warn":
                report.warnings.append(message)
            case "warn if sampling":
                report.sampling_warnings.append(message)
    active.use(report.enabled, is_verified=True)
    return report
