"""A prefix's keys and values, kept so that later passes can go on from it.

In training, the later passes see copies that are cut off from the prefix's own graph. Their gradients add up in the
copies, and then go back through the prefix once.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


@dataclass(eq=False)
class PrefixCache:
    """Each attention layer's keys and values for some tokens, [1, key heads, tokens, dim]."""

    ids: NDArray[np.int32]
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    expert_counts: Tensor | None = None  # the tokens that each expert was given, [layers, experts]
    originals: dict[Tensor, Tensor] = field(default_factory=dict)  # by their copies; those that need a gradient

    def keep(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """A checkpointed layer calls this a second time, to no effect."""
        if layer not in self.layers:
            self.layers[layer] = self._cut_off(key), self._cut_off(value)

    def _cut_off(self, original: Tensor) -> Tensor:
        if not original.requires_grad:
            return original
        copy = original.detach().float().requires_grad_()  # so that its gradient adds up in fp32
        self.originals[copy] = original
        return copy

    def followed_by(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The prefix's keys and values, and then these."""
        keys, values = self.layers[layer]
        return torch.cat([keys.to(key.dtype), key], 2), torch.cat([values.to(value.dtype), value], 2)

    def start(self, length: int) -> "PrefixCache":
        """That of the first tokens alone."""
        layers = {layer: (key[:, :, :length], value[:, :, :length]) for layer, (key, value) in self.layers.items()}
        return PrefixCache(self.ids[:length], layers)

    def backward(self) -> None:
        """Sends the gradients that the copies have gathered back through the prefix."""
        if reached := [copy for copy in self.originals if copy.grad is not None]:
            torch.autograd.backward([self.originals[copy] for copy in reached], [copy.grad for copy in reached])
