"""Attention over a prefix tree, registered with transformers' AttentionInterface.

Token i sees token j when j <= i < ends[j]. So a run of consecutive queries can see only itself and its first token's
ancestors, and attention is computed block by block over just those keys. No mask spans the micro-batch.
On CUDA, flex.py does the same in one kernel.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftcli.data.packing import Indices
from ftcli.errors import is_out_of_memory
from ftcli.forward import flex
from ftcli.forward.flex import TreeMask
from ftcli.forward.kv_cache import KeyValueCache
from ftcli.forward.max_logits import MaxLogits
from ftcli.forward.transfer import on_device
from ftcli.forward.window import Window

NAME = "ftcli_tree"
LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "hybrid", "hybrid_sliding"),  # see mixers.py
    *("mlp", "moe"),
}
MERGE_UP_TO = 128  # short branches share a block, to save kernel launches
SPLIT_ABOVE = 1024  # queries in a masked block, to bound the mask
# Arguments that reach an attention function and have no bearing on its result.
_INERT = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "labels",
    "logits_to_keep",
    "output_router_logits",
}


class UnsupportedError(Exception):
    """The model asks attention for something that this function does not do."""


@dataclass(frozen=True)
class _Plan:
    queries: Tensor  # every block's query tokens, end to end
    keys: Tensor
    query_sizes: list[int]
    key_sizes: list[int]
    kept: list[int]  # how many of a block's queries, from the end, are its own
    masks: list[Tensor | None]  # additive, [queries, keys]; None for plain causal attention

    def split(self, query: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
        """One gather and one split each: slicing per block would cost a full-size gradient per block."""
        by_key = [x.index_select(2, self.keys).split(self.key_sizes, dim=2) for x in others]
        return [query.index_select(2, self.queries).split(self.query_sizes, dim=2), *by_key]


class Kind(NamedTuple):
    """All that a kernel is compiled for, but the length."""

    shapes: tuple[tuple[int, int], ...]  # the heads and their width, for the query, the key and the value
    dtype: torch.dtype
    scale: float | None
    cap: float | None
    window: Window | None
    has_sinks: bool = False


@dataclass(eq=False)
class Tree:
    """A micro-batch's shape, with the block plans that its layers share."""

    positions: Indices
    ends: Indices
    max_logits: MaxLogits | None = None
    flex: bool = False
    kinds: set[Kind] = field(default_factory=set)  # of the layers that it has been through
    on_flex_failure: Callable[[Exception], None] | None = None  # is told, and the pass goes on; without it, it raises
    took_flex: dict[nn.Module, bool] = field(default_factory=dict)  # by layer, once that has run
    _plans: dict[tuple[Window | None, bool, torch.dtype], _Plan] = field(default_factory=dict)
    _masks: dict[Window | None, TreeMask] = field(default_factory=dict)

    def block_mask(self, window: Window | None, device: torch.device) -> TreeMask:
        if window not in self._masks:
            self._masks[window] = flex.tree_mask(self.positions, self.ends, window, device)
        return self._masks[window]

    def plan(self, window: Window | None, masked: bool, like: Tensor) -> _Plan:
        key = (window, masked, like.dtype)
        if key not in self._plans:
            queries, keys, kept, masks = zip(*self.blocks(window, masked), strict=True)
            zero = like.new_zeros(())
            self._plans[key] = _Plan(
                on_device(np.concatenate(queries), like.device),
                on_device(np.concatenate(keys), like.device),
                [len(block) for block in queries],
                [len(block) for block in keys],
                list(kept),
                [m if m is None else torch.where(on_device(m, like.device), zero, -torch.inf) for m in masks],
            )
        return self._plans[key]

    def blocks(self, window: Window | None, masked: bool) -> Iterator[tuple[Indices, Indices, int, Any]]:
        for start, stop in self._runs():
            keys = self._visible_from(start, stop)
            one_path = self.ends[keys].min() >= stop
            sees_all = not window or len(keys) <= window.size
            if one_path and not masked and sees_all and len(keys) <= 2 * (stop - start):
                # Repeating a short prefix's queries costs less than a mask, and lets the causal kernel run.
                yield keys, keys, stop - start, None
                continue
            for first in range(start, stop, SPLIT_ABOVE):
                queries = np.arange(first, min(first + SPLIT_ABOVE, stop))
                keys = self._visible_from(first, first + len(queries))
                if window:
                    keys = keys[self.positions[keys] >= window.start(self.positions[queries].min())]
                sees = (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])
                if window:
                    sees &= self.positions[keys] >= window.start(self.positions[queries, None])
                yield queries, keys, len(queries), sees

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Branches, with neighbouring short ones merged."""
        size = len(self.positions)
        forks = [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), size]
        start = 0
        for fork, next_fork in pairwise(forks):
            if fork > start and next_fork - start > MERGE_UP_TO:
                yield start, fork
                start = fork
        yield start, size

    def _visible_from(self, start: int, stop: int) -> Indices:
        return np.concatenate([np.flatnonzero(self.ends[:start] > start), np.arange(start, stop)])


def _mask(local_size: int | None = None, config: Any = None, **_: Any) -> Tensor:
    """Stands in for the mask. Some models tell a layer its sliding window only through the mask that they pass it, so
    the marker's shape carries the window. It holds no elements: a model that computes with its mask fails loudly.
    """
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return window_marker(
        Window(local_size, is_chunked and local_size == config.attention_chunk_size) if local_size else None
    )


def window_marker(window: Window | None) -> Tensor:
    """An empty tensor whose shape is the window."""
    return torch.empty(0, 0, int(window.is_chunked), window.size) if window else torch.empty(0, 0, 0, 0)


def tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,  # [1, key heads, tokens, dim]
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,  # [heads]: the logit of each head's sink, which takes attention and adds nothing
    ftcli_tree: Tree | None = None,
    ftcli_cache: KeyValueCache | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Causal attention in which each token sees only its own prefix. transformers calls it in each layer."""
    unknown = [
        name for name, given in others.items() if given is not None and given is not False and name not in _INERT
    ]
    if unknown or is_causal is False:
        raise UnsupportedError(f"its attention takes {', '.join(unknown) or 'is_causal'}")
    if ftcli_cache is None and (ftcli_tree is None or not len(ftcli_tree.ends) == query.shape[2] == key.shape[2]):
        raise UnsupportedError("its attention is not given the batch as it is")
    if attention_mask is not None and attention_mask.numel():
        raise UnsupportedError("it builds its own attention mask")
    if s_aux is not None and softcap:
        raise UnsupportedError("its attention has both sinks and a soft-cap")
    is_chunked, size = (False, sliding_window) if attention_mask is None else attention_mask.shape[-2:]
    window = Window(size, bool(is_chunked)) if size else None
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_true_temperature(module, query, ftcli_tree or ftcli_cache)
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if ftcli_tree is None:
        assert ftcli_cache is not None
        return ftcli_cache.attend(query, key, value, scaling or query.shape[-1] ** -0.5, softcap, window, s_aux), None
    if ftcli_cache is not None:
        ftcli_cache.add_prompts(key, value)
    shapes = tuple((x.shape[1], x.shape[3]) for x in (query, key, value))
    ftcli_tree.kinds.add(kind := Kind(shapes, query.dtype, scaling, softcap, window, s_aux is not None))
    if ftcli_tree.max_logits and ftcli_tree.max_logits.active:
        plan = ftcli_tree.plan(window, bool(softcap), query)
        blocks = zip(*plan.split(query.detach(), key.detach()), plan.masks, plan.kept, strict=True)
        ftcli_tree.max_logits.note(module, blocks, scaling or query.shape[-1] ** -0.5, key.shape[1])
    if dropout or ftcli_cache is not None:
        return _by_subtree(query, key, value, s_aux, ftcli_tree, kind, dropout), None
    return _by_flex_or_subtree(module, query, key, value, s_aux, ftcli_tree, kind), None


