"""Choosing the arithmetic."""

import torch

from ftcli.errors import InputError
from ftcli.recipe.trainers import Precision

DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}


def choose_precision(asked: Precision, device: torch.device) -> Precision:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if asked == Precision.BF16 and not native:
            raise InputError("trainer.precision: this GPU has no bf16.\n  Write auto or fp16.")
        fastest = Precision.BF16 if native else Precision.FP16
    else:
        units: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
        fastest = Precision.BF16 if units.get("amx_bf16") or units.get("avx512_bf16") else Precision.FP32
    return fastest if asked == Precision.AUTO else asked
