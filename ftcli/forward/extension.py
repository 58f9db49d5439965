"""The interface by which a feature joins the forward pass and the training step. extensions/ has the features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ftcli.data.example import Example
from ftcli.forward.context import ForwardContext, Measurements

if TYPE_CHECKING:
    from ftcli.forward.verify import Optimization

# Replaces a parameter by a function of its whole value, however the engine has sharded it.
UpdateParameter = Callable[[Tensor, Callable[[Tensor], Tensor]], None]


class Extension:
    """Support for one kind of model, loss or parallelism. Every hook does nothing until a subclass overrides it.

    The constructor takes only settings, so that the memory plan can list a run's extensions without a model. All ranks
    call the hooks in the same order. In a training step, that order is:

        begin_step
        for each objective:    begin_passes
            for each pass:         before_forward, the model, after_forward, the backward pass
        the optimizer, end_step
    """

    blocks: ClassVar[Mapping[str, str]] = {}  # the optimizations that cannot be used with it, each with the reason
    # True promises that its hooks on modules only add tensors without gradients to `context.outputs`, and that
    # `end_step` changes no weight. Training passes may then be replayed, and the next step queued before `end_step`.
    is_replayable = False
    ranks_per_batch = 1  # how many ranks it has compute each micro-batch together

    def attach(self, model: Any, device: torch.device) -> None:
        """Is given the model once, before the engine shards it. Register any module hooks here."""

    def optimizations(self) -> Sequence["Optimization"]:
        """Returns the entries that it adds to the table of optimizations, which are verified before the first step."""
        return ()

    def begin_step(self, tokens: int, dry_run: Callable[[], Measurements]) -> None:
        """Is called before a training step of this many tokens.

        `dry_run` passes the whole step through the model without gradients, and returns what was measured.
        """

    def begin_passes(self, micro_batches: Sequence[Sequence[Example]], upcoming: Iterable[Example]) -> None:
        """Is told the examples of this rank's coming passes, and those that it will probably get in the next step.

        Each pass's `batch.examples` is then the very object that is in `micro_batches`.
        """

    def before_forward(self, context: ForwardContext) -> None:
        """Prepares a pass of any kind: training, evaluation or sampling. Sharded weights can be gathered here."""

    def after_forward(self, context: ForwardContext) -> None:
        """Adds losses and measurements, or changes the scores. Sampling and a teacher's passes skip it."""

    def end_step(self, measured: Measurements, update: UpdateParameter) -> dict[str, float]:
        """Returns metrics to log after the optimizer's update. `measured` covers the whole step, on all ranks."""
        return {}

    def fixed_weights(self, is_gathered: bool) -> AbstractContextManager[object]:
        """Returns a context for a period in which no weight changes, so that results can be kept between passes.

        `is_gathered` says that a sharded model is whole on each rank meanwhile, so that no pass needs another rank.
        """
        return nullcontext()
