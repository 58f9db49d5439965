"""Runs each tool in turn, each time in a new process, and prints a table of medians."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

import ftcli
from benchmarks.versus_trl.job import GROUP, LEARNING_RATE, RANK, RECORDS, SAMPLE_TOKENS, Job, Result
from benchmarks.versus_trl.models import operations, save_random
from ftcli.commands.doctor.random_models import SIZES
from ftcli.commands.doctor.speed import matrix_rates
from ftcli.model.precision import DTYPES
from ftcli.recipe.trainers import Precision


class Workload(NamedTuple):
    trainer: str
    rows: str
    steps: int  # unless --steps says otherwise; one of a long workload takes TRL minutes on a CPU
    adapter: bool = True


WORKLOADS = {
    "sft-dolly": Workload("sft", "workloads/sft-dolly.jsonl", 2),
    "sft-banking": Workload("sft", "workloads/sft-banking.jsonl", 2),
    "dpo-orca": Workload("dpo", "workloads/pairs-orca.jsonl", 1),
    "dpo-qa": Workload("dpo", "workloads/pairs-qa.jsonl", 1),
    "reward-qa": Workload("reward", "workloads/pairs-qa.jsonl", 1),
    "gkd-dolly": Workload("gkd", "workloads/sft-dolly.jsonl", 2),
    "grpo-gsm8k": Workload("grpo", "gsm8k/train.jsonl", 1),
    "full-dolly": Workload("sft", "workloads/sft-dolly.jsonl", 2, adapter=False),
}
_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TRL_EXPERIMENTAL_SILENCE": "1"}
_HEAD = ["Workload", "Steps", "Seconds", "Ratio", "Range", "Memory, GB", "First step, s", "Matrix rate", "Differ by"]
_TENFOLD_HEAD = ["Workload", "Records", "Milliseconds a token", "Memory, GB"]


def write_recipe(job: Job, rows: Path) -> Path:
    """With its rows and their tokens. Rows that ftcli drops, such as identical pairs, reach neither tool."""
    (folder := Path(job.folder)).mkdir()
    own: dict[str, Any] = {
        "gkd": {"teacher": job.teacher, "on_policy": 0},
        "grpo": {"rewards": ["math", "length"], "group_size": GROUP, "sampling": {"max_new_tokens": SAMPLE_TOKENS}},
    }
    trainer = {"type": job.trainer, "batch_size": RECORDS, "max_steps": job.steps, "precision": job.precision}
    recipe = {
        "base_model": job.model,
        "adapter": {"r": RANK, "alpha": 2 * RANK} if job.adapter else None,
        "data": {"train": "rows.jsonl", "shuffle": False},
        "trainer": trainer | own.get(job.trainer, {}),
        "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        "engine": {"processes": 1},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    (folder / "rows.jsonl").write_bytes(b"".join(rows.read_bytes().splitlines(True)[: 2 * RECORDS * job.steps]))
    ftcli.preprocess(folder / "recipe.yaml", dump=folder / "tokens.jsonl", observer=ftcli.Observer())
    return folder / "recipe.yaml"


def save_start(job: Job, data: Path) -> None:
    """ftcli's own first weights, from runs that do not move them."""
    weights: dict[str, torch.Tensor] = {}
    for name, part in (("sft-dolly", "lora_A"), ("reward-qa", "score")):
        one = replace(job, trainer=WORKLOADS[name].trainer, folder=f"{job.folder}/start-{name}")
        still = {"optimizer.learning_rate": 0, "trainer.max_steps": 1, "trainer.batch_size": 1}
        for path in Path(ftcli.train(write_recipe(one, data / WORKLOADS[name].rows), still)["model"]).glob("*tensors"):
            weights |= {key: value for key, value in load_file(path).items() if part in key}
    save_file(weights, job.start)


def run(tool: str, job: Job) -> Result:
    words = [sys.executable, "-m", f"{__package__}.with_{tool}", json.dumps(asdict(replace(job, launched=time.time())))]
    with tempfile.TemporaryDirectory() as cache:  # so that ftcli tokenises each time
        done = subprocess.run(words, env=os.environ | {"FTCLI_CACHE": cache}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tool} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    result = Result(**json.loads(Path(job.folder, "result.json").read_bytes()))
    print(tool, result, file=sys.stderr, flush=True)
    return result


