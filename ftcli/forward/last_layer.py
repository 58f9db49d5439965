"""Spares the last layer's MLP the tokens whose output nothing reads, such as a prompt's."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftcli.data.packing import Indices
from ftcli.forward.transfer import on_device
from ftcli.model.loading import expert_count, text_modules
from ftcli.model.weight_roles import blocks

_MLP_NAMES = ("mlp", "feed_forward")


class LastLayer:
    """Hooks that give the MLP only the rows that are read. Its output for the others is zero."""

    def __init__(self, model: Any) -> None:
        text = set(text_modules(model).values())
        layers = [block for block in blocks(model) if block in text]
        self.block = layers[-1] if layers and not expert_count(model.config) else None  # routers count every token
        self.rows: Tensor | None = None  # it stays until the next pass, since a checkpointed layer runs again
        self._tokens = 0
        self._hooks: list[RemovableHandle] = []

    def attach(self) -> None:
        """Puts the hooks on, if the layer has an MLP."""
        self.detach()
        for name, mlp in self.block.named_children() if self.block is not None else ():
            if name in _MLP_NAMES:
                self._hooks += [mlp.register_forward_pre_hook(self._gather), mlp.register_forward_hook(self._scatter)]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.rows = None

    def read_only(self, rows: Indices, ids: Tensor, most: float) -> None:
        """For the tree with these input ids, unless the rows are more than the share `most` of it."""
        distinct = np.unique(rows)
        self._tokens = ids.numel()
        if self._hooks and 0 < len(distinct) <= most * self._tokens:
            self.rows = on_device(distinct, ids.device)

    def _gather(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return None if self.rows is None else tuple(x.index_select(-2, self.rows) for x in inputs)

    def _scatter(self, _: nn.Module, __: object, output: Tensor) -> Tensor | None:
        if self.rows is None:
            return None
        return output.new_zeros(*output.shape[:-2], self._tokens, output.shape[-1]).index_copy(-2, self.rows, output)
