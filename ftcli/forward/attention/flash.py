"""The prefix tree through variable-length FlashAttention, on CUDA.

Each sequence adds a run of tokens to the tree. That run's queries attend to the sequence's whole path, with the causal
mask aligned at the path's end. So the queries stay where they are, no pair of tokens is computed twice, and no results
need merging. Only the keys and values of a shared prefix are copied, once for each path through it.

    sequences    a b c      queries    a b c | d     | e
                 a b d      keys       a b c | a b d | a e
                 a e
"""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcli.data.packing import Indices, rounded_up
from ftcli.forward.attention.window import Window
from ftcli.forward.transfer import on_device

# The module of each version, the newest first. FlashAttention 2 comes with torch.
VERSIONS = {"flash4": "flash_attn.cute.interface", "flash3": "flash_attn_interface", "flash2": "torch"}
TYPES = (torch.float16, torch.bfloat16)
# The paths may have so many keys for each token of the tree. A CUDA graph is recorded for the least that will do.
_KEYS_PER_TOKEN = (1.25, 2)
_WIDEST_HEAD = 256


def is_installed(version: str) -> bool:
    """Returns whether the package with this version of FlashAttention can be found."""
    try:
        return find_spec(VERSIONS[version]) is not None
    except ImportError:  # a package above the module is missing or broken
        return False


def suits(dtype: torch.dtype, width: int) -> bool:
    """Returns whether FlashAttention and cuDNN take heads of this type and width."""
    return dtype in TYPES and width % 8 == 0 and width <= _WIDEST_HEAD


class Paths(NamedTuple):
    """A tree's paths, as FlashAttention takes them."""

    query_starts: Tensor  # [paths + 1]
    key_starts: Tensor  # [paths + 1], among the gathered keys
    longest_run: int
    longest_path: int
    # The token of each gathered key, or one beyond the last for a key that no path has. None if nothing forks.
    key_tokens: Tensor | None


def plan_paths(positions: Indices, prefix: int, device: torch.device, static_size: int | None = None) -> Paths | None:
    """Lists the tree's paths, after `prefix` cached keys. Returns None if they share too much to be worth copying.

    With `static_size`, padding up to that many tokens is one more path, and every other size is rounded up.
    """
    if static_size:
        positions = np.concatenate([positions, np.arange(static_size - len(positions))])
    tokens = prefix + len(positions)
    starts = run_starts(positions)
    lengths = positions[starts[1:] - 1] + 1
    key_starts = np.concatenate([[0], np.cumsum(lengths)])
    if key_starts[-1] > _KEYS_PER_TOKEN[-1] * tokens:
        return None
    key_tokens = tokens_of_paths(positions, starts, prefix) if key_starts[-1] > tokens else None
    longest_run = int(np.diff(starts).max())
    longest_path = int(lengths.max())

    if static_size:
        longest_run = longest_path = rounded_up(longest_path, steps=1, least=1024)
        empty_paths = rounded_up(len(lengths), steps=1, least=32) - len(lengths)
        starts, key_starts = (np.pad(table, (0, empty_paths), mode="edge") for table in (starts, key_starts))
        if key_tokens is not None:
            room = next(int(times * tokens) for times in _KEYS_PER_TOKEN if int(times * tokens) >= len(key_tokens))
            key_tokens = np.pad(key_tokens, (0, room - len(key_tokens)), constant_values=tokens)
    query_table, key_table = (on_device(table, device, torch.int32) for table in (starts, key_starts))
    gathered = None if key_tokens is None else on_device(key_tokens, device)
    return Paths(query_table, key_table, longest_run, longest_path, gathered)


def run_starts(positions: Indices) -> Indices:
    """Returns where each run of consecutive positions starts in the tree, and then the tree's size."""
    return np.concatenate([[0], np.flatnonzero(np.diff(positions) != 1) + 1, [len(positions)]])


def tokens_of_paths(positions: Indices, starts: Indices, prefix: int) -> Indices:
    """Returns the tokens of every path, one path after another. A path begins as the one before it does."""
    paths = [np.arange(prefix)]
    for start, stop in pairwise(starts):
        paths.append(np.concatenate([paths[-1][: positions[start]], np.arange(prefix + start, prefix + stop)]))
    return np.concatenate(paths[1:])


def attend(
    version: str, query: Tensor, key: Tensor, value: Tensor, paths: Paths, scale: float, window: Window | None
) -> Tensor:
    """Attends over the paths. The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim].

    A chunked window is left out, so no path may be longer than its chunk.
    """
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if paths.key_tokens is not None:
        k, v = Gather.apply(paths.key_tokens, k, v)  # type: ignore[no-untyped-call]
    behind = window.size - 1 if window and not window.is_chunked else None
    return kernel(version, q, k, v, paths, scale, behind).unsqueeze(0)


def kernel(version: str, q: Tensor, k: Tensor, v: Tensor, paths: Paths, scale: float, behind: int | None) -> Tensor:
    """Calls a version of FlashAttention on [tokens, heads, dim]. A query sees at most `behind` earlier keys."""
    result: Any
    if version == "flash2":
        window = {} if behind is None else {"window_size_left": behind, "window_size_right": 0}
        result = torch.ops.aten._flash_attention_forward(q, k, v, *paths[:4], 0.0, True, False, scale=scale, **window)
    else:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        options: dict[str, Any] = dict(zip(names, paths[:4], strict=True))
        if behind is not None:
            options["window_size"] = behind, 0
        attention = import_module(VERSIONS[version]).flash_attn_varlen_func
        result = attention(q, k, v, softmax_scale=scale, causal=True, **options)
    output: Tensor = result[0] if isinstance(result, tuple) else result  # some give the logsumexp too
    return output


class Gather(torch.autograd.Function):
    """Copies keys and values to their paths. The gradients of a token's copies are summed in fp32."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(tokens)
        context.count = len(key)
        within = tokens.clamp(max=len(key) - 1)
        return key.index_select(0, within), value.index_select(0, within)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,) = context.saved_tensors
        gradients = []
        for copies in upstream:
            # The kernel leaves the gradient of a key that no path has unwritten. Those go to a spare row.
            totals = copies.new_zeros(context.count + 1, *copies.shape[1:], dtype=torch.float32)
            gradients.append(totals.index_add_(0, tokens, copies.float())[:-1].to(copies.dtype))
        return None, *gradients
