"""Hidden states to the log-probabilities of their targets, without a tokens x vocabulary tensor.

Only positions that predict a target are visited, a chunk at a time, and a chunk's logits do not outlive it. A score
depends on one hidden state alone, so under a frozen head its gradient is that state's slope times a number that comes
later, and the slope is taken at once. Under a head that trains, the logits are made again in the backward pass.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftcli.data.packing import Targets
from ftcli.forward.transfer import on_device

Inputs = Sequence[Tensor]
CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32
CHUNK_ROWS_AT_LEAST = 256  # with fewer, reading the head's weight would take longer than using it
CACHED_LOGITS = 1 << 19  # a CPU reads a chunk in pieces of this size, which stay in its cache


def transform(logits: Tensor, config: Any) -> Tensor:
    """What Cohere, Granite and Gemma do to the head's output. The self-check compares it with the model's own."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def is_supported(head: nn.Module | None) -> bool:
    """Not DoRA, which adds nothing when it is fresh, so that scores could not show that it was left out."""
    return type(_in_use(head)) in (nn.Linear, lora.Linear, TrainableTokensWrapper) and not getattr(
        head, "lora_variant", None
    )


def _in_use(head: Any) -> Any:
    return head.modules_to_save["default"] if isinstance(head, ModulesToSaveWrapper) else head


@dataclass(frozen=True)
class Head:
    """Logits that have not been made yet: `logits` takes any slice of the rows of `inputs`, and gives new fp32 ones."""

    inputs: list[Tensor]
    logits: Callable[..., Tensor]
    vocabulary: int
    trains: bool = False  # `logits` uses a weight that needs a gradient


def chunked_head(head: Any, config: Any, hidden: Tensor, keep: bool = False) -> Head:
    """`hidden` is [rows, width]. The head's weights are read here once, however many chunks there are.

    `keep` copies them, for use after a sharded model's forward pass has released them.
    """
    head = _in_use(head)
    inputs = [hidden]
    weights = [head.weight]
    bias = getattr(head, "original_module", head).bias
    if isinstance(head, lora.Linear) and not head.disable_adapters:
        for name in head.active_adapters:
            inputs.append(head.lora_A[name](head.lora_dropout[name](hidden)) * head.scaling[name])
            weights.append(head.lora_B[name].weight)
    if keep:
        weights = [weight.clone() for weight in weights]
        bias = None if bias is None else bias.clone()

    def logits(*chunk: Tensor) -> Tensor:
        total = F.linear(chunk[0], weights[0], bias)
        for features, weight in zip(chunk[1:], weights[1:], strict=True):
            total = total + F.linear(features, weight)
        return transform(total.float(), config)

    return Head(inputs, logits, len(weights[0]), any(w is not None and w.requires_grad for w in (*weights, bias)))


def stock_head(logits: Tensor) -> Head:
    """A Head for logits that the model has already made, [rows, vocabulary]."""
    return Head([logits], lambda chunk: chunk.to(torch.float32, copy=True), logits.shape[-1])


def reward_head(head: nn.Linear, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """One value for each target, summed in fp32 whatever the autocast."""
    values = (hidden[on_device(targets.source, hidden.device)].float() * head.weight.float()).sum(-1)
    return values, torch.zeros_like(values, dtype=torch.bool)


class Readout:
    """What is read from logits that have a row for each target: its score, and one more value, without a gradient.

    Here those are its log-probability, and whether it is the first choice.
    """

    beside: Sequence[Head] = ()  # other models' logits for the same rows, which `read` gets as well

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        return -F.cross_entropy(logits, ids, reduction="none"), logits.argmax(-1) == ids


def in_chunks(head: Head, readout: Readout, targets: Targets) -> tuple[Tensor, Tensor]:
    """`head` has a row for each of `targets.distinct`."""
    size = max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // head.vocabulary)
    device = head.inputs[0].device
    ids = on_device(targets.distinct.ids, device).split(size)
    own, *beside = (zip(*(x.split(size) for x in one.inputs), strict=True) for one in (head, *readout.beside))
    read = partial(_read_chunk, head, readout)
    if head.trains:
        read = partial(checkpoint, read, use_reentrant=False)
    elif torch.is_grad_enabled() and any(x.requires_grad for x in head.inputs):
        read = partial(_read_with_slope, head, readout)
    scores, extra = _joined(read(*chunk) for chunk in zip(ids, own, *beside, strict=True))
    rows = on_device(targets.distinct.of_target, device)
    return scores[rows], extra[rows]


def _pieces(readout: Readout, logits: Tensor, ids: Tensor, beside: Sequence[Inputs]) -> Iterator[tuple[Tensor, ...]]:
    size = max(1, CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    others = (head.logits(*inputs) for head, inputs in zip(readout.beside, beside, strict=True))
    return zip(*(x.split(size) for x in (logits, ids, *others)), strict=True)


def _read_chunk(head: Head, readout: Readout, ids: Tensor, own: Inputs, *beside: Inputs) -> tuple[Tensor, Tensor]:
    return _joined(readout.read(*piece) for piece in _pieces(readout, head.logits(*own), ids, beside))


def _read_with_slope(head: Head, readout: Readout, ids: Tensor, own: Inputs, *beside: Inputs) -> tuple[Tensor, Tensor]:
    leaves = [x.detach().requires_grad_() for x in own]
    logits = head.logits(*leaves)
    results = []
    for piece, *given in _pieces(readout, slope := logits.detach(), ids, beside):
        scores, extra = readout.read(leaf := piece.detach().requires_grad_(), *given)
        piece.copy_(torch.autograd.grad(scores.sum(), leaf)[0])  # the logits make way for their gradient
        results.append((scores.detach(), extra))
    scores, extra = _joined(results)
    for x, gradient in zip(own, torch.autograd.grad(logits, leaves, slope), strict=True):
        scores = scores + ((x - x.detach()) * gradient.float()).sum(-1)  # zero, with that gradient
    return scores, extra


def _joined(results: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    scores, extra = zip(*results, strict=True)
    return torch.cat(scores), torch.cat(extra)
