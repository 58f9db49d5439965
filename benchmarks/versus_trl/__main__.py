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
from statistics import median
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

import ftcli
from benchmarks.versus_trl.job import GROUP, LEARNING_RATE, RANK, RECORDS, SAMPLE_TOKENS, Job, Result
from benchmarks.versus_trl.models import SIZES, matrix_rate, operations, save_random


class Workload(NamedTuple):
    trainer: str
    rows: str
    adapter: bool = True


WORKLOADS = {
    "sft-dolly": Workload("sft", "workloads/sft-dolly.jsonl"),
    "sft-banking": Workload("sft", "workloads/sft-banking.jsonl"),
    "dpo-orca": Workload("dpo", "workloads/pairs-orca.jsonl"),
    "dpo-qa": Workload("dpo", "workloads/pairs-qa.jsonl"),
    "reward-qa": Workload("reward", "workloads/pairs-qa.jsonl"),
    "gkd-dolly": Workload("gkd", "workloads/sft-dolly.jsonl"),
    "grpo-gsm8k": Workload("grpo", "gsm8k/train.jsonl"),
    "full-dolly": Workload("sft", "workloads/sft-dolly.jsonl", adapter=False),
}
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TRL_EXPERIMENTAL_SILENCE": "1"}
_HEAD = "Workload | ftcli, s | TRL, s | Ratio | Memory, GB | First step, s | Matrix rate | Losses differ by"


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


def line(name: str, job: Job, pairs: list[tuple[Result, Result]], rate: float) -> str:
    """grpo's tools draw different samples, so their losses cannot be compared."""

    def both(field: str) -> list[float]:
        return [median(getattr(pair[side], field) for pair in pairs) for side in (0, 1)]

    is_sampled, (ours, theirs) = job.trainer == "grpo", both("seconds")
    ratio = median(b.seconds / a.seconds for a, b in pairs)
    losses = [] if is_sampled else [two for a, b in pairs for two in zip(a.losses, b.losses, strict=True)]
    gap = max((abs(x / y - 1) for x, y in losses), default=0)
    if gap > (1e-3 if job.precision == "fp32" else 5e-2):
        sys.exit(f"{name}: the tools' losses disagree, so their times cannot be compared")
    needed = operations(job, pairs[0][0])
    cells = [name, f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.2f}x"]
    cells += [" / ".join(f"{size / 1e9:.1f}" for size in both("memory")), "{:.0f} / {:.0f}".format(*both("first_step"))]
    return " | ".join([*cells, f"{needed / ours / rate:.0%}" if needed else "", "" if is_sampled else f"{gap:.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with workloads/ and gsm8k/")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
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
            model, teacher = (save_random(size, texts, Path(scratch, f"model-{seed}"), seed) for seed in (0, 1))
        settings = asked.steps, asked.precision, True, asked.trl_micro_batch, asked.trl_checkpointing
        common = Job("sft", scratch, model, teacher, f"{scratch}/start.safetensors", *settings)
        save_start(common, asked.data)
        rate = matrix_rate(asked.precision)
        print(f"Matrix products: {rate / 1e9:,.0f} GFLOP/s\n\n| {_HEAD} |\n{'|---' * 8}|", flush=True)
        for name in asked.only:
            trainer, rows, adapter = WORKLOADS[name]
            job = replace(common, trainer=trainer, adapter=adapter, folder=f"{scratch}/{name}")
            write_recipe(job, asked.data / rows)
            pairs = [(run("ftcli", job), run("trl", job)) for _ in range(asked.pairs)]
            print(f"| {line(name, job, pairs, rate)} |", flush=True)


if __name__ == "__main__":
    main()
