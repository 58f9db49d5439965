"""What attention needs to know about a micro-batch, and about one layer's call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.packing import Indices
from ftcli.forward.attention import cascade, flex, masked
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


@dataclass(eq=False)
class AttentionPlan:
    """The shape of a micro-batch's prefix tree, and the kernels' tables for it, which all layers share."""

    positions: Indices
    ends: Indices
    uses_flex: bool = False
    uses_cascade: bool = True
    prefix_length: int = 0  # how many cached tokens come before these. A wrapper adds their keys and values
    reach: Indices | None = None  # [tokens]: the last token that each token sees, if that is not always itself
    wrappers: list[AttentionWrapper] = field(default_factory=list)  # the outermost first
    kinds: set[AttentionKind] = field(default_factory=set)  # collects those of the layers that have run
    on_flex_failure: Callable[[Exception], None] | None = None  # without it, a failure of FlexAttention raises

    def __post_init__(self) -> None:
        self.took_flex: dict[nn.Module, bool] = {}  # for each layer that has run
        self._cascade_blocks: list[cascade.Block] = []
        self._flex_masks: dict[Window | None, flex.TreeMask] = {}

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

    def cascade_blocks(self, device: torch.device) -> list[cascade.Block]:
        """Returns the blocks of cascade attention. They are planned at the first call."""
        if not self._cascade_blocks:
            self._cascade_blocks = cascade.plan_blocks(self.ends, self.prefix_length, device, self.reach)
        return self._cascade_blocks

    def flex_mask(self, window: Window | None, device: torch.device) -> flex.TreeMask:
        """Returns FlexAttention's tables for layers with this window. They cover the cached prefix too."""
        if window not in self._flex_masks:
            self._flex_masks[window] = flex.tree_mask(self.subtrees.positions, self.subtrees.ends, window, device)
        return self._flex_masks[window]
