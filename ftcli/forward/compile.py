"""Compiles each decoder layer with torch.compile, and falls back to the plain layer if that fails.

Compiling fuses a layer's element-wise work into a few kernels: the norms, RoPE, the gate, the residuals, LoRA's sums
and the casts. Layers of one class share the compiled code, so a deeper model takes no longer to compile. Tree
attention, token mixers and experts stay outside the graphs. In a step of decoding, attention is inside, so a layer is
one graph.
"""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch.fx.experimental._config
from torch import nn

from ftcli.disk.cache import cache_root
from ftcli.errors import is_out_of_memory
from ftcli.forward.token_dedup import LastLayer
from ftcli.model.patching import forward_of, replace_forward
from ftcli.model.structure import has_stacked_experts, text_blocks

T = TypeVar("T")
INDUCTOR: dict[str, Any] = {
    "emulate_precision_casts": True,  # round wherever the model does
    "deterministic": True,  # choose no kernel by timing it, if the choice would change the sums
}
_DYNAMO = {
    "recompile_limit": 64,  # with and without gradients, for each kind of layer, in each model
    "specialize_float": True,
    # So that what leads up to attention stays in the graph before it. torch 2.11 resumes with the wrong globals.
    "nested_graph_breaks": torch.__version__ >= "2.13",
}
_CHECKPOINTING = "forward_with_checkpointing"  # the function that transformers wraps a layer's forward pass in


class Compiler:
    """A switch that runs functions compiled while it is on, and as they are while it is off."""

    def __init__(self) -> None:
        self.is_on = False
        self.on_failure: Callable[[Exception], None] | None = None  # without it, a failure of the compiler raises

    def attempt(self, function: Callable[..., Any], work: Callable[[Any], T]) -> T:
        """Calls `work` with the compiled function. If that fails, switches off and calls it with the plain function."""
        if self.is_on:
            try:
                return work(_compiled(function))
            except Exception as error:  # a compiler may fail in any way
                if is_out_of_memory(error) or self.on_failure is None:
                    raise
                self.is_on = False
                self.on_failure(error)
        return work(function)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles the function with symbolic sizes, so that a new number of tokens compiles nothing."""
    shapes: Any = torch.fx.experimental._config
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # Inductor's note on its choice of kernel
    compiled = torch.compile(function, dynamic=True, options=INDUCTOR)

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(_DYNAMO),
            without_autocast_cache(),  # as in a CUDA graph, which would otherwise compile every layer again
            shapes.patch(use_duck_shape=False),  # sizes that are equal by chance may differ later
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # so that it fails here, if at all
        ):
            return compiled(*args, **kwargs)

    return call


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Has autocast cast a trained weight each time that it is used, and keep no copy."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def keep_kernels_between_runs() -> None:
    """Points Inductor's cache at ftcli's cache folder, unless the user has named one. Its default is temporary."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch sets it when it is imported
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "kernels")


def compile_layers(model: Any, compiler: Compiler, last_layer: LastLayer) -> None:
    """Makes each decoder layer run compiled whenever the compiler is on."""
    for layer in text_blocks(model):
        if "forward" not in vars(layer):
            layer.forward = partial(_layer_forward, layer, compiler, last_layer)
        for child in filter(_has_experts, layer.children()):  # an expert's number of tokens is known only as it runs
            replace_forward(child, partial(_outside_graphs, forward_of(child)))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graphs(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _has_experts(module: nn.Module) -> bool:
    return any(has_stacked_experts(part) or name.endswith("experts") for name, part in module.named_modules())


def _layer_forward(layer: Any, compiler: Compiler, last_layer: LastLayer, *args: Any, **kwargs: Any) -> Any:
    stock = type(layer).forward
    if not compiler.is_on or last_layer.skips_tokens(layer):
        return stock(layer, *args, **kwargs)
    if "ftcli_cache" in kwargs:
        kwargs["ftcli_cache"] = kwargs["ftcli_cache"].for_block(layer)

    # Checkpointing goes around the compiled layer, so that the layer runs the same way the second time.
    bare = inspect.unwrap(stock, stop=lambda function: function.__code__.co_name != _CHECKPOINTING)
    is_checkpointed = bare is not stock and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()

    def run(forward: Callable[..., Any]) -> Any:
        bound = partial(forward, layer, **kwargs)
        return layer._gradient_checkpointing_func(bound, *args) if is_checkpointed else bound(*args)

    return compiler.attempt(bare, run)
