"""Loads only one rank's shards of a model.

transformers loads it as usual, a weight at a time, and each is at first only a view of the checkpoint's file. As a
matrix joins one of the model's layers, this rank's slice of it is copied to a tensor of the whole shape. The system
gives memory only to the pages that are written, so the rest takes none, and is never read from the file.

The engine must then keep exactly that slice. What lies outside the layers, such as the embedding, is loaded whole.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import core_model_loading
from transformers.modeling_layers import GradientCheckpointingLayer

from ftcli.model.base import ModelInfo
from ftcli.model.loading import ONE_AT_A_TIME, load_model

RankSlice = Callable[[torch.Size], slice]  # from a tensor's shape, the flattened elements that this rank keeps
_HALF = (torch.bfloat16, torch.float16)


def load_rank_shards(base: ModelInfo, dtype: torch.dtype, slice_of: RankSlice) -> Any:
    """Returns the model on the CPU. Outside this rank's slices, the matrices of its layers are zero."""
    in_layers: set[nn.Module] = set()

    def final_dtype(tensor: Tensor) -> torch.dtype:
        if dtype == torch.float32 and tensor.dtype in _HALF:
            return dtype
        return tensor.dtype

    def find_layers(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, GradientCheckpointingLayer) and child is not None:
            in_layers.update(child.modules())

    def keep_slice(module: nn.Module, _: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta or not getattr(parameter, "_is_hf_initialized", False):  # its values are still to come
            return
        if module in in_layers and parameter.ndim > 1:
            parameter.data = _copy_slice(parameter.data, slice_of(parameter.shape), final_dtype(parameter))
        else:
            parameter.data = parameter.data.to(final_dtype(parameter))

    with (
        patch.dict(os.environ, {ONE_AT_A_TIME: "1"}),
        _as_stored() if dtype == torch.float32 else nullcontext(),
        register_module_module_registration_hook(find_layers),
        register_module_parameter_registration_hook(keep_slice),
    ):
        model = load_model(base, dtype)
    for buffer in model.buffers():  # so that none is left as a view of the checkpoint's file
        buffer.data = buffer.to(final_dtype(buffer), copy=True)
    return model


@contextmanager
def _as_stored() -> Iterator[None]:
    """Keeps transformers from widening half-precision matrices to fp32, for which it would read all of each."""
    stock = core_model_loading._materialize_copy

    def view(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stock(stored, device)
        is_widened_later = tensor.ndim > 1 and tensor.dtype in _HALF and dtype == torch.float32
        if is_widened_later or dtype is None:
            return tensor
        return tensor.to(dtype)

    with patch.object(core_model_loading, "_materialize_copy", view):
        yield


def _copy_slice(weight: Tensor, kept: slice, dtype: torch.dtype) -> Tensor:
    """Returns a tensor of `weight`'s shape with only its `kept` elements. The rest is zero and takes no memory."""
    pages = mmap.mmap(-1, weight.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    flat = torch.frombuffer(pages, dtype=dtype)
    flat[kept] = weight.reshape(-1)[kept]
    return flat.view(weight.shape)
