"""Computes LoRA on stacked experts as low-rank products over the tokens that each expert was given.

peft adds B A to every expert's weight in each pass, and keeps that full-size copy for the backward pass. Here the
tokens are sorted by expert, and x W + scale (x A) B is three grouped matrix products.

A module is recognised by what it computes: a copy with small made-up weights must equal the formula here.
"""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from ftcli.model.structure import has_stacked_experts

_ALIGNED = 8  # a grouped product wants rows of a multiple of 16 bytes
Factors = tuple[Tensor, Tensor, float]  # an update to a weight is scale * left @ right, for each expert


def expert_adapters(model: nn.Module) -> list[ParamWrapper]:
    """Returns the outermost of peft's wrappers for each module of experts with LoRA. peft nests one per weight."""
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    inner = {wrapper.base_layer for wrapper in wrappers}
    return [wrapper for wrapper in wrappers if wrapper not in inner]


def is_low_rank_capable(wrapper: ParamWrapper) -> bool:
    """Returns whether the wrapper's experts compute what `routed` does, so that it can replace their forward pass."""
    experts: Any = wrapper.get_base_layer()
    if not has_stacked_experts(experts):
        return False
    rng = torch.Generator().manual_seed(0)
    trial = object.__new__(type(experts))  # a shallow copy, with small weights in place of the real ones
    vars(trial).update(vars(experts) | {"_parameters": dict(_small_weights(experts, rng))})
    hidden = torch.randn(6, _ALIGNED, generator=rng, device="cpu")
    weights, choices = torch.rand(6, experts.num_experts, generator=rng, device="cpu").topk(2)
    try:
        with torch.no_grad(), torch.device("cpu"):
            expected = type(experts).forward(trial, hidden, choices, weights)
            return torch.allclose(routed(trial, {}, hidden, choices, weights), expected, rtol=1e-4, atol=1e-4)
    except Exception:  # it has parts that these weights do not fit
        return False


def _small_weights(experts: Any, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    for name in experts._parameters:
        outputs = 2 * _ALIGNED if name.startswith("gate_up") else _ALIGNED
        if name.endswith("bias"):
            shape = [outputs]
        elif experts.is_transposed:
            shape = [_ALIGNED, outputs]
        else:
            shape = [outputs, _ALIGNED]
        yield name, torch.randn(experts.num_experts, *shape, generator=rng, device="cpu")


def use_low_rank_products(model: nn.Module) -> None:
    """Replaces peft's forward pass with `routed` in every adapter on experts that can take it."""
    for wrapper in filter(is_low_rank_capable, expert_adapters(model)):
        wrapper.forward = MethodType(_forward, wrapper)  # type: ignore[method-assign]


def _forward(wrapper: Any, *inputs: Tensor, **named: Tensor) -> Tensor:
    updates = {}
    while isinstance(wrapper, ParamWrapper):
        updates[wrapper.parameter_name] = wrapper.get_delta_factors("default")
        wrapper = wrapper.base_layer
    return routed(wrapper, updates, *inputs, *named.values())


def routed(experts: Any, updates: dict[str, Factors], hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Returns the weighted sum of the outputs of each token's chosen experts, with LoRA's `updates` applied.

    `hidden` is [tokens, width], and `choices` and `weights` are [tokens, chosen].
    """
    # A row is one token for one of its experts. Sorted by expert, the rows of expert i end at ends[i].
    expert_of_row, order = choices.flatten().sort()
    every_expert = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_of_row, every_expert.to(expert_of_row.dtype), right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        result = _grouped(rows, weight if experts.is_transposed else weight.mT, ends)
        if name in updates and updates[name][2]:  # the scale is 0 while the adapter is switched off
            left, right, scale = updates[name]
            first, second = (left, right) if experts.is_transposed else (right.mT, left.mT)
            spare = -first.shape[-1] % _ALIGNED  # zeros that pad LoRA's rank
            low = _grouped(rows, F.pad(first, (0, spare)).contiguous(), ends)
            result = result + _grouped(low * scale, F.pad(second, (0, 0, 0, spare)).contiguous(), ends)
        if experts.has_bias:
            result = result + getattr(experts, f"{name}_bias")[expert_of_row]
        return result

    rows = hidden[order // choices.shape[1]]  # [tokens * chosen, width], expert after expert
    if experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", rows))
    else:
        inner = experts.act_fn(project("up_proj", rows))
    outputs = project("down_proj", inner)[order.argsort()].view(*choices.shape, -1)
    return (outputs * weights[..., None]).sum(1).to(hidden.dtype)


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix: by torch's grouped product, or in a loop on a device without it."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows.contiguous(), matrices, ends)
