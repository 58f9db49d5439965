"""What torch.cuda says of a GPU that is not there."""

import os
from types import SimpleNamespace

import torch

# The most shared memory that one block may ask for, in bytes: an A100, an RTX 3090, an RTX 4090, an H100, a T4.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 75: 64 * 1024}
MEMORY = 80 * 10**9


def pretend(architecture):
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        name=f"sm{architecture}",
        uuid=os.getpid(),
        gcnArchName="",
        major=major,
        minor=minor,
        total_memory=MEMORY,
        shared_memory_per_block_optin=SHARED_MEMORY[architecture],
        multi_processor_count=100,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=1536,
        max_threads_per_block=1024,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        warp_size=32,
        L2_cache_size=1 << 25,
    )
    answers = {
        "_lazy_init": None,
        "set_device": None,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "is_bf16_supported": major >= 8,
    }
    for name, answer in answers.items():
        answer_with(torch.cuda, name, answer)
    answer_with(torch.cuda.amp.common, "amp_definitely_not_available", False)
    torch.autograd.set_multithreading_enabled(False)  # a dispatch mode belongs to one thread
    return properties


def pretend_for_inductor(architecture):
    """So that it writes Triton code for that card."""
    import torch._inductor.scheduler
    from torch._dynamo.device_interface import CudaInterface

    properties = pretend(architecture)
    answers = [
        (torch.utils._triton, "triton_hash_with_backend", "offline"),
        (torch._inductor.scheduler, "has_triton", True),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface.Worker, "get_device_properties", properties),
        (CudaInterface, "get_compute_capability", 10 * properties.major + properties.minor),
    ]
    for owner, name, answer in answers:
        answer_with(owner, name, answer)


def answer_with(owner, name, answer):
    setattr(owner, name, lambda *_, **__: answer)
