"""torch.compile for the parts of a pass, with the settings that they share, and a way back if it fails."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch.fx.experimental._config

from ftcli.disk.cache import cache_root
from ftcli.errors import is_out_of_memory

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


class Compiler:
    """Runs functions compiled while it is on, and as they are while it is off."""

    def __init__(self) -> None:
        self.is_on = False
        self.on_failure: Callable[[Exception], None] | None = None  # is told, and the work goes on; else it raises

    def attempt(self, function: Callable[..., Any], work: Callable[[Any], T]) -> T:
        """Gives `work` the compiled function; or the plain one, if that fails."""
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
    """Sizes stay symbolic, so a new number of tokens compiles nothing."""
    shapes: Any = torch.fx.experimental._config
    compiled = torch.compile(function, dynamic=True, options=INDUCTOR)

    def call(*given: Any, **named: Any) -> Any:
        with (
            torch._dynamo.config.patch(_DYNAMO),
            shapes.patch(use_duck_shape=False),  # sizes that are equal by chance may part
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # so that it fails here, if at all
        ):
            return compiled(*given, **named)

    return call


def keep_kernels_between_runs() -> None:
    """In ftcli's cache, unless the user has named a folder. torch's own is among the temporary files."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch sets it when it is imported
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root() / "kernels")
