"""Attention through cuDNN's dense causal kernel, for a micro-batch of one sequence or of equal rows that share nothing.

That is what long documents give, and attention is most of their cost. cuDNN builds a graph for each new shape, so a
single sequence is padded to one of a few lengths. The padding comes last, where no real token sees it.
"""

from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftcli.data.packing import Indices, rounded_up

_SHORTEST = 256


class Rows(NamedTuple):
    """The shape that cuDNN is given."""

    rows: int
    length: int


def equal_rows(positions: Indices, size: int) -> Rows | None:
    """Returns a tree's shape as rows, or None if it has none. `size` is its number of tokens with any padding."""
    length = int(positions.max()) + 1
    if not np.array_equal(positions, np.arange(len(positions)) % length):
        return None
    if length == len(positions):
        return Rows(1, rounded_up(size, steps=16, least=_SHORTEST))
    has_usual_length = length == rounded_up(length, steps=16, least=_SHORTEST)
    return Rows(size // length, length) if has_usual_length and size % length == 0 else None


def attend(query: Tensor, key: Tensor, value: Tensor, shape: Rows, scale: float) -> Tensor:
    """Attends within each row. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim]."""
    tokens = query.shape[2]
    padding = shape.rows * shape.length - tokens

    def as_rows(heads: Tensor) -> Tensor:
        tokens_first = heads.squeeze(0).transpose(0, 1)
        if padding:
            tokens_first = F.pad(tokens_first, (0, 0, 0, 0, 0, padding))
        return tokens_first.contiguous().view(*shape, *tokens_first.shape[1:]).transpose(1, 2)

    result = kernel(as_rows(query), as_rows(key), as_rows(value), scale).transpose(1, 2).flatten(0, 1).unsqueeze(0)
    return result[:, :tokens] if padding else result


def kernel(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Calls cuDNN on [rows, heads, length, dim]. It raises where cuDNN does not take them."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
