"""Compiles each decoder layer around its attention, so that its element-wise work is fused into a few kernels.

That is the norms, RoPE, the gate, the residuals, LoRA's sums and the casts. Layers of a class share what is compiled,
so the time that it takes does not grow with the model. Attention, token mixers and experts stay outside the graphs.
In a step of decoding, attention is within, so a layer is one graph.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ftcli.forward.compiler import Compiler
from ftcli.forward.kv_cache import CacheStep
from ftcli.forward.last_layer import LastLayer
from ftcli.model.structure import has_stacked_experts, text_blocks

_CHECKPOINTING = "forward_with_checkpointing"  # what transformers wraps a layer's forward pass in


def compile_layers(model: Any, compiler: Compiler, last: LastLayer) -> None:
    """From now on, a layer runs compiled whenever the compiler is on."""
    for layer in text_blocks(model):
        if "forward" not in vars(layer):
            layer.forward = partial(_forward, layer, compiler, last)
        for child in filter(_has_experts, layer.children()):
            child.forward = torch.compiler.disable(child.forward)


def _has_experts(module: nn.Module) -> bool:
    """How many tokens an expert gets is known only as the layer runs."""
    return any(has_stacked_experts(part) or name.endswith("experts") for name, part in module.named_modules())


def _forward(layer: Any, compiler: Compiler, last: LastLayer, *inputs: Any, **named: Any) -> Any:
    """Checkpointing goes around the compiled layer, so that it runs the same way the second time."""
    stock = type(layer).forward
    cache = named.get("ftcli_cache")
    is_step = isinstance(cache, CacheStep) and cache.compiles
    if not compiler.is_on or last.is_sparing(layer) or (cache is not None and not is_step):
        return stock(layer, *inputs, **named)
    if is_step:
        named["ftcli_cache"] = named["ftcli_cache"].of(layer)
    own = inspect.unwrap(stock, stop=lambda function: function.__code__.co_name != _CHECKPOINTING)
    is_recomputed = own is not stock and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()

    def run(forward: Callable[..., Any]) -> Any:
        bound = partial(forward, layer, **named)
        return layer._gradient_checkpointing_func(bound, *inputs) if is_recomputed else bound(*inputs)

    return compiler.attempt(own, run)
