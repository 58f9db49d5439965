"""A CUDA device that computes on the CPU, and keeps CUDA's rules.

device.cpp makes its tensors, which hold real values. Mixing them with CPU tensors raises, as on a GPU. This module adds
what torch.cuda says and does. Streams and events do nothing, since every operation ends before the next begins.
"""

import os
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # which is to find no GPU when it is imported

from fake_cuda import cards, nccl
from fake_cuda.kernels import STAND_INS
from fake_cuda.waits import Graph, Watcher

_library = torch.library.Library("aten", "IMPL")
_collectives = torch.library.Library("c10d", "IMPL")


class Queue:
    """A stream, or an event in one."""

    device = torch.device("cuda", 0)
    cuda_stream = stream_id = 0

    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        return event or Queue()

    def record(self, *_):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)

    def _nothing(self, *_, **__):
        pass

    wait = wait_event = wait_stream = synchronize = __enter__ = __exit__ = _nothing


class HostGenerator(torch.Generator):
    """This build of torch has no generator for CUDA, and the simulated kernels are the CPU's."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install(gpus=1):
    """Gives this process an H100, and returns what watches it. Each of several ranks takes its own for cuda:0."""
    with patch.object(torch, "compile", lambda function, **_: function):
        import bitsandbytes  # noqa: F401  (it finds no GPU, and so uses its kernels that are plain torch)
    torch.ops.load_library(Path(os.environ["LD_PRELOAD"]).with_name("device.so"))
    for operator, stand_in in STAND_INS.items():
        _library.impl(operator, stand_in, "CUDA")
    with warnings.catch_warnings(action="ignore"):  # that these override torch's
        nccl.install(_collectives)
    torch.UntypedStorage.resize_ = _resize_storage
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") is seen as a copy

    cards.pretend(90)
    answers = {
        "is_available": True,
        "device_count": gpus,
        "get_arch_list": [],
        "is_initialized": True,
        "graph_pool_handle": (0, 1),
        "utilization": 75,
        "mem_get_info": (cards.MEMORY, cards.MEMORY),
        "memory_stats": {},
        **dict.fromkeys(["memory_allocated", "memory_reserved", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], 1),
        **dict.fromkeys(["empty_cache", "synchronize", "reset_peak_memory_stats", "set_stream", "set_rng_state"], None),
        **dict.fromkeys(["current_stream", "default_stream"], Queue()),
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        cards.answer_with(torch.cuda, name, answer)
    torch.cuda.Stream = torch.cuda.Event = Queue
    for name in ("range_push", "range_pop"):
        cards.answer_with(torch.cuda.nvtx, name, None)

    watcher = Graph.watcher = Watcher()
    torch.cuda.is_current_stream_capturing = lambda: watcher.recording is not None
    torch.cuda.get_rng_state = watcher.random_state
    generator = SimpleNamespace(clone_state=lambda: None, graphsafe_set_state=lambda _: None)
    torch.cuda.default_generators = (generator,) * gpus
    torch.Generator = HostGenerator
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        cards.answer_with(torch._C, name, None)
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = Graph.capturing
    torch.cuda.get_sync_debug_mode = lambda: watcher.sync_debug_mode
    torch.cuda.set_sync_debug_mode = watcher.set_sync_debug_mode
    torch.Tensor.record_stream = lambda *_: None
    return watcher


def _resize_storage(storage, size, resize_on_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize_on_host(storage, size)
    torch.ops.fake_cuda.resize_storage(torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage), size)
    return storage
