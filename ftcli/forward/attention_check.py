"""FlexAttention or the cascade against masked attention, in value and gradients, for each kind of layer.

The tensors are random, so no backward pass goes through the model or its engine. The tree is large enough to have
empty, partial and full blocks, and padding.
"""

import torch
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import tree_batch
from ftcli.errors import first_line
from ftcli.forward.attention.dispatch import Kind, Tree, tree_attention, window_marker

_BRANCHES = [[(1, 300), (2, 150)], [(1, 300), (3, 7)], [(1, 40), (4, 200)], [(5, 90)]]  # runs of a token
_MOST_KINDS = 4


def attention_fault(kinds: set[Kind], device: torch.device, flex: bool) -> str:
    """What is wrong with FlexAttention, or else with the cascade, if anything."""
    if flex and len(kinds) > _MOST_KINDS:
        return f"its layers would need {len(kinds)} kernels"
    for kind in kinds if flex else (kind for kind in kinds if not (kind.cap or kind.has_sinks)):
        try:
            found = _results(kind, device, flex, cascade=not flex)
            pairs = list(zip(found, _results(kind, device, flex=False, cascade=False), strict=True))
        except Exception as error:  # a kernel may fail in any way
            return f"it fails ({first_line(error)[:80]})"
        tolerance = max(1e-4, 4 * torch.finfo(kind.dtype).eps)
        for name, (ours, expected) in zip(("result", *["gradient"] * 3), pairs, strict=True):
            if not (error_size := float((ours - expected).norm() / expected.norm())) <= tolerance:
                return f"its {name} differs by {error_size:.1e}"
    return ""


@torch.enable_grad()
def _results(kind: Kind, device: torch.device, flex: bool, cascade: bool) -> list[Tensor]:
    rows = [[token for token, count in runs for _ in range(count)] for runs in _BRANCHES]
    batch = tree_batch([Example("", (TokenSequence.of(row, [0.0] * len(row)),)) for row in rows])
    assert batch.positions is not None and batch.ends is not None
    rng = torch.Generator().manual_seed(0)
    tree = Tree(batch.positions, batch.ends, flex=flex, cascade=cascade)
    drawn = [torch.randn(1, heads, len(batch.ends), width, generator=rng) for heads, width in kind.shapes]
    if kind.scale:  # logits of the usual size: larger ones would magnify the rounding
        drawn[0] *= drawn[0].shape[-1] ** -0.5 / kind.scale
    query, key, value = inputs = [tensor.to(device, kind.dtype).requires_grad_() for tensor in drawn]
    sinks = 4 + torch.randn(query.shape[1], generator=rng).to(device) if kind.has_sinks else None
    options = window_marker(kind.window), kind.scale, 0.0, kind.cap
    result, _ = tree_attention(nn.Module(), query, key, value, *options, s_aux=sinks, ftcli_tree=tree)
    gradients = torch.autograd.grad(result, inputs, torch.randn(result.shape, generator=rng).to(result))
    return [tensor.detach().float() for tensor in (result, *gradients)]
