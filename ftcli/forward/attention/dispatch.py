"""Attention over a prefix tree, registered with transformers' AttentionInterface.

Token i sees token j when j <= i < ends[j]. Three modules compute that, and each layer takes the first that suits it:

    flex.py      one compiled block-sparse kernel, on CUDA
    cascade.py   dense and causal blocks, merged by logsumexp
    masked.py    a masked block for each subtree: for dropout, a soft-cap, sinks, or a window that is reached
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftcli.data.packing import Indices
from ftcli.errors import is_out_of_memory
from ftcli.forward.attention import cascade, flex, masked
from ftcli.forward.attention.cascade import Block
from ftcli.forward.attention.flex import TreeMask
from ftcli.forward.attention.window import Window
from ftcli.forward.extension import CacheExtension
from ftcli.forward.kv_cache import CacheStep, KeyValueCache
from ftcli.forward.max_logits import MaxLogits
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.team import Team
from ftcli.forward.transfer import on_device

NAME = "ftcli_tree"
LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "hybrid", "hybrid_sliding"),  # see mixers.py
    *("mlp", "moe"),
}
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


class Kind(NamedTuple):
    """All that a kernel is compiled for, but the length."""

    shapes: tuple[tuple[int, int], ...]  # the heads and their width, for the query, the key and the value
    dtype: torch.dtype
    scale: float | None
    cap: float | None
    window: Window | None
    has_sinks: bool = False


class TwoWay(NamedTuple):
    """Where an image's tokens also see those that come after them."""

    reach: Indices  # [tokens]: the last token that each sees
    layers: Collection[nn.Module]


@dataclass(eq=False)
class Tree:
    """A micro-batch's shape, how it is to be attended, and the plans for that, which its layers share."""

    positions: Indices
    ends: Indices
    flex: bool = False
    cascade: bool = True
    prefix: PrefixCache | None = None  # of tokens that come before all of these, and were computed in another pass
    kept_in: PrefixCache | None = None  # is to get these tokens' keys and values
    max_logits: MaxLogits | None = None
    kinds: set[Kind] = field(default_factory=set)  # of the layers that it has been through
    on_flex_failure: Callable[[Exception], None] | None = None  # is told, and the pass goes on; without it, it raises
    two_way: TwoWay | None = None
    reach: Indices | None = None  # in the tree that those layers get
    team: Team | None = None  # of ranks, each of which has only a run of these tokens outside attention
    took_flex: dict[nn.Module, bool] = field(default_factory=dict)  # by layer, once that has run
    _blocks: list[Block] = field(default_factory=list)
    _masks: dict[Window | None, TreeMask] = field(default_factory=dict)

    @property
    def prefix_length(self) -> int:
        return len(self.prefix.ids) if self.prefix else 0

    def for_layer(self, layer: nn.Module) -> "Tree":
        return self._with_reach if self.two_way and layer in self.two_way.layers else self

    @cached_property
    def _with_reach(self) -> "Tree":
        """FlexAttention's kernel is compiled for causal attention alone."""
        assert self.two_way is not None
        return replace(self, reach=self.two_way.reach, flex=False, took_flex={}, _blocks=[], _masks={})

    @cached_property
    def depth(self) -> int:
        """The tokens on its longest path, with the prefix."""
        return int(self.positions.max()) + 1

    @cached_property
    def subtrees(self) -> masked.Subtrees:
        """With the prefix."""
        before = self.prefix_length
        positions = np.concatenate([np.arange(before), self.positions])
        ends = np.concatenate([np.full(before, len(positions)), self.ends + before])
        reach = None if self.reach is None else np.concatenate([np.arange(before), self.reach + before])
        return masked.Subtrees(positions, ends, reach)

    def cascade_blocks(self, device: torch.device) -> list[Block]:
        self._blocks = self._blocks or cascade.plan_blocks(self.ends, self.prefix_length, device, self.reach)
        return self._blocks

    def block_mask(self, window: Window | None, device: torch.device) -> TreeMask:
        """With the prefix."""
        if window not in self._masks:
            self._masks[window] = flex.tree_mask(self.subtrees.positions, self.subtrees.ends, window, device)
        return self._masks[window]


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
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *given: Any,
    ftcli_tree: Tree | None = None,
    **named: Any,
) -> tuple[Tensor, None]:
    """Causal attention in which each token sees only its own prefix. transformers calls it in each layer.

    A tree's shape differs from pass to pass, so a compiled layer leaves its graph here. A step of decoding does not.
    """
    if ftcli_tree is None:
        return _attention(None, module, query, key, value, *given, **named), None
    # A graph takes its outputs' gradients to be contiguous, which they are with the tokens first.
    tokens_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return _outside_graphs(ftcli_tree, module, tokens_first, given, named), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graphs(tree: Tree, module: nn.Module, tokens_first: Any, given: Any, named: Any) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in tokens_first)
    if not tree.team:
        return _attention(tree.for_layer(module), module, query, key, value, *given, **named)

    def attend(query: Tensor, key: Tensor, value: Tensor, heads: slice) -> Tensor:
        sinks = {} if named.get("s_aux") is None else {"s_aux": named["s_aux"][heads]}
        return _attention(tree, module, query, key, value, *given, **named | sinks)

    return tree.team.attention(query, key, value, len(tree.ends), attend)


