"""Compares an attention kernel's result and gradients with masked attention's, on larger trees than the probe's."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.packing import unscored_tree
from ftcli.forward.attention.cudnn import SHORTEST_COPIED
from ftcli.forward.attention.dispatch import tree_attention, window_marker
from ftcli.forward.attention.plan import AttentionKind, AttentionPlan
from ftcli.forward.attention.window import Window
from ftcli.forward.tolerances import TOLERANCES, relative_error

# This tree is large enough to have empty, partial and full blocks, and padding.
_FORKED = [[1] * 300 + [2] * 150, [1] * 300 + [3] * 7, [1] * 40 + [4] * 200, [5] * 90]
_LONG_ROWS = [[1] * 20 + [2] * (SHORTEST_COPIED - 20), [1] * 20 + [3] * (SHORTEST_COPIED - 90)]
_TREES = {"cudnn": ([[1] * 300], [[1] * 256, [2] * 256], _LONG_ROWS)}
_SHORT_WINDOW = Window(100)


def kernel_fault(kernel: str, kinds: set[AttentionKind], device: torch.device) -> str:
    """Says in words how the kernel differs, for any kind of layer that it takes. Returns nothing if it does not."""
    for kind in _with_short_windows(kinds, kernel):
        for rows in _TREES.get(kernel, [_FORKED]):
            plan = _plan(rows, kernel)
            if plan.kernel_for(kind, device) != kernel:
                continue
            found = _attend_to_noise(kind, plan, device)
            expected = _attend_to_noise(kind, _plan(rows, "masked"), device)
            for name, ours, masked in zip(("result", "gradient", "gradient", "gradient"), found, expected, strict=True):
                error = relative_error(ours, masked)
                if not error <= TOLERANCES[kind.dtype].tensors:
                    return f"its {name} differs by {error:.1e}"
    return ""


def _with_short_windows(kinds: set[AttentionKind], kernel: str) -> Iterator[AttentionKind]:
    """Adds a window that the tree outgrows, for a model that has windows. FlexAttention would compile again for it."""
    for kind in kinds:
        yield kind
        if kind.window and kernel != "flex":
            yield kind._replace(window=_SHORT_WINDOW)


def _plan(rows: list[list[int]], kernel: str) -> AttentionPlan:
    batch = unscored_tree(map(np.array, rows))
    assert batch.positions is not None and batch.ends is not None
    return AttentionPlan(batch.positions, batch.ends, frozenset({kernel}))


@torch.enable_grad()
def _attend_to_noise(kind: AttentionKind, plan: AttentionPlan, device: torch.device) -> list[Tensor]:
    """Returns attention's result and its three gradients on random tensors, so no backward pass reaches the model."""
    rng = torch.Generator().manual_seed(0)
    drawn = [torch.randn(1, heads, plan.size, width, generator=rng) for heads, width in kind.shapes]
    drawn[0] *= drawn[0].shape[-1] ** -0.5 / kind.scale  # larger logits than usual would magnify the rounding
    query, key, value = inputs = [tensor.to(device, kind.dtype).requires_grad_() for tensor in drawn]
    sinks = 4 + torch.randn(query.shape[1], generator=rng).to(device) if kind.has_sinks else None
    mask = window_marker(kind.window)
    result, _ = tree_attention(
        nn.Module(), query, key, value, mask, scaling=kind.scale, softcap=kind.cap, s_aux=sinks, ftcli_tree=plan
    )
    return [result, *torch.autograd.grad(result, inputs, torch.randn(result.shape, generator=rng).to(result))]
