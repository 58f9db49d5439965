"""Saves memory beyond activation checkpointing, for long sequences.

Checkpointing keeps each layer's input, and everything of the one layer that it is recomputing. Most of that layer is
its MLP, which can go a tile of tokens at a time. The inputs can wait outside the device.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ftcli.disk.cache import cache_root
from ftcli.model.patching import forward_of, replace_forward
from ftcli.model.scratch import Scratch
from ftcli.model.structure import text_blocks

TILE = {"cuda": 4096, "mps": 2048, "cpu": 512}  # tokens: enough to keep the device busy


def dense_mlps(model: Any) -> list[nn.Module]:
    """Returns the gated MLPs that lie directly in the decoder layers. They treat each token alone."""
    children = (child for layer in text_blocks(model) for child in layer.children())
    return [
        child
        for child in children
        if "down_proj" in child._modules
        and child._modules.keys() & {"gate_proj", "gate_up_proj"}
        and len(inspect.signature(type(child).forward).parameters) == 2
    ]


def tile(mlps: list[nn.Module], device: torch.device) -> None:
    """Makes these MLPs run on a tile of tokens at a time. The backward pass computes each tile again."""
    for mlp in mlps:
        replace_forward(mlp, partial(_tiled_forward, forward_of(mlp), TILE[device.type]))


def _tiled_forward(forward: Callable[[Tensor], Tensor], size: int, hidden: Tensor) -> Tensor:
    return forward(hidden) if hidden.shape[:-1].numel() <= size else _in_tiles(forward, size, hidden)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_tiles(forward: Callable[[Tensor], Tensor], size: int, hidden: Tensor) -> Tensor:
    tiles = hidden.reshape(1, -1, hidden.shape[-1]).split(size, dim=1)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=1).view_as(hidden)


def offload_inputs(model: Any, device: torch.device) -> None:
    """Makes checkpointed layers keep their inputs in CPU memory. Without a CUDA GPU, they go to files in the cache."""
    hooks: saved_tensors_hooks
    if device.type == "cuda":
        hooks = save_on_cpu(pin_memory=True)
    else:
        cache_root().mkdir(parents=True, exist_ok=True)
        scratch = Scratch(cache_root())
        hooks = saved_tensors_hooks(lambda x: (scratch.copy(x.cpu()), x.device), lambda kept: kept[0].to(kept[1]))

    def offloading(recompute: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        with hooks:  # within the layer, checkpointing's hooks take the place of these
            return recompute(*inputs, **kwargs)

    layers: list[Any] = text_blocks(model)
    for layer in layers:
        if getattr(layer, "gradient_checkpointing", False):
            layer._gradient_checkpointing_func = partial(offloading, layer._gradient_checkpointing_func)
