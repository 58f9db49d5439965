"""A tensor that holds a weight's codes, and that transformers and peft take for the weight itself.

Autograd saves this tensor, and not what it unpacks to. So a backward pass unpacks it again, and no unpacked weight
outlives the operation that needs it. Operations are of three kinds:

    views, and joining rows     stay packed
    products and look-ups       unpack some rows, or some experts, at a time
    any other                   gets the whole weight unpacked
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ftcli.model.packed.packing import Packing
from ftcli.model.packed.products import grouped_product, pieces, product

aten = torch.ops.aten


class PackedTensor(Tensor):
    """A frozen matrix, or a stack of them, in 4 or 8 bits."""

    packed: Tensor  # [..., rows, bytes]
    packing: Packing
    is_transposed: bool  # its shape is [..., columns, rows]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: Tensor, packing: Packing, dtype: torch.dtype, is_transposed: bool = False) -> Self:
        *stack, rows, _ = packed.shape
        shape = (packing.columns, rows) if is_transposed else (rows, packing.columns)
        tensor = Tensor._make_wrapper_subclass(cls, (*stack, *shape), dtype=dtype, device=packed.device)
        vars(tensor).update(packed=packed, packing=packing, is_transposed=is_transposed)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packing.code}, {list(self.shape)}, {self.dtype})"

    def holding(self, packed: Tensor) -> "PackedTensor":
        """Returns a tensor of the same kind with other bytes."""
        return PackedTensor(packed, self.packing, self.dtype, self.is_transposed)

    def unpacked(self) -> Tensor:
        """Returns the whole weight as an ordinary tensor."""
        rows = self.packed.flatten(0, -2)
        values = torch.empty(len(rows), self.packing.columns, dtype=self.dtype, device=self.device)
        for piece in pieces(len(rows), self.packing.columns, self.device):
            values[piece] = self.packing.unpack(rows[piece], self.dtype)
        values = values.view(*self.packed.shape[:-1], -1)
        return values.mT.contiguous() if self.is_transposed else values

    # With these two, torch.compile and Module.to know what the tensor is made of.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed"], (tuple(self.packing), self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, *_: Any) -> "PackedTensor":
        packing, dtype, is_transposed = facts
        return PackedTensor(inner["packed"], Packing(*packing), dtype, is_transposed)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        shortcut = _SHORTCUTS.get(operator)
        result = shortcut(*arguments, **options) if shortcut else None
        if result is not None:
            return result
        if operator._schema.is_mutable and isinstance(arguments[0], PackedTensor):
            raise TypeError(f"A packed weight cannot be changed, as {operator} would do.")
        arguments, options = tree_map_only(PackedTensor, PackedTensor.unpacked, (arguments, options))
        return operator(*arguments, **options)


# Each function below stands in for an operator. It returns None for arguments that it has no shortcut for.


def _same(weight: PackedTensor) -> Tensor:
    return weight.holding(weight.packed)


def _moved(weight: PackedTensor, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor | None:
    dtype = dtype or weight.dtype
    if weight.dtype not in (dtype, torch.float32):  # its values have been rounded to its present type
        return None
    return PackedTensor(weight.packed.to(device or weight.device), weight.packing, dtype, weight.is_transposed)


def _transposed(weight: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        return None
    return PackedTensor(weight.packed, weight.packing, weight.dtype, not weight.is_transposed)


def _packed_axis(weight: PackedTensor, axis: int) -> int | None:
    """Returns the axis of the bytes that matches one of the weight. The columns have none."""
    axis %= weight.ndim
    if weight.is_transposed and axis >= weight.ndim - 2:
        axis = 2 * weight.ndim - 3 - axis
    return None if axis == weight.ndim - 1 else axis


def _sliced(weight: PackedTensor, axis: int = 0, *bounds: Any) -> Tensor | None:
    packed_axis = _packed_axis(weight, axis)
    return None if packed_axis is None else weight.holding(aten.slice(weight.packed, packed_axis, *bounds))


def _split(weight: PackedTensor, size: int, axis: int = 0) -> list[PackedTensor] | None:
    packed_axis = _packed_axis(weight, axis)
    return None if packed_axis is None else list(map(weight.holding, weight.packed.split(size, packed_axis)))


def _selected(weight: PackedTensor, axis: int, index: int) -> Tensor | None:
    if _packed_axis(weight, axis) != 0:
        return None
    if weight.ndim == 2:
        return weight.packing.unpack(weight.packed[index], weight.dtype)
    return weight.holding(weight.packed[index])


def _are_alike(weights: Sequence[Any]) -> bool:
    kinds = {(each.packing, each.is_transposed) if isinstance(each, PackedTensor) else None for each in weights}
    return len(kinds) == 1


def _joined(weights: Sequence[PackedTensor], axis: int = 0) -> Tensor | None:
    packed_axis = _packed_axis(weights[0], axis) if _are_alike(weights) else None
    if packed_axis is None:
        return None
    return weights[0].holding(torch.cat([weight.packed for weight in weights], packed_axis))


def _stacked(weights: Sequence[PackedTensor], axis: int = 0) -> Tensor | None:
    if axis != 0 or not _are_alike(weights):
        return None
    return weights[0].holding(torch.stack([weight.packed for weight in weights]))


def _looked_up(weight: PackedTensor, ids: Tensor, *_: Any) -> Tensor | None:
    """Returns an embedding's rows, or the matrices of some experts."""
    if _packed_axis(weight, 0) != 0 or (weight.ndim == 2 and weight.is_transposed):
        return None
    values = weight.packing.unpack(weight.packed[ids], weight.dtype)
    return values.mT if weight.is_transposed else values