def _with_true_temperature(layer: Any, query: Tensor, tokens: Any) -> Tensor:
    """Llama 4's layers without RoPE sharpen a query by its place in the row, which in a tree is not its position."""

    def sharpness(positions: Tensor) -> Any:
        return torch.log1p(torch.floor((positions + 1.0) / layer.floor_scale)) * layer.attn_scale + 1

    positions = tokens.positions if torch.is_tensor(tokens.positions) else on_device(tokens.positions, query.device)
    factors: Tensor = sharpness(positions) / sharpness(torch.arange(len(positions), device=query.device))
    return (query * factors[:, None]).to(query.dtype)


def _by_flex_or_subtree(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, kind: Kind
) -> Tensor:
    """A failure of FlexAttention is made good within the layer, so no other rank needs to know of it.

    Under activation checkpointing a layer runs twice, and must go the same way both times.
    """
    is_first_run = layer not in tree.took_flex
    if tree.took_flex.setdefault(layer, tree.flex):
        try:
            mask = tree.block_mask(kind.window, query.device)
            return flex.attend(query, key, value, mask, kind.scale, kind.cap, sinks)
        except Exception as error:  # a compiler may fail in any way
            if is_out_of_memory(error) or not is_first_run or tree.on_flex_failure is None:
                raise
            tree.flex = tree.took_flex[layer] = False
            tree.on_flex_failure(error)
    return _by_subtree(query, key, value, sinks, tree, kind, dropout=0.0)


