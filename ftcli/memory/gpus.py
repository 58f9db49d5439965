"""Lists the GPUs that `ftcli plan` knows, and estimates how long a step takes on them."""

from typing import NamedTuple

from ftcli.errors import InputError, listing
from ftcli.memory.activations import Activations
from ftcli.memory.plan import Plan

SHARES_OF_PEAK = (0.45, 0.25)  # of the matrix rate, which a good run and a poor one reach. Assumed, not measured
_SHARES_OF_LINK = (0.8, 0.3)  # likewise, of a PCIe link that other GPUs may share
_HOST_RATES = (100e9, 20e9)  # likewise, the bytes a second that a machine's CPUs read and write in an optimizer's step


class Gpu(NamedTuple):
    """Holds a GPU's figures from its maker's data sheet."""

    gigabytes: float
    teraflops: float  # dense, in half precision with fp32 sums; 0 if that is not known
    link: int  # its PCIe link, in gigabytes a second each way
    has_bf16: bool = True
    has_fp8: bool = False


GPUS = {
    "t4": Gpu(16, 65, 16, has_bf16=False),
    "l4": Gpu(24, 121, 32, has_fp8=True),
    "rtx3090": Gpu(24, 71, 32),
    "rtx4090": Gpu(24, 165, 32, has_fp8=True),
    "rtx5090": Gpu(32, 209, 64, has_fp8=True),
    "a100-40gb": Gpu(40, 312, 32),
    "a6000": Gpu(48, 155, 32),
    "l40s": Gpu(48, 362, 32, has_fp8=True),
    "a100": Gpu(80, 312, 32),
    "h100": Gpu(80, 989, 64, has_fp8=True),
    "h200": Gpu(141, 989, 64, has_fp8=True),
    "b200": Gpu(180, 2250, 64, has_fp8=True),
}


def gpu_named(name: str, is_described: bool = False) -> Gpu:
    """Returns the GPU with this name, in upper or lower case.

    One that is not known raises an InputError, unless flags describe it. It is then taken to be a recent card.
    """
    if name.lower() in GPUS:
        return GPUS[name.lower()]
    if is_described:
        return Gpu(0, 0, link=32, has_fp8=True)
    cause = f"--gpu: {name} is not known." if name else "--gpu is missing."
    fix = f"Write one of {listing(list(GPUS), len(GPUS))}; or describe it, as in --gpu-memory 96GB --teraflops 500."
    raise InputError(f"{cause}\n  {fix}")


def step_seconds(plan: Plan, gpu: Gpu, tokens: float, length: float) -> list[float]:
    """Returns a low and a high estimate of the seconds for a step of `tokens` tokens, in rows of `length`."""
    recipe = plan.recipe
    sizes = Activations(plan.model, size=2, on_cpu=False)
    forward_passes = 1 + recipe.trainer.recomputes + recipe.trainer.needs_reference
    backward_cost = 1 if recipe.adapter else 2  # in forward passes; frozen weights need no gradient
    # These are floating-point operations for one token.
    products = 2 * plan.model.active * (forward_passes + backward_cost)
    attention = 2 * length * sizes.attention_layers * sizes.heads * sizes.head_width * (forward_passes + 2.5)
    at_peak = tokens * (products + attention) / (gpu.teraflops * 1e12 * plan.devices.count)
    return [at_peak / share for share in SHARES_OF_PEAK]


def offload_seconds(plan: Plan, gpu: Gpu, passes: float) -> list[float]:
    """Returns a low and a high estimate of the seconds that offloading adds to a step of `passes` passes a GPU."""
    offloaded = plan.estimate.offloaded
    # A pass fetches the weights on its way forward and again on its way back, and sends its gradients out.
    copied = passes * (2 * offloaded.weights + offloaded.gradients + 2 * offloaded.activations)
    # The update reads the gradients, and reads and writes the optimizer's state and as many weights as gradients.
    updated = plan.devices.on_a_machine * (3 * offloaded.gradients + 2 * offloaded.optimizer)
    bounds = zip(_SHARES_OF_LINK, _HOST_RATES, strict=True)
    return [copied / (gpu.link * 1e9 * share) + updated / rate for share, rate in bounds]
