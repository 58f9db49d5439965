"""Spares the last layer's MLP the tokens whose output nothing reads, such as a prompt's."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftcli.data.packing import Indices
from ftcli.forward.transfer import on_device
from ftcli.model.structure import expert_count, text_blocks

_MLP_NAMES = ("mlp", "feed_forward")


class LastLayer:
    """Hooks that give the MLP only the rows that are read. Its output for the others is zero."""

    def __init__(self, model: Any) -> None:
        layers = text_blocks(model)
        self.is_allowed = False  # until the self-check has tried it
        self._block = layers[-1] if layers and not expert_count(model.config) else None  # routers count every token
        self._hooks: list[RemovableHandle] = []  # they stay until the next pass, since a checkpointed layer runs again

    def read_only(self, rows: Indices, ids: Tensor, most: float) -> None:
        """For the tree with these input ids, unless the rows are more than the share `most` of it."""
        distinct = np.unique(rows)
        if self._block is None or not self.is_allowed or not 0 < len(distinct) <= most * ids.numel():
            return
        kept = on_device(distinct, ids.device)

        def gather(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(x.index_select(-2, kept) for x in inputs)

        def scatter(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return output.new_zeros(*output.shape[:-2], ids.numel(), output.shape[-1]).index_copy(-2, kept, output)

        for mlp in (child for name, child in self._block.named_children() if name in _MLP_NAMES):
            self._hooks += [mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter)]

    def read_all(self) -> None:
        """Undoes `read_only`."""
        while self._hooks:
            self._hooks.pop().remove()

    def is_sparing(self, block: nn.Module) -> bool:
        """Whether this block skips some tokens in the pass at hand."""
        return block is self._block and bool(self._hooks)
