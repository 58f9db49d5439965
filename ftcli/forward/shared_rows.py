"""Lets the linear layers of a stock module skip the repeated tokens of padded rows.

Rows that begin alike have equal hidden states there, in every layer of a causal model. So a layer that works on each
token alone is given each distinct prefix once, and its result is copied to the other rows. Padding is skipped as well.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftcli.data.packing import Indices
from ftcli.forward.fused.layers import is_silu_mlp
from ftcli.forward.transfer import on_device
from ftcli.model.structure import LINEAR, has_stacked_experts, is_quantised


class Repeats(NamedTuple):
    """Which places of some rows hold the same token of a prefix tree."""

    shape: tuple[int, ...]  # rows and length
    distinct: Tensor  # the first place of each token, in the flattened rows
    of_place: Tensor  # which of those each place repeats

    @classmethod
    def among(cls, tokens: Indices, device: torch.device) -> "Repeats | None":
        """`tokens` has a number for each place. None if nothing repeats."""
        _, distinct, of_place = np.unique(tokens.ravel(), return_index=True, return_inverse=True)
        is_square = tokens.shape[0] == tokens.shape[1]  # a layer that is given [length, rows] could not be told apart
        if len(distinct) == tokens.size or is_square:
            return None
        return cls(tokens.shape, on_device(distinct, device), on_device(of_place, device))


class SharedRows:
    """Hooks on the layers that work token by token. They do nothing while `repeats` is None."""

    def __init__(self) -> None:
        self.repeats: Repeats | None = None
        self._hooks: list[RemovableHandle] = []
        self._unfinished: dict[nn.Module, tuple[int, ...]] = {}  # the leading shape that each is to give back

    def attach(self, roots: Iterable[nn.Module]) -> None:
        """To the layers within `roots`, in place of any others."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        for layer in dict.fromkeys(layer for root in roots for layer in _token_by_token(root)):
            self._hooks.append(layer.register_forward_pre_hook(self._without_repeats))
            self._hooks.append(layer.register_forward_hook(self._with_repeats))

    def _without_repeats(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._unfinished.pop(layer, None)
        if self.repeats is None or not inputs:
            return None
        rows, length = self.repeats.shape
        if has_stacked_experts(layer):  # hidden states, choices and weights, each [tokens, any]
            if len(inputs) != 3 or any(len(x) != rows * length for x in inputs):
                return None
            self._unfinished[layer] = (rows * length,)
            return tuple(x.index_select(0, self.repeats.distinct) for x in inputs)
        if len(inputs) != 1 or inputs[0].shape[:-1] != (rows, length):
            return None
        self._unfinished[layer] = (rows, length)
        return (inputs[0].flatten(0, 1).index_select(0, self.repeats.distinct),)

    def _with_repeats(self, layer: nn.Module, _: object, output: Tensor) -> Tensor | None:
        if self.repeats is None or layer not in self._unfinished:
            return None
        return output.index_select(0, self.repeats.of_place).view(*self._unfinished.pop(layer), -1)


def _token_by_token(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones. A subclass of a linear layer may do anything, unless it is an adapter or quantised."""
    plain = getattr(module, "base_layer", module) if isinstance(module, lora.LoraLayer) else module
    is_linear = type(plain) in LINEAR or is_quantised(plain) or type(plain).__name__ == "FalconLinear"
    if is_linear or has_stacked_experts(module) or is_silu_mlp(module):
        yield module
    elif not isinstance(module, lora.LoraLayer):
        for child in module.children():
            yield from _token_by_token(child)
