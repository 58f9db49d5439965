"""Hidden states to the log-probabilities of their targets, without a tokens x vocabulary tensor.

Only positions that predict a target are visited, each once, a chunk at a time. A chunk's logits are dropped after
its forward pass and made again in the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftcli.data.packing import Targets
from ftcli.model.transfer import on_device

CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32
CHUNK_ROWS_AT_LEAST = 256  # with fewer, reading the head's weight would take longer than using it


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
    """Logits that have not been made yet: `logits` takes any slice of the rows of `inputs`, and gives fp32."""

    inputs: list[Tensor]
    logits: Callable[..., Tensor]
    vocabulary: int


def chunked_head(head: Any, config: Any, hidden: Tensor, keep: bool = False) -> Head:
    """`hidden` is [rows, width]. The head's weights are read here once, however many chunks there are.

    `keep` copies them, for use after a sharded model's forward pass has released them.
    """
    head = _in_use(head)
    inputs, weights, bias = [hidden], [head.weight], getattr(head, "original_module", head).bias
    if isinstance(head, lora.Linear) and not head.disable_adapters:
        for name in head.active_adapters:
            inputs.append(head.lora_A[name](head.lora_dropout[name](hidden)) * head.scaling[name])
            weights.append(head.lora_B[name].weight)
    if keep:
        weights, bias = [weight.clone() for weight in weights], None if bias is None else bias.clone()

    def logits(*chunk: Tensor) -> Tensor:
        total = F.linear(chunk[0], weights[0], bias)
        for features, weight in zip(chunk[1:], weights[1:], strict=True):
            total = total + F.linear(features, weight)
        return transform(total.float(), config)

    return Head(inputs, logits, len(weights[0]))


def stock_head(logits: Tensor) -> Head:
    return Head([logits], Tensor.float, logits.shape[-1])


def reward_head(head: nn.Linear, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """One value for each target, summed in fp32 whatever the autocast."""
    values = (hidden[on_device(targets.source, hidden.device)].float() * head.weight.float()).sum(-1)
    return values, torch.zeros_like(values, dtype=torch.bool)


class Readout:
    """What is read from a chunk's logits: each target's log-probability, and here whether it is the first choice."""

    inputs: Sequence[Tensor] = ()  # more tensors with a row per source, which `read` gets a chunk of

    def read(self, logits: Tensor, rows: Tensor, ids: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        return logits.log_softmax(-1)[rows, ids], logits.argmax(-1)[rows] == ids


def in_chunks(head: Head, readout: Readout, targets: Targets) -> tuple[Tensor, Tensor]:
    """`head` has a row per distinct source. Sequences that fork after a source share its row."""
    size, own = max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // head.vocabulary), len(head.inputs)
    row = np.unique(targets.source, return_inverse=True)[1]
    chunks = list(zip(*(x.split(size) for x in (*head.inputs, *readout.inputs)), strict=True))
    bounds = np.searchsorted(row, size * np.arange(len(chunks) + 1))
    row_in_chunk, ids = (on_device(x, head.inputs[0].device) for x in (row % size, targets.ids))

    def read(rows: Tensor, ids: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        return readout.read(head.logits(*chunk[:own]), rows, ids, *chunk[own:])

    results = [
        checkpoint(read, row_in_chunk[a:b], ids[a:b], *chunk, use_reentrant=False)
        for (a, b), chunk in zip(pairwise(bounds), chunks, strict=True)
    ]
    log_probs, extra = zip(*results, strict=True)
    return torch.cat(log_probs), torch.cat(extra)
