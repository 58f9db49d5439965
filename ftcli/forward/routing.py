"""Watches which experts a mixture of experts sends each token to, for the load metrics and the balancing loss.

A token of a prefix tree counts once for each sequence that has it, so the layout of a batch changes no count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.packing import Batch, Indices
from ftcli.forward.transfer import on_device
from ftcli.model.expert_lora import expert_adapters
from ftcli.model.structure import body_of, expert_count, experts_per_token, has_stacked_experts, unwrapped


@dataclass
class Routes:
    """What the routers did in one forward pass, layer by layer."""

    experts: int
    per_token: int
    occurrences: Tensor  # [tokens]: how many sequences have each; 0 at padding
    choices: list[Tensor] = field(default_factory=list)  # each [tokens, chosen]
    logits: list[Tensor] = field(default_factory=list)  # each [tokens, experts]
    of_prefix: Tensor | int = 0  # the counts of a prefix that had a pass of its own

    def counts(self) -> Tensor | None:
        """How many tokens each expert was given, [layers, experts]. None if the model does not show it."""
        if not (choices := self.choices or [logits.topk(self.per_token).indices for logits in self.logits]):
            return None
        chosen = torch.stack(choices).long().clamp(max=self.experts)  # beyond the experts, a token is passed through
        times = self.occurrences[:, None].expand_as(chosen).flatten(1)
        return (
            times.new_zeros(len(chosen), self.experts + 1).scatter_add_(1, chosen.flatten(1), times)[:, :-1]
            + self.of_prefix
        )

    @property
    def has_every_logit(self) -> bool:
        """Whether each layer that chose experts has shown one logit for each of them."""
        shapes = {tuple(logits.shape) for logits in self.logits}
        return shapes == {(len(self.occurrences), self.experts)} and len(self.choices) in (0, len(self.logits))

    def probabilities(self) -> Tensor:
        """Each expert's router probability, summed over the tokens, [layers, experts]."""
        shares = torch.stack(self.logits).float().softmax(-1)
        return (shares * self.occurrences[:, None]).sum(1)


class Routing:
    """Hooks on a model's experts, which collect its Routes on request."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.experts = expert_count(model.config)
        self.per_token = experts_per_token(model.config)
        self._device = device
        self._routes: Routes | None = None
        self.wants_logits = False
        self.has_logits = False
        if not self.experts:
            return
        adapters = {unwrapped(adapter): adapter for adapter in expert_adapters(model)}
        stacked = (module for module in model.modules() if has_stacked_experts(module))
        self._layers = {adapters.get(unwrapped(module), module) for module in stacked}
        parts = (body_of(model), model.get_decoder())
        recording = [part for part in parts if "router_logits" in (getattr(part, "can_record_outputs", None) or ())]
        self.has_logits = bool(recording)
        for layer in self._layers:
            layer.register_forward_pre_hook(self._note_choices)
        if recording:
            recording[0].register_forward_hook(self._note_logits)

    @contextmanager
    def watching(self, batch: Batch, with_logits: bool = False) -> Iterator[Routes]:
        """Around the batch's forward pass."""
        around = self._routes, self.wants_logits
        self._routes = Routes(self.experts, self.per_token, on_device(_occurrences(batch), self._device))
        self.wants_logits = self.has_logits and (with_logits or not self._layers)
        try:
            yield self._routes
        finally:
            self._routes, self.wants_logits = around

    def add_prefix(self, counts: Tensor | None, sequences: int) -> None:
        """The batch that is being watched goes on from a prefix with these counts."""
        if self._routes is not None and counts is not None:
            self._routes.of_prefix = counts * sequences

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_choices(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._routes is not None and len(inputs) > 1 and len(inputs[1]) == len(self._routes.occurrences):
            self._routes.choices.append(inputs[1])

    def _note_logits(self, _: nn.Module, __: object, output: Any) -> None:
        if self._routes is not None and self.wants_logits:
            self._routes.logits = [
                logits.reshape(-1, logits.shape[-1]) for logits in getattr(output, "router_logits", None) or ()
            ]


def _occurrences(batch: Batch) -> Indices:
    if batch.ends is None or batch.lasts is None:
        return batch.mask.ravel()
    ended_before = np.concatenate([[0], np.cumsum(np.bincount(batch.lasts, minlength=len(batch.ends)))])
    within_subtree: Indices = ended_before[batch.ends] - ended_before[:-1]
    return within_subtree
