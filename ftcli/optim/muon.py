"""Muon: a hidden matrix moves along its momentum, orthogonalised. Every other weight gets AdamW.

    M = momentum M + (1 - momentum) G
    W = (1 - rate decay) W - rate 0.2 sqrt(max(rows, columns)) NewtonSchulz(M)

The factor gives the update about the size of AdamW's in a long run (Kimi K2). A fused weight is
orthogonalised as the matrices that it holds, so a model trains alike however it stores them.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ftcli.forward.transfer import on_device
from ftcli.model.structure import shape_of
from ftcli.model.weight_roles import Outputs
from ftcli.optim.two_stage import DIRECTION, Store, TwoStage
from ftcli.recipe.optimizers import Orthogonal

STACK = 1 << 22  # elements that one rank orthogonalises at once, unless a single weight has more


def newton_schulz(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Returns each matrix orthogonalised: with its singular values taken to about 1. Zero stays zero.

    The iteration runs in `dtype`, and the result has the input's type.
    """
    tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if tall else matrices  # so that the Gram matrix is the smaller of the two
    norms = torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    x = (wide / norms).to(dtype).reshape(-1, *wide.shape[-2:])
    for _ in range(steps):
        # X = a X + (b G + c G G) X, where G = X X^T
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    result: Tensor = x.view(wide.shape).to(matrices.dtype)
    return result.mT if tall else result


class Muon(TwoStage):
    """Updates the hidden matrices by Muon, and the rest by AdamW. Orthogonalising needs each matrix whole."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        options: Orthogonal,
        matrices: dict[Tensor, Outputs],
        dtype: torch.dtype,
        **adamw: Any,
    ) -> None:
        super().__init__(groups, **adamw)
        self.options = options
        self.dtype = dtype
        # Weights of one shape and layout are stacked, and orthogonalised together.
        self.alike: dict[tuple[torch.Size, Outputs], list[Tensor]] = defaultdict(list)
        for weight, outputs in matrices.items():
            self.alike[shape_of(weight), outputs].append(weight)

    def direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Updates the momentum, and returns it, or with Nesterov the gradient moved towards it."""
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(gradient)
        momentum = state["momentum"].lerp_(gradient, 1 - self.options.momentum)
        if self.options.nesterov:
            return gradient.lerp_(momentum, self.options.momentum)
        return momentum

    def update(self, store: Store, learning_rate: float) -> None:
        for (shape, outputs), weights in self.alike.items():
            count = store.ranks.size * max(1, STACK // shape.numel())
            for first in range(0, len(weights), count):
                self._update_stack(store, weights[first : first + count], outputs, learning_rate)

    def _update_stack(self, store: Store, weights: list[Tensor], outputs: Outputs, learning_rate: float) -> None:
        """Updates weights of one shape. Each is orthogonalised by one rank, which sends the result to the others."""
        ranks = store.ranks
        # Every rank reads every direction, since a read may be a collective, and keeps only its share.
        directions = (store.read(weight, DIRECTION) for weight in weights)
        local = [direction for index, direction in enumerate(directions) if index % ranks.size == ranks.rank]
        updates = self._orthogonalised(torch.stack(local), outputs) if local else None
        for rank in range(min(ranks.size, len(weights))):
            for weight, update in zip(weights[rank :: ranks.size], ranks.broadcast(updates, rank), strict=True):
                store.add(weight, update * (-learning_rate * self.group_of[weight]["rate"]))

    def _orthogonalised(self, stack: Tensor, outputs: Outputs) -> Tensor:
        """Returns the stacked matrices orthogonalised and scaled. A fused weight's matrices are taken separately."""
        if not outputs.pieces:
            scale = 0.2 * math.sqrt(max(stack.shape[-2:]))
            return newton_schulz(stack, self.options.newton_schulz_steps, self.dtype).mul_(scale)
        for indices in outputs.indices():
            rows = on_device(indices, stack.device)
            piece = self._orthogonalised(stack.index_select(outputs.axis, rows), Outputs())
            stack.index_copy_(outputs.axis, rows, piece)
        return stack
