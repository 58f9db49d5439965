"""A model's output layer, as logits that have not been made yet. chunks.py makes and reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

# From products, their targets' ids and any soft-cap, to each log-probability and whether its target is the likeliest.
# If the products need a gradient, the kernel overwrites them with the gradient of each row's loss.
CrossEntropyKernel = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Transform:
    """What Cohere, Granite and Gemma do to the head's output. The self-check compares it with the stock model."""

    scale: float | None = None
    divisor: float | None = None
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Transform":
        return cls(
            *(getattr(config, key, None) for key in ("logit_scale", "logits_scaling", "final_logit_softcapping"))
        )

    def __call__(self, products: Tensor) -> Tensor:
        """Returns the logits for the output layer's products, in fp32."""
        logits = products.float()
        if self.scale:
            logits = logits * self.scale
        if self.divisor:
            logits = logits / self.divisor
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def is_supported(head: nn.Module | None) -> bool:
    """Returns whether `chunked_head` can compute this output layer.

    It cannot with DoRA. A fresh DoRA adds nothing, so the self-check would not see that it was left out.
    """
    is_known = type(_in_use(head)) in (nn.Linear, lora.Linear, TrainableTokensWrapper)
    return is_known and not getattr(head, "lora_variant", None)


def _in_use(head: Any) -> Any:
    return head.modules_to_save["default"] if isinstance(head, ModulesToSaveWrapper) else head


@dataclass(frozen=True)
class Head:
    """Logits that have not been made yet."""

    inputs: list[Tensor]  # each [rows, any]
    products: Callable[..., Tensor]  # from any of the inputs' rows to a new tensor, [rows, vocabulary]
    vocabulary: int
    transform: Transform = Transform()
    trained: list[Tensor] = field(default_factory=list)  # the weights in `products` that need a gradient
    cross_entropy: CrossEntropyKernel | None = None

    def logits(self) -> Tensor:
        """Returns the logits of all the rows at once, in fp32."""
        return self.transform(self.products(*self.inputs))


def chunked_head(head: Any, config: Any, hidden: Tensor, copy_weights: bool = False) -> Head:
    """Returns the Head that applies the output layer to `hidden`, [rows, width], when its logits are needed.

    The weights are read here once, however many chunks there are. `copy_weights` copies them, for use after a sharded
    model's forward pass has released them.
    """
    head = _in_use(head)
    inputs = [hidden]
    weights = [head.weight]
    bias = getattr(head, "original_module", head).bias
    if isinstance(head, lora.Linear) and not head.disable_adapters:
        for name in head.active_adapters:
            inputs.append(head.lora_A[name](head.lora_dropout[name](hidden)) * head.scaling[name])
            weights.append(head.lora_B[name].weight)
    if copy_weights:
        weights = [weight.clone() for weight in weights]
        bias = None if bias is None else bias.clone()

    def products(*chunk: Tensor) -> Tensor:
        total = F.linear(chunk[0], weights[0], bias)
        for features, weight in zip(chunk[1:], weights[1:], strict=True):
            total = total + F.linear(features, weight)
        return total

    trained = [weight for weight in (*weights, bias) if weight is not None and weight.requires_grad]
    return Head(inputs, products, len(weights[0]), Transform.of(config), trained)


def stock_head(logits: Tensor) -> Head:
    """Returns a Head for logits that the model has already made, [rows, vocabulary]."""
    return Head([logits], Tensor.clone, logits.shape[-1])
