"""Loads a model that computes in fp32 on the CPU while its weights stay in files, so it may be larger than memory.

transformers loads it as usual, a weight at a time. Each weight is then exchanged for the checkpoint's own copy of it.
One that was made in loading, as stacked experts and dequantised layers are, goes to a scratch file instead.

The model's blocks keep the narrow type that they were stored in, and each is widened to fp32 while it runs.
What lies outside them, such as the embedding, is widened once.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ftcli.model.base import ModelInfo
from ftcli.model.carrying import stored_tensors
from ftcli.model.loading import ONE_AT_A_TIME, finish_loading, load_dequantised, load_weights, without_weights
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.scratch import SMALL, Scratch, in_chunks, is_in_a_file
from ftcli.model.structure import checkpointable_blocks

_WIDE_IN_MEMORY = 1 << 28  # bytes of a weight that is widened for a moment


def load_mapped(base: ModelInfo, trained_in: torch.dtype, scratch: Scratch) -> Any:
    """Returns the model with its weights mapped from files. A quantised model has the rounding that training saw."""
    if base.spec.is_rounded:
        with _kept_in_files(scratch, None):
            return _computing_in_fp32(load_dequantised(base, trained_in, trained_in), base, scratch)
    dtype = torch.float32
    if base.dequantised_from and trained_in == torch.bfloat16:
        dtype = torch.bfloat16  # training saw the dequantised weights rounded to this
    checkpoint = None if base.dequantised_from else _Checkpoint(base)
    with _kept_in_files(scratch, checkpoint):
        model, new_weights = load_weights(base, dtype)
    return finish_loading(_computing_in_fp32(model, base, scratch), base, new_weights)


@contextmanager
def widened(block: nn.Module, scratch: Scratch) -> Iterator[None]:
    """Gives a block fp32 copies of its weights inside the `with`. Changes to the copies are dropped afterwards."""
    narrow = {parameter: parameter.data for parameter in block.parameters() if parameter.is_floating_point()}
    try:
        for parameter, weight in narrow.items():
            parameter.data = scratch.copy(weight, torch.float32, _WIDE_IN_MEMORY)
        yield
    finally:
        for parameter, weight in narrow.items():
            parameter.data = weight


def _computing_in_fp32(model: Any, base: ModelInfo, scratch: Scratch) -> Any:
    """Makes each block widen its weights to fp32 while it runs, widens all other weights, and returns the model."""
    running: dict[nn.Module, ExitStack] = defaultdict(ExitStack)
    blocks = checkpointable_blocks(model).values()
    for block in blocks:
        block.register_forward_pre_hook(lambda module, _: running[module].enter_context(widened(module, scratch)))
        block.register_forward_hook(lambda module, *_: running[module].close(), always_call=True)

    inside = {parameter for block in blocks for parameter in block.parameters()}
    for parameter in model.parameters():
        if parameter not in inside and parameter.is_floating_point():
            parameter.data = scratch.copy(parameter, torch.float32)
    if base.spec.is_rounded or base.dequantised_from:
        _widen_buffers(model, base)
    return model


def _widen_buffers(model: Any, base: ModelInfo) -> None:
    """Restores the buffers to fp32. Loading in half precision rounds constants too, such as Gemma's embedding scale."""
    exact = dict(without_weights(base, torch.float32).named_buffers())
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.float() if name in stored else exact[name]


class _Checkpoint:
    """Holds a checkpoint's large tensors as views of its files, and finds them by value, since loading renames them."""

    def __init__(self, base: ModelInfo) -> None:
        self._by_start = defaultdict(list)
        for path in {path for path, _ in stored_tensors(base.spec).values()}:
            for tensor in load_file(path).values():
                if tensor.is_floating_point() and tensor.nbytes >= SMALL:
                    self._by_start[self._start(tensor)].append(tensor)

    @staticmethod
    def _start(tensor: Tensor) -> tuple[torch.Size, bytes]:
        """Returns a key to look a tensor up by: its shape and its first values."""
        return tensor.shape, in_chunks(tensor)[0][:64].float().numpy().tobytes()

    def take(self, weight: Tensor) -> Tensor | None:
        """Returns the stored tensor that equals `weight`, or None. Each is returned only once."""
        alike = self._by_start[self._start(weight)]
        for index, tensor in enumerate(alike):
            pairs = zip(in_chunks(tensor), in_chunks(weight), strict=True)
            if all(torch.equal(stored.float(), loaded) for stored, loaded in pairs):
                return alike.pop(index)
        return None


@contextmanager
def _kept_in_files(scratch: Scratch, checkpoint: _Checkpoint | None) -> Iterator[None]:
    """Moves each weight out of memory as it joins a module. With a checkpoint, it is also narrowed if that is exact."""

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        weight = parameter.data
        if weight.is_meta or isinstance(weight, PackedTensor) or is_in_a_file(weight):
            return
        is_loaded = getattr(parameter, "_is_hf_initialized", False)  # or its values are still to come
        if checkpoint and is_loaded and weight.dtype == torch.float32:
            stored = checkpoint.take(weight)
            if stored is None:
                stored = scratch.copy(weight, _narrowest(weight))
            parameter.data = stored
        elif weight.nbytes >= SMALL:
            parameter.data = scratch.copy(weight)

    with patch.dict(os.environ, {ONE_AT_A_TIME: "1"}), register_module_parameter_registration_hook(move):
        yield


def _narrowest(weight: Tensor) -> torch.dtype:
    """Returns a half-precision type that holds the weight's values exactly, or else its present type."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(chunk.to(dtype).float(), chunk) for chunk in in_chunks(weight)):
            return dtype
    return weight.dtype
