"""What attention needs to know about a micro-batch, and about one layer's call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.packing import Indices
from ftcli.forward.attention import cascade, cudnn, flash, flex, masked
from ftcli.forward.attention.window import Window


class AttentionKind(NamedTuple):
    """Everything that an attention kernel is compiled for, except the number of tokens."""

    shapes: tuple[tuple[int, int], ...]  # the heads and their width, for the query, the key and the value
    dtype: torch.dtype
    scale: float
    cap: float | None
    window: Window | None
    has_sinks: bool


class AttentionCall(NamedTuple):
    """The arguments that one layer gives to attention."""

    layer: nn.Module
    query: Tensor  # [1, heads, tokens, dim]
    key: Tensor  # [1, key heads, tokens, dim]
    value: Tensor
    scale: float
    cap: float | None = None  # the soft-cap on the logits
    window: Window | None = None
    sinks: Tensor | None = None  # [heads]: the logit of each head's sink, which takes attention and adds nothing
    dropout: float = 0.0
    first_head: int = 0  # where `query` begins among the layer's heads, if ranks share them


Attend = Callable[[AttentionCall, "AttentionPlan"], Tensor]  # returns [1, tokens, heads, dim]
# A wrapper runs around attention in every layer. It may read or change the call and the plan, and then calls `Attend`.
AttentionWrapper = Callable[[Attend, AttentionCall, "AttentionPlan"], Tensor]


# The kernels that read the tree from `tables`, the preferred first. The others have the tree's shape in their calls.
GPU_KERNELS = ("cudnn", *flash.VERSIONS, "flex")


@dataclass(eq=False)
class AttentionPlan:
    """The shape of a micro-batch's prefix tree, and the kernels' tables for it, which all layers share."""

    positions: Indices
    ends: Indices
    kernels: frozenset[str] = frozenset({"cascade"})  # those that may be used, by their names as optimizations
    prefix_length: int = 0  # how many cached tokens come before these. A wrapper adds their keys and values
    reach: Indices | None = None  # [tokens]: the last token that each token sees, if that is not always itself
    wrappers: list[AttentionWrapper] = field(default_factory=list)  # the outermost first
    kinds: set[AttentionKind] = field(default_factory=set)  # collects those of the layers that have run
    on_failure: Callable[[str, Exception], None] | None = None  # without it, a failure of a kernel raises
    # For a CUDA graph: the number of tokens with their padding. The tables' sizes are then rounded up too.
    static_size: int | None = None

    def __post_init__(self) -> None:
        self.kernel_of_layer: dict[nn.Module, str] = {}  # for each layer that has run
        self._cascade_blocks: list[cascade.Block] = []
        self._tables: dict[tuple[str, Window | None], Any] = {}

    @property
    def size(self) -> int:
        """The number of queries."""
        return self.static_size or len(self.ends)

    @cached_property
    def depth(self) -> int:
        """The number of tokens on the tree's longest path, including the cached prefix."""
        return int(self.positions.max()) + 1

    @cached_property
    def subtrees(self) -> masked.Subtrees:
        """The tree as masked attention takes it, with the cached prefix in front."""
        prefix = np.arange(self.prefix_length)
        positions = np.concatenate([prefix, self.positions])
        ends = np.concatenate([np.full(len(prefix), len(positions)), self.ends + len(prefix)])
        reach = None if self.reach is None else np.concatenate([prefix, self.reach + len(prefix)])
        return masked.Subtrees(positions, ends, reach)

    def kernel_for(self, kind: AttentionKind, device: torch.device, has_dropout: bool = False) -> str:
        """Returns the name of the first kernel that is allowed, and that suits this tree and this kind of layer."""
        if has_dropout:
            return "masked"
        window = self.reached(kind.window)
        width = kind.shapes[0][1]
        is_plain = not (kind.cap or kind.has_sinks) and width == kind.shapes[2][1]
        if is_plain and flash.suits(kind.dtype, width):
            if "cudnn" in self.kernels and not window and self.tables("cudnn", None, device):
                return "cudnn"
            version = next((name for name in flash.VERSIONS if name in self.kernels), None)
            if version and not (window and window.is_chunked) and self.tables(version, None, device):
                return version
        can_cascade = "cascade" in self.kernels and is_plain and not window and cascade.suits(device, width)
        # After a cached prefix the cascade is faster, since FlexAttention would compute queries for the prefix too.
        if "flex" in self.kernels and not (self.prefix_length and can_cascade):
            return "flex"
        return "cascade" if can_cascade else "masked"

    def reached(self, window: Window | None) -> Window | None:
        """Returns the window, or None if no path of this tree is longer."""
        return window if window and self.depth > window.size else None

    def tables(self, kernel: str, window: Window | None, device: torch.device) -> Any:
        """Returns what a GPU kernel needs to know of the tree, or None if it does not take this tree.

        The result is a NamedTuple of tensors and numbers. It is made at the first call.
        """
        key = kernel, window if kernel == "flex" else None
        if key not in self._tables:
            self._tables[key] = self._make_tables(*key, device)
        return self._tables[key]

    def _make_tables(self, kernel: str, window: Window | None, device: torch.device) -> Any:
        if kernel == "flex":  # its tables cover the cached prefix too
            size = self.prefix_length + self.size
            return flex.tree_mask(self.subtrees.positions, self.subtrees.ends, window, device, size)
        if kernel == "cudnn":
            return None if self.prefix_length else cudnn.plan_rows(self.positions, self.size, device)
        return flash.plan_paths(self.positions, self.prefix_length, device, self.static_size)

    def cascade_blocks(self, device: torch.device) -> list[cascade.Block]:
        """Returns the blocks of cascade attention. They are planned at the first call."""
        if not self._cascade_blocks:
            self._cascade_blocks = cascade.plan_blocks(self.ends, self.prefix_length, device, self.reach)
        return self._cascade_blocks
