"""Keeps a prefix's keys and values, so that later passes can continue from the prefix without computing it again."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ftcli.forward.attention.plan import Attend, AttentionCall, AttentionPlan
from ftcli.forward.context import ExtraLoss, ForwardContext, Measurements, SharedActivation


@dataclass(eq=False)
class PrefixCache:
    """Each attention layer's keys and values for some tokens, [1, key heads, tokens, dim]."""

    ids: NDArray[np.int32]
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    activation: SharedActivation = field(default_factory=SharedActivation)
    # What extensions found in the prefix's pass, for one sequence.
    extra_losses: dict[str, ExtraLoss] = field(default_factory=dict)
    measurements: Measurements = field(default_factory=Measurements)

    def keep_keys(self, attend: Attend, call: AttentionCall, plan: AttentionPlan) -> Tensor:
        """Wraps attention in the prefix's pass, and keeps the layer's keys and values."""
        if call.layer not in self.layers:  # a checkpointed layer runs a second time
            self.layers[call.layer] = self.activation.share(call.key), self.activation.share(call.value)
        return attend(call, plan)

    def prepend_keys(self, attend: Attend, call: AttentionCall, plan: AttentionPlan) -> Tensor:
        """Wraps attention in a later pass, and puts the prefix's keys and values before the layer's."""
        keys, values = self.layers[call.layer]
        key = torch.cat([keys.to(call.key.dtype), call.key], 2)
        value = torch.cat([values.to(call.value.dtype), call.value], 2)
        return attend(call._replace(key=key, value=value), plan)

    def keep_results(self, context: ForwardContext) -> None:
        """Keeps the losses and measurements that extensions have added to the prefix's pass."""
        self.measurements = context.measurements
        for name, loss in context.extra_losses.items():
            self.extra_losses[name] = loss._replace(value=self.activation.share(loss.value))

    def add_results(self, context: ForwardContext, sequences: int) -> None:
        """Adds the prefix's losses and measurements to a later pass, once for each of that pass's sequences."""
        context.measurements.add(self.measurements, times=sequences)
        for name, loss in self.extra_losses.items():
            total = context.extra_losses[name].value + loss.value * sequences
            context.extra_losses[name] = loss._replace(value=total)

    def first(self, length: int) -> "PrefixCache":
        """Returns the cache of the first `length` tokens. It shares this cache's memory."""
        layers = {layer: (key[:, :, :length], value[:, :, :length]) for layer, (key, value) in self.layers.items()}
        return PrefixCache(self.ids[:length], layers)
