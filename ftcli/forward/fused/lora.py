"""Gives peft's LoRA layers the forward pass of products.py.

Layers that are given the same input, such as q, k and v, are computed together when the first of them is called.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ftcli.forward.fused.products import Weights, lora_outputs
from ftcli.model.structure import blocks

_NAME = "default"  # of the adapter
MERGED_AT_MOST = 2 << 30  # bytes


def suits(module: Any) -> bool:
    """Returns whether it is a plain LoRA layer whose weights can be read. ZeRO-3's are there only while they run."""
    if not (isinstance(module, LoraLayer) and type(module).__name__.startswith("Linear") and not module.lora_variant):
        return False
    second = module.lora_B[_NAME]
    return second.bias is None and not hasattr(second.weight, "ds_id")


class _Siblings:
    """Layers that are called one after another on one input."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._given: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, place: int, inputs: Tensor) -> Tensor:
        """Returns the output of the layer at this place. If it has another input than the first, it runs alone."""
        if place == 0:
            self._outputs = _outputs(self.layers, inputs)
            self._given = inputs
        output = self._outputs[place] if inputs is self._given else _outputs([self.layers[place]], inputs)[0]
        if place == len(self.layers) - 1:
            self._given = None
            self._outputs = ()
        return output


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
            layer.ftcli_siblings = None
            if isinstance(layer.lora_dropout[_NAME], nn.Identity):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        if layers:
            run()
    for group in groups:
        are_alike = len({(layer.r[_NAME], layer.scaling[_NAME]) for layer in group}) == 1
        if not (are_alike and len(set(group)) == len(group) > 1):
            continue
        siblings = _Siblings(group)
        for place, layer in enumerate(group):
            layer.ftcli_siblings = siblings, place


def forward(layer: Any, inputs: Tensor) -> Any:
    """Computes a LoRA layer's output, in place of peft's forward pass."""
    if not layer.scaling[_NAME]:
        return layer.base_layer(inputs)
    if layer.ftcli_siblings is None:
        return _outputs([layer], inputs)[0]
    siblings, place = layer.ftcli_siblings
    return siblings.output(place, inputs)


def _outputs(layers: list[Any], inputs: Tensor) -> list[Tensor]:
    """Returns each layer's output. A base layer that is quantised, trains or has dropout beside it runs separately."""
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    dropout = layers[0].lora_dropout[_NAME]
    is_plain = isinstance(dropout, nn.Identity) and all(_is_plain(layer.base_layer, dtype) for layer in layers)
    weights = [
        Weights(
            layer.lora_A[_NAME].weight,
            layer.lora_B[_NAME].weight,
            *((layer.base_layer.weight, layer.base_layer.bias) if is_plain else ()),
        )
        for layer in layers
    ]
    rows = dropout(inputs.reshape(-1, inputs.shape[-1])).to(dtype)
    outputs = [y.view(*inputs.shape[:-1], y.shape[1]) for y in lora_outputs(rows, weights, layers[0].scaling[_NAME])]
    return outputs if is_plain else [layer.base_layer(inputs) + y for layer, y in zip(layers, outputs, strict=True)]


def _is_plain(base: Any, dtype: torch.dtype) -> bool:
    if type(base) is not nn.Linear:
        return False
    return all(p is None or (p.dtype == dtype and not p.requires_grad) for p in (base.weight, base.bias))


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Merges the adapters meanwhile: the layers compute with a copy of W + scale B A, and skip the adapter.

    That is done only for fp32 weights, since half precision would round a small update away, and only for a small copy.
    """
    adapted: list[Any] = [m for block in blocks(model) for m in block.modules() if suits(m)]
    layers = [m for m in adapted if type(m.base_layer) is nn.Linear and m.base_layer.weight.dtype == torch.float32]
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