def _by_subtree(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, kind: Kind, dropout: float
) -> Tensor:
    if kind.cap or query.device.type != "cpu":  # only the CPU's fused kernel takes grouped keys together with a mask
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    plan = tree.plan(kind.window, bool(kind.cap), query)
    attend = _attend if sinks is None else partial(_attend_with_sinks, sinks)
    outputs = [
        attend(q, k, v, mask, kind.scale, dropout, kind.cap)[:, :, -kept:].transpose(1, 2)
        for q, k, v, mask, kept in zip(*plan.split(query, key, value), plan.masks, plan.kept, strict=True)
    ]
    return torch.cat(outputs, dim=1)  # [1, tokens, heads, dim]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, dropout: float, softcap: float | None
) -> Tensor:
    if not softcap:
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
    assert mask is not None  # a soft-capped plan masks every block
    logits = q @ k.transpose(2, 3) * (scale or q.shape[-1] ** -0.5)
    shares = (softcap * torch.tanh(logits / softcap) + mask).softmax(-1, dtype=torch.float32)
    return F.dropout(shares.to(v.dtype), dropout) @ v


def _attend_with_sinks(
    sinks: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    _: float | None,
) -> Tensor:
    """A sink is one more key, before the others, whose value is zero. So the fused kernels can take it.

    Each query gets a channel that holds its head's sink logit, and the sink is the only key that reads that channel.
    """
    width = max(q.shape[-1], v.shape[-1]) + 8  # the kernels want one width, and a multiple of 8
    scale = scale or q.shape[-1] ** -0.5
    logits = (sinks / scale).to(q.dtype)[None, :, None, None].expand(*q.shape[:-1], 1)
    first_query = int(mask is None)  # a causal block is square
    wide_q = F.pad(torch.cat([logits, q], -1), (0, width - 1 - q.shape[-1], first_query, 0))
    wide_k = F.pad(k, (1, width - 1 - k.shape[-1], 1, 0))
    wide_k[:, :, 0, 0] = 1
    wide_v = F.pad(v, (0, width - v.shape[-1], 1, 0))
    result = _attend(wide_q, wide_k, wide_v, None if mask is None else F.pad(mask, (1, 0)), scale, dropout, None)
    return result[..., : v.shape[-1]]


AttentionInterface.register(NAME, tree_attention)
AttentionMaskInterface.register(NAME, _mask)
