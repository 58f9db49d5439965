"""Loading only one rank's shards of a model.

transformers loads it as usual, a weight at a time, and each is at first only a view of the checkpoint's file. As a
matrix joins one of the model's layers, this rank's span of it is copied to a tensor of the whole shape. The system
gives memory only to the pages that are written, so the rest takes none, and is never read from the file.

The engine must then keep exactly that span. What lies outside the layers, such as the embedding, is loaded whole.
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


def load_rank_shards(base: ModelInfo, dtype: torch.dtype, own: RankSlice) -> Any:
    """The model on the CPU. Outside this rank's spans, the matrices of its layers are zero."""
    in_layers: set[nn.Module] = set()

    def widened(tensor: Tensor) -> torch.dtype:
        return dtype if dtype == torch.float32 and tensor.dtype in _HALF else tensor.dtype

    def note(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, GradientCheckpointingLayer) and child is not None:
            in_layers.update(child.modules())

    def cut(module: nn.Module, _: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta or not getattr(parameter, "_is_hf_initialized", False):  # its values are still to come
            return
        if module in in_layers and parameter.ndim > 1:
            parameter.data = _only(parameter.data, own(parameter.shape), widened(parameter))
        else:
            parameter.data = parameter.data.to(widened(parameter))

    with (
        patch.dict(os.environ, {ONE_AT_A_TIME: "1"}),
        _as_stored() if dtype == torch.float32 else nullcontext(),
        register_module_module_registration_hook(note),
        register_module_parameter_registration_hook(cut),
    ):
        model = load_model(base, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.to(widened(buffer), copy=True)
    return model


@contextmanager
def _as_stored() -> Iterator[None]:
    """To widen a matrix, transformers would read all of it."""
    stock = core_model_loading._materialize_copy

    def view(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stock(stored, device)
        is_left = tensor.ndim > 1 and tensor.dtype in _HALF and dtype == torch.float32
        return tensor if is_left or dtype is None else tensor.to(dtype)

    with patch.object(core_model_loading, "_materialize_copy", view):
        yield


def _only(weight: Tensor, span: slice, dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, weight.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    flat = torch.frombuffer(pages, dtype=dtype)
    flat[span] = weight.reshape(-1)[span]
    return flat.view(weight.shape)
