"""Whole runs on the simulated GPU, with a note of every wait between the passes of a step or of a decode loop."""

import os
import traceback
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from typer.testing import CliRunner

from fake_cuda import cards, serve, simulator, without_triton
from ftcli import Observer
from ftcli.build import placing
from ftcli.cli.app import app
from ftcli.commands.train import train_on_rank
from ftcli.data import shared_prefix
from ftcli.engines.joining import join
from ftcli.forward import scorer
from ftcli.generation import decode_loop, decoder, kv_cache, local, sampler
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training import runner as runner_module
from ftcli.training import trainer
from ftcli.training.step import Stepper
from ftcli.training.stopping import StopRequest

_MOVE_ROWS = kv_cache.KeyValueCache.move_rows
_STEP = decoder._step


def _move_by_lists(cache, sources, targets, tokens):
    _MOVE_ROWS(cache, sources, targets, tokens)
    cache.layers[0].rows[0][[0, 1]]


def _step_that_waits(*given):
    logits = _STEP(*given)
    return logits if logits.isfinite().all() else None


def _new_tensor_for_ids(self, ids, is_going, feed=decoder.Decoder.feed):
    self._ids = self._ids.clone()
    feed(self, ids, is_going)


# Each puts back a fault of one kind.
FAULTS = {
    "left on the host": (trainer, "on_device", lambda values, device, dtype=None: torch.tensor(values, dtype=dtype)),
    "blocking upload": (scorer, "on_device", lambda values, device: torch.as_tensor(values).to(device)),
    "cache indexed by lists": (kv_cache.KeyValueCache, "move_rows", _move_by_lists),
    "a step waits": (decoder, "_step", _step_that_waits),
    "a graph's input moves": (decoder.Decoder, "feed", _new_tensor_for_ids),
    "tokens read at once": (sampler, "Download", lambda tensor: tensor.cpu()),
}


class Watch(Observer):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)

    warn = note


def train(gpu, recipe, overrides, fault=None, architecture=90, commands=()):
    """Trains on a GPU of that architecture, and then runs the `commands`."""
    found = {"waits": set(), "step_waits": [], "error": None}
    micro_batches, step = runner_module.ModelRunner.micro_batches, Stepper.train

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
        before = len(gpu.waits)
        metrics = step(*given)
        found["step_waits"] = gpu.waits[before:]
        return metrics

    def watched_load(*given):
        model = load(*given)
        found["loaded_on"] = sorted({parameter.device.type for parameter in model.parameters()})
        return model

    load, watch = placing.load_model, Watch()
    patches = [
        (runner_module.ModelRunner, "micro_batches", watched_micro_batches),
        (local, "sample_with_cache", partial(watched_sampling, decode_loop.sample_with_cache)),
        (Stepper, "train", watched_step),
        (placing, "load_model", watched_load),
        (decoder, "SMALLEST_STEP", kv_cache.StepSize(2, 8, 4)),
        (shared_prefix, "SHORTEST", 8),
        *([FAULTS[fault]] if fault else []),
    ]
    torch.backends.cuda.enable_cudnn_sdp(True)
    cards.pretend(architecture)
    gpu.replays = 0
    is_compiled = "engine.compile=true" in overrides  # torch compiles nothing while a dispatch mode watches
    with nullcontext() if is_compiled else gpu, ExitStack() as stack, join(sharded=False) as ranks:
        for owner, name, replacement in patches:
            stack.enter_context(patch.object(owner, name, replacement))
        try:
            outcome = train_on_rank(load_recipe(Path(recipe), overrides), Request(), ranks, StopRequest(), watch)
            found["metrics"] = outcome.history.lines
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
