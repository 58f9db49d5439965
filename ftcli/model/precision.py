"""Choosing the arithmetic."""

import torch

from ftcli.errors import InputError
from ftcli.recipe.trainers import Precision

DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}


def has_bf16(device: torch.device) -> bool:
    """Whether it computes in bf16 natively. Emulated, bf16 is about ten times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    units: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return bool(units.get("amx_bf16") or units.get("avx512_bf16"))


def choose_precision(asked: Precision, device: torch.device) -> Precision:
    if asked == Precision.BF16 and device.type == "cuda" and not has_bf16(device):
        raise InputError("trainer.precision: this GPU has no bf16.\n  Write auto or fp16.")
    if asked != Precision.AUTO:
        return asked
    return Precision.BF16 if has_bf16(device) else Precision.FP16 if device.type == "cuda" else Precision.FP32
