"""Two ways to skip tokens in layers that treat each token alone.

TokenDedup is for padded rows. Rows that begin alike have equal hidden states there, in every layer of a causal model.
So a linear layer is given each distinct prefix once, and its result is copied to the other rows. It skips padding too.

LastLayer spares the last layer's MLP the tokens whose output nothing reads, such as a prompt's.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftcli.data.packing import Indices
from ftcli.forward.fused.recognition import is_silu_mlp
from ftcli.forward.transfer import on_device
from ftcli.model.structure import LINEAR, has_stacked_experts, is_quantised, text_blocks

_MLP_NAMES = ("mlp", "feed_forward")
# The last layer skips tokens only if at most this share of them is read. It then runs uncompiled, so beside compiled
# layers it has to save more.
_MAX_READ_SHARE = 0.9
_MAX_READ_SHARE_IF_COMPILED = 0.5


class Repeats(NamedTuple):
    """Says which places of some padded rows hold the same token of a prefix tree."""

    shape: tuple[int, ...]  # rows and length
    distinct: Tensor  # the first place of each token, in the flattened rows
    of_place: Tensor  # for each place, its token's index in `distinct`

    @classmethod
    def among(cls, tokens: Indices, device: torch.device) -> "Repeats | None":
        """Finds the equal numbers in `tokens`, [rows, length]. Returns None if there is nothing to skip."""
        _, distinct, of_place = np.unique(tokens.ravel(), return_index=True, return_inverse=True)
        is_square = tokens.shape[0] == tokens.shape[1]  # a layer that is given [length, rows] could not be told apart
        if len(distinct) == tokens.size or is_square:
            return None
        return cls(tokens.shape, on_device(distinct, device), on_device(of_place, device))


class TokenDedup:
    """Hooks that give a layer each repeated token once. They do nothing while `repeats` is None."""

    def __init__(self) -> None:
        self.repeats: Repeats | None = None
        self._hooks: list[RemovableHandle] = []
        self._output_shapes: dict[nn.Module, tuple[int, ...]] = {}  # the leading shape that each running layer owes

    def attach(self, roots: Iterable[nn.Module]) -> None:
        """Hooks the token-wise layers within `roots`, and removes any earlier hooks."""
        _remove(self._hooks)
        for layer in dict.fromkeys(layer for root in roots for layer in _token_wise_layers(root)):
            self._hooks.append(layer.register_forward_pre_hook(self._drop_repeats))
            self._hooks.append(layer.register_forward_hook(self._restore_repeats))

    def _drop_repeats(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._output_shapes.pop(layer, None)
        if self.repeats is None or not inputs:
            return None
        rows, length = self.repeats.shape
        if has_stacked_experts(layer):  # it takes hidden states, choices and weights, each [tokens, any]
            if len(inputs) != 3 or any(len(x) != rows * length for x in inputs):
                return None
            self._output_shapes[layer] = (rows * length,)
            return tuple(x.index_select(0, self.repeats.distinct) for x in inputs)
        if len(inputs) != 1 or inputs[0].shape[:-1] != (rows, length):
            return None
        self._output_shapes[layer] = (rows, length)
        return (inputs[0].flatten(0, 1).index_select(0, self.repeats.distinct),)

    def _restore_repeats(self, layer: nn.Module, _: object, output: Tensor) -> Tensor | None:
        if self.repeats is None or layer not in self._output_shapes:
            return None
        return output.index_select(0, self.repeats.of_place).view(*self._output_shapes.pop(layer), -1)


def _token_wise_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost modules that are known to treat each token alone.

    A subclass of a linear layer may do anything, so it counts only if it is an adapter or quantised.
    """
    is_adapter = isinstance(module, lora.LoraLayer)
    plain = getattr(module, "base_layer", module) if is_adapter else module
    is_linear = type(plain) in LINEAR or is_quantised(plain) or type(plain).__name__ == "FalconLinear"
    if is_linear or has_stacked_experts(module) or is_silu_mlp(module):
        yield module
    elif not is_adapter:
        for child in module.children():
            yield from _token_wise_layers(child)


class LastLayer:
    """Hooks that give the last layer's MLP only the tokens that are read. Its output for the others is zero."""

    def __init__(self, model: Any) -> None:
        blocks = text_blocks(model)
        self._block = blocks[-1] if blocks else None
        self._hooks: list[RemovableHandle] = []  # they stay through the backward pass, which may run the layer again

    def compute_only(self, rows: Indices, input_ids: Tensor, others_are_compiled: bool) -> None:
        """Limits the MLP to these rows of the tree in the coming pass, unless that would save too little."""
        distinct = np.unique(rows)
        tokens = input_ids.numel()
        max_share = _MAX_READ_SHARE_IF_COMPILED if others_are_compiled else _MAX_READ_SHARE
        if self._block is None or not 0 < len(distinct) <= max_share * tokens:
            return
        kept = on_device(distinct, input_ids.device)

        def gather(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(x.index_select(-2, kept) for x in inputs)

        def scatter(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return output.new_zeros(*output.shape[:-2], tokens, output.shape[-1]).index_copy(-2, kept, output)

        for name, child in self._block.named_children():
            if name in _MLP_NAMES:
                self._hooks += [child.register_forward_pre_hook(gather), child.register_forward_hook(scatter)]

    def compute_all(self) -> None:
        """Undoes `compute_only`."""
        _remove(self._hooks)

    def skips_tokens(self, block: nn.Module) -> bool:
        """Returns whether this block skips some tokens in the current pass."""
        return block is self._block and bool(self._hooks)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
