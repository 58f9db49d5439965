"""Liger's Triton kernels for the RMS norms, RoPE, the gate and cross-entropy. They need no torch.compile.

A compiled layer leaves the kernels out, since Inductor fuses the same work with its neighbours.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftcli.forward.fused import rope
from ftcli.forward.fused.recognition import is_gated_mlp, is_offset_rms_norm, is_rms_norm, is_silu_mlp
from ftcli.model.patching import forward_of, replace_forward

_LOGITS_IN_A_BLOCK = 1 << 15


def is_installed() -> bool:
    return find_spec("liger_kernel") is not None


@cache
def _operations(name: str) -> Any:
    """Imports one of Liger's modules. That takes a second, which only a GPU repays."""
    return import_module(f"liger_kernel.ops.{name}")


def use_kernels(modules: Iterable[nn.Module], is_on: Callable[[], bool]) -> Callable[[], None]:
    """Has the modules that Liger has a kernel for take it whenever `is_on` says so. Returns what undoes that."""
    modules = list(modules)
    kernels = {module: _kernel_for(module) for module in modules}
    undos = [
        replace_forward(module, partial(_either, is_on, kernel, forward_of(module)))
        for module, kernel in kernels.items()
        if kernel
    ]
    undos += [hook.remove for hook in rope.hook_rotary_embeddings(modules, lambda *_: _rotate if is_on() else None)]

    def undo() -> None:
        for step in undos:
            step()

    return undo


def _either(is_on: Callable[[], bool], kernel: Any, otherwise: Any, hidden: Tensor) -> Any:
    takes_kernel = not torch.compiler.is_compiling() and is_on() and hidden.numel()
    return kernel(hidden) if takes_kernel else otherwise(hidden)


def _kernel_for(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    if is_rms_norm(module):
        return partial(_norm, module)
    if is_offset_rms_norm(module):
        return partial(_offset_norm, module)
    if is_silu_mlp(module):
        return partial(_mlp, "swiglu", "LigerSiLUMulFunction", module)
    if is_gated_mlp(module, partial(F.gelu, approximate="tanh")):
        return partial(_mlp, "geglu", "LigerGELUMulFunction", module)
    return None


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon, has_offset=False)


def _offset_norm(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.eps, has_offset=True)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, has_offset: bool) -> Tensor:
    """Returns the normed rows times the weight, or with `has_offset` times 1 + weight, in the rows' type."""
    rounding = "gemma" if has_offset else "llama"
    in_place = False  # a residual connection may need the gradient that would be overwritten
    function = _operations("rms_norm").LigerRMSNormFunction
    result: Tensor = function.apply(hidden, weight, epsilon, float(has_offset), rounding, in_place)
    return result


def _mlp(source: str, function: str, mlp: Any, hidden: Tensor) -> Tensor:
    gated = getattr(_operations(source), function).apply(mlp.gate_proj(hidden), mlp.up_proj(hidden))
    result: Tensor = mlp.down_proj(gated)
    return result


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _operations("rope").LigerRopeFunction.apply(query, key, cos, sin)


def log_probs(products: Tensor, ids: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """Returns each target's log-probability in fp32, and whether it is the likeliest token.

    If `products`, [rows, vocabulary], needs a gradient, the gradient takes its place in memory.
    """
    needs_gradient = torch.is_grad_enabled() and products.requires_grad
    results: tuple[Tensor, Tensor] = _CrossEntropy.apply(products, ids, cap, needs_gradient)  # type: ignore[no-untyped-call]
    return results


class _CrossEntropy(torch.autograd.Function):
    """Launches Liger's kernel directly, because Liger's function reads the ids back, and so waits for the GPU."""

    @staticmethod
    def forward(context: Any, products: Tensor, ids: Tensor, cap: float | None, needs_gradient: bool) -> Any:
        products = products.detach().contiguous()
        rows, vocabulary = products.shape
        losses, is_likeliest = torch.empty(2, rows, device=products.device)
        _operations("cross_entropy").liger_cross_entropy_kernel[(rows,)](
            X_ptr=products,
            X_stride=vocabulary,
            Y_ptr=ids.contiguous(),
            Y_stride=1,
            loss_ptr=losses,
            loss_stride=1,
            token_accuracy_ptr=is_likeliest,
            token_accuracy_stride=1,
            n_cols=vocabulary,
            softcap=cap,
            reduction="none",
            HAS_SOFTCAPPING=cap is not None,
            HAS_GRADIENTS=needs_gradient,
            RETURN_TOKEN_ACCURACY=True,
            BLOCK_SIZE=min(_LOGITS_IN_A_BLOCK, 1 << (vocabulary - 1).bit_length()),
            num_warps=32,
            **_UNUSED_BY_CROSS_ENTROPY,
        )
        is_likeliest = is_likeliest > 0
        context.save_for_backward(products)
        context.mark_non_differentiable(is_likeliest)
        return -losses, is_likeliest

    @staticmethod
    def backward(context: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (slopes_of_losses,) = context.saved_tensors
        return slopes_of_losses.mul_(-upstream[:, None]), None, None, None


_UNUSED_BY_CROSS_ENTROPY = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["HAS_WEIGHT", "RETURN_Z_LOSS", "RETURN_PREDICTED_TOKENS"], False),
    **dict.fromkeys(["sum_non_ignore_weight", "weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    "n_non_ignore": 0,
    "predicted_tokens_stride": 0,
    "ignore_index": -100,
}
