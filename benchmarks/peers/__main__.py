"""Runs the tools in turn, each time in a new process, and prints a table of medians."""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, median

import torch

from benchmarks.peers.job import RECORDS, Job, Result
from benchmarks.peers.models import operations
from benchmarks.peers.tools import NO_TELEMETRY, TOOLS, Results, can_run, run
from benchmarks.peers.workloads import WORKLOADS, save_start, write_recipe
from ftcli.model.precision import DTYPES
from ftcli.recipe.trainers import Precision
from ftcli.training.speed import matrix_rates

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_HEAD = ["Workload", "Peer", "Seconds", "Ratio", "Range", "Memory, GB", "First step, s", "Tokens", "Matrix rate"]
_TENFOLD_HEAD = ["Workload", "Records", "Milliseconds a token", "Memory, GB"]


def measured(environments: Path | None, job: Job) -> Result:
    """A shared machine's speed drifts, so its matrix rate is measured just before and after each run of ftcli."""
    if job.tool != "ftcli":
        return run(job, environments)
    size = 8192 if _DEVICE.type == "cuda" else 2048
    rates = partial(matrix_rates, _DEVICE, DTYPES[Precision(job.precision)], size, seconds=2)
    before, result, after = rates(), run(job, environments), rates()
    return replace(result, matrix_rate=harmonic_mean(before + after))


def compared(job: Job, pairs: list[tuple[Result, Result]]) -> list[str]:
    """A row of the table, from ftcli's results and those of the job's tool."""

    def both(field: str, unit: float = 1, digits: int = 1) -> str:
        return " / ".join(f"{median(getattr(p[side], field) for p in pairs) / unit:,.{digits}f}" for side in (0, 1))

    if (
        job.tool.startswith("trl") and job.trainer != "grpo"
    ):  # the same tokens and weights; but grpo draws other samples
        gap = max(abs(x / y - 1) for ours, theirs in pairs for x, y in zip(ours.checks, theirs.checks, strict=True))
        print(f"Losses and gradient norms differ by {gap:.0e}", file=sys.stderr)
        if not gap <= (1e-3 if job.precision == "fp32" else 5e-2):
            sys.exit(f"{job.folder}: the tools' losses or gradients disagree, so their times cannot be compared")
    ratios = sorted(theirs.seconds / ours.seconds for ours, theirs in pairs)
    cells = [job.tool, both("seconds"), f"{median(ratios):.2f}x", f"{ratios[0]:.2f}-{ratios[-1]:.2f}"]
    cells += [both("memory", 1e9), both("first_step", digits=0)]
    if job.trainer == "grpo":  # its log does not tell its passes apart
        return [*cells, f"{both('sampled_tokens', digits=0)} drawn", ""]
    share = median(operations(job, ours) / ours.seconds / ours.matrix_rate for ours, _ in pairs)
    return [*cells, both("computed_tokens", digits=0), f"{share:.0%}"]


def tenfold(job: Job, rows: Path) -> list[str]:
    """ftcli alone, and then on ten times the records."""
    jobs = [job, replace(job, steps=10 * job.steps, folder=f"{job.folder}-tenfold")]
    write_recipe(jobs[1], rows)
    results = [run(one, None) for one in jobs]
    return [
        " / ".join(str(RECORDS * one.steps) for one in jobs),
        " / ".join(f"{1e3 * result.seconds / result.computed_tokens:.2f}" for result in results),
        " / ".join(f"{result.memory / 1e9:.1f}" for result in results),
    ]


def show(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with workloads/, gsm8k/ and glaive_toolcall/")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=list(TOOLS)[1:], default=["trl"])
    parser.add_argument("--environments", type=Path, help="a folder with a venv for each peer but TRL, by its name")
    parser.add_argument("--results", type=Path, help="a file that keeps each run, to go on from after a stop")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each workload's own number")
    parser.add_argument("--tenfold", action="store_true", help=tenfold.__doc__)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16" if _DEVICE.type == "cuda" else "fp32")
    parser.add_argument("--peer-micro-batch", "--trl-micro-batch", type=int, choices=(1, 2, 4, 8), default=1)
    parser.add_argument("--peer-checkpointing", "--trl-checkpointing", action="store_true")
    return parser.parse_args()


def main() -> None:
    asked = arguments()
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as scratch:
        model, teacher = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
        settings = 1, asked.precision, True, asked.peer_micro_batch, asked.peer_checkpointing, "ftcli"
        common = Job("sft", scratch, model, teacher, f"{scratch}/start.safetensors", *settings)
        save_start(common, asked.data)
        results = Results(asked.results or Path(scratch, "results.jsonl"))
        measure = partial(measured, asked.environments)
        show(head := _TENFOLD_HEAD if asked.tenfold else _HEAD)
        show(["---"] * len(head))
        for name in asked.only:
            trainer, rows, steps, adapter = WORKLOADS[name]
            job = replace(common, trainer=trainer, adapter=adapter, steps=asked.steps or steps)
            write_recipe(job := replace(job, folder=f"{scratch}/{name}"), asked.data / rows)
            if asked.tenfold:
                show([name, *tenfold(job, asked.data / rows)])
                continue
            peers = list(filter(can_run, (replace(job, tool=tool) for tool in asked.peers)))
            rounds = [[results.of(one, number, measure) for one in (job, *peers)] for number in range(asked.pairs)]
            for place, peer in enumerate(peers, 1):
                show([name, *compared(peer, [(one[0], one[place]) for one in rounds])])


if __name__ == "__main__":
    main()