def _indexed(weight: PackedTensor, indices: Sequence[Tensor]) -> Tensor | None:
    return _looked_up(weight, indices[0]) if len(indices) == 1 else None


def _product(inputs: Tensor, weight: Any) -> Tensor | None:
    if isinstance(inputs, PackedTensor) or not isinstance(weight, PackedTensor):
        return None
    result: Tensor = product(inputs, weight.packed, weight.is_transposed, *weight.packing)
    return result


def _product_and_bias(bias: Tensor, inputs: Tensor, weight: Tensor, **factors: float) -> Tensor | None:
    result = None if factors else _product(inputs, weight)
    return None if result is None else result + bias


def _grouped(rows: Tensor, weight: Any, offs: Tensor | None = None, *others: Any) -> Tensor | None:
    is_recorded = rows.is_cuda and torch.cuda.is_current_stream_capturing()  # a CUDA graph cannot read `offs`
    if offs is None or others or is_recorded or isinstance(rows, PackedTensor):
        return None
    return grouped_product(rows, weight.packed, weight.packing, weight.is_transposed, offs)


def _grouped_gradients(_: Tensor, weight: PackedTensor, offs: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the rows, and for the frozen weight a zero that takes no memory."""
    gradient = grouped_product(upstream, weight.packed, weight.packing, not weight.is_transposed, offs)
    return gradient, upstream.new_zeros(()).expand(weight.shape)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.clone.default: lambda weight, **_: weight.holding(weight.packed.clone()),
    aten._to_copy.default: _moved,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    aten.select.int: _selected,
    aten.cat.default: _joined,
    aten.stack.default: _stacked,
    aten.embedding.default: _looked_up,
    aten.index.Tensor: _indexed,
    aten.mm.default: _product,
    aten.addmm.default: _product_and_bias,
    aten._grouped_mm.default: _grouped,
    # transformers uses these two on a GPU before the A100.
    torch.ops.transformers.grouped_mm_fallback.default: _grouped,
    torch.ops.transformers.grouped_mm_fallback_backward.default: _grouped_gradients,
}
