"""Replays the model's body in a training pass as two CUDA graphs: one forward, and one backward.

The host then makes the same few calls at any depth. The head and the loss stay outside the graphs, so any objective
works, and no target is padded.

A micro-batch is one row of tokens and a few tables of attention. The row is padded to one of 16 sizes in each doubling,
so a graph serves many micro-batches. No real token sees the padding, and it gets no gradient. All the graphs share one
pool of memory, which is as large as the largest needs.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from ftcli.data.packing import rounded_up
from ftcli.errors import is_out_of_memory
from ftcli.forward.attention.dispatch import UnsupportedError
from ftcli.forward.attention.plan import GPU_KERNELS, AttentionPlan
from ftcli.forward.compile import without_autocast_cache
from ftcli.forward.cuda_graphs import record, refusing_waits

Outputs = dict[str, Sequence[Tensor]]  # see ForwardContext.outputs
_PADDING = {"input_ids": 0, "attention_mask": 1, "position_ids": 0}
_MOST_RECORDINGS = 96  # each keeps some megabytes of the driver's memory
SMALLEST = 256  # tokens


def padded_size(tokens: int) -> int:
    """Returns the size that a micro-batch is padded to."""
    return rounded_up(tokens, steps=16, least=SMALLEST)


@dataclass
class _Recording:
    forward: Any
    backward: Any
    size: int
    inputs: list[Tensor]  # that the graphs read
    outputs: Outputs  # that the forward graph writes


class Replay:
    """Runs a model's body from recorded graphs, and records a graph for each new size."""

    def __init__(self, body: nn.Module) -> None:
        self.records = True  # or it only pads, which the self-check compares a replay with
        self.on_failure: Callable[[Exception], None] | None = None  # without it, a failure to record raises
        self.seconds_to_record: list[float] = []  # for each pair of graphs so far
        self._body = body
        self._stream: Any = None
        self._pass = 0  # the number of the latest replay
        self.release()

    def release(self) -> None:
        """Forgets the graphs, and so gives their memory back. Gradients that have been added up are kept."""
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None
        self._gradients: dict[Tensor, Tensor] = {}  # by parameter: where the backward graphs add its gradient
        # A forward graph writes the hidden states here, and a backward graph reads their gradient from here.
        self._hidden = torch.empty(0)

    def run(self, kwargs: dict[str, Any], outputs: Outputs) -> Tensor | None:
        """Returns the hidden states, [tokens, width], or None if this pass must run without graphs.

        `kwargs` are the body's arguments. What the model's hooks put in `outputs` is there after a replay too.
        """
        self._take_over_gradients()  # for a pass without graphs too, or there would be two copies
        plan: AttentionPlan = kwargs["ftcli_tree"]
        if plan.wrappers or outputs or kwargs.keys() != {*_PADDING, "ftcli_tree"}:
            return None
        tokens = len(plan.ends)
        size = padded_size(tokens)
        static = replace(plan, static_size=size, on_failure=None)
        device = kwargs["input_ids"].device
        kernels = {kind: static.kernel_for(kind, device) for kind in plan.kinds}
        if not set(kernels.values()) <= set(GPU_KERNELS):
            return None
        padded = {name: F.pad(kwargs[name], (0, size - tokens), value=value) for name, value in _PADDING.items()}
        forward = partial(self._forward, padded, static)
        if not self.records:
            hidden = forward()
            outputs |= _first_rows(outputs, tokens)
            return hidden[:tokens]

        tables = [static.tables(kernel, kind.window, device) for kind, kernel in kernels.items()]
        leaves = tree_leaves([padded, tables])
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        shapes = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        key = tuple(kernels.items()), shapes, self._body.training
        if key not in self._recordings and not self._try_recording(key, forward, inputs, size, outputs):
            return None
        recording = self._recordings[key]
        if inputs is not recording.inputs:
            torch._foreach_copy_(recording.inputs, inputs)
        anchor = torch.empty(0, requires_grad=True)  # so that autograd calls the backward pass
        replayed: Tensor = _Replayed.apply(anchor, self, recording, tokens)  # type: ignore[no-untyped-call]
        outputs |= _first_rows(recording.outputs, tokens)
        return replayed

    def _forward(self, padded: dict[str, Tensor], plan: AttentionPlan) -> Tensor:
        kinds = len(plan.kinds)
        # Autocast keeps its cast of a trained weight. A graph that read such a copy would never see an update.
        with without_autocast_cache():
            hidden: Tensor = self._body(**padded, ftcli_tree=plan, use_cache=False)[0].flatten(0, 1)
        if len(plan.kinds) > kinds:
            raise UnsupportedError("its attention is of another kind in training")
        return hidden

    def _try_recording(
        self, key: Hashable, forward: Callable[[], Tensor], inputs: list[Tensor], size: int, outputs: Outputs
    ) -> bool:
        """Records the graphs for a new key. After a failure it returns False, with the step's gradient unchanged."""
        if size > len(self._hidden):  # a pool that began with small tensors could not reuse them for larger ones
            self.release()
        if len(self._recordings) == _MOST_RECORDINGS:
            return False
        try:
            with torch.random.fork_rng([inputs[0].device]):  # dropout must not depend on when a size first comes
                self._recordings[key] = self._record(forward, inputs, size, outputs)
        except Exception as error:  # a model that we do not know may fail in any way
            self.release()
            if self.on_failure is None or is_out_of_memory(error):
                raise
            self.on_failure(error)
        outputs.clear()
        return key in self._recordings

    def _record(self, forward: Callable[[], Tensor], inputs: list[Tensor], size: int, outputs: Outputs) -> _Recording:
        is_first = not self._recordings
        if is_first:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = self._stream or torch.cuda.Stream()
            trained = (p for p in self._body.parameters() if p.requires_grad)
            self._gradients = {p: torch.empty_like(p) if p.grad is None else p.grad for p in trained}
            self._take_over_gradients()
        random_state = torch.cuda.get_rng_state()
        example = self._warm_up(forward)
        started = time.perf_counter()  # after any compiling
        if is_first:
            self._hidden = torch.empty_like(example)
            with refusing_waits():
                self._warm_up(forward)
        is_checkpointed = any(getattr(part, "gradient_checkpointing", False) for part in self._body.modules())
        if is_checkpointed and not torch.equal(random_state, torch.cuda.get_rng_state()):
            raise UnsupportedError("a checkpointed layer would not draw the same dropout again")

        def forward_into_place() -> Tensor:
            hidden = forward()
            self._hidden[:size].copy_(hidden.detach())
            return hidden

        outputs.clear()
        forward_graph, hidden = record(forward_into_place, self._pool, self._stream)
        of_forward = dict(outputs)  # checkpointed layers add to them again
        backward_graph, _ = record(partial(_backward, hidden, self._hidden[:size]), self._pool, self._stream)
        self.seconds_to_record.append(time.perf_counter() - started)
        return _Recording(forward_graph, backward_graph, size, inputs, of_forward)

    def _warm_up(self, forward: Callable[[], Tensor]) -> Tensor:
        """Runs every kernel of the forward and the backward pass, and adds nothing to the gradient.

        It keeps no activations, since the pool may hold a pass's worth of them already.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), _without_gradients(self._gradients):
                with saved_tensors_hooks(_forget_values, _zeros_for_values):
                    hidden = forward()
                _backward(hidden, torch.zeros_like(hidden))
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        return hidden.detach()

    def _take_over_gradients(self) -> None:
        """Makes each parameter's gradient the tensor that the graphs add to, with the value that it has so far."""
        elsewhere = [p for p, gradient in self._gradients.items() if p.grad is not gradient]
        missing = [self._gradients[p] for p in elsewhere if p.grad is None]
        if missing:
            torch._foreach_zero_(missing)
        for parameter in elsewhere:
            if parameter.grad is not None:
                self._gradients[parameter].copy_(parameter.grad)
            parameter.grad = self._gradients[parameter]

    def replay_forward(self, recording: _Recording, tokens: int) -> tuple[Tensor, int]:
        """Returns the hidden states, which the next replay overwrites, and the number of this pass."""
        recording.forward.replay()
        self._pass += 1
        return self._hidden[:tokens].detach(), self._pass

    def replay_backward(self, recording: _Recording, number: int, upstream: Tensor) -> None:
        """Adds the gradients of the pass with this number to the parameters'."""
        assert number == self._pass, "a later pass has overwritten this pass's activations"
        self._pass += 1
        self._hidden[: len(upstream)].copy_(upstream)
        self._hidden[len(upstream) : recording.size].zero_()
        recording.backward.replay()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, replay: Replay, recording: _Recording, tokens: int) -> Tensor:
        hidden, number = replay.replay_forward(recording, tokens)
        context.replay_backward = partial(replay.replay_backward, recording, number)
        return hidden

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[None, ...]:
        context.replay_backward(upstream)
        return (None,) * 4


def _backward(hidden: Tensor, upstream: Tensor) -> None:
    with torch.autocast(hidden.device.type, enabled=False):  # as an engine's backward pass is
        hidden.backward(upstream)


@contextmanager
def _without_gradients(parameters: Any) -> Iterator[None]:
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield


def _forget_values(saved: Tensor) -> Any:
    """Returns only the layout of a tensor that autograd would keep. Indices and parameters are kept as they are."""
    if not saved.is_floating_point() or isinstance(saved, nn.Parameter) or saved.is_cpu:
        return saved
    return partial(torch.empty_strided, saved.shape, saved.stride(), dtype=saved.dtype, device=saved.device)


def _zeros_for_values(kept: Any) -> Any:
    return kept if isinstance(kept, Tensor) else kept().zero_()


def _first_rows(outputs: Outputs, tokens: int) -> Outputs:
    return {name: [tensor[:tokens] for tensor in tensors] for name, tensors in outputs.items()}
