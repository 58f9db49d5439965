"""Gives RoPE a faster form, in the families that rotate the two halves of a head into each other.

    rotated = x cos + swap(x) signed_sin     where swap exchanges the halves, and signed_sin's first half is negated

transformers' attention layers call a function of their module, `apply_rotary_pos_emb`, so there is no layer to
replace. That function is wrapped for the whole process, and stays the stock one unless it is given a `cos` that carries
a faster rotation. Only the rotary embeddings of the model that asked for it put one there.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # of the query, the key, cos and sin
_FUNCTION = "apply_rotary_pos_emb"
_WIDTH = 8  # of the heads that the stock function is tried on


def hook_rotary_embeddings(
    modules: Iterable[nn.Module], choose: Callable[[Tensor, Tensor], Rotate | None]
) -> list[RemovableHandle]:
    """Has attention rotate by `choose(cos, sin)`, which is asked once in each pass. None keeps the earlier choice."""

    def attach(_: nn.Module, __: object, output: Any) -> None:
        if isinstance(output, tuple) and len(output) == 2 and output[0].ndim == 3:
            rotate = choose(*output)
            if rotate:
                output[0].ftcli_rotate = rotate

    rotary = [module for module in modules if type(module).__name__.endswith("RotaryEmbedding")]
    return [module.register_forward_hook(attach) for module in rotary if _wrap_function_of(module)]


def _wrap_function_of(rotary: nn.Module) -> bool:
    """Wraps the function in the rotary embedding's source file. Returns False if that rotates in another way."""
    source = sys.modules[type(rotary).__module__]
    stock: Any = getattr(source, _FUNCTION, None)
    if hasattr(stock, "ftcli_stock"):
        return True
    if not _rotates_halves(stock):
        return False

    def apply(query: Tensor, key: Tensor, cos: Tensor, *others: Any, **options: Any) -> Any:
        is_usual = len(others) == 1 and not options and not torch.compiler.is_compiling()
        if is_usual and hasattr(cos, "ftcli_rotate") and cos.shape[-1] == query.shape[-1]:
            return cos.ftcli_rotate(query, key, cos, *others)
        return stock(query, key, cos, *others, **options)

    apply.ftcli_stock = stock  # type: ignore[attr-defined]
    setattr(source, _FUNCTION, apply)
    return True


def _rotates_halves(function: Any) -> bool:
    rng = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 1, 2, 3, _WIDTH, generator=rng, device="cpu")
    cos, sin = torch.randn(2, 1, 3, _WIDTH, generator=rng, device="cpu")
    expected = in_four_operations(cos, sin)(query, key, cos, sin)
    try:
        return torch.allclose(torch.cat(function(query, key, cos, sin)), torch.cat(expected), atol=1e-5)
    except Exception:  # it takes other arguments, or there is none
        return False


def in_four_operations(cos: Tensor, sin: Tensor) -> Rotate:
    """Returns the rotation for these tables, [rows, tokens, width]. It rounds as the stock function does, in seven."""
    first, second = sin[:, None].chunk(2, -1)
    # The result is kept on `cos`, so it must not hold a view of `cos`, or neither would ever be freed.
    return partial(_rotate, cos[:, None].clone(), torch.cat([-first, second], -1))


def _rotate(cos: Tensor, signed_sin: Tensor, query: Tensor, key: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    half = cos.shape[-1] // 2
    query, key = (x * cos + x.roll(half, -1) * signed_sin for x in (query, key))
    return query, key