def _attention(
    tree: Tree | None,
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
    ftcli_cache: KeyValueCache | CacheStep | CacheExtension | None = None,
    **others: Any,
) -> Tensor:
    unknown = [
        name for name, given in others.items() if given is not None and given is not False and name not in _INERT
    ]
    if unknown or is_causal is False:
        raise UnsupportedError(f"its attention takes {', '.join(unknown) or 'is_causal'}")
    if ftcli_cache is None and (tree is None or not len(tree.ends) == query.shape[2] == key.shape[2]):
        raise UnsupportedError("its attention is not given the batch as it is")
    if attention_mask is not None and attention_mask.numel():
        raise UnsupportedError("it builds its own attention mask")
    if s_aux is not None and softcap:
        raise UnsupportedError("its attention has both sinks and a soft-cap")
    is_chunked, size = (False, sliding_window) if attention_mask is None else attention_mask.shape[-2:]
    window = Window(size, bool(is_chunked)) if size else None
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_true_temperature(module, query, tree or ftcli_cache)
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if tree is None:
        assert isinstance(ftcli_cache, CacheStep | CacheExtension)
        return ftcli_cache.attend(query, key, value, scaling or query.shape[-1] ** -0.5, softcap, window, s_aux)

    if tree.prefix:
        key, value = tree.prefix.followed_by(module, key, value)
    if tree.kept_in:
        tree.kept_in.keep(module, key, value)
    if isinstance(ftcli_cache, KeyValueCache):
        ftcli_cache.add_prompts(module, key, value)
    shapes = tuple((x.shape[1], x.shape[3]) for x in (query, key, value))
    tree.kinds.add(kind := Kind(shapes, query.dtype, scaling, softcap, window, s_aux is not None))
    if tree.max_logits and tree.max_logits.active:
        plan = tree.subtrees.plan(window, bool(softcap), query)
        blocks = zip(*plan.split(_as_long_as(key, query.detach()), key.detach()), plan.masks, plan.kept, strict=True)
        tree.max_logits.note(module, blocks, scaling or query.shape[-1] ** -0.5, key.shape[1])
    if dropout or ftcli_cache is not None or (tree.prefix and _can_cascade(query, value, tree, kind)):
        return _by_subtree(query, key, value, s_aux, tree, kind, dropout)
    return _by_flex_or_subtree(module, query, key, value, s_aux, tree, kind)


def _as_long_as(key: Tensor, query: Tensor) -> Tensor:
    """Zeros in place of a cached prefix's queries, for the kernels that need one for each key."""
    missing = key.shape[2] - query.shape[2]
    return F.pad(query, (0, 0, missing, 0)) if missing else query


def _without_prefix(result: Tensor, tree: Tree) -> Tensor:
    return result[:, tree.prefix_length :] if tree.prefix else result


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
            return _without_prefix(
                flex.attend(_as_long_as(key, query), key, value, mask, kind.scale, kind.cap, sinks), tree
            )
        except Exception as error:  # a compiler may fail in any way
            if is_out_of_memory(error) or not is_first_run or tree.on_flex_failure is None:
                raise
            tree.flex = tree.took_flex[layer] = False
            tree.on_flex_failure(error)
    return _by_subtree(query, key, value, sinks, tree, kind, dropout=0.0)


def _can_cascade(query: Tensor, value: Tensor, tree: Tree, kind: Kind) -> bool:
    is_window_reached = kind.window is not None and tree.depth > kind.window.size
    return tree.cascade and not (kind.cap or kind.has_sinks or is_window_reached) and cascade.suits(query, value)


def _by_subtree(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, kind: Kind, dropout: float
) -> Tensor:
    if not dropout and _can_cascade(query, value, tree, kind):
        return cascade.attend(query, key, value, tree.cascade_blocks(query.device), kind.scale)
    plan = tree.subtrees.plan(kind.window, bool(kind.cap), query)
    result = masked.attend(_as_long_as(key, query), key, value, plan, kind.scale, kind.cap, sinks, dropout)
    return _without_prefix(result, tree)


AttentionInterface.register(NAME, tree_attention)
AttentionMaskInterface.register(NAME, _mask)
