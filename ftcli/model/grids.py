"""Rounds weights to the values that a served format can hold, and says which of a model's weights it rounds.

    q4_0    groups of 32    scale: the weight of largest size / -8, in fp16    codes -8 to 7
    q8_0    groups of 32    scale: the largest size / 127, in fp16             codes -127 to 127
    int4    groups of 128   scale: the least that fits all, in bf16            codes -8 to 7
    fp8     whole rows      scale: the largest size / 448, in bf16             codes e4m3

The first two are llama.cpp's own rounding. In all four, rounding twice changes nothing, so a file can be written from
the rounded values alone.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ftcli.model.packed.products import pieces
from ftcli.model.structure import LINEAR, expert_weights, has_outputs_in_columns, text_blocks
from ftcli.model.weight_roles import is_router
from ftcli.recipe.trainers import ServedFormat

_GGUF_GROUP = 32
_INT4_GROUPS = (128, 64, 32)  # those that vLLM has kernels for
_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Grid:
    """The values that one weight may take in a format."""

    format: ServedFormat
    group: int  # the inputs that share a scale
    is_transposed: bool = False  # the weight is [..., inputs, outputs]

    def codes_and_scales(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes of [..., outputs, inputs], in fp32 as [..., outputs, groups, group], and their scales."""
        groups = matrix.float().unflatten(-1, (-1, self.group))
        return _ROUNDINGS[self.format](groups)

    @torch.no_grad()
    def rounded(self, weight: Tensor) -> Tensor:
        """Returns the weight's nearest values in the format, in fp32."""
        result = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        source, target = (weight.mT, result.mT) if self.is_transposed else (weight, result)
        for piece in pieces(len(source), source[0].numel(), weight.device):
            codes, scales = self.codes_and_scales(source[piece])
            target[piece] = codes.mul_(scales).flatten(-2)
        return result


def _over(values: Tensor, divisor: float) -> Tensor:
    """Divides as a CPU does. Given a plain number, CUDA would multiply by its inverse, which rounds otherwise."""
    return values / torch.full_like(values, divisor)


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal())


def _q4_0(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    codes = (groups * _inverse(scales)).add_(8.5).trunc_().clamp_(max=15).sub_(8)
    return codes, scales.half().float()


def _q8_0(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _over(groups.abs().amax(-1, keepdim=True), 127)
    scaled = groups * _inverse(scales)
    return scaled.abs().add_(0.5).floor_().copysign_(scaled), scales.half().float()


def _int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = torch.maximum(_over(groups.amax(-1, keepdim=True), 7), groups.amin(-1, keepdim=True) / -8)
    # A server holds the scales in bf16 or in fp16, so they must be exact in both. A zero would be divided by.
    scales = scales.bfloat16().half().float().clamp_(min=2**-14)
    return (groups / scales).round_().clamp_(-8, 7), scales


def _fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _over(groups.abs().amax(-1, keepdim=True), _LARGEST_FP8).bfloat16().float().clamp_(min=2**-24)
    return (groups / scales).clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).float(), scales


_ROUNDINGS = {ServedFormat.Q4_0: _q4_0, ServedFormat.Q8_0: _q8_0, ServedFormat.INT4: _int4, ServedFormat.FP8: _fp8}


def grids_of(model: Any, served: ServedFormat) -> dict[Tensor, Grid]:
    """Returns the grid of each weight that the format rounds. The model may have an adapter.

    Those are the decoder's linear layers and experts, but not its routers. A GGUF file has the embedding and the head
    too, in q8_0. A weight whose inputs are not whole groups stays as it is.
    """
    matrices = _decoder_matrices(model)
    inputs = {weight: weight.shape[-2 if is_transposed else -1] for weight, is_transposed in matrices.items()}
    if served == ServedFormat.FP8:
        return {weight: Grid(served, inputs[weight], matrices[weight]) for weight in matrices}
    inputs = {weight: width for weight, width in inputs.items() if width % _GGUF_GROUP == 0}
    group = _GGUF_GROUP
    if served == ServedFormat.INT4:  # a file has one size of group
        group = next(size for size in _INT4_GROUPS if all(width % size == 0 for width in inputs.values()))
    grids = {weight: Grid(served, group, matrices[weight]) for weight in inputs}
    if served.is_gguf:
        ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        tables = [weight for end in ends for weight in end.parameters() if weight.ndim == 2]
        grids |= {table: Grid(ServedFormat.Q8_0, group) for table in tables if table.shape[1] % group == 0}
    return grids


def _decoder_matrices(model: Any) -> dict[Tensor, bool]:
    """Returns the weights of the decoder's linear layers and stacked experts, each with whether it is transposed."""
    in_blocks = {module for block in text_blocks(model) for module in block.modules()}
    matrices = {}
    for name, module in model.named_modules():
        is_layer = module in in_blocks and isinstance(module, LINEAR) and ".lora_" not in name
        if is_layer and not is_router(model, name.removesuffix(".base_layer"), module):
            matrices[module.weight] = isinstance(module, Conv1D)
    for name, weight in expert_weights(model).items():
        matrices[weight] = has_outputs_in_columns(model.get_submodule(name.rpartition(".")[0]), model.config)
    return matrices
