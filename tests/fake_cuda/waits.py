"""Notes whatever would make the host wait for the GPU's queue, and records CUDA graphs."""

import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "bincount", "is_nonzero"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


def _tensors(values):
    """Finds them several times as fast as torch's pytree does."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, list | tuple) else []


class Watcher(TorchDispatchMode):
    """Sees the operations of its own thread, while it is entered."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.sync_debug_mode = "default"
        self.recording = None  # the operations of the CUDA graph that is being captured
        self.overwritten = []  # meanwhile: each tensor that an operation changes, with its earlier values
        self.rejects_recording = False  # at its end
        self.replays = 0
        self.kernels = set()  # the names of some that have run
        self.calls = 0  # that start work on the device: operations, Triton's kernels and replays
        self._entered_to_debug = False

    @property
    def is_entered(self):
        return self in torch.utils._python_dispatch._get_current_dispatch_mode_stack()

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode
        if mode == "error" and not self.is_entered:
            self._entered_to_debug = True
            self.__enter__()
        elif mode != "error" and self._entered_to_debug:
            self._entered_to_debug = False
            self.__exit__(None, None, None)

    def random_state(self, *_):
        """The device's random numbers are the CPU's."""
        assert self.recording is None, "the random state is read while a graph is captured"
        return torch.get_rng_state()

    def launch(self, kernel, tensors):
        """Runs a kernel that torch's dispatcher does not see, and that may change any of these tensors."""
        self.calls += 1
        with _disable_current_modes():
            if self.recording is not None:
                self.overwritten += [(tensor, tensor.detach().clone()) for tensor in tensors]
                self.recording.append((kernel, (), {}, None))
            kernel()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = _tensors((args, kwargs))
        is_on_device = any(tensor.is_cuda for tensor in tensors)
        to_device = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else is_on_device
        if name == "_to_copy":
            self._note_copy(args[0], to_device, kwargs.get("non_blocking"))
        elif name == "copy_":
            self._note_copy(args[1], args[0].is_cuda, any(args[2:]))
        elif is_on_device:
            self._note_indexing_or_read(name, args)

        if self.recording is not None:
            self.overwritten += [(tensor, tensor.detach().clone()) for tensor in _written_by(function, args, kwargs)]
        results = function(*args, **kwargs)
        self.calls += (is_on_device or to_device) and not (function.is_view or name in _NO_KERNEL)
        if self.recording is not None and (is_on_device or to_device) and not function.is_view:
            assert is_on_device or not tensors, "a graph would copy from host memory that is gone by its replay"
            # The memory is what counts, and not the tensors, whose autograd graphs must be able to end.
            self.recording.append(
                (function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, results)))
            )
        return results

    def _note_copy(self, source, to_device, non_blocking):
        if source.is_cuda and not to_device and not non_blocking:
            self._note("read")
        if source.is_cpu and to_device and source.numel() and not (non_blocking and source.is_pinned()):
            self._note("blocking upload")

    def _note_indexing_or_read(self, name, args):
        indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
        if name in _READS or any(index.dtype == torch.bool for index in indices):
            self._note("read")
        for _ in (index for index in indices if index.is_cpu and index.ndim):
            self._note("blocking upload")

    def _note(self, kind):
        assert self.recording is None, f"a {kind} while a graph is captured"
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        # A wait within transformers' code for a model is not ftcli's to avoid.
        folders = (Path(frame.filename).parts[-5:-1] for frame in reversed(traceback.extract_stack()))
        innermost = next((parts for parts in folders if {"ftcli", "transformers"} & set(parts)), ())
        self.waits.append(f"{kind} in transformers" if "transformers" in innermost else kind)


def _written_by(function, args, kwargs):
    arguments = function._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in arguments if argument.is_write]
    return [tensor for tensor in _tensors(written) if tensor.is_cuda]


class Graph:
    """A CUDA graph: the same operations on the same memory, with no Python between them."""

    watcher = None  # the device's

    def __init__(self):
        self.operations = []

    @contextmanager
    def capturing(self, *_, **__):
        self.watcher.recording = self.operations
        random_state = torch.get_rng_state()
        try:
            with nullcontext() if self.watcher.is_entered else self.watcher:
                yield
        finally:
            self.watcher.recording = None
            torch.set_rng_state(random_state)
            self._undo()
        if self.watcher.rejects_recording:
            self.watcher.rejects_recording = False
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def _undo(self):
        """A capture computes nothing. So what was there is as it was, and what the operations made is unwritten."""
        with _disable_current_modes():
            while self.watcher.overwritten:
                tensor, values = self.watcher.overwritten.pop()
                tensor.data.copy_(values)
            for _, args, kwargs, results in self.operations:
                given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
                for result in _tensors(results):
                    if result.is_floating_point() and result.untyped_storage().data_ptr() not in given:
                        result.data.fill_(torch.nan)

    def replay(self):
        self.watcher.replays += 1
        self.watcher.calls += 1
        with torch.no_grad(), torch.autocast("cuda", enabled=False), _disable_current_modes():
            for function, args, kwargs, recorded in self.operations:
                results = function(*args, **kwargs)
                for old, new in zip(_tensors(recorded), _tensors(results), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