def compared(job: Job, count: int) -> list[str]:
    """A shared machine's speed drifts, so its matrix rate is measured just before and after each run of ftcli."""
    pairs, rates = list[tuple[Result, Result]](), list[list[float]]()
    dtype = DTYPES[Precision(job.precision)]
    for _ in range(count):
        before, ours, after = matrix_rates(_DEVICE, dtype), run("ftcli", job), matrix_rates(_DEVICE, dtype)
        rates.append(before + after)
        print(f"GFLOP/s: {harmonic_mean(rates[-1]) / 1e9:,.0f}, at best {max(rates[-1]) / 1e9:,.0f}", file=sys.stderr)
        pairs.append((ours, run("trl", job)))

    def both(field: str, unit: float = 1, digits: int = 1) -> str:
        return " / ".join(f"{median(getattr(p[side], field) for p in pairs) / unit:,.{digits}f}" for side in (0, 1))

    ratios = sorted(theirs.seconds / ours.seconds for ours, theirs in pairs)
    cells = [str(job.steps), both("seconds"), f"{median(ratios):.2f}x", f"{ratios[0]:.2f}-{ratios[-1]:.2f}"]
    cells += [both("memory", 1e9), both("first_step", digits=0)]
    if job.trainer == "grpo":  # its log does not tell its passes apart, and the tools draw different samples
        return [*cells, "", f"{both('sampled_tokens', digits=0)} tokens drawn"]
    gap = max(abs(x / y - 1) for ours, theirs in pairs for x, y in zip(ours.checks, theirs.checks, strict=True))
    if not gap <= (1e-3 if job.precision == "fp32" else 5e-2):
        sys.exit(f"{job.folder}: the tools' losses or gradients disagree, so their times cannot be compared")
    achieved = [operations(job, ours) / ours.seconds for ours, _ in pairs]
    shares = [median(a / of(r) for a, r in zip(achieved, rates, strict=True)) for of in (harmonic_mean, max)]
    return [*cells, "{:.0%} ({:.0%})".format(*shares), f"{gap:.0e}"]


def tenfold(job: Job, rows: Path) -> list[str]:
    """ftcli alone, and then on ten times the records."""
    jobs = [job, replace(job, steps=10 * job.steps, folder=f"{job.folder}-tenfold")]
    write_recipe(jobs[1], rows)
    results = [run("ftcli", one) for one in jobs]
    return [
        " / ".join(str(RECORDS * one.steps) for one in jobs),
        " / ".join(f"{1e3 * result.seconds / result.computed_tokens:.2f}" for result in results),
        " / ".join(f"{result.memory / 1e9:.1f}" for result in results),
    ]


def show(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with workloads/ and gsm8k/")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each workload's own number")
    parser.add_argument("--tenfold", action="store_true", help=tenfold.__doc__)
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default="bf16" if torch.cuda.is_available() else "fp32"
    )
    parser.add_argument("--random-model", choices=SIZES, help="in place of SmolLM2, with no download")
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8), default=1)
    parser.add_argument("--trl-checkpointing", action="store_true")
    asked = parser.parse_args()
    os.environ.update(_QUIET)
    with tempfile.TemporaryDirectory() as scratch:
        model, teacher = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
        if size := asked.random_model:
            texts = sorted({str(asked.data / one.rows) for one in WORKLOADS.values()})
            model, teacher = (save_random(size, texts, Path(scratch, f"model-{n}"), n, _DEVICE) for n in (0, 1))
        settings = 1, asked.precision, True, asked.trl_micro_batch, asked.trl_checkpointing
        common = Job("sft", scratch, model, teacher, f"{scratch}/start.safetensors", *settings)
        save_start(common, asked.data)
        show(head := _TENFOLD_HEAD if asked.tenfold else _HEAD)
        show(["---"] * len(head))
        for name in asked.only:
            trainer, rows, steps, adapter = WORKLOADS[name]
            job = replace(common, trainer=trainer, adapter=adapter, steps=asked.steps or steps)
            write_recipe(job := replace(job, folder=f"{scratch}/{name}"), asked.data / rows)
            show([name, *(tenfold(job, asked.data / rows) if asked.tenfold else compared(job, asked.pairs))])


if __name__ == "__main__":
    main()
