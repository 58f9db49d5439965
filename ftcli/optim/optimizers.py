"""The recipe's optimizer over a module's trainable parameters."""

from typing import Any, assert_never

import torch
from torch import nn

from ftcli.recipe.schema import AdamW, Sgd


def parameter_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Matrices decay; norms and biases do not. ZeRO-3 empties a parameter and keeps its shape in `ds_shape`."""
    trained = {p: len(getattr(p, "ds_shape", p.shape)) for p in module.parameters() if p.requires_grad}
    groups: list[dict[str, Any]] = [
        {"params": [p for p, dimensions in trained.items() if dimensions >= 2], "weight_decay": weight_decay},
        {"params": [p for p, dimensions in trained.items() if dimensions < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def build_optimizer(options: AdamW | Sgd, module: nn.Module) -> torch.optim.Optimizer:
    """The loop sets the learning rate before every step."""
    groups = parameter_groups(module, options.weight_decay)
    match options:
        case AdamW():
            return torch.optim.AdamW(groups, lr=0.0, betas=options.betas, eps=options.epsilon)
        case Sgd():
            return torch.optim.SGD(groups, lr=0.0, momentum=options.momentum)
        case _:
            assert_never(options)
