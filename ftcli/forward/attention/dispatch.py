"""Attention over a prefix tree, registered with transformers' AttentionInterface.

Token i sees token j when j <= i < ends[j]. Several kernels compute that, and each layer takes the first that suits it:

    cudnn.py     cuDNN's dense kernel, on CUDA, for one sequence or for long rows of about one length
    flash.py     variable-length FlashAttention, on CUDA, for a tree whose paths share little
    flex.py      one compiled block-sparse kernel, on CUDA, for any tree
    cascade.py   dense and causal blocks, merged by logsumexp
    masked.py    a masked block for each subtree: for dropout, a soft-cap, sinks, or a window that is reached

The model hands two keyword arguments down to each layer: `ftcli_tree` is the AttentionPlan of a micro-batch, and
`ftcli_cache` takes its place while tokens are decoded.
"""

from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftcli.errors import is_out_of_memory
from ftcli.forward.attention import cascade, cudnn, flash, flex, masked
from ftcli.forward.attention.plan import GPU_KERNELS, Attend, AttentionCall, AttentionKind, AttentionPlan
from ftcli.forward.attention.window import Window
from ftcli.forward.transfer import on_device

NAME = "ftcli_tree"
# These arguments reach an attention function, and have no bearing on its result.
_IGNORED_ARGUMENTS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "labels",
    "logits_to_keep",
    "output_router_logits",
}


class UnsupportedError(Exception):
    """The model does something that an optimization cannot follow. The message completes the words "because ..."."""


class DecodingCache(Protocol):
    """Keys and values that are kept while decoding. The cache computes attention over them itself."""

    positions: Tensor

    def attend(self, call: AttentionCall) -> Tensor: ...


def window_marker(window: Window | None) -> Tensor:
    """Returns an empty tensor whose shape encodes the window. It is given to the layers in place of a mask.

    Some models tell a layer its sliding window only through the mask. The marker holds no elements, so a model that
    computes with its mask fails loudly.
    """
    if window is None:
        return torch.empty(0, 0, 0, 0)
    return torch.empty(0, 0, int(window.is_chunked), window.size)


def _make_mask(local_size: int | None = None, config: Any = None, **_: Any) -> Tensor:
    if not local_size:
        return window_marker(None)
    has_chunks = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return window_marker(Window(local_size, has_chunks and local_size == config.attention_chunk_size))


