"""Attention through cuDNN's dense causal kernel, for a micro-batch of one sequence or of long rows of about one length.

That is what long documents give, and attention is much of their cost. The tree's paths are copied into padded rows, so
a short shared prefix, such as a first token, is computed once in each row. The padding comes last, where no real token
sees it. cuDNN builds a graph for each new shape, so the rows are padded to one of a few lengths.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftcli.data.packing import Indices, rounded_up
from ftcli.forward.attention import flash
from ftcli.forward.transfer import on_device

_SHORTEST = 256
SHORTEST_COPIED = 1024  # tokens in a row. With shorter rows, the copies and the many shapes cost more than cuDNN saves
_MOST_PLACES = 1.15  # in the rows, for each token of the tree


class Rows(NamedTuple):
    """The shape that cuDNN is given, and the tables that copy a tree into it. A tree of that shape needs no tables."""

    rows: int
    length: int
    token_of_place: Tensor | None = None  # [rows * length]. A place beyond a path's end has one beyond the last token
    place_of_token: Tensor | None = None  # [tokens]: where each token's result is. No two tokens have the same place


def plan_rows(positions: Indices, size: int, device: torch.device) -> Rows | None:
    """Lays a tree out as rows, or returns None if that does not suit it. `size` is its tokens with any padding."""
    longest = int(positions.max()) + 1
    if longest == len(positions):
        return Rows(1, rounded_up(size, steps=16, least=_SHORTEST))
    length = rounded_up(longest, steps=16, least=_SHORTEST)
    if size % length == 0 and np.array_equal(positions, np.arange(len(positions)) % length):
        return Rows(size // length, length)

    starts = flash.run_starts(positions)
    rows = len(starts) - 1
    length = rounded_up(max(longest, -(-size // rows)), steps=16, least=_SHORTEST)
    if longest < SHORTEST_COPIED or rows * length > _MOST_PLACES * size:
        return None
    is_on_path = np.arange(length) <= positions[starts[1:] - 1, None]
    token_of_place = np.full((rows, length), size)
    token_of_place[is_on_path] = flash.tokens_of_paths(positions, starts, prefix=0)
    places = np.repeat(np.arange(rows), np.diff(starts)) * length + positions
    for_padding = np.setdiff1d(np.arange(rows * length), places, assume_unique=True)[: size - len(positions)]
    place_of_token = np.concatenate([places, for_padding])
    return Rows(rows, length, on_device(token_of_place.ravel(), device), on_device(place_of_token, device))


def attend(query: Tensor, key: Tensor, value: Tensor, shape: Rows, scale: float) -> Tensor:
    """Attends within each row. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""
    tokens = query.shape[2]
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    padding = shape.rows * shape.length - tokens
    if shape.token_of_place is not None:
        q = _ToPlaces.apply(q, shape.token_of_place, shape.place_of_token)  # type: ignore[no-untyped-call]
        k, v = flash.Gather.apply(shape.token_of_place, k, v)  # type: ignore[no-untyped-call]
    elif padding:
        q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))

    q, k, v = (x.contiguous().view(shape.rows, shape.length, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    result: Tensor = kernel(q, k, v, scale).transpose(1, 2).flatten(0, 1)
    if shape.place_of_token is not None:
        result = _FromPlaces.apply(result, shape.place_of_token)  # type: ignore[no-untyped-call]
    elif padding:
        result = result[:tokens]
    return result.unsqueeze(0)


def kernel(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Calls cuDNN on [rows, heads, length, dim]. It raises where cuDNN does not take them."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


class _ToPlaces(torch.autograd.Function):
    """Copies the queries into the rows. Only one place's result is read for each token, so no gradients are summed."""

    @staticmethod
    def forward(context: Any, query: Tensor, token_of_place: Tensor, place_of_token: Tensor) -> Tensor:
        context.save_for_backward(place_of_token)
        return query.index_select(0, token_of_place.clamp(max=len(query) - 1))

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (place_of_token,) = context.saved_tensors
        return upstream.index_select(0, place_of_token), None, None


class _FromPlaces(torch.autograd.Function):
    """Reads each token's result from the rows. Every other place gets a gradient of zero."""

    @staticmethod
    def forward(context: Any, rows: Tensor, place_of_token: Tensor) -> Tensor:
        context.save_for_backward(place_of_token)
        context.shape = rows.shape
        return rows.index_select(0, place_of_token)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (place_of_token,) = context.saved_tensors
        return upstream.new_zeros(context.shape).index_copy_(0, place_of_token, upstream), None
