"""flash-attn's attention functions, on torch's operator. The arguments have flash-attn's names."""

import torch
from torch import Tensor

flash_attn_gpu = None  # the compiled module, which Unsloth imports to see that the package works
flash_attn_with_kvcache = None  # transformers imports it, and calls it only in continuous batching


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    """Attends within rows of equal length. The tensors are [rows, tokens, heads, dim]."""
    return flash_attn_varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], dropout_p, softmax_scale, causal)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attends within rows that are laid end to end, between the offsets. The tensors are [tokens, heads, dim]."""
    rows = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    output: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *rows, dropout_p, causal, return_debug_mask=False, scale=softmax_scale
    )[0]
    return output
