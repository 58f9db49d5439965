"""Compares ways of updating bf16 weights with fp32 masters, by the evaluation loss of a full fine-tune.

python -m benchmarks.compact RECIPE [--ways fp32,masters,stochastic,compensated,nearest] [OVERRIDE ...]

    fp32          trainer.precision: fp32. The other four compute in bf16
    masters       optimizer.compact: false
    stochastic    optimizer.compact: true
    compensated   as that, but rounded to the nearest, with the error kept in 2 more bytes and added to the next update
    nearest       as that, with the error dropped, which is what plain bf16 does
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ftcli.cli.app import app
from ftcli.engines.compact import CompactEngine
from ftcli.model.precision import has_bf16

WAYS = ("fp32", "masters", "stochastic", "compensated", "nearest")
_ROUNDING = "ftcli.engines.compact.round_stochastically"


@contextmanager
def fast_bf16_products() -> Iterator[None]:
    """Multiplies bf16 matrices in fp32 and rounds the result, as a GPU does. A CPU without bf16 is then usable."""
    operator = torch.ops.aten.mm.default
    stock = torch.library.get_kernel(operator, "CPU")

    def product(keys: Any, left: Tensor, right: Tensor) -> Any:
        if left.dtype != torch.bfloat16:
            return stock.call_boxed(keys, left, right)
        return stock.call_boxed(keys, left.float(), right.float()).bfloat16()

    library = torch.library.Library("aten", "IMPL")
    if not has_bf16(torch.device("cpu")):
        library.impl(operator, product, "CPU", with_keyset=True, allow_override=True)
    yield
    del library


@contextmanager
def compensated() -> Iterator[None]:
    """Gives the compact engine Kahan's summation in place of stochastic rounding."""
    errors: dict[Tensor, Tensor] = {}
    update = CompactEngine._update

    def with_error(engine: CompactEngine, parameter: Tensor, gradient: Tensor, seed: int) -> None:
        def rounded(weight: Tensor, dtype: torch.dtype, _: int) -> Tensor:
            exact = weight + errors.get(parameter, 0)
            errors[parameter] = (exact - exact.to(dtype)).to(dtype)
            return exact.to(dtype)

        with patch(_ROUNDING, rounded):
            update(engine, parameter, gradient, seed)

    with patch.object(CompactEngine, "_update", with_error):
        yield


def losses(recipe: Path, way: str, overrides: list[str]) -> list[float]:
    """Trains in one way, and returns the loss of each evaluation."""
    changes: dict[str, Any] = {
        "compensated": compensated(),
        "nearest": patch(_ROUNDING, lambda weight, dtype, _: weight.to(dtype)),
    }
    with tempfile.TemporaryDirectory() as folder, fast_bf16_products(), changes.get(way, nullcontext()):
        settings = [f"trainer.precision={'fp32' if way == 'fp32' else 'bf16'}", f"output_dir={folder}/run"]
        settings.append(f"optimizer.compact={way not in ('fp32', 'masters')}")
        app(["train", str(recipe), *overrides, *settings], standalone_mode=False)  # in this process, with the patches
        lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text(encoding="utf-8").splitlines())
        return [line["loss"] for line in lines if line["split"] == "eval"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--ways", default=",".join(WAYS))
    arguments = parser.parse_intermixed_args()
    for way in arguments.ways.split(","):
        print(way, *(f"{loss:.4f}" for loss in losses(arguments.recipe, way, arguments.overrides)), flush=True)
