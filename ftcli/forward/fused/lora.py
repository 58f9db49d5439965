"""Gives peft's LoRA layers the forward pass of products.py.

Layers that are given the same input, such as q, k and v, are computed together when the first of them is called.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ftcli.forward.fused.products import in_type, lora_outputs
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.structure import blocks

_NAME = "default"  # of the adapter
MERGED_AT_MOST = 2 << 30  # bytes


def suits(module: Any) -> bool:
    """Returns whether it is a plain LoRA layer whose weights can be read. ZeRO-3's are there only while they run."""
    if not (isinstance(module, LoraLayer) and type(module).__name__.startswith("Linear") and not module.lora_variant):
        return False
    second = module.lora_B[_NAME]
    return second.bias is None and not hasattr(second.weight, "ds_id")


class _Group:
    """LoRA layers that are called one after another on one input. Most groups have a single layer."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        # An engine may replace a weight, so each is looked up in every pass. A module's attributes are slow to read.
        matrices = [layer.lora_A[_NAME] for layer in layers] + [layer.lora_B[_NAME] for layer in layers]
        self._adapters = [matrix._parameters for matrix in matrices]
        self._bases = [layer.base_layer for layer in layers]
        dropout = layers[0].lora_dropout[_NAME]
        self._dropout = None if isinstance(dropout, nn.Identity) else dropout
        self._given: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, place: int, inputs: Tensor) -> Tensor:
        """Returns the output of the layer at this place. If it has another input than the first, it runs alone."""
        if len(self.layers) == 1:
            return self._compute(inputs)[0]
        if place == 0:
            self._outputs = self._compute(inputs)
            self._given = inputs
        output = self._outputs[place] if inputs is self._given else _Group([self.layers[place]]).output(0, inputs)
        if place == len(self.layers) - 1:
            self._given = None
            self._outputs = ()
        return output

    def _compute(self, inputs: Tensor) -> Sequence[Tensor]:
        """Returns each layer's output. A base layer that is not plain, or has dropout beside it, runs separately."""
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        adapters = [parameters["weight"] for parameters in self._adapters]
        scale = self.layers[0].scaling[_NAME]
        if self._dropout is None and all(_is_plain(base, dtype) for base in self._bases):
            weights = [base._parameters["weight"] for base in self._bases]
            biases = [base._parameters["bias"] for base in self._bases]
            return lora_outputs(in_type(inputs, dtype), adapters, weights, biases, scale)
        dropped = self._dropout(inputs) if self._dropout else inputs
        updates = lora_outputs(in_type(dropped, dtype), adapters, [], [None] * len(self._bases), scale)
        return [base(inputs) + update for base, update in zip(self._bases, updates, strict=True)]


def _is_plain(base: nn.Module, dtype: torch.dtype) -> bool:
    """Returns whether it is a frozen linear layer of this type, with torch's forward pass."""
    if type(base) is not nn.Linear or "forward" in base.__dict__:
        return False
    if isinstance(base._parameters.get("weight"), PackedTensor):
        return False
    return all(p is None or (p.dtype is dtype and not p.requires_grad) for p in base._parameters.values())


def group_by_input(layers: list[Any], run: Callable[[], object]) -> None:
    """Groups the LoRA layers that get the same input in the forward pass `run`. Layers with dropout stay alone."""
    groups: list[list[Any]] = []
    previous = None

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal previous
        if not inputs or inputs[0] is not previous:
            groups.append([])
        groups[-1].append(layer)
        previous = inputs[0] if inputs else None

    with ExitStack() as hooks:
        for layer in layers:
            layer.ftcli_group = _Group([layer]), 0
            if isinstance(layer.lora_dropout[_NAME], nn.Identity):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        if layers:
            run()
    for members in groups:
        are_alike = len({(layer.r[_NAME], layer.scaling[_NAME]) for layer in members}) == 1
        if are_alike and len(set(members)) == len(members):
            group = _Group(members)
            for place, layer in enumerate(members):
                layer.ftcli_group = group, place


def forward(layer: Any, inputs: Tensor) -> Any:
    """Computes a LoRA layer's output, in place of peft's forward pass."""
    if not layer.scaling[_NAME]:
        return layer.base_layer(inputs)
    group, place = layer.ftcli_group
    return group.output(place, inputs)


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Merges the adapters meanwhile: the layers compute with a copy of W + scale B A, and skip the adapter.

    That is done only for fp32 weights, since half precision would round a small update away, and only for a small copy.
    """
    adapted: list[Any] = [m for block in blocks(model) for m in block.modules() if suits(m)]
    layers = [m for m in adapted if type(m.base_layer) is nn.Linear and m.base_layer.weight.dtype == torch.float32]
    layers = [layer for layer in layers if not isinstance(layer.base_layer.weight, PackedTensor)]
    is_small = sum(layer.base_layer.weight.nbytes for layer in layers) <= MERGED_AT_MOST
    before = {layer: (layer.base_layer.weight.data, layer.scaling[_NAME]) for layer in layers if is_small}
    try:
        for layer, (weight, scale) in before.items():
            first, second = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
            layer.base_layer.weight.data = torch.addmm(weight, second.detach(), first.detach(), alpha=scale)
            layer.scaling[_NAME] = 0.0
        yield
    finally:
        for layer, (weight, scale) in before.items():
            layer.base_layer.weight.data = weight
            layer.scaling[_NAME] = scale
