"""LoRA for layers that are given the same input, forward and backward, in nothing but matrix products.

    low = scale x A^T              with the layers' A stacked
    y_i = low_i B_i^T + x W_i^T    the large product adds to the small product's result, which costs it next to nothing

To torch.compile they are custom operators, because it would make a copy for each sum that is done in place here.
Each call of torch takes the host some microseconds, which a GPU would wait for, so this module makes few.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def lora_outputs(
    x: Tensor, adapters: list[Tensor], bases: list[Tensor], biases: list[Tensor | None], scale: float
) -> Sequence[Tensor]:
    """Returns each layer's output, [..., outputs], for `x` of [..., inputs] in the type to compute in.

    `adapters` has every layer's A, [rank, inputs], and then every layer's B, [outputs, rank]. The ranks must be equal.
    `bases` has every layer's W, frozen and of x's type, or is empty to leave those products out.
    """
    if not torch.is_grad_enabled():
        return _forward(x, adapters, bases, biases, scale)[: len(biases)]
    outputs: Sequence[Tensor] = _Lora.apply(x, scale, bases, biases, *adapters)  # type: ignore[no-untyped-call]
    return outputs


def _forward(*arguments: Any) -> list[Tensor]:
    products: Any = _forward_operator if torch.compiler.is_compiling() else _forward_products
    results: list[Tensor] = products(*arguments)
    return results


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, scale: float, bases: list[Tensor], biases: list[Tensor | None], *adapters: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(biases)
        results = _forward(x, list(adapters), bases, biases, scale)
        context.save_for_backward(x, *results[count:], *bases)
        context.scale = scale
        context.dtype = adapters[0].dtype
        return tuple(results[:count])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, low, first, *weights = context.saved_tensors
        count = len(upstream)
        has_dx = context.needs_input_grad[0]
        products: Any = _backward_operator if torch.compiler.is_compiling() else _backward_products
        d_first, *rest = products(list(upstream), x, low, first, weights, context.scale, context.dtype, has_dx)
        return rest[-1] if has_dx else None, None, None, None, *_parts(d_first, count, 0), *rest[:count]


def _parts(stacked: Tensor, count: int, dimension: int) -> Sequence[Tensor]:
    return stacked.chunk(count, dimension) if count > 1 else (stacked,)


def in_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts the tensor. Comparing the types first takes the host a tenth as long as a cast that does nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _forward_products(
    x: Tensor, adapters: list[Tensor], bases: list[Tensor], biases: list[Tensor | None], scale: float
) -> list[Tensor]:
    """Returns each layer's output, and then `low`, the stacked A and each B in x's type, for the backward pass."""
    count = len(biases)
    dtype = x.dtype
    *leading, width = x.shape
    rows = x.reshape(-1, width)
    first = in_type(torch.cat(adapters[:count]) if count > 1 else adapters[0], dtype)
    low = rows.new_empty(rows.shape[0], first.shape[0]).addmm_(rows, first.t(), beta=0, alpha=scale)
    seconds = [in_type(second, dtype) for second in adapters[count:]]
    outputs = []
    for place, layer_low in enumerate(_parts(low, count, 1)):
        y = linear(layer_low, seconds[place], biases[place])
        if bases:
            y.addmm_(rows, bases[place].t())
        # Autograd would not let a model change a view in place, as OLMo does to clip its queries.
        outputs.append(y.view(*leading, y.shape[1]).detach())
    return [*outputs, low, first, *seconds]


def _forward_shapes(x: Tensor, adapters: list[Tensor], _: Any, biases: list[Tensor | None], __: float) -> list[Tensor]:
    *leading, width = x.shape
    ranks = adapters[0].shape[0] * len(biases)
    seconds = [second.shape for second in adapters[len(biases) :]]
    outputs = [(*leading, shape[0]) for shape in seconds]
    return [x.new_empty(shape) for shape in (*outputs, (x.numel() // width, ranks), (ranks, width), *seconds)]


def _backward_products(
    upstream: list[Tensor],
    x: Tensor,
    low: Tensor,
    first: Tensor,
    weights: list[Tensor],
    scale: float,
    dtype: torch.dtype,
    has_dx: bool,
) -> list[Tensor]:
    """Returns the gradients of the stacked A and of each B, in `dtype`, and then that of x if it is wanted.

    `weights` has every layer's B, and then any W.
    """
    count = len(upstream)
    upstream = [dy.reshape(-1, dy.shape[-1]) for dy in upstream]
    d_low = torch.empty_like(low)
    d_seconds = []
    by_layer = zip(upstream, _parts(low, count, 1), _parts(d_low, count, 1), weights, strict=False)
    for dy, layer_low, layer_d_low, second in by_layer:
        layer_d_low.addmm_(dy, second, beta=0, alpha=scale)
        d_seconds.append(product_in(dtype, dy.t(), layer_low))
    gradients = [product_in(dtype, d_low.t(), x.reshape(-1, x.shape[-1])), *d_seconds]
    if not has_dx:
        return gradients
    dx = torch.mm(d_low, first)
    for dy, base in zip(upstream, weights[count:], strict=False):
        dx.addmm_(dy, base)
    return [*gradients, dx.view(x.shape)]


def _backward_shapes(upstream: list[Tensor], x: Tensor, _: Tensor, first: Tensor, weights: Any, *rest: Any) -> Any:
    _scale, dtype, has_dx = rest
    gradients = [x.new_empty(matrix.shape, dtype=dtype) for matrix in (first, *weights[: len(upstream)])]
    return [*gradients, x.new_empty(x.shape)] if has_dx else gradients


def product_in(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right in `dtype`. A GPU writes a half-precision product in fp32 without rounding it first."""
    if left.dtype is dtype:
        return torch.mm(left, right)
    if left.is_cuda and dtype is torch.float32:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right).to(dtype)


def _forward_with_copy(
    x: Tensor, adapters: list[Tensor], bases: list[Tensor], biases: list[Tensor | None], scale: float
) -> list[Tensor]:
    """Calls `_forward_products` for an operator, which may not return one of its arguments."""
    given = set(map(id, adapters))
    results = _forward_products(x, adapters, bases, biases, scale)
    return [result.clone() if id(result) in given else result for result in results]


_forward_operator = torch.library.custom_op("ftcli::_forward_with_copy", _forward_with_copy, mutates_args=())
_backward_operator = torch.library.custom_op("ftcli::_backward_products", _backward_products, mutates_args=())
_forward_operator.register_fake(_forward_shapes)
_backward_operator.register_fake(_backward_shapes)
