"""Chooses the floating-point precision that a device computes in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftcli.errors import InputError
from ftcli.recipe.trainers import Precision

DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}
DTYPES[Precision.FP8] = torch.bfloat16  # all but the large products of a training step
_OLDEST_WITH_FP8 = (8, 9)  # the compute capability of the L4, L40S and RTX 4090


def precision_of(dtype: torch.dtype | None) -> Precision:
    """Returns the Precision of a torch dtype. It is fp32 for None, as when a checkpoint states no type."""
    return next((name for name in DTYPES if DTYPES[name] == dtype), Precision.FP32)


def compute_capability(device: torch.device) -> tuple[int, int]:
    """Returns an NVIDIA GPU's compute capability, such as (9, 0) for an H100, or (0, 0) for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8(device: torch.device) -> bool:
    """Returns whether the device multiplies matrices in FP8."""
    return compute_capability(device) >= _OLDEST_WITH_FP8


def has_bf16(device: torch.device) -> bool:
    """Returns whether the device computes in bf16 natively. Emulated, bf16 is about ten times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # older versions of torch lack it
        return False
    units = torch.cpu.get_capabilities()
    return bool(units.get("amx_bf16") or units.get("avx512_bf16"))


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 inside the block. With it, CUDA rounds the factors of an fp32 product to 10 bits."""
    settings = torch.backends.cuda.matmul
    changes = allowed != (settings.fp32_precision == "tf32")
    if changes:
        settings.allow_tf32 = allowed  # this older switch sets both, and torch refuses to read it if they disagree
    try:
        yield
    finally:
        if changes:
            settings.allow_tf32 = not allowed


def choose_precision(requested: Precision, device: torch.device) -> Precision:
    """Returns the requested precision, or for auto the fastest that the device computes in natively."""
    return precision_for(requested, device.type == "cuda", has_bf16(device), has_fp8(device))


def precision_for(requested: Precision, is_gpu: bool, supports_bf16: bool, supports_fp8: bool) -> Precision:
    """Chooses the precision for a device that need not be here. It raises for a type that a GPU lacks."""
    if requested == Precision.FP8 and is_gpu and not supports_fp8:
        raise InputError("trainer.precision: this GPU has no FP8, which came with the L4 and the H100.\n  Write auto.")
    if requested == Precision.BF16 and is_gpu and not supports_bf16:
        raise InputError("trainer.precision: this GPU has no bf16.\n  Write auto or fp16.")
    if requested != Precision.AUTO:
        return requested
    if supports_bf16:
        return Precision.BF16
    if is_gpu:
        return Precision.FP16
    return Precision.FP32
