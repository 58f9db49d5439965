"""Cascade attention: a prefix tree in dense and causal blocks, with no mask and no copy of a shared prefix.

The tree is cut into runs of tokens that have no fork. A run attends to itself causally. All that comes after it in its
subtree attends to all of it, as one dense block. Both are slices, since a subtree is contiguous.

A query's results from two blocks merge by their logsumexps:  out = lerp(out_1, out_2, sigmoid(lse_2 - lse_1)).
Given the merged result and logsumexp, a block's ordinary backward kernel yields that block's part of the gradient.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.packing import Indices

# The CPU's causal kernel computes most of what it masks, so there a long run is halved until it is this short.
LONGEST_CAUSAL = {"cpu": 192}
_LSE_ALIGNMENT = 32  # the CUDA kernel pads its logsumexp to this
_aten: Any = torch.ops.aten


class Block(NamedTuple):
    """Some queries and the keys that they attend to."""

    queries: slice
    keys: slice
    is_causal: bool

    def is_diagonal(self, prefix: int) -> bool:
        """Returns whether its keys are its queries, after `prefix` cached keys. Each query is in one such block."""
        return bool(self.keys.start == prefix + self.queries.start)


def suits(device: torch.device, width: int) -> bool:
    """Returns whether the device has a kernel for heads of this width that also gives the logsumexp."""
    return device.type == "cpu" or (device.type == "cuda" and width % 8 == 0)


def plan_blocks(ends: Indices, prefix: int, device: torch.device, reach: Indices | None = None) -> list[Block]:
    """Cuts a tree's attention into blocks. The diagonal blocks come first, and in order.

    The keys begin with `prefix` more tokens, which every query sees. Tokens with the same `reach` all see one another,
    so they are a separate run that is not causal.
    """
    two_way = {} if reach is None else {first: int(reach[first]) + 1 for first in _two_way_starts(reach)}
    starts = sorted({0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), *two_way, *two_way.values(), len(ends)})
    longest = LONGEST_CAUSAL.get(device.type, len(ends))

    def block(first: int, stop: int, first_key: int, stop_key: int) -> Block:
        is_causal = first == first_key and first not in two_way
        return Block(slice(first, stop), slice(prefix + first_key, prefix + stop_key), is_causal)

    def within(first: int, stop: int) -> Iterator[Block]:
        if stop - first <= longest or first in two_way:
            yield block(first, stop, first, stop)
            return
        middle = (first + stop) // 2
        yield from within(first, middle)
        yield from within(middle, stop)
        yield block(middle, stop, first, middle)

    blocks = [part for first, stop in pairwise(starts) for part in within(first, stop)]
    blocks += [block(stop, int(ends[first]), first, stop) for first, stop in pairwise(starts) if ends[first] > stop]
    if prefix:
        blocks.append(block(0, len(ends), -prefix, 0))
    return sorted(blocks, key=lambda part: not part.is_diagonal(prefix))


def _two_way_starts(reach: Indices) -> list[int]:
    _, firsts, counts = np.unique(reach, return_index=True, return_counts=True)
    return list(firsts[counts > 1].tolist())


def attend(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
    """Attends block by block. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""
    if len(blocks) == 1 and query.is_cpu and query.dtype == torch.float32:  # there is nothing to merge, or to widen
        options: dict[str, Any] = {"is_causal": blocks[0].is_causal, "scale": scale, "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)
    if query.is_cuda:  # its kernel does not take grouped keys
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    result: Tensor = _Cascade.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]
    return result


