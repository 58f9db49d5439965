"""A model that computes in fp32 on the CPU while its weights stay in files, so it may be far larger than memory.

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
from ftcli.model.scratch import SMALL, Scratch, in_parts, is_in_a_file
from ftcli.model.structure import checkpointable_blocks

_WIDE_IN_MEMORY = 1 << 28  # bytes of a weight that is widened for a moment


def load_mapped(base: ModelInfo, trained_in: torch.dtype, scratch: Scratch) -> Any:
    """With the rounded weights that training saw, if the model is quantised."""
    if base.spec.quantization:
        with _kept_in_files(scratch, None):
            return _computing_in_fp32(load_dequantised(base, trained_in, trained_in), base, scratch)
    is_unpacked_to_bf16 = base.dequantised_from and trained_in == torch.bfloat16
    with _kept_in_files(scratch, None if base.dequantised_from else _Checkpoint(base)):
        model, has_new_head = load_weights(base, torch.bfloat16 if is_unpacked_to_bf16 else torch.float32)
    return finish_loading(_computing_in_fp32(model, base, scratch), base, has_new_head)


@contextmanager
def widened(block: nn.Module, scratch: Scratch) -> Iterator[None]:
    """The block has fp32 copies of its weights. They may be changed, and are dropped afterwards."""
    narrow = {parameter: parameter.data for parameter in block.parameters() if parameter.is_floating_point()}
    try:
        for parameter, weight in narrow.items():
            parameter.data = scratch.copy(weight, torch.float32, _WIDE_IN_MEMORY)
        yield
    finally:
        for parameter, weight in narrow.items():
            parameter.data = weight


def _computing_in_fp32(model: Any, base: ModelInfo, scratch: Scratch) -> Any:
    running: dict[nn.Module, ExitStack] = defaultdict(ExitStack)
    blocks = checkpointable_blocks(model).values()
    for block in blocks:
        block.register_forward_pre_hook(lambda one, _: running[one].enter_context(widened(one, scratch)))
        block.register_forward_hook(lambda one, *_: running[one].close(), always_call=True)

    inside = {parameter for block in blocks for parameter in block.parameters()}
    for parameter in model.parameters():
        if parameter not in inside and parameter.is_floating_point():
            parameter.data = scratch.copy(parameter, torch.float32)
    if base.spec.quantization or base.dequantised_from:
        _widen_buffers(model, base)
    return model


def _widen_buffers(model: Any, base: ModelInfo) -> None:
    """A model that was loaded in half precision has rounded its constants too, such as Gemma's embedding scale."""
    exact = dict(without_weights(base, torch.float32).named_buffers())
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.float() if name in stored else exact[name]


class _Checkpoint:
    """A checkpoint's large tensors, as they lie in its files. They are found by value, since loading renames them."""

    def __init__(self, base: ModelInfo) -> None:
        self._by_start = defaultdict(list)
        for path in {path for path, _ in stored_tensors(base.spec).values()}:
            for tensor in load_file(path).values():
                if tensor.is_floating_point() and tensor.nbytes >= SMALL:
                    self._by_start[self._start(tensor)].append(tensor)

    @staticmethod
    def _start(tensor: Tensor) -> tuple[torch.Size, bytes]:
        return tensor.shape, in_parts(tensor)[0][:64].float().numpy().tobytes()

    def take(self, weight: Tensor) -> Tensor | None:
        """The tensor that equals `weight`, if there is one. No two weights get the same."""
        alike = self._by_start[self._start(weight)]
        for index, tensor in enumerate(alike):
            if all(torch.equal(a.float(), b) for a, b in zip(in_parts(tensor), in_parts(weight), strict=True)):
                return alike.pop(index)
        return None


@contextmanager
def _kept_in_files(scratch: Scratch, checkpoint: _Checkpoint | None) -> Iterator[None]:
    """Moves each weight out of memory as it joins a module. With a checkpoint, it is also narrowed if that is exact."""

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        weight = parameter.data
        if weight.is_meta or is_in_a_file(weight):
            return
        is_loaded = getattr(parameter, "_is_hf_initialized", False)  # or its values are still to come
        if checkpoint and is_loaded and weight.dtype == torch.float32:
            stored = checkpoint.take(weight)
            parameter.data = scratch.copy(weight, _narrowest(weight)) if stored is None else stored
        elif weight.nbytes >= SMALL:
            parameter.data = scratch.copy(weight)

    with patch.dict(os.environ, {ONE_AT_A_TIME: "1"}), register_module_parameter_registration_hook(move):
        yield


def _narrowest(weight: Tensor) -> torch.dtype:
    """The type that holds these values exactly."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(part.to(dtype).float(), part) for part in in_parts(weight)):
            return dtype
    return weight.dtype
