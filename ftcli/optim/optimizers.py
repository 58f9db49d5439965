"""Builds the recipe's optimizer over a model's trainable parameters."""

from collections import defaultdict
from collections.abc import Container
from functools import partial
from typing import Any, assert_never

import torch
from torch import Tensor, nn

from ftcli.forward.scorer import Scorer
from ftcli.model.precision import has_bf16
from ftcli.model.structure import head_of, shape_of
from ftcli.model.weight_roles import hidden_matrices
from ftcli.optim.adafactor import Adafactor
from ftcli.optim.muon import Muon
from ftcli.recipe import optimizers as recipe

_MOMENT_BLOCK = 256  # the elements that share a scale in bitsandbytes' 8-bit moments


def parameter_groups(
    model: Any, decay: float, lora_plus: float, whole: Container[Tensor] = (), head_rate: float | None = None
) -> list[dict[str, Any]]:
    """Returns the trainable parameters in an optimizer's groups. Matrices get weight decay; norms and biases do not.

    A group's `rate` multiplies the learning rate: it is `lora_plus` for LoRA's B matrices, and `head_rate` for the
    output layer. The parameters in `whole` get groups that are marked for TwoStage's two stages.
    """
    head = set(head_of(model).parameters()) if head_rate else set()
    groups: dict[tuple[bool, bool, bool, float], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exempt = len(shape_of(parameter)) < 2 or name.endswith("bias") or "norm" in name
            rate = head_rate if head_rate and parameter in head else 1
            if ".lora_B." in name:
                rate = lora_plus
            groups[exempt, parameter in whole, parameter in head, rate].append(parameter)
    return [
        {
            "params": parameters,
            "weight_decay": 0.0 if exempt else decay,
            "whole": is_whole,
            "head": is_head,
            "rate": rate,
        }
        for (exempt, is_whole, is_head, rate), parameters in groups.items()
    ]


def set_head_rate(optimizer: torch.optim.Optimizer, head_rate: float) -> None:
    """Changes the `head_rate` that the optimizer's groups were made with."""
    for group in optimizer.param_groups:
        if group["head"]:
            group["rate"] = head_rate


def build_optimizer(options: recipe.Optimizer, scorer: Scorer, lora_plus: float = 1) -> torch.optim.Optimizer:
    """Returns the optimizer that `options` name. Its learning rate is left to the engine to set before every step."""
    model = scorer.model
    head_rate = None
    if options.head_learning_rate and isinstance(options.learning_rate, float):
        head_rate = options.head_learning_rate / options.learning_rate
    groups = partial(parameter_groups, model, options.weight_decay, lora_plus, head_rate=head_rate)
    match options:
        case recipe.AdamW() if options.compact is not True:
            return torch.optim.AdamW(groups(), **_adamw(options, scorer))
        case recipe.AdamW() | recipe.AdamW8bit():
            return _adamw_8bit(options, model, groups())
        case recipe.Adafactor():
            return Adafactor(groups(set(model.parameters())))
        case recipe.Sgd():
            return torch.optim.SGD(groups(), lr=0.0, momentum=options.momentum)
        case recipe.Muon() | recipe.MuonClip():
            matrices = hidden_matrices(model)
            uses_bf16 = scorer.compute_dtype == torch.bfloat16 and has_bf16(scorer.device)
            dtype = torch.bfloat16 if uses_bf16 else torch.float32
            return Muon(groups(matrices), options, matrices, dtype, **_adamw(options, scorer))
        case _:
            assert_never(options)


def _adamw(options: recipe.AdamW | recipe.Orthogonal, scorer: Scorer) -> dict[str, Any]:
    """Returns AdamW's arguments. Unless it is fused, a step on CUDA makes a temporary as large as all the weights."""
    return {"lr": 0.0, "betas": options.betas, "eps": options.epsilon, "fused": scorer.device.type != "mps"}


def needs_32_bits(embedding_width: int, options: recipe.Optimizer) -> bool:
    """Returns whether 8-bit AdamW keeps the moments of an embedding of this width in 32 bits.

    In 8 bits, a rare token's second moment would round to zero beside a common token's. Under `compact` it takes
    8 bits if its rows are whole blocks, since two tokens then never share a scale.
    """
    return options.compact is not True or embedding_width % _MOMENT_BLOCK != 0


def _adamw_8bit(
    options: recipe.AdamW | recipe.AdamW8bit, model: Any, groups: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    """Returns bitsandbytes' 8-bit AdamW, with 32-bit state for the embeddings that need it."""
    from bitsandbytes.optim import AdamW8bit

    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    embeddings = {weight for weight in tables if needs_32_bits(weight.shape[1], options)}

    class AdamW8bitExceptEmbeddings(AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_index: int, index: int, group: dict[str, Any]) -> Any:
            bits = 32 if group["params"][index] in embeddings else 8
            return super().get_config(group_index, index, group) | {"optim_bits": bits}

    return AdamW8bitExceptEmbeddings(groups, lr=0.0, betas=options.betas, eps=options.epsilon)
