"""Whole runs on the simulated GPU, with a note of every wait between the passes of a step or of a decode loop."""

import os
import signal
import traceback
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from typer.testing import CliRunner

from fake_cuda import cards, serve, simulator, without_triton
from fake_cuda.waits import Graph
from ftcli import Observer
from ftcli.build import placing
from ftcli.build import race as race_builder
from ftcli.build import runner as runner_builder
from ftcli.cli.app import app
from ftcli.commands.train import train_on_rank
from ftcli.data import shared_prefix
from ftcli.engines.joining import join
from ftcli.forward import gpu_optimizations, replay, scorer
from ftcli.forward.attention import cudnn, flash
from ftcli.forward.fused import fp8, liger
from ftcli.generation import decode_loop, decoder, kv_cache, local, sampler
from ftcli.memory import plan
from ftcli.optim import rate_race
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.trainers.sft import CrossEntropy
from ftcli.training import race, trainer
from ftcli.training import runner as runner_module
from ftcli.training.step import Stepper
from ftcli.training.stopping import StopRequest

_MOVE_ROWS = kv_cache.KeyValueCache.move_rows
_STEP = decoder._step
_KERNEL_FAULT = cache(gpu_optimizations.kernel_fault)


def _move_by_lists(cache, sources, targets, tokens):
    _MOVE_ROWS(cache, sources, targets, tokens)
    cache.layers[0].rows[0][[0, 1]]


def _step_that_waits(*given):
    logits, routes = _STEP(*given)
    return (logits, routes) if logits.isfinite().all() else None


def _new_tensor_for_ids(self, ids, is_going, feed=decoder.Decoder.feed, **options):
    self._ids = self._ids.clone()
    feed(self, ids, is_going, **options)


def _refuse(*_, **__):
    raise RuntimeError("CUDA error: operation not permitted")


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def _failing_in_steps(owner, name, failure):
    """Returns the patch by which a function works in the self-check and the race, and fails from step 1 on."""
    function = getattr(owner, name)

    def patched(*given, **named):
        is_in_step = any(frame.name == "_take_step" for frame in traceback.extract_stack())
        return (failure if is_in_step else function)(*given, **named)

    return owner, name, patched


def _refuse_within(work, *given, record=replay.record):
    Graph.watcher.rejects_recording = True
    return record(lambda: (work(), _refuse()), *given)


def _scaled(function):
    return lambda *given: function(*given) * 1.2


def _planted_seconds(runner, *given, seconds=race._seconds):
    """FlashAttention is slow here, and so is the planned size of micro-batch."""
    seconds(runner, *given)
    names = runner.scorer.optimizations.names
    return 1 + 10 * ("flash2" in names) + 10 * ("training_graphs" not in names) + 5 * (runner.packer.budget > 128)


_KERNELS = {"flash": (flash, "kernel"), "cudnn": (cudnn, "kernel"), "fp8": (torch, "_scaled_mm")}


def _noted(gpu, kernel, function):
    return lambda *given, **named: gpu.kernels.add(kernel) or function(*given, **named)


def _table(checked, extensions, table=runner_builder.optimization_table):
    checked = {"prefix_tree", *checked}  # that check finds the kinds of attention
    return [entry if entry.name in checked else replace(entry, check=lambda _: "") for entry in table(extensions)]


def _known_kernel_fault(kernel, kinds, device):
    return _KERNEL_FAULT(kernel, frozenset(kinds), device)


def _not_finite_in_step_2(stepper, step, terms, gradient=Stepper._gradient):
    scaled = [replace(term, objective=_NotFinite()) for term in terms]
    return gradient(stepper, step, scaled if step == 2 else terms)


class _NotFinite(CrossEntropy):
    def sums(self, score, batch):
        return {"loss": super().sums(score, batch)["loss"] + torch.inf}


# Each puts back a fault of one kind.
FAULTS = {
    "left on the host": (trainer, "on_device", lambda values, device, dtype=None: torch.tensor(values, dtype=dtype)),
    "blocking upload": (scorer, "on_device", lambda values, device: torch.as_tensor(values).to(device)),
    "cache indexed by lists": (kv_cache.KeyValueCache, "move_rows", _move_by_lists),
    "a step waits": (decoder, "_step", _step_that_waits),
    "a graph's input moves": (decoder.Decoder, "feed", _new_tensor_for_ids),
    "tokens read at once": (sampler, "Download", lambda tensor: tensor.cpu()),
    "a graph's tables are stale": (torch, "_foreach_copy_", lambda to, given: [to[0].copy_(given[0])]),
    "a recording fails": _failing_in_steps(replay, "record", _refuse_within),
    "a recording has no memory": _failing_in_steps(replay, "record", _run_out_of_memory),
    "flash is wrong": (flash, "kernel", _scaled(flash.kernel)),
    "flash fails": _failing_in_steps(flash, "kernel", _refuse),
    "cudnn is wrong": (cudnn, "attend", _scaled(cudnn.attend)),
    "liger is wrong": (liger, "_rotate", lambda query, key, *_: (query, key)),
    "liger fails": (liger, "log_probs", _refuse),
    "fp8 is wrong": (
        torch,
        "_scaled_mm",
        lambda *given, product=torch._scaled_mm, **named: product(*given, **named) * 2,
    ),
    "a race has a winner": (race, "_seconds", _planted_seconds),
    "step 2 is not finite": (Stepper, "_gradient", _not_finite_in_step_2),
    "a race is refused": (race, "_seconds", _refuse),
}


