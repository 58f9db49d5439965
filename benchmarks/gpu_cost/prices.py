"""Counts kernels, and prices each by its arithmetic or by the bytes that it moves, whichever takes longer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ftcli.forward.fused import products as lora_products

OPERATIONS_A_SECOND = 650e12  # what an H100 sustains in bf16
BYTES_A_SECOND = 2.8e12
RANK = 16
BASE, LORA, ELEMENT_WISE = KINDS = ("base products", "LoRA's products", "element-wise")
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
_NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "lift_fresh"}
_READS_PART_OF_FIRST = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "copy_"}


@dataclass
class Cost:
    """Of some kernels."""

    kernels: int = 0
    bytes: int = 0
    seconds: Counter[str] = field(default_factory=Counter)  # by kind

    def add(self, other: "Cost") -> None:
        self.kernels += other.kernels
        self.bytes += other.bytes
        self.seconds.update(other.seconds)

    def element_wise(self, moved: int, kernels: int = 1) -> None:
        self._note(ELEMENT_WISE, kernels, moved, moved / BYTES_A_SECOND)

    def product(self, left: Sequence[int], right: Sequence[int], moved: int) -> None:
        """Of two matrices with these shapes. It is LoRA's if a side is no more than three stacked ranks."""
        operations = 2 * torch.Size(left).numel() * right[-1]
        kind = LORA if min(*left[-2:], right[-1]) <= 3 * RANK else BASE
        self._note(kind, 1, moved, max(operations / OPERATIONS_A_SECOND, moved / BYTES_A_SECOND))

    def _note(self, kind: str, kernels: int, moved: int, seconds: float) -> None:
        self.kernels += kernels
        self.bytes += moved
        self.seconds.update({kind: seconds})


class Meter(TorchDispatchMode):
    """Prices the operations that are not compiled."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.cost = Cost()
        self.is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if function.namespace == "ftcli":
            return self._looked_into(getattr(lora_products, name), args)
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        is_kernel = function.namespace != "prim" and not function.is_view and name not in _NO_KERNEL
        if self.is_paused or not is_kernel or not any(tensor.is_cuda for tensor in tensors):
            return result
        tensors = tensors[-1:] if name == "nll_loss_backward" else tensors[name in _READS_PART_OF_FIRST :]
        if name.startswith("addmm"):
            tensors = tensors[(kwargs or {}).get("beta") == 0 :]
        moved = sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors)
        if name in _PRODUCTS:
            left, right = [given for given in args if isinstance(given, Tensor)][-2:]
            self.cost.product(left.shape, right.shape, moved)
        else:
            self.cost.element_wise(moved)
        return result

    def _looked_into(self, function: Any, args: Any) -> Any:
        """An operator of ours runs the same kernels within a compiled graph as outside."""
        was_paused = self.is_paused
        self.is_paused = False
        with self:
            result = function(*args)
        self.is_paused = was_paused
        return result
