"""Merges the trained rows of an embedding, such as a new stop token's, without making the host wait.

peft uploads the rows' numbers in every pass. That waits for the GPU, and so would rule CUDA graphs out.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from ftcli.forward.transfer import on_device


def keep_rows_on_device(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Has each layer with trained rows upload their numbers only once. Returns what undoes that."""
    layers: list[Any] = [module for module in modules if isinstance(module, TrainableTokensLayer)]
    uploaded = cache(on_device)
    for layer in layers:
        layer.get_merged_weights = partial(_merged_weights, layer, uploaded)

    def undo() -> None:
        for layer in layers:
            del layer.get_merged_weights

    return undo


def _merged_weights(layer: Any, uploaded: Callable[..., Tensor], active_adapters: Iterable[str]) -> Tensor:
    weight: Tensor = layer.base_layer.weight
    for name in active_adapters:
        if name in layer.trainable_tokens_delta:
            rows = uploaded(tuple(layer.token_indices[name]), weight.device, torch.int64)
            weight = weight.index_copy(0, rows, layer.trainable_tokens_delta[name].to(weight))
    return weight
