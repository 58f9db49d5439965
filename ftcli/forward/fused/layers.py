"""Fused layers: the same LoRA, RMS norm, RoPE and gated MLP, with fewer tensors made and kept."""

from collections.abc import Callable, Container
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftcli.forward.fused import lora as fused_lora
from ftcli.forward.fused import rope
from ftcli.forward.fused.products import in_type
from ftcli.forward.fused.recognition import is_rms_norm, is_silu_mlp
from ftcli.forward.fused.token_rows import keep_rows_on_device


def fuse_layers(
    model: nn.Module, run: Callable[[], object] = lambda: None, spared: Container[nn.Module] = ()
) -> Callable[[], None]:
    """Gives every layer that has a fused form that forward pass. Returns what undoes it.

    `run` is a forward pass, which shows the adapters that are given the same input. `spared` stay as they are.
    """
    modules = [module for module in model.modules() if module not in spared]
    forwards = {module: _fused_forward(module) for module in modules}
    changed = {module: forward for module, forward in forwards.items() if forward}
    fused_lora.group_by_input([module for module in changed if fused_lora.suits(module)], run)
    for module, forward in changed.items():
        module.forward = MethodType(forward, module)
    hooks = rope.hook_rotary_embeddings(modules, rope.in_four_operations)
    undo_rows = keep_rows_on_device(modules)

    def undo() -> None:
        undo_rows()
        for hook in hooks:
            hook.remove()
        for module in changed:
            del module.forward

    return undo


def _fused_forward(module: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """Returns the fused forward pass for this module, or None if there is none or its forward pass is replaced."""
    if "forward" in vars(module):
        return None
    if fused_lora.suits(module):
        return fused_lora.forward
    if is_rms_norm(module):
        return _norm
    return _mlp if is_silu_mlp(module) else None


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    result: Tensor = _Norm.apply(hidden, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    return result


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    gated = _Gate.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden))  # type: ignore[no-untyped-call]
    result: Tensor = mlp.down_proj(gated)
    return result


def _times(fresh: Tensor, factor: Tensor) -> Tensor:
    """Multiplies in place, unless it is being compiled: torch 2.11 would then lose the result's gradient."""
    return fresh * factor if torch.compiler.is_compiling() or fresh.dtype != factor.dtype else fresh.mul_(factor)


class _Norm(torch.autograd.Function):
    """Computes y = w n in fp32, with n = r x and r = 1 / rms(x). So dx = r (g - n mean(g n)), where g = w dy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        r = torch.full_like(length, epsilon).addcmul(length, length, value=1 / x.shape[-1]).rsqrt()
        context.save_for_backward(x, weight, r)
        return _times(in_type(x * r, x.dtype), weight)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, r = context.saved_tensors
        n = x * r
        g = in_type(dy, torch.float32) * weight
        d_weight = (dy * n).sum_to_size(weight.shape) if context.needs_input_grad[1] else None
        dx = g.addcmul_(n, (g * n).sum(-1, keepdim=True), value=-1 / x.shape[-1]).mul_(r)
        return dx, d_weight, None


class _Gate(torch.autograd.Function):
    """Computes silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return _times(F.silu(gate), up)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)
