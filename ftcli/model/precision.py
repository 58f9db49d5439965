"""Choosing the arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftcli.errors import InputError
from ftcli.recipe.trainers import Precision

DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}


def precision_of(dtype: torch.dtype | None) -> Precision:
    """That of a checkpoint's type; fp32 if it states none."""
    return next((name for name in DTYPES if DTYPES[name] == dtype), Precision.FP32)


def has_bf16(device: torch.device) -> bool:
    """Whether it computes in bf16 natively. Emulated, bf16 is about ten times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    units: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return bool(units.get("amx_bf16") or units.get("avx512_bf16"))


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether CUDA may round the factors of an fp32 product to 10 bits."""
    settings = torch.backends.cuda.matmul
    changes = allowed != (settings.fp32_precision == "tf32")
    if changes:
        settings.allow_tf32 = allowed  # this older switch sets both, and torch refuses to read it if they disagree
    try:
        yield
    finally:
        if changes:
            settings.allow_tf32 = not allowed


def choose_precision(asked: Precision, device: torch.device) -> Precision:
    """What is asked for, or for auto the fastest that the device does natively."""
    if asked == Precision.BF16 and device.type == "cuda" and not has_bf16(device):
        raise InputError("trainer.precision: this GPU has no bf16.\n  Write auto or fp16.")
    if asked != Precision.AUTO:
        return asked
    return Precision.BF16 if has_bf16(device) else Precision.FP16 if device.type == "cuda" else Precision.FP32
