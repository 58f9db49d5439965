"""What the checks compare against: transformers' own model, in fp32, with plain attention, on one row at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ftcli.data.example import Example
from ftcli.forward.tolerances import TOLERANCES
from ftcli.model.precision import DTYPES
from ftcli.recipe.trainers import Precision


def tolerance(precision: Precision) -> float:
    """Returns the relative error that a gradient may have. A loss averages the rounding, and may have a tenth of it."""
    return TOLERANCES[DTYPES[precision]].against_fp32


def stock_model(spec: dict[str, Any], device: torch.device | str = "cpu") -> Any:
    """Loads the model that `spec` names, as a recipe would name it, in fp32 and with plain attention."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": spec["trust_remote_code"]}
    model: Any = AutoModelForCausalLM.from_pretrained(spec["name"], **options)
    return model.to(device).eval()


def log_probs(model: Any, ids: Sequence[int]) -> Tensor:
    """Returns the log-probability of each token but the first."""
    row = torch.tensor(ids, device=model.device)
    logits: Tensor = model(input_ids=row[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, row[1:, None])[:, 0]


def cross_entropy(model: Any, examples: Sequence[Example]) -> Tensor:
    """Returns the mean loss over all the trained tokens."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    scores = torch.cat([log_probs(model, sequence.ids.tolist()) for sequence in sequences])
    weights = torch.cat([torch.tensor(sequence.weights[1:]) for sequence in sequences]).to(scores.device)
    return -(weights * scores).sum() / weights.sum()


def flat_gradient(model: nn.Module) -> Tensor:
    """Returns all of a model's gradients as one fp32 vector on the CPU."""
    return torch.cat([p.grad.flatten().float().cpu() for p in model.parameters() if p.grad is not None])
