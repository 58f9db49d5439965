"""A CUDA device that computes on the CPU, and keeps CUDA's rules.

Its tensors say that they are on cuda:0, and hold real values. Mixing them with CPU tensors raises, as on a GPU.
Whatever would make the host wait for the GPU's queue is noted in `Simulator.waits`.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from fake_cuda import cards
from fake_cuda.kernels import STAND_INS

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "bincount", "is_nonzero"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_subclass(cls, values, dispatch_device=True, device_for_backend_keys=CUDA)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.prim.device.default, f"{function} outside the simulator"
        return CUDA

    def values_on_host(self):
        """The same memory."""
        plain = torch.empty(0, dtype=self.dtype, device=CPU)
        return plain.set_(self.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy


class Simulator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        self.sync_debug_mode = "default"
        self.recording = None  # the operations of the CUDA graph that is being captured
        self.replays = 0
        self._pinned = {}  # by address; holding them keeps the address from being used again

    def pin(self, tensor):
        copy = tensor.clone()
        self._pinned[copy.untyped_storage().data_ptr()] = copy
        return copy

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.prim.device.default:
            return CUDA
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else "cuda" if is_on_device else "cpu"
        if not is_on_device and target != "cuda":
            return function(*args, **kwargs)

        if name == "_to_copy":
            self._note_copy(args[0], target == "cuda", kwargs.get("non_blocking"))
            kwargs["non_blocking"] = False
        elif name == "copy_":
            self._note_copy(args[1], isinstance(args[0], OnDevice), any(args[2:]))
        elif is_on_device and not kwargs.get("device"):
            self._check(name, args, tensors)
        if target == "cuda" and kwargs.get("device"):
            kwargs["device"] = CPU
        plain = {id(tensor): tensor.values_on_host() if isinstance(tensor, OnDevice) else tensor for tensor in tensors}
        originals = {id(plain[id(tensor)]): tensor for tensor in tensors}

        def placed(result):
            if not isinstance(result, torch.Tensor):
                return result
            if id(result) in originals and function._schema.is_mutable:
                return originals[id(result)]
            return OnDevice(result) if target == "cuda" else result

        args, kwargs = tree_map(lambda leaf: plain.get(id(leaf), leaf), (args, kwargs))
        results = STAND_INS.get(function, function)(*args, **kwargs)
        if self.recording is not None and not function.is_view:
            assert is_on_device or not tensors, "a graph would copy from host memory that is gone by its replay"
            self.recording.append((function, args, kwargs, results))
        return tree_map(placed, results)

    def _note_copy(self, source, to_device, non_blocking):
        if isinstance(source, OnDevice) and not to_device and not non_blocking:
            self._note("read")
        is_pinned = source.untyped_storage().data_ptr() in self._pinned
        if not isinstance(source, OnDevice) and to_device and source.numel() and not (non_blocking and is_pinned):
            self._note("blocking upload")

    def _check(self, name, args, tensors):
        indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
        if name in _READS or any(index.dtype == torch.bool for index in indices):
            self._note("read")
        for tensor in (tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim):
            if not (any(tensor is index for index in indices) and isinstance(args[0], OnDevice)):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
            self._note("blocking upload")

    def _note(self, kind):
        assert self.recording is None, f"a {kind} while a graph is captured"
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        ours = [frame for frame in traceback.extract_stack() if "ftcli" in Path(frame.filename).parts[-3:-1]]
        self.waits.append(f"{kind} in {Path(ours[-1].filename).name}:{ours[-1].name}" if ours else kind)


class Graph:
    """A CUDA graph: the same operations on the same memory, with no Python between them."""

    def __init__(self, simulator):
        self.simulator = simulator
        self.operations = []

    def pool(self):
        return None

    @contextmanager
    def capturing(self, **_):
        self.simulator.recording = self.operations
        try:
            yield
        finally:
            self.simulator.recording = None
        self.operations[-1][-1].fill_(torch.nan)  # a capture computes nothing

    def replay(self):
        self.simulator.replays += 1
        for function, args, kwargs, recorded in self.operations:
            results = STAND_INS.get(function, function)(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def simulated_gpu(architecture=90):
    cards.pretend(architecture)
    event = SimpleNamespace(synchronize=lambda: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": [],
        "empty_cache": None,
        "is_current_stream_capturing": False,
        "memory_allocated": 0,
        "memory_reserved": 0,
        "mem_get_info": (cards.MEMORY, cards.MEMORY),
        "current_stream": SimpleNamespace(record_event=lambda: event),
    }
    for name, answer in answers.items():
        cards.answer_with(torch.cuda, name, answer)
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") is seen as a copy
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that a parameter can become an OnDevice
    with Simulator() as simulator:
        torch.Tensor.pin_memory = lambda tensor: simulator.pin(tensor)
        torch.cuda.CUDAGraph = lambda: Graph(simulator)
        torch.cuda.graph = Graph.capturing
        torch.cuda.get_sync_debug_mode = lambda: simulator.sync_debug_mode
        torch.cuda.set_sync_debug_mode = lambda mode: setattr(simulator, "sync_debug_mode", mode)
        yield simulator