class _Cascade(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        prefix = key.shape[2] - query.shape[2]
        diagonal = [block for block in blocks if block.is_diagonal(prefix)]
        others = blocks[len(diagonal) :]
        q, k, v = map(_for_kernel, (query, key, value))
        pieces = zip(_cut(q, diagonal), _cut(k, diagonal, prefix), _cut(v, diagonal, prefix), strict=True)
        by_block = (
            _forward_kernel(*piece, block.is_causal, scale) for block, piece in zip(diagonal, pieces, strict=True)
        )
        outs, lses = zip(*by_block, strict=True)
        merged = _joined(outs, bool(others))
        lse = torch.cat(lses, 2)
        for rows, keys, is_causal in others:
            out, block_lse = _forward_kernel(q[:, :, rows], k[:, :, keys], v[:, :, keys], is_causal, scale)
            lse_so_far = lse[:, :, rows]
            merged[:, :, rows].lerp_(out.to(merged.dtype), torch.sigmoid(block_lse - lse_so_far)[..., None])
            torch.logaddexp(lse_so_far, block_lse, out=lse_so_far)
        result = merged.to(query.dtype).transpose(1, 2).contiguous().detach()  # so that it is no view
        context.save_for_backward(query, key, value, result, lse)
        context.blocks = diagonal, others
        context.scale = scale
        return result

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, lse = map(_for_kernel, context.saved_tensors)
        diagonal, others = context.blocks
        prefix = key.shape[2] - query.shape[2]
        upstream = _for_kernel(upstream).contiguous().transpose(1, 2)
        result = result.transpose(1, 2)
        of_queries = (_cut(x, diagonal) for x in (upstream, result, lse, query))
        pieces = zip(diagonal, *of_queries, _cut(key, diagonal, prefix), _cut(value, diagonal, prefix), strict=True)
        by_block = [_backward_kernel(*tensors, block.is_causal, context.scale) for block, *tensors in pieces]
        d_query, d_key, d_value = (_joined(parts, bool(others)) for parts in zip(*by_block, strict=True))
        del by_block
        if prefix:
            d_key, d_value = (F.pad(x, (0, 0, prefix, 0)) for x in (d_key, d_value))
        for rows, keys, is_causal in others:
            of_rows = (x[:, :, rows] for x in (upstream, result, lse, query))
            parts = _backward_kernel(*of_rows, key[:, :, keys], value[:, :, keys], is_causal, context.scale)
            for total, part, where in zip((d_query, d_key, d_value), parts, (rows, keys, keys), strict=True):
                total[:, :, where].add_(part)
        return d_query, d_key, d_value, None, None


def _cut(x: Tensor, diagonal: list[Block], prefix: int = 0) -> Sequence[Tensor]:
    """Returns the part of [1, heads, tokens, ...] that each diagonal block has, after `prefix` cached tokens."""
    if len(diagonal) == 1 and not prefix:
        return (x,)
    return x.split_with_sizes([prefix, *(block.queries.stop - block.queries.start for block in diagonal)], 2)[1:]


def _joined(parts: Sequence[Tensor], is_added_to: bool) -> Tensor:
    """Joins the diagonal blocks' tensors, [1, heads, tokens, dim], with the tokens first in memory. Sums get fp32."""
    whole = parts[0] if len(parts) == 1 else torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
    return whole.to(torch.promote_types(whole.dtype, torch.float32)) if is_added_to else whole


def _for_kernel(x: Tensor) -> Tensor:
    """Widens a half-precision tensor on the CPU, whose kernels take over twice as long in half precision."""
    return x.float() if x.is_cpu and x.dtype.itemsize < 4 else x


def _forward_kernel(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Returns a block's result, [1, heads, queries, dim], and its logsumexp, [1, heads, queries]."""
    if not q.is_cuda:
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)
    out, lse, *_ = torch._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)
    return out, lse[:, :, : q.shape[2]]


def _backward_kernel(*arguments: Any) -> Any:
    """Returns a block's gradients of the query, the key and the value."""
    upstream, out, lse, *inputs, is_causal, scale = arguments
    if not upstream.is_cuda:
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return kernel(upstream, *inputs, out, lse, 0.0, is_causal, scale=scale)
    kernel = _aten._scaled_dot_product_efficient_attention_backward.default
    lse = F.pad(lse, (0, -lse.shape[2] % _LSE_ALIGNMENT), value=torch.inf).contiguous()
    seed = torch.zeros((), dtype=torch.int64)  # for dropout, which there is not
    wanted = [True, True, True, False]
    return kernel(upstream, *inputs, None, out, lse, seed, seed, 0.0, wanted, is_causal, scale=scale)[:3]
