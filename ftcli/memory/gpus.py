"""The GPUs that `ftcli plan` knows, and how long training might take on them."""

from typing import NamedTuple

from ftcli.errors import InputError, listing
from ftcli.memory.activations import Activations
from ftcli.memory.plan import Plan

SHARES_OF_PEAK = (0.45, 0.25)  # of the matrix rate, which a good run and a poor one reach. Assumed, not measured


class Gpu(NamedTuple):
    """From its maker's data sheet."""

    gigabytes: int
    teraflops: int  # dense, in half precision with fp32 sums
    has_bf16: bool = True


GPUS = {
    "t4": Gpu(16, 65, has_bf16=False),
    "l4": Gpu(24, 121),
    "rtx3090": Gpu(24, 71),
    "rtx4090": Gpu(24, 165),
    "rtx5090": Gpu(32, 209),
    "a100-40gb": Gpu(40, 312),
    "a6000": Gpu(48, 155),
    "l40s": Gpu(48, 362),
    "a100": Gpu(80, 312),
    "h100": Gpu(80, 989),
    "h200": Gpu(141, 989),
    "b200": Gpu(180, 2250),
}


def gpu_named(name: str) -> Gpu:
    """It raises for one that is not known."""
    if name.lower() not in GPUS:
        fix = f"Write one of {listing(list(GPUS), len(GPUS))}; engine.device_memory changes its memory."
        raise InputError(f"--gpu: {name} is not known.\n  {fix}")
    return GPUS[name.lower()]


def step_seconds(plan: Plan, gpu: Gpu, tokens: float, length: float) -> list[float]:
    """The least and the most for a step that computes so many tokens, in rows of that length."""
    recipe = plan.recipe
    sizes = Activations(plan.model, size=2, on_cpu=False)
    forward_passes = 1 + recipe.trainer.recomputes + recipe.trainer.needs_reference
    products = 2 * plan.model.active * (forward_passes + (1 if recipe.adapter else 2))
    attention = 2 * length * sizes.attention_layers * sizes.heads * sizes.head_width * (forward_passes + 2.5)
    at_peak = tokens * (products + attention) / (gpu.teraflops * 1e12 * plan.devices.count)
    return [at_peak / share for share in SHARES_OF_PEAK]
