"""Hidden states to the log-probabilities of their targets, without a tokens x vocabulary tensor.

Only positions that predict a target are visited, each once, a chunk at a time. A chunk's logits are dropped after
its forward pass and made again in the backward pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftcli.data.packing import Targets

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
    return type(head) in (nn.Linear, lora.Linear, TrainableTokensWrapper)


def chunked_head(head: Any, config: Any, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """`hidden` is [tokens, width]. The head's weights are read here once, however many chunks there are."""
    rows = np.unique(targets.source)
    hidden = hidden[torch.from_numpy(rows).to(hidden.device)]
    inputs, weights, bias = [hidden], [head.weight], getattr(head, "original_module", head).bias
    if isinstance(head, lora.Linear) and not head.disable_adapters:
        for name in head.active_adapters:
            inputs.append(head.lora_A[name](head.lora_dropout[name](hidden)) * head.scaling[name])
            weights.append(head.lora_B[name].weight)

    def logits(*chunk: Tensor) -> Tensor:
        total = F.linear(chunk[0], weights[0], bias)
        for features, weight in zip(chunk[1:], weights[1:], strict=True):
            total = total + F.linear(features, weight)
        return transform(total.float(), config)

    return _in_chunks(logits, inputs, len(weights[0]), targets)


def stock_head(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """The same readout from the model's own logits, [tokens, vocabulary]."""
    rows = torch.from_numpy(np.unique(targets.source)).to(logits.device)
    return _in_chunks(Tensor.float, [logits[rows]], logits.shape[-1], targets)


def reward_head(head: nn.Linear, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """One value for each target, summed in fp32 whatever the autocast."""
    values = (hidden[torch.from_numpy(targets.source).to(hidden.device)].float() * head.weight.float()).sum(-1)
    return values, torch.zeros_like(values, dtype=torch.bool)


def _in_chunks(
    logits: Callable[..., Tensor], inputs: Sequence[Tensor], vocabulary: int, targets: Targets
) -> tuple[Tensor, Tensor]:
    """`inputs` have a row per distinct source. Sequences that fork after a source share its row."""
    size = max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // vocabulary)
    row = np.unique(targets.source, return_inverse=True)[1]
    chunks = list(zip(*(x.split(size) for x in inputs), strict=True))
    bounds = np.searchsorted(row, size * np.arange(len(chunks) + 1))
    row_in_chunk, ids = (torch.from_numpy(x).to(inputs[0].device) for x in (row % size, targets.ids))
    results = [
        checkpoint(partial(_read, logits), row_in_chunk[a:b], ids[a:b], *chunk, use_reentrant=False)
        for (a, b), chunk in zip(pairwise(bounds), chunks, strict=True)
    ]
    log_probs, top1 = zip(*results, strict=True)
    return torch.cat(log_probs), torch.cat(top1)


def _read(logits: Callable[..., Tensor], rows: Tensor, ids: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    values = logits(*chunk)
    top1 = values.argmax(-1)[rows] == ids
    return values.log_softmax(-1)[rows, ids], top1
