"""Times any tool that is built on transformers' Trainer, from the start of its training to the end of its last step."""

import runpy
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import CallbackHandler

from benchmarks.peers.job import Clock


def time_the_trainer(clock: Clock) -> None:
    """Also gives the process the allocator settings that ftcli gives itself on a CPU."""
    if not torch.cuda.is_available():
        runpy.run_path(str(Path(__file__).parents[2] / "ftcli/memory/heap.py"))["keep_freed_memory"]()
    call_event: Any = CallbackHandler.call_event

    def count(_: object, inputs: tuple[torch.Tensor], embedded: torch.Tensor) -> None:
        clock.result.computed_tokens += inputs[0].numel()
        is_fp32 = embedded.dtype == torch.float32 and not torch.is_autocast_enabled(embedded.device.type)
        if is_fp32 != (clock.job.precision == "fp32"):
            raise SystemExit(f"{clock.job.tool} does not compute in {clock.job.precision}")

    def timed(handler: Any, event: str, *given: Any, **named: Any) -> Any:
        if event == "on_train_begin":
            handler.model.get_input_embeddings().register_forward_hook(count)
            clock.start()
        if event == "on_log" and "loss" in (logs := named["logs"]):
            clock.step(logs["loss"], logs["grad_norm"], logs.get("completions/mean_length", 0))
            clock.save()
        return call_event(handler, event, *given, **named)

    CallbackHandler.call_event = timed  # type: ignore[method-assign, assignment]
