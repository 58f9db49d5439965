"""The same LoRA, RMS norm and gated MLP, with fewer tensors made and fewer kept for the backward pass.

A module is given one of these forward passes only if its own is the very code that it stands in for.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def fuse_layers(model: nn.Module) -> Callable[[], None]:
    """Returns what undoes it."""
    changed = {module: forward for module in model.modules() if (forward := _stand_in(module))}
    for module, forward in changed.items():
        module.forward = MethodType(forward, module)

    def undo() -> None:
        for module in changed:
            del module.forward

    return undo


def is_rms_norm(module: nn.Module) -> bool:
    return _code(type(module)) == _code(LlamaRMSNorm)


def is_silu_mlp(module: nn.Module) -> bool:
    return _code(type(module)) == _code(LlamaMLP) and type(module.act_fn) in (SiLUActivation, nn.SiLU)


def _stand_in(module: Any) -> Callable[[Any, Tensor], Tensor] | None:
    if "forward" in vars(module):
        return None
    if isinstance(module, LoraLayer) and type(module).__name__.startswith("Linear") and not module.lora_variant:
        second = module.lora_B["default"]  # under ZeRO-3, its weight is there only while it is called
        return _lora if second.bias is None and not hasattr(second.weight, "ds_id") else None
    return _norm if is_rms_norm(module) else _mlp if is_silu_mlp(module) else None


def _code(kind: type[nn.Module]) -> tuple[Any, ...]:
    """transformers copies Llama's classes into other families' files."""
    code = getattr(kind.forward, "__code__", None)
    return (code.co_code, code.co_names, code.co_consts) if code else ()


def _lora(layer: Any, inputs: Tensor) -> Tensor:
    """The second product, the scale and the sum are one operation, and a half-precision input is never cast up."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    result: Tensor = layer.base_layer(rows)
    if scale := layer.scaling["default"]:
        low = layer.lora_A["default"](layer.lora_dropout["default"](rows))
        add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else torch.addmm  # another may return a view
        result = add(result, low.to(result.dtype), layer.lora_B["default"].weight.to(result.dtype).T, alpha=scale)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    result: Tensor = _Norm.apply(hidden, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    return result


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    gated = _Gate.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden))  # type: ignore[no-untyped-call]
    result: Tensor = mlp.down_proj(gated)
    return result


class _Norm(torch.autograd.Function):
    """y = w n, with n = r x and r = 1 / rms(x). So dx = r (g - n mean(g n)), where g = w dy. It works in fp32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        context.save_for_backward(x, weight, r := torch.rsqrt(length.square() / x.shape[-1] + epsilon))
        normed: Tensor = (x * r).to(x.dtype)
        return normed.mul_(weight) if weight.dtype == x.dtype else normed * weight

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, r = context.saved_tensors
        n, g = x * r, dy.float() * weight
        d_weight = (dy * n).sum_to_size(weight.shape) if context.needs_input_grad[1] else None
        return g.addcmul_(n, (g * n).mean(-1, keepdim=True), value=-1).mul_(r), d_weight, None


class _Gate(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)
