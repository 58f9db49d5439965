"""Finding the routed experts of a mixture of experts, which transformers stacks as tensors [experts, rows, columns]."""

from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from ftcli.model.loading import expert_count, text_modules
from ftcli.model.weight_roles import shape_of


def unwrapped(module: Any) -> Any:
    """The module inside any adapters on its stacked weights."""
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it is transformers' common module of experts, called with hidden states, choices and their weights."""
    return all(flag in vars(unwrapped(module)) for flag in ("has_gate", "has_bias", "is_transposed"))


def expert_weights(model: Any) -> dict[str, Tensor]:
    """The stacked weights of the routed experts, by name."""
    if not (experts := expert_count(model.config)):
        return {}
    return {
        f"{name}.{leaf}": weight
        for name, module in text_modules(model).items()
        for leaf, weight in module.named_parameters(recurse=False)
        if len(shape := shape_of(weight)) == 3 and shape[0] >= experts and not isinstance(module, nn.Conv1d)
        if "expert" in f"{name} {type(module).__name__}".lower()
    }
