"""The prefix tree through FlexAttention: one block-sparse kernel for a whole micro-batch, on CUDA.

Which blocks are empty, partial or full follows from each block's least and greatest end and position, so no mask of
tokens x tokens is made. The number of tokens stays symbolic and the inputs always have one layout, so the kernel that
the self-check proves is the one that trains.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ftcli.data.packing import Indices
from ftcli.forward.attention.window import Window
from ftcli.forward.transfer import on_device

BLOCK = 128
_SHORTEST = 2 * BLOCK  # for a single block, torch would compile another kernel
_AMPLE_SHARED_MEMORY = 160 * 1024  # bytes. An A100 or H100 has more; an RTX, A10 or L40S has 99 KiB


def suits(device: torch.device) -> bool:
    """Returns whether FlexAttention is worth using on the device, which it is on NVIDIA GPUs from Ampere on.

    Off CUDA it has no backward pass, and on a T4 or a V100 Triton does not use the tensor cores.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class TreeMask(NamedTuple):
    """A tree's tables on the device. It is padded to whole blocks, with tokens that see only themselves."""

    ends: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # Four lists for each block: its partial and its full key blocks, then its partial and its full query blocks.
    counts: tuple[Tensor, ...]  # each [blocks]
    blocks: tuple[Tensor, ...]  # each [blocks, blocks]
    window: Window | None

    def block_mask(self, tokens: int) -> BlockMask:
        """Returns the tables as FlexAttention's BlockMask, for this many tokens."""
        ends = self.ends
        positions = self.positions
        window = self.window

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query < ends[key])
            return seen & (positions[key] >= window.start(positions[query])) if window else seen

        lists: Any = [table[None, None] for pair in zip(self.counts, self.blocks, strict=True) for table in pair]
        return BlockMask((tokens, tokens), *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc]


def tree_mask(
    positions: Indices, ends: Indices, window: Window | None, device: torch.device, least_size: int = 0
) -> TreeMask:
    """Builds a tree's tables, by sorting its blocks into empty, partial and full on the host."""
    size = -(-max(_SHORTEST, least_size, len(ends)) // BLOCK) * BLOCK
    positions = np.pad(positions, (0, size - len(ends)))
    ends = np.concatenate([ends, np.arange(len(ends), size) + 1])
    block_ends = ends.reshape(-1, BLOCK)
    block_positions = positions.reshape(-1, BLOCK)
    first = np.arange(0, size, BLOCK)[:, None]  # these tables are [query blocks, key blocks]
    some = (first >= first.T) & (block_ends.max(1) > first)  # some query may see some key
    full = (first > first.T) & (block_ends.min(1) >= first + BLOCK)  # every query sees every key
    if window:
        some &= block_positions.max(1) >= window.start(block_positions.min(1))[:, None]
        full &= block_positions.min(1) >= window.start(block_positions.max(1))[:, None]
    partial = some & ~full
    tables = (partial, full, partial.T, full.T)

    def uploaded(values: Any) -> Tensor:
        tensor = on_device(np.ascontiguousarray(values), device, torch.int32)
        return _of_any_length(tensor, *range(tensor.ndim))

    counts = tuple(uploaded(table.sum(1)) for table in tables)
    blocks = tuple(uploaded(np.argsort(~table, axis=1, kind="stable")) for table in tables)
    return TreeMask(uploaded(ends), uploaded(positions), counts, blocks, window)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    scale: float,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends over the tree. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim].

    A pass that needs no gradient runs the same graph as one that does, so there is one forward kernel to prove.
    """
    tokens = query.shape[2]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    inputs = [_in_kernel_layout(x) for x in (query, key, value)]
    with (
        torch.enable_grad(),
        torch.autocast(query.device.type, enabled=False),  # the inputs are cast, and it would make for another graph
        torch._dynamo.config.patch(recompile_limit=64),  # a graph for each kind of layer in each model
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # so that it fails here, if at all
    ):
        outputs: list[Tensor] = kernel()(*inputs, mask, scale, cap, _tiles(query, value), sinks is not None)
    outputs = [output if trains else output.detach() for output in outputs]
    result = outputs[0]
    if sinks is not None:  # a sink takes its share of each query's attention away
        result = result * torch.sigmoid(outputs[1] - sinks)[..., None].to(result.dtype)
    return result[None] if len(result) == tokens else result[None, :tokens]


def _in_kernel_layout(heads: Tensor) -> Tensor:
    """Turns [1, heads, tokens, dim] into a contiguous [tokens, heads, dim], as most models hold it already."""
    rows = heads.squeeze(0).transpose(0, 1)
    if len(rows) < _SHORTEST:
        rows = F.pad(rows, (0, 0, 0, 0, 0, _SHORTEST - len(rows)))
    rows = rows.contiguous()
    if not (rows.requires_grad and torch.is_grad_enabled()):
        rows = rows.detach().requires_grad_()
    return _of_any_length(rows, 0)


def _of_any_length(tensor: Tensor, *dimensions: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))
    return tensor


def _tiles(query: Tensor, value: Tensor) -> dict[str, int]:
    """Returns kernel options with smaller tiles, if torch's would not fit. Those are sized for an A100's memory."""
    head_bytes = max(query.shape[-1], value.shape[-1]) * query.element_size()
    if head_bytes <= 256 or not query.is_cuda:
        return {}
    card: Any = torch.cuda.get_device_properties(query.device)
    if card.shared_memory_per_block_optin >= _AMPLE_SHARED_MEMORY:
        return {}
    side = 32 if head_bytes <= 512 else 16
    forward = {"fwd_BLOCK_M": 2 * side, "fwd_BLOCK_N": side}
    backward = {f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")}
    return forward | backward | {"num_stages": 2, "num_warps": 4}


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    scale: float,
    cap: float | None,
    tiles: Any,
    with_log_totals: bool,
) -> list[Tensor]:
    """Returns FlexAttention's result, [tokens, heads, dim], and any logsumexp, [tokens, heads]. It is compiled."""

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap if cap else score

    q, k, v = (x[None].transpose(1, 2) for x in (query, key, value))
    blocks = mask.block_mask(query.shape[0])
    score_mod = capped if cap else None
    options: dict[str, Any] = {"kernel_options": tiles}
    if with_log_totals:
        options["return_aux"] = AuxRequest(lse=True)
    found: Any = flex_attention(q, k, v, score_mod, blocks, scale, True, **options)
    outputs = (found[0], found[1].lse) if with_log_totals else (found,)
    return [output.transpose(1, 2).squeeze(0).contiguous() for output in outputs]


@cache
def kernel() -> Any:
    """Returns the compiled kernel. A failure to compile raises, or torch would go on with the dense matrix."""
    return torch.compile(_attention, dynamic=False, fullgraph=True)