def tree_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    ftcli_tree: AttentionPlan | None = None,
    ftcli_cache: DecodingCache | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Computes causal attention in which each token sees only its ancestors. transformers calls it in each layer.

    A tree's shape differs from pass to pass, so a compiled layer leaves its graph here. A step of decoding does not.
    """
    if ftcli_cache is not None:
        return ftcli_cache.attend(_read_call(ftcli_cache, layer, query, key, value, *args, **kwargs)), None
    if not torch.compiler.is_compiling():
        return _attend(ftcli_tree, layer, query, key, value, *args, **kwargs), None
    # A compiled graph takes its outputs' gradients to be contiguous, which they are with the tokens first.
    tokens_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return _attend_outside_graphs(ftcli_tree, layer, tokens_first, args, kwargs), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_outside_graphs(plan: AttentionPlan, layer: nn.Module, tokens_first: Any, args: Any, kwargs: Any) -> Tensor:
    result: Tensor = _attend(plan, layer, *(x.transpose(1, 2) for x in tokens_first), *args, **kwargs)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(plan: AttentionPlan, *args: Any, **kwargs: Any) -> Tensor:
    call = _read_call(plan, *args, **kwargs)
    attend: Attend = _run_kernel
    for wrapper in reversed(plan.wrappers):
        attend = partial(wrapper, attend)
    return attend(call, plan)


def _read_call(
    tokens: AttentionPlan | DecodingCache | None,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> AttentionCall:
    """Gathers the arguments that transformers gives. Raises UnsupportedError for any that the kernels would ignore."""
    given = [name for name, argument in others.items() if argument is not None and argument is not False]
    unknown = [name for name in given if name not in _IGNORED_ARGUMENTS]
    if unknown or is_causal is False:
        raise UnsupportedError(f"its attention takes {', '.join(unknown) or 'is_causal'}")
    if tokens is None:
        raise UnsupportedError("it changes the batch before its attention layers get it")
    if attention_mask is not None and attention_mask.numel():
        raise UnsupportedError("it builds its own attention mask")
    if s_aux is not None and softcap:
        raise UnsupportedError("its attention has both sinks and a soft-cap")

    is_chunked, size = (False, sliding_window) if attention_mask is None else attention_mask.shape[-2:]
    window = Window(size, bool(is_chunked)) if size else None
    if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
        query = _correct_temperature(layer, query, tokens.positions)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x.to(dtype) for x in (query, key, value))
    return AttentionCall(layer, query, key, value, scaling or query.shape[-1] ** -0.5, softcap, window, s_aux, dropout)


def _correct_temperature(layer: Any, query: Tensor, positions: Any) -> Tensor:
    """Rescales Llama 4's queries, which its layers sharpen by a token's index in the row and not by its position."""

    def sharpness(positions: Tensor) -> Any:
        return torch.log1p(torch.floor((positions + 1.0) / layer.floor_scale)) * layer.attn_scale + 1

    if not torch.is_tensor(positions):
        positions = on_device(positions, query.device)
    factors: Tensor = sharpness(positions) / sharpness(torch.arange(len(positions), device=query.device))
    return (query * factors[:, None]).to(query.dtype)


def pad_queries(call: AttentionCall) -> Tensor:
    """Returns the queries with zeros in front for a cached prefix, for kernels that need a query for each key."""
    missing = call.key.shape[2] - call.query.shape[2]
    return F.pad(call.query, (0, 0, missing, 0)) if missing else call.query


def _run_kernel(call: AttentionCall, plan: AttentionPlan) -> Tensor:
    """Attends with the first kernel that suits the layer. If a GPU kernel fails, it goes on with the next.

    A failure is made good within the layer, so no other rank needs to know of it. Under activation checkpointing a
    layer runs twice, and must take the same kernel both times.
    """
    query, key, value = call.query, call.key, call.value
    if not plan.size == query.shape[2] == key.shape[2] - plan.prefix_length:
        raise UnsupportedError("it changes the batch before its attention layers get it")
    if call.layer in plan.kernel_of_layer:
        return _attend_with(plan.kernel_of_layer[call.layer], call, plan)

    shapes = tuple((x.shape[1], x.shape[3]) for x in (query, key, value))
    kind = AttentionKind(shapes, query.dtype, call.scale, call.cap, call.window, call.sinks is not None)
    plan.kinds.add(kind)
    while True:
        kernel = plan.kernel_of_layer[call.layer] = plan.kernel_for(kind, query.device, bool(call.dropout))
        try:
            return _attend_with(kernel, call, plan)
        except Exception as error:  # a kernel or its compiler may fail in any way
            if is_out_of_memory(error) or kernel not in GPU_KERNELS or plan.on_failure is None:
                raise
            plan.kernels -= {kernel}
            plan.on_failure(kernel, error)


def _attend_with(kernel: str, call: AttentionCall, plan: AttentionPlan) -> Tensor:
    query, key, value = call.query, call.key, call.value
    if plan.static_size and kernel not in GPU_KERNELS:
        raise UnsupportedError("its attention needs other kernels for each micro-batch")
    if kernel == "cascade":
        return cascade.attend(query, key, value, plan.cascade_blocks(query.device), call.scale)
    if kernel == "masked":
        blocks = plan.subtrees.plan(call.window, bool(call.cap), query)
        result = masked.attend(pad_queries(call), key, value, blocks, call.scale, call.cap, call.sinks, call.dropout)
        return result[:, plan.prefix_length :] if plan.prefix_length else result

    tables = plan.tables(kernel, call.window, query.device)
    if kernel == "cudnn":
        return cudnn.attend(query, key, value, tables, call.scale)
    if kernel == "flex":
        result = flex.attend(pad_queries(call), key, value, tables, call.scale, call.cap, call.sinks)
        return result[:, plan.prefix_length :] if plan.prefix_length else result
    return flash.attend(kernel, query, key, value, tables, call.scale, call.window)


AttentionInterface.register(NAME, tree_attention)
AttentionMaskInterface.register(NAME, _make_mask)