class Watch(Observer):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)

    warn = note


def train(gpu, recipe, overrides, fault=None, architecture=90, commands=(), **options):
    """Trains on a GPU of that architecture, and then runs the `commands`.

    The options are `with_liger`, `has_race`, `stop_after`, and `checked`, which names the only checks that are run.
    """
    with_liger, has_race, stop_after, checked = map(options.get, ["with_liger", "has_race", "stop_after", "checked"])
    found = {"waits": set(), "step_waits": [], "step_calls": [], "changed_by_step": [], "error": None}
    micro_batches, step = runner_module.ModelRunner.micro_batches, Stepper.start

    def watched_micro_batches(self, *given):
        before = len(gpu.waits)
        yield from micro_batches(self, *given)
        found["waits"].update(gpu.waits[before:])

    def watched_sampling(sample, *given):
        before = len(gpu.waits)
        result = sample(*given)
        found["waits"].update(gpu.waits[before:])
        return result

    def watched_step(*given):
        gpu.kernels = gpu.kernels if found["step_calls"] else set()
        weights = torch.cat([weight.detach().flatten() for weight in given[0].engine.trained.values()])
        before, calls = len(gpu.waits), gpu.calls
        read_metrics = step(*given)
        found["step_waits"] = gpu.waits[before:]
        found["step_calls"].append(gpu.calls - calls)
        found["kernels"] = sorted(gpu.kernels)
        updated = torch.cat([weight.detach().flatten() for weight in given[0].engine.trained.values()])
        found["changed_by_step"].append(not torch.equal(weights, updated))
        stop.number = signal.SIGTERM if given[1] == stop_after else None
        return read_metrics

    def watched_load(*given):
        model = load(*given)
        found["loaded_on"] = sorted({parameter.device.type for parameter in model.parameters()})
        return model

    load, watch, stop = placing.load_model, Watch(), StopRequest()
    patches = [
        (runner_module.ModelRunner, "micro_batches", watched_micro_batches),
        (local, "sample_with_cache", partial(watched_sampling, decode_loop.sample_with_cache)),
        (Stepper, "start", watched_step),
        (placing, "load_model", watched_load),
        (decoder, "SMALLEST_STEP", kv_cache.StepSize(2, 8, 4)),
        (shared_prefix, "SHORTEST", 8),
        (replay, "SMALLEST", 32),
        *((owner, name, _noted(gpu, kernel, getattr(owner, name))) for kernel, (owner, name) in _KERNELS.items()),
        (plan, "_BUDGETS", {"cuda": (256, 128)}) if has_race else (race_builder, "_is_raced", lambda *_: False),
        *([(runner_builder, "optimization_table", partial(_table, checked))] if checked else []),
        *([] if fault else [(gpu_optimizations, "kernel_fault", _known_kernel_fault)]),
        (fp8, "NARROWEST", 16),
        (rate_race, "_ROUNDS", (0.5, 0.75)),
        (rate_race, "_SHORTEST_ROUND", 2),
        (race, "MARGIN", 0.02 if fault == "a race has a winner" else race.MARGIN),
        *([FAULTS[fault]] if fault else []),
    ]
    torch.backends.cuda.enable_cudnn_sdp(True)
    cards.pretend(architecture)
    gpu.replays = 0
    is_compiled = "engine.compile=true" in overrides  # torch compiles nothing while a dispatch mode watches
    with nullcontext() if is_compiled else gpu, ExitStack() as stack, join(sharded=False) as ranks:
        for owner, name, replacement in patches:
            stack.enter_context(patch.object(owner, name, replacement))
        if with_liger:
            stack.enter_context(without_triton.interpreting(gpu))
        try:
            outcome = train_on_rank(load_recipe(Path(recipe), overrides), Request(), ranks, stop, watch)
            found["metrics"] = outcome.history.lines
            found["state"] = outcome.state.model_dump(mode="json")
        except Exception:
            found["error"] = traceback.format_exc()
    found["printed"] = [CliRunner().invoke(app, [*command, "--json"]).stdout for command in commands]
    settings = {"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "allocator": os.environ["PYTORCH_CUDA_ALLOC_CONF"]}
    return found | settings | {"waits": sorted(found["waits"]), "said": watch.said, "replays": gpu.replays}


if __name__ == "__main__":
    torch.set_num_threads(1)
    watcher = simulator.install()
    without_triton.install()
    serve(partial(train, watcher))
