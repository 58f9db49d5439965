"""Has a model compute with its weights as a served format rounds them, for `trainer.quantize_for`.

    a weight that trains     W            holds Q(W)
    a weight under LoRA      W + B A      holds Q(W + B A) - B A, so that the layer as a whole computes Q(W + B A)

The forward pass is the usual one, and the gradient goes straight through Q. The unrounded values are kept aside, and
are rounded again after each update.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ftcli.model.adapter import layers_by_weight
from ftcli.model.grids import Grid, grids_of
from ftcli.model.precision import tf32
from ftcli.recipe.trainers import ServedFormat


class RoundedWeights:
    """Keeps the weights of a model that trains rounded, and their unrounded values beside them."""

    def __init__(self, model: Any, served: ServedFormat) -> None:
        self._grids = grids_of(model, served)
        adapted = layers_by_weight(model)
        self._layers = {weight: adapted[weight] for weight in adapted if weight in self._grids}
        self._unrounded = {weight: weight.data for weight in self._grids if weight.requires_grad or weight in adapted}
        # For each parameter that trains, the weight that depends on it.
        self._dependents = {weight: weight for weight in self._unrounded}
        for weight, layer in self._layers.items():
            self._dependents |= dict.fromkeys([*layer.lora_A.parameters(), *layer.lora_B.parameters()], weight)
        for weight, grid in self._grids.items():
            weight.data = _to_hold(weight, weight.data, grid, self._layers.get(weight)).to(weight.dtype)

    def unrounded(self, parameter: Tensor) -> Tensor:
        """Returns the tensor that has a parameter's values as the optimizer sees them."""
        return self._unrounded.get(parameter, parameter)

    def renew(self, changed: Iterable[Tensor]) -> None:
        """Rounds again the weights that depend on these parameters. They stay where a CUDA graph expects them."""
        for weight in {self._dependents[parameter] for parameter in changed if parameter in self._dependents}:
            weight.data.copy_(_to_hold(weight, self._unrounded[weight], self._grids[weight], self._layers.get(weight)))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Gives the weights their unrounded values while the optimizer changes them, and then rounds them again."""
        rounded = {weight: weight.data for weight in self._unrounded}
        try:
            for weight, values in self._unrounded.items():
                weight.data = values
            yield
        finally:
            for weight, values in rounded.items():
                weight.data = values
        self.renew(self._unrounded)


def round_once(model: Any, served: ServedFormat, frozen_in: torch.dtype, keep: Callable[[Tensor], Tensor]) -> None:
    """Rounds a model that will not train, in place, as training did. `keep` returns what to hold of an fp32 weight.

    `frozen_in` is the type in which training held the weights that did not train.
    """
    layers = layers_by_weight(model)
    for weight, grid in grids_of(model, served).items():
        values = weight.data if weight.requires_grad else weight.data.to(frozen_in)
        weight.data = keep(_to_hold(weight, values, grid, layers.get(weight)))


@torch.no_grad()
def _to_hold(weight: Tensor, unrounded: Tensor, grid: Grid, layer: Any | None) -> Tensor:
    """Returns what a weight must hold, in fp32. `layer` is the LoRA layer that adapts it, if there is any."""
    if layer is None:
        return grid.rounded(unrounded)
    held = weight.data
    weight.data = unrounded.to(torch.float32, copy=True)  # peft gives experts' updates the type of their weight
    try:
        with tf32(False):
            update = layer.get_delta_weight("default")
        return grid.rounded(weight.data.add_(update)).sub_(update)
    finally:
        weight.data = held
