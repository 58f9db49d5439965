"""Lets an optimizer that must see a tensor whole run on engines that shard it.

`step` is elementwise, so it is right on any shard, even on ZeRO's flat ones, which cut across matrices. It decays the
weights and leaves a direction. `finish` then reads each direction whole, and adds the update through the engine.
"""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor

WEIGHT = "weight"
DIRECTION = "direction"


class Peers(Protocol):
    """The ranks, as far as an optimizer needs them to share its work."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any) -> list[Any]: ...

    def broadcast(self, tensor: Tensor | None, source: int) -> Tensor: ...


class Store(Protocol):
    """An engine, as an optimizer sees it. Tensors are whole, and every rank must make the same calls."""

    @property
    def ranks(self) -> Peers: ...

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor: ...

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None: ...

    def add(self, parameter: Tensor, change: Tensor) -> None: ...


class TwoStage(torch.optim.AdamW):
    """The base of optimizers that need whole tensors. Groups marked `whole` take two stages; the rest get AdamW."""

    def __init__(self, groups: list[dict[str, Any]], **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self.group_of: dict[Tensor, dict[str, Any]] = {}  # for each two-stage parameter
        for group in self.param_groups:
            if group["whole"]:
                self.group_of |= dict.fromkeys(group["params"], group)
        self.unsharded: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)  # state that every rank holds whole

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Runs the first stage: decays each two-stage shard and stores its direction, and applies AdamW to the rest."""
        groups = self.param_groups
        for group in groups:
            if not group["whole"]:
                continue
            for shard in group["params"]:
                if group["weight_decay"]:
                    shard.mul_(1 - group["lr"] * group["weight_decay"])
                state = self.state[shard]
                direction = self.direction(shard.grad, state)
                if shard in self.group_of:  # the gradient's own memory holds it until `finish`
                    state[DIRECTION] = direction
                elif DIRECTION in state:  # ZeRO reuses that memory, and keeps views of this
                    state[DIRECTION].copy_(direction)
                else:
                    state[DIRECTION] = direction.clone()
        self.param_groups = [group for group in groups if not group["whole"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    @torch.no_grad()
    def finish(self, store: Store, learning_rate: float) -> None:
        """Runs the second stage: applies the updates to the whole weights, and frees the directions."""
        self.update(store, learning_rate)
        for parameter in self.group_of:
            self.state.get(parameter, {}).pop(DIRECTION, None)

    def direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Returns a shard's direction of descent, computed elementwise. It may overwrite the gradient."""
        return gradient

    def update(self, store: Store, learning_rate: float) -> None:
        """Reads each direction whole from the store, and adds the resulting update to the weight."""
        raise NotImplementedError
