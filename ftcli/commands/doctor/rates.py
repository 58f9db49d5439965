"""The arithmetic that a model needs, the rate at which a device can do it, and the memory that a process has taken."""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ftcli.commands.doctor.random_models import skeleton
from ftcli.model.loading import expert_count
from ftcli.model.weight_roles import blocks


def forward_operations(config: Any, tokens: int, scored_tokens: int, trusted: bool = False) -> float:
    """In the layers' linear maps and in the head. Attention and LoRA are left out, so this is the least."""
    model = skeleton(config, trusted)
    chosen = getattr(config, "num_experts_per_tok", 1) / (expert_count(config) or 1)
    matrices = [p for layer in blocks(model) for p in layer.parameters() if p.ndim > 1]
    layers = sum(p.numel() * (chosen if p.ndim == 3 else 1) for p in matrices)
    return float(2 * (layers * tokens + model.get_output_embeddings().weight.numel() * scored_tokens))


def matrix_rates(device: torch.device, dtype: torch.dtype, seconds: float = 2) -> list[float]:
    """Operations a second in each of the large products that the time allows, after one to warm up."""
    size = 8192 if device.type == "cuda" else 2048
    times = list[float]()
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product = torch.empty_like(matrix)
    while sum(times[1:]) < seconds:
        started = time.perf_counter()
        float(torch.mm(matrix, matrix, out=product)[0, 0])
        times.append(time.perf_counter() - started)
    return [2 * size**3 / taken for taken in times[1:]]


def peak_memory(device: torch.device) -> int:
    """The most that torch has held of a GPU, or that the process has of the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":  # which keeps what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would count what the parent held when it started this process.
    return 1024 * int(Path("/proc/self/status").read_text(encoding="ascii").partition("VmHWM:")[2].split()[0])
