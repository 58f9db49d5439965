"""Stands in for flash-attn, which is too large to pack. torch ships the same FlashAttention-2 kernels.

It has what transformers and Unsloth import, so that both get their padding-free path. Its functions take only the
arguments that they honour.
"""

from .flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
__version__ = "2.8.3"
