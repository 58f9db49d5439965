"""Sums a profiled step's kernels by name and by kind."""

import re
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile, supported_activities

KINDS = {  # a kernel is of the first kind whose pattern is in its name, or else "other"
    "attention": "flash|fmha|flex|attention|sdpa",
    "products": r"gemm|nvjet|cutlass|cublas|splitk|aten::(add|b)?mm",
    "copies": "memcpy|memset|aten::copy_",
}
_LISTED = 40


def profiler() -> profile:
    """Returns a profiler of the GPU's kernels. Without a GPU, torch's operators stand in for them, and overlap."""
    return profile(activities=[ProfilerActivity.CUDA if _sees_kernels() else ProfilerActivity.CPU])


def _sees_kernels() -> bool:
    return torch.cuda.is_available() and ProfilerActivity.CUDA in supported_activities()


def summary(profiled: Any) -> dict[str, Any]:
    """Returns the number of kernels, the seconds in each kind, and the kernels that took longest."""
    device = DeviceType.CUDA if _sees_kernels() else DeviceType.CPU
    seconds: dict[str, float] = defaultdict(float)
    calls = Counter[str]()
    for event in profiled.profiler.kineto_results.events():  # torch's own summaries are too slow for grpo's step
        if event.device_type() == device and not event.is_user_annotation():
            seconds[event.name()] += event.duration_ns() / 1e9
            calls[event.name()] += 1

    by_kind = dict.fromkeys([*KINDS, "other"], 0.0)
    for name, taken in seconds.items():
        by_kind[kind_of(name)] += taken
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_LISTED]
    longest = [{"name": name[:160], "calls": calls[name], "seconds": seconds[name]} for name in names]
    return {"kernels": calls.total(), "seconds": by_kind, "longest": longest}


def kind_of(kernel: str) -> str:
    for kind, pattern in KINDS.items():
        if re.search(pattern, kernel, re.IGNORECASE):
            return kind
    return "other"
