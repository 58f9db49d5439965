"""Sums a profiled step's kernels by name and by kind."""

import re
from collections import Counter
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

KINDS = {  # a kernel is of the first kind whose pattern is in its name, or else "other"
    "attention": "flash|fmha|flex|attention|sdpa",
    "products": r"gemm|nvjet|cutlass|cublas|splitk|aten::(add|b)?mm",
    "copies": "memcpy|memset|aten::copy_",
}
_LISTED = 40


def profiler(on_gpu: bool) -> profile:
    return profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])


def summary(profiled: profile, on_gpu: bool) -> dict[str, Any]:
    """Returns the number of kernels, the seconds in each kind, and the kernels that took longest.

    On a CPU, torch's operators stand in for kernels.
    """
    seconds = Counter[str]()
    calls = Counter[str]()
    for event in profiled.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            seconds[event.key] += (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
            calls[event.key] += event.count

    by_kind = dict.fromkeys([*KINDS, "other"], 0.0)
    for name, taken in seconds.items():
        by_kind[kind_of(name)] += taken
    longest = [{"name": name[:160], "calls": calls[name], "seconds": taken} for name, taken in seconds.most_common()]
    return {"kernels": calls.total(), "seconds": by_kind, "longest": longest[:_LISTED]}


def kind_of(kernel: str) -> str:
    for kind, pattern in KINDS.items():
        if re.search(pattern, kernel, re.IGNORECASE):
            return kind
    return "other"
