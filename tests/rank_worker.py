"""Trains a list of cases on one group of ranks, so that they share the cost of starting it."""

import faulthandler
import gc
import json
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ftcli.build import runner as runner_builder
from ftcli.commands.train import train_on_rank
from ftcli.engines import ddp, deepspeed
from ftcli.engines.joining import join
from ftcli.engines.launch import follow_launcher
from ftcli.errors import FtcliError
from ftcli.forward import activation_memory
from ftcli.forward.head import chunks
from ftcli.forward.scorer import Scorer
from ftcli.generation import local
from ftcli.generation.decoder import Decoder
from ftcli.model.structure import blocks
from ftcli.observer import Observer
from ftcli.optim import muon, rate_race
from ftcli.recipe.load import load_recipe
from ftcli.runs.checkpoints import fingerprint
from ftcli.runs.resume import Request
from ftcli.training import checkpointer
from ftcli.training.checkpointer import all_reach
from ftcli.training.stopping import StopRequest


class StopAfter(Observer):
    """Acts as a signal would that reaches one rank during a step."""

    def __init__(self, step):
        self.step, self.request, self.warnings = step, StopRequest(), []

    def warn(self, text):
        self.warnings.append(text)

    def metrics(self, line, total_steps):
        if line["step"] == self.step:
            self.request.number = 15


def run_case(ranks, recipe, overrides, stop_after=None):
    """Returns the warnings."""
    observer = StopAfter(stop_after if ranks.rank == ranks.size - 1 else None)
    train_on_rank(load_recipe(Path(recipe), overrides), Request(), ranks, observer.request, observer)
    return observer.warnings


def cramped(head):
    """Out of memory, after the self-check, in a pass of over 45 tokens that has several rows."""

    def limited(scorer, context, *more, **named):
        tokens = context.batch.input_ids.size
        if scorer.optimizations.is_verified and tokens > 45 and context.batch.positions.max() + 8 < tokens:
            raise torch.OutOfMemoryError("out of memory")
        return head(scorer, context, *more, **named)

    return limited


def cramped_step(decoder, step=Decoder.step):
    """Likewise in decoding four rows."""
    if decoder.scorer.optimizations.is_verified and len(decoder) > 3:
        raise torch.OutOfMemoryError("out of memory")
    return step(decoder)


class Spies:
    """What one rank sees of a run, beyond its files."""

    def __init__(self):
        self.make_engine, self.iterate, self.check = (
            runner_builder.build_engine,
            muon.newton_schulz,
            runner_builder.verify,
        )
        runner_builder.build_engine, muon.newton_schulz, runner_builder.verify = (
            self.engine,
            self.newton_schulz,
            self.self_check,
        )

    def begin(self, case):
        self.case, self.report = case, {"error": None, "orthogonalised": [], "sharded_while_sampling": False}
        local.GATHERED_SHARE = 0.5 * case.get("gathers", True)

    def step(self, decoder, step):
        """Sees whether a layer's weights are in shards between two tokens."""
        weight = next(blocks(decoder.scorer.model)[0].parameters())
        is_sharded = hasattr(weight, "full_tensor") or not weight.numel()
        self.report["sharded_while_sampling"] |= is_sharded and decoder.scorer.optimizations.is_verified
        return step(decoder)

    def engine(self, recipe, scorer, ranks, *more):
        self.report["loaded"] = sum(int(p.count_nonzero()) for p in scorer.parameters() if not p.is_meta)
        self.made = self.make_engine(recipe, scorer, ranks, *more)
        if recipe.engine.type == "deepspeed":
            gloo = self.made.zero.dp_process_group._get_backend(ranks.device)
            self.report["timeout"] = gloo.options._timeout.total_seconds()
        return self.made

    def newton_schulz(self, stack, *more):
        self.report["orthogonalised"] += [list(matrix.shape) for matrix in stack]
        return self.iterate(stack, *more)

    def self_check(self, probe, facts, table):
        """Under ZeRO-3 the check takes most of a short run, so cases on a model that others have checked skip it."""
        if self.case.get("checked"):
            probe.calibrate = lambda: None
            table = [entry for entry in table if entry.name not in ("fused_layers", "last_layer", "prefix_cache")]
            table = [entry if entry.on_fault == "error" else replace(entry, check=lambda _: "") for entry in table]
        return self.check(probe, facts, table)

    def compare_copies(self):
        """The weights that this rank computes with, against the masters."""
        stale, total = [], 0.0
        for name, parameter in self.made.trained.items():
            master = self.made.read(parameter)
            with deepspeed._import_deepspeed().zero.GatheredParameters([parameter]):
                own = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter.data.clone()
            stale += [name] * (not torch.equal(own, master.to(own.dtype)))
            total += own.double().abs().sum().item()
        self.report |= {"stale": stale, "checksum": total, "dtype": str(own.dtype)}


def traced_only(compile, function, options=None, **more):
    """Generating code would take minutes, and has its own test."""
    return compile(function, backend="aot_eager", **more)


def shorten_races(set_attribute=setattr):
    """Lets a run of four steps race its rates, over two steps and then three."""
    set_attribute(rate_race, "_ROUNDS", (0.5, 0.75))
    set_attribute(rate_race, "_SHORTEST_ROUND", 2)


def main(cases):
    shorten_races()
    follow_launcher()
    torch.compile = partial(traced_only, torch.compile)
    chunks.CHUNK_LOGITS, chunks.CHUNK_ROWS_AT_LEAST = 1, 3  # ranks then have different numbers of chunks
    activation_memory.TILE["cpu"], ddp.BUCKET = 7, 1000  # so that a tiny model has several of each
    spies, own_head = Spies(), Scorer.head
    own_step = Decoder.step
    deepspeed._import_deepspeed()
    with join(sharded=True) as ranks:
        for case in cases:
            gc.freeze()  # DeepSpeed collects garbage many times a run, and would go through every older object
            faulthandler.dump_traceback_later(180, exit=True)  # ranks that disagree wait for each other
            deepspeed.SHARD_ABOVE = case.get("shard_above", 0)  # or nothing in a tiny model would really be sharded
            spies.begin(case)
            is_apart = case.get("apart")  # as if the run folder were on the first machine's own disk
            checkpointer.all_reach = (lambda *_: False) if is_apart else all_reach
            checkpointer.fingerprint = (lambda _: None) if is_apart and not ranks.first else fingerprint
            is_cramped = case.get("cramped") and not ranks.first
            Scorer.head, step = (cramped(own_head), cramped_step) if is_cramped else (own_head, own_step)
            Decoder.step = lambda decoder, step=step: spies.step(decoder, step)
            try:
                spies.report["warnings"] = run_case(ranks, case["recipe"], case["overrides"], case.get("stop_after"))
            except Exception as error:
                if not (case.get("fails") and isinstance(error, FtcliError)):
                    sys.exit(f"{case}\n{traceback.format_exc()}")
                spies.report["error"] = str(error)
            if case.get("copies"):
                spies.compare_copies()
            reports = ranks.gather(spies.report)
            if ranks.first:
                Path(case["report"]).write_text(json.dumps(reports))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(json.loads(Path(sys.argv[1]).read_text()))
