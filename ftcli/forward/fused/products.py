"""LoRA for layers that are given the same input, forward and backward, in nothing but matrix products.

    low = scale x A^T              with the layers' A stacked
    y_i = low_i B_i^T + x W_i^T    the large product adds to the small product's result, which costs it next to nothing

To torch.compile they are custom operators, because it would make a copy for each sum that is done in place here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    """The weights of one LoRA layer."""

    first: Tensor  # A, [rank, inputs]
    second: Tensor  # B, [outputs, rank]
    base: Tensor | None = None  # W, frozen and of x's type; None leaves its product out
    bias: Tensor | None = None  # frozen


def lora_outputs(x: Tensor, layers: Sequence[Weights], scale: float) -> Sequence[Tensor]:
    """Returns each layer's output, [rows, outputs], for `x` of [rows, inputs] in the type to compute in.

    The layers' ranks must be equal.
    """
    frozen = [layer.base for layer in layers if layer.base is not None], [layer.bias for layer in layers]
    firsts = [layer.first for layer in layers]
    seconds = [layer.second for layer in layers]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *firsts, *seconds))):
        return _forward(x, firsts, seconds, *frozen, scale)[: len(layers)]
    outputs: Sequence[Tensor] = _Lora.apply(x, scale, *frozen, *firsts, *seconds)  # type: ignore[no-untyped-call]
    return outputs


def _forward(*arguments: Any) -> list[Tensor]:
    results: list[Tensor] = (
        _forward_operator(*arguments) if torch.compiler.is_compiling() else _forward_products(*arguments)
    )
    return results


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, scale: float, bases: list[Tensor], biases: list[Tensor | None], *adapters: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(biases)
        results = _forward(x, list(adapters[:count]), list(adapters[count:]), bases, biases, scale)
        context.save_for_backward(x, *results[count:], *bases)
        context.scale = scale
        context.dtype = adapters[0].dtype
        return tuple(results[:count])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, low, first, second, *bases = context.saved_tensors
        has_dx = context.needs_input_grad[0]
        arguments = x, low, first, second, bases, context.scale, context.dtype, has_dx
        products: Any = _backward_operator if torch.compiler.is_compiling() else _backward_products
        d_first, *rest = products(list(upstream), *arguments)
        return rest[-1] if has_dx else None, None, None, None, *d_first.chunk(len(upstream)), *rest[: len(upstream)]


def _forward_products(
    x: Tensor,
    firsts: list[Tensor],
    seconds: list[Tensor],
    bases: list[Tensor],
    biases: list[Tensor | None],
    scale: float,
) -> list[Tensor]:
    """Returns each layer's output, and then `low` and the stacked A and B in x's type, for the backward pass."""
    *outputs, low, first, second = _forward_shapes(x, firsts, seconds)
    layer_seconds = second.split([len(matrix) for matrix in seconds])
    torch._foreach_copy_(
        [*first.chunk(len(firsts)), *layer_seconds], [*firsts, *seconds]
    )  # all the casts, in one kernel
    low.addmm_(x, first.T, beta=0, alpha=scale)
    for y, layer_low, layer_second, bias in zip(outputs, low.chunk(len(firsts), 1), layer_seconds, biases, strict=True):
        torch.addmm(y if bias is None else bias, layer_low, layer_second.T, beta=int(bias is not None), out=y)
    for y, base in zip(outputs, bases, strict=False):
        y.addmm_(x, base.T)
    return [*outputs, low, first, second]


def _forward_shapes(x: Tensor, firsts: list[Tensor], seconds: list[Tensor], *_: Any) -> list[Tensor]:
    rows, width = x.shape
    rank = firsts[0].shape[0]
    widths = [matrix.shape[0] for matrix in seconds]
    shapes = [(rows, rank * len(firsts)), (rank * len(firsts), width), (sum(widths), rank)]
    return [x.new_empty(shape) for shape in (*((rows, outputs) for outputs in widths), *shapes)]


def _backward_products(
    upstream: list[Tensor],
    x: Tensor,
    low: Tensor,
    first: Tensor,
    second: Tensor,
    bases: list[Tensor],
    scale: float,
    dtype: torch.dtype,
    has_dx: bool,
) -> list[Tensor]:
    """Returns the gradients of the stacked A and of each B, in `dtype`, and then that of x if it is wanted."""
    d_low = torch.empty_like(low)
    layer_seconds = second.split([dy.shape[1] for dy in upstream])
    for part, dy, layer_second in zip(d_low.chunk(len(upstream), 1), upstream, layer_seconds, strict=True):
        part.addmm_(dy, layer_second, beta=0, alpha=scale)
    lows = low.chunk(len(upstream), 1)
    gradients = [
        _product(d_low.T, x, dtype),
        *(_product(dy.T, layer_low, dtype) for dy, layer_low in zip(upstream, lows, strict=True)),
    ]
    if not has_dx:
        return gradients
    dx = d_low @ first
    for dy, base in zip(upstream, bases, strict=False):
        dx.addmm_(dy, base)
    return [*gradients, dx]


def _backward_shapes(upstream: list[Tensor], x: Tensor, _: Tensor, first: Tensor, second: Tensor, *rest: Any) -> Any:
    *_others, dtype, has_dx = rest
    shapes = [first.shape, *((dy.shape[1], second.shape[1]) for dy in upstream)]
    gradients = [x.new_empty(shape, dtype=dtype) for shape in shapes]
    return [*gradients, x.new_empty(x.shape)] if has_dx else gradients


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns left @ right in `dtype`. A GPU writes a half-precision product in fp32 without rounding it first."""
    is_direct = left.is_cuda and dtype == torch.float32 != left.dtype
    return torch.mm(left, right, out_dtype=dtype) if is_direct else (left @ right).to(dtype)


_forward_operator = torch.library.custom_op("ftcli::_forward_products", _forward_products, mutates_args=())
_backward_operator = torch.library.custom_op("ftcli::_backward_products", _backward_products, mutates_args=())
_forward_operator.register_fake(_forward_shapes)
_backward_operator.register_fake(_backward_shapes)
