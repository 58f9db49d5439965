"""Recognises a norm or an MLP by what it computes.

A copy of the module is given small made-up weights, and must then equal the formula to the bit. So no family is named
here, and the model's weights need not be loaded.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH = 61  # a prime, so that a norm over groups of channels cannot pass


def is_rms_norm(module: Any) -> bool:
    """Returns whether it computes weight * x / sqrt(mean(x^2) + epsilon), rounding to x's type before the weight."""
    if module._modules or list(module._parameters) != ["weight"] or not hasattr(module, "variance_epsilon"):
        return False
    x = _probe_input().bfloat16()
    weight = _random(_WIDTH).bfloat16()
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + module.variance_epsilon)
    return _computes(module, {"_parameters": {"weight": weight}}, x, expected=weight * (x * scale).to(x.dtype))


def is_offset_rms_norm(module: Any) -> bool:
    """Returns whether it computes (1 + weight) * x / sqrt(mean(x^2) + epsilon) in fp32, as Gemma's norm does."""
    if module._modules or list(module._parameters) != ["weight"] or not isinstance(getattr(module, "eps", None), float):
        return False
    x = _probe_input()
    weight = _random(_WIDTH)
    normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + module.eps)
    return _computes(module, {"_parameters": {"weight": weight}}, x, expected=normed * (1 + weight))


def is_silu_mlp(module: nn.Module) -> bool:
    """Returns whether the module computes down_proj(silu(gate_proj(x)) * up_proj(x))."""
    return is_gated_mlp(module, F.silu)


def is_gated_mlp(module: nn.Module, activation: Callable[[Tensor], Tensor]) -> bool:
    """Returns whether the module computes down_proj(activation(gate_proj(x)) * up_proj(x))."""
    names = ("gate_proj", "up_proj", "down_proj")
    if module._parameters or not module._modules.keys() >= set(names):
        return False
    gate, up, down = (partial(torch.matmul, other=weight) for weight in _random(3, _WIDTH, _WIDTH))
    children = module._modules | dict(zip(names, (gate, up, down), strict=True))
    x = _probe_input()
    return _computes(module, {"_modules": children}, x, expected=down(activation(gate(x)) * up(x)))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu")


def _probe_input() -> Tensor:
    """Returns rows that range from tiny to large, so that an epsilon or a clamp shows."""
    return _random(8, _WIDTH) * torch.logspace(-4, 3, 8, device="cpu")[:, None]


@torch.no_grad()
def _computes(module: nn.Module, parts: dict[str, Any], x: Tensor, expected: Tensor) -> bool:
    """Returns whether a copy of the module with these parts turns x into `expected`, and takes no other input."""
    forward = type(module).forward
    if len(inspect.signature(forward).parameters) != 2:
        return False
    trial = object.__new__(type(module))
    vars(trial).update(vars(module) | parts | {"training": True})  # in training mode, any dropout shows
    has_dropout = any(isinstance(child, nn.Dropout) and child.p for child in module.children())
    try:
        with torch.random.fork_rng(devices=[]):
            return not has_dropout and torch.equal(forward(trial, x), expected)
    except Exception:  # it is some other layer, which these parts do not fit
        return False
