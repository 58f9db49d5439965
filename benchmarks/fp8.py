"""Trains SmolLM2-135M-Instruct on GSM8K in bf16 and in FP8, and compares the evaluation losses.

python -m benchmarks.fp8 DATA FOLDER
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftcli import Observer
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.model.precision import has_bf16
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest


class ProductsInFp32(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32 and rounds the result, as a GPU does. Some CPUs are far slower in bf16."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name not in ("mm", "addmm", "addmm_") or args[0].dtype != torch.bfloat16 or "out" in (kwargs or {}):
            return function(*args, **(kwargs or {}))
        result = function(*(matrix.float() for matrix in args), **(kwargs or {}))
        return args[0].copy_(result) if name == "addmm_" else result.bfloat16()


def evaluation_losses(data: Path, folder: Path, precision: str) -> list[float]:
    """Trains with LoRA, and returns the losses on test rows before and after."""
    rows = {"train": str(data / "gsm8k/train.jsonl"), "eval": {"path": str(data / "gsm8k/test.jsonl"), "limit": 48}}
    recipe = {
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "adapter": {"r": 16},
        "data": rows | {"prompt": "{question}", "completion": "{answer}"},
        "trainer": {"precision": precision, "batch_size": 4, "max_steps": 40},
        "optimizer": {"learning_rate": 1e-3},
        "output_dir": str(folder / precision),
    }
    is_slow = not (torch.cuda.is_available() or has_bf16(torch.device("cpu")))
    path = folder / f"{precision}.yaml"
    path.write_text(json.dumps(recipe))
    with ProductsInFp32() if is_slow else nullcontext(), join(sharded=False) as ranks:  # type: ignore[no-untyped-call]
        outcome = train_on_rank(load_recipe(path), Request(), ranks, StopRequest(), Observer())
    return [line["loss"] for line in outcome.history.lines if line["split"] == "eval"]


if __name__ == "__main__":
    data, folder = (Path(argument).absolute() for argument in sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    (before, in_bf16), (_, in_fp8) = (evaluation_losses(data, folder, name) for name in ("bf16", "fp8"))
    print(f"From {before:.4f} to {in_bf16:.4f} in bf16, and to {in_fp8:.4f} in FP8: {in_fp8 / in_bf16 - 1:+.2%}")
