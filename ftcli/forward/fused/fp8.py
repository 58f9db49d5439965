"""Computes the decoder's large products in FP8 while training, for `trainer.precision: fp8`.

    y = x W^T     dx = dy W     in FP8 (e4m3), with a scale for each token and for each column of the result
    dW = dy^T x                 in bf16

A token's scale depends on that token alone, so the result does not depend on how a step is split. dW sums over tokens,
so in FP8 it would. The weights stay as they are stored, and are rounded again in each pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftcli.forward.fused.products import product_in
from ftcli.model.patching import replace_forward
from ftcli.model.structure import text_blocks

NARROWEST = 128  # a smaller matrix gains nothing
_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_ALIGNMENT = 16


def large_layers(model: Any) -> list[nn.Linear]:
    """Returns the decoder's linear layers that are worth computing in FP8."""
    named = (item for block in text_blocks(model) for item in block.named_modules())
    return [layer for name, layer in named if type(layer) is nn.Linear and _is_large_product(name, layer)]


def use_products(model: Any, is_on: Callable[[], bool]) -> None:
    """Has the model's large layers compute in FP8 whenever `is_on` says so."""
    for layer in large_layers(model):
        replace_forward(layer, partial(_forward, is_on, layer))


def _forward(is_on: Callable[[], bool], layer: nn.Linear, x: Tensor) -> Tensor:
    if not (is_on() and x.numel()):
        return F.linear(x, layer.weight, layer.bias)
    y: Tensor = linear(x.flatten(0, -2).bfloat16(), layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _is_large_product(name: str, layer: nn.Linear) -> bool:
    """Leaves out LoRA's matrices, and routers, whose choices a small error would change."""
    sides = layer.in_features, layer.out_features
    is_precise = "lora_" in name or "router" in name or name.removesuffix(".base_layer").endswith("gate")
    return not is_precise and all(side >= NARROWEST and side % _ALIGNMENT == 0 for side in sides)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x W^T in bf16, for `x` of [rows, inputs] in bf16."""
    result: Tensor = _Linear.apply(x, weight)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        dx = product(dy, weight.t()) if context.needs_input_grad[0] else None
        d_weight = product_in(weight.dtype, dy.t(), x) if context.needs_input_grad[1] else None
        return dx, d_weight


def product(left: Tensor, right: Tensor) -> Tensor:
    """Returns left right^T in bf16, with each row of both rounded to FP8. Off CUDA, the product is emulated."""
    if not left.is_cuda:
        return emulated_product(left, right)
    (left, left_scales), (right, right_scales) = _rounded(left), _rounded(right)
    return torch._scaled_mm(left, right.t(), left_scales, right_scales.t(), out_dtype=torch.bfloat16)


def emulated_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns what `product` does, by multiplying the rounded factors in bf16, which holds them exactly."""
    (left, left_scales), (right, right_scales) = _rounded(left), _rounded(right)
    return (F.linear(left.bfloat16(), right.bfloat16()) * left_scales * right_scales.t()).bfloat16()


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix in FP8, row after row in memory, and what each row is to be multiplied by, [rows, 1]."""
    largest = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30)
    scales = torch.exp2(torch.log2(largest / _LARGEST).ceil())  # a power of two, so that scaling rounds nothing
    return (matrix / scales).clamp(-_LARGEST, _LARGEST).to(_FP8).contiguous(), scales
